"""`woulda show`."""

import json

import pytest

MODEL = """
hidden = ["H"]
[constants]
p = 0.2
[equations]
H = "bernoulli(0.5)"
X = "H"
Y = "bernoulli(p + 0.5 * X * H)"
"""


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.toml"
    path.write_text(MODEL)
    return path


def test_a_problem_shows_its_equations_graph_and_optima(cli, tmp_path):
    shown = cli("show", "greedy-casino", "-o", tmp_path / "graph.png")
    assert "X <-> Y" in shown.out and "drunk = bernoulli(0.5)" in shown.out and "0.45" in shown.out
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_without_roles_has_no_optima(cli, model):
    facts = json.loads(cli("show", model, "--set", "p=0.1", "--json").out)
    assert facts["constants"] == {"p": 0.1} and facts["graph"] == ["X -> Y", "X <-> Y"] and "optimum" not in facts


def test_roles_can_be_set_too(cli, model):
    facts = json.loads(cli("show", model, "--set", "action=X", "--set", "reward=Y", "--json").out)
    assert facts["optimum"]["interventional"] == pytest.approx(0.45)


def test_a_long_listing_is_cut_short(cli):
    assert "and 41 more, which --json prints" in cli("show", "parallel", "--set", "n=100").out


def test_mistakes_are_named(cli, model):
    assert "Did you mean 'greedy-casino'" in cli("show", "gredy-casino").err
    assert "no constant 'q'" in cli("show", model, "--set", "q=1").err
    assert cli("show", model, "-o", model.with_suffix(".jpeg")).status == 2
