"""Saving models, and reading BIF."""

import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from random_equations import finite_equations

from woulda import SCM, Problem, WouldaError
from woulda._base import files
from woulda._base.tables import read_table

ROWS = ["(yes, no) 0.6, 0.4;", "(no, no) 0.1, 0.9;", "(yes, yes) 0.9, 0.1;", "(no, yes) 0.3, 0.7;"]
BIF = f"""network unknown {{
}}
variable A {{ type discrete [ 2 ] {{ yes, no }}; }}
variable D {{ type discrete [ 2 ] {{ yes, no }}; }}
variable C {{ type discrete [ 2 ] {{ <5, Asy/Patch }}; }}
probability ( C | A, D ) {{ {" ".join(ROWS)} }}
probability ( A ) {{ table 0.2, 0.8; }}
probability ( D ) {{ table 0.7, 0.3; }}
"""


def load(folder, text, **keywords):
    (folder / "net.bif").write_bytes(text.encode())
    return SCM.load(folder / "net.bif", **keywords)


def saved(scm, folder):
    scm.save(folder / "model.toml")
    return SCM.load(folder / "model.toml")


@settings(max_examples=10)
@given(finite_equations())
def test_a_saved_model_is_the_same_model(tmp_path_factory, equations):
    scm = SCM(
        name="any",
        description='Two lines,\nand "quotes".',
        constants={"rate": np.float32(0.1), "table": np.array([[1 / 3, 1e-300]])},
        noise={"U": "normal(0, 1)"},
        equations={**equations, "odd name": "rate * U + table[0][0]", "two": 2},
        hidden=["V0"],
    )
    again = saved(scm, tmp_path_factory.mktemp("saved"))
    assert again.sample(50, 0, hidden=True).equals(scm.sample(50, 0, hidden=True))
    assert (again.name, again.description, again.hidden, again.equations) == (
        "any",
        scm.description,
        ("V0",),
        scm.equations,
    )


def test_odd_labels_and_types_survive_files(tmp_path, cli):
    values = {"dose": ["1,5 mg", "[2, 4)"], "number": [0, 1], "text": ["0", "1"]}
    again = saved(SCM(values=values, equations=dict.fromkeys(values, "bernoulli(0.25)")), tmp_path)
    assert again.values == values
    assert again.query("P(dose='[2, 4)', number=1, text='1')").value == 1 / 64
    assert again.query("P(text | do(dose='1,5 mg'))").value == {"0": 0.75, "1": 0.25}
    cli("sample", tmp_path / "model.toml", "-n", 50, "-o", tmp_path / "rows.csv")
    assert read_table(tmp_path / "rows.csv")["dose"].to_list() == again.sample(50, 0)["dose"].to_list()


def test_evidence_and_interventions_are_saved(tmp_path):
    posterior = SCM.load("coin-bet").abduct({"bet": "heads", "win": 0}).do(bet="tails")
    assert saved(posterior, tmp_path).query("P(win=1)").value == 1


def test_a_failed_save_leaves_the_old_file(tmp_path):
    saved(SCM.load("simpson"), tmp_path)
    with pytest.raises(WouldaError, match="Cannot save Y: its equation is a Python function"):
        SCM(equations={"X": "bernoulli(0.5)", "Y": lambda X: X}).save(tmp_path / "model.toml")
    with pytest.raises(WouldaError, match="Cannot write"):
        SCM(name="\ud800", equations={"X": "1"}).save(tmp_path / "model.toml")
    assert [path.name for path in tmp_path.iterdir()] == ["model.toml"]
    assert SCM.load(tmp_path / "model.toml").name == "simpson"


def test_rows_go_by_their_labels(tmp_path):
    for rows in itertools.permutations(ROWS):
        assert load(tmp_path, BIF.replace(" ".join(ROWS), "\n".join(rows))).query("P(C='<5')").value == 0.354


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BIF.replace("\n", "\r\n"),
        BIF.replace(", 0.", " 0.").replace("[ 2 ]", "[2]").replace("table", "default"),
        BIF.replace("unknown {", '"a net" {\n// by hand }\n property software "x; y";').replace(
            "};", "}; /* { */ property at = (1, 2);"
        ),
        BIF.replace(" ".join(ROWS), "table 0.9 0.6 0.3 0.1 0.1 0.4 0.7 0.9;").replace(
            "( C | A, D )", '( "C" "A" "D" )'
        ),
        BIF.replace("(no, no) 0.1, 0.9", "default 1e-1, 9.0E-1"),
        BIF.replace("0.2, 0.8", "0.2000002, 0.8000008"),
        BIF.replace("<5, Asy/Patch", '<5,// "small"\n Asy/Patch// large\n').replace("0.2, 0.8", "0.2/*a*/,0.8/*b*/"),
        BIF.replace("{ type", "{ property source = http://example.org/*.bif; type").replace("( A )", "( A/* | D */)"),
    ],
    ids=["windows", "spaces", "remarks", "one table", "default row", "rounded", "touching remarks", "address"],
)
def test_dialects_give_the_same_network(tmp_path, text):
    assert load(tmp_path, text).query("P(C)").value == pytest.approx({"<5": 0.354, "Asy/Patch": 0.646})


def test_a_gzipped_network_is_read_and_its_unpacked_size_is_limited(tmp_path, monkeypatch, cli):
    path = tmp_path / "net.BIF.gz"
    packed = gzip.compress(("\ufeff// a remark\r" + BIF + " " * 5000).encode())
    path.write_bytes(packed)
    assert (SCM.load(path).name, SCM.load(path).query("P(C='<5')").value) == ("net", 0.354)
    assert "0.354" in cli("query", path, "P(C='<5')").out
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 4000)
    with pytest.raises(WouldaError, match="unpacks to more than"):
        SCM.load(path)
    for damaged in (packed[:100], packed[:20] + bytes(50) + packed[70:], BIF.encode()):
        path.write_bytes(damaged)
        with pytest.raises(WouldaError, match="not a whole gzip file"):
            SCM.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.2, 0.8", "0.7, 0.7", "table of A.*sum to 1"),
        ("0.2, 0.8", "1.2, -0.2", "non-negative"),
        ("0.2, 0.8", "nan, 1", "table of A"),
        ("0.2, 0.8", "0.2, x", "Write numbers"),
        (ROWS[0], "", r"needs 2 probabilities for \(yes, no\)"),
        (ROWS[0], ROWS[1], "twice"),
        ("(yes, no)", "(yes, maybe)", "maybe"),
        ("C | A, D", "C | A, E", "'E', which is not declared"),
        ("( A ) { table 0.2, 0.8", "( A | C ) { default 0.2, 0.8", "cycle"),
        ("[ 2 ] { <5", "[ 3 ] { <5", "states of C"),
        ("0.7, 0.3; }", "0.7,", "line 8"),
    ],
)
def test_a_broken_network_names_its_fault(tmp_path, old, new, message):
    with pytest.raises(WouldaError, match=message):
        load(tmp_path, BIF.replace(old, new))


def test_huge_tables_are_refused_before_they_are_filled(tmp_path):
    blocks = [f"variable v{i} {{ type discrete [2] {{a, b}}; }}" for i in range(60)]
    causes = ", ".join(f"v{i}" for i in range(20))
    blocks += [f"probability (v{i} | {causes * (i >= 20)}) {{ default 0.5, 0.5; }}" for i in range(60)]
    with pytest.raises(WouldaError, match="past the limit of 67,108,864"):
        load(tmp_path, "\n".join(blocks))


def test_a_counterfactual_on_a_network_needs_a_coupling(tmp_path):
    question, scm = "P(C[A=no]='<5' | A=yes, D=yes, C='<5')", load(tmp_path, BIF)
    for uncoupled in (scm, scm.do(D="yes"), saved(scm, tmp_path)):
        with pytest.raises(WouldaError, match="Name a coupling"):
            uncoupled.query(question)
    for coupling in ("gumbel-max", "inverse-cdf"):
        coupled = saved(load(tmp_path, BIF, coupling=coupling).do(D="yes"), tmp_path)
        assert coupled.query(question).value == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("alarm", "P(HYPOVOLEMIA | BP=LOW, HRBP=HIGH, SAO2=LOW)", [0.269297, 0.730703]),
        ("alarm", "P(BP | do(VENTLUNG=LOW))", [0.398444, 0.242698, 0.358859]),
        ("hepar2", "P(bleeding | do(Cirrhosis=compensate))", [0.219704, 0.780296]),
        ("andes", "P(GOAL_150 | SNode_151=true, SNode_119=true, SNode_136=true)", [0.364988, 0.635012]),
    ],
)
def test_published_networks(public_data, tmp_path, name, text, expected):
    scm = SCM.load(public_data / "networks" / f"{name}.bif")
    assert list(scm.query(text).value.values()) == pytest.approx(expected, abs=1e-6)
    parsed = saved(scm, tmp_path)
    assert all(np.array_equal(node.table, parsed.network.nodes[v].table) for v, node in scm.network.nodes.items())
    assert scm.sample(100, 0).equals(parsed.sample(100, 0))


def test_a_network_can_be_a_bandit(tmp_path):
    load(tmp_path, BIF)
    problem = Problem.load(tmp_path / "net.bif", reward="C == '<5'", intervene=["A"])
    assert problem.optimum.interventional == pytest.approx(0.7 * 0.9 + 0.3 * 0.6)


def test_the_notebook_view_keeps_text_as_text():
    page = SCM(name="<script>", equations={"<b>": "bernoulli(0.5)", "Y": "`<b>` < 1"})._repr_html_()
    assert "<svg" in page
    assert "<script>" not in page
    assert "<b>" not in page
