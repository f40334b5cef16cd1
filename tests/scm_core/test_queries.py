"""Exact answers on finite models."""

import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woulda import SCM, WouldaError
from woulda.scm_core import textbook
from woulda.scm_core.queries.methods import ask

M = SCM(
    equations={
        "Z": "bernoulli(0.3)",
        "X": "bernoulli(0.2 + 0.6 * Z)",
        "W": "bernoulli(0.1 + 0.8 * Z)",
        "Y": "bernoulli(0.1 + 0.4 * X + 0.2 * W + 0.2 * Z)",
    }
)
DOSE = SCM(values={"dose": ["low", "high"]}, equations={"dose": "bernoulli(0.25)", "Y": "bernoulli([0.1, 0.5][dose])"})

# Every probability is a multiple of a quarter, so four points stand for each uniform draw.
FORMS = [
    "bernoulli([0.25, 0.75, 1][{a}])",
    "({a} + {b} + bernoulli(0.25)) % 3",
    "categorical([[0.25, 0.25, 0.5], [0, 0.75, 0.25], [0.5, 0.5, 0]][({a} + {b}) % 3])",
    "bernoulli(1 / {a}) if {a} else min({b}, 1)",
    "max({a}, {b})",
]


@st.composite
def small_models(draw):
    equations = {"V0": "categorical([0.25, 0.5, 0.25])"}
    for number in range(1, draw(st.integers(3, 6))):
        a, b = (draw(st.sampled_from(list(equations))) for _ in range(2))
        equations[f"V{number}"] = draw(st.sampled_from(FORMS)).format(a=a, b=b)
    return SCM(equations=equations)


def enumerated(scm, **forced):
    """Every variable's value for every combination of the noise."""
    grid = np.array(list(itertools.product([1 / 8, 3 / 8, 5 / 8, 7 / 8], repeat=len(scm.equations)))).T
    values = {}
    for name in scm.system.equations:
        scm.system.run(values, grid.shape[1], lambda site, *_: grid[int(site[1])], [name])
        values[name] = values[name] * 0 + forced.get(name, values[name])
    return values


def exactly(scm, text):
    answer = scm.query(text)
    assert answer.stderr == 0
    return answer.value


def close(value):
    return pytest.approx(value, abs=1e-12)


@settings(max_examples=60)
@given(small_models(), st.data())
def test_answers_equal_enumeration_on_all_three_rungs(scm, data):
    x, y, z = data.draw(st.permutations(scm.observed))[:3]
    a, b, c, d = (data.draw(st.sampled_from(scm.network.values[name].tolist())) for name in (x, x, y, z))
    seen, one, other = enumerated(scm), enumerated(scm, **{x: a}), enumerated(scm, **{x: b})
    nested = enumerated(scm, **{x: a, z: other[z]})
    for text, quantity, condition in [
        (f"P({y}={c} | {x}={a}, {z}={d})", seen[y] == c, (seen[x] == a) & (seen[z] == d)),
        (f"E[{y} | do({x}={a}), {z}={d}]", one[y], one[z] == d),
        (f"P({y} > 0 | do({x}={a}), {z} <= {d})", one[y] > 0, one[z] <= d),
        (f"P({y}[{x}={a}]={c} | {x}={b}, {y}={c})", one[y] == c, (seen[x] == b) & (seen[y] == c)),
        (f"P({y}[{x}={a}] > {y}[{x}={b}], {z}={d} | {y}={c})", (one[y] > other[y]) & (seen[z] == d), seen[y] == c),
        (f"E[{y}[{x}={a}, {z}={z}[{x}={b}]] - {y} | {z}[{x}={b}]={d}]", nested[y] - seen[y], other[z] == d),
    ]:
        if condition.any():
            assert exactly(scm, text) == close(quantity[condition].mean()), text
        else:
            with pytest.raises(WouldaError, match="probability zero"):
                scm.query(text)


@given(st.integers(0, 2**32))
def test_the_kernel_agrees_with_plain_elimination(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    sizes, equations, constants = {}, {}, {}
    for name in (f"V{number}" for number in range(16)):
        parents = rng.sample(list(sizes), min(len(sizes), rng.randrange(4)))
        sizes[name] = rng.choice([1, 2, 2, 3, 4])
        constants[f"p{name}"] = numbers.dirichlet(np.ones(sizes[name]), [sizes[parent] for parent in parents])
        equations[name] = f"categorical(p{name}{''.join(f'[{parent}]' for parent in parents)})"
    scm = SCM(constants=constants, equations=equations)
    for _ in range(4):
        first, second, *rest = rng.sample(list(sizes), 7)
        event, forced, *seen = (f"{name}={rng.randrange(sizes[name])}" for name in rest)
        text = f"P({first}, {event}, {second} | do({forced}), {', '.join(seen)})"
        ranges = text.replace(event, event.replace("=", "<=")).replace(seen[0], seen[0].replace("=", " >= "))
        for each in (text, ranges):
            assert scm.query(each).value == close(ask(scm, each, 1, 0, once=True).value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("P(Y=1 | do(X=1), W=1)", 73 / 85),
        ("P(Y=1 | do(X=1))", 0.628),
        ("P(Y=1 | do(Z=1, X=0))", 0.48),
        ("P(Y=1 | do(X=0), do(Z=1))", 0.48),
        ("P(Z=1 | do(X=1))", 0.3),
        ("P(Z=1 | X=1)", 12 / 19),
        ("P(X=1 | do(X=bernoulli(0.75)))", 0.75),
        ("P(Y=1 | do(X=bernoulli(p=0.75)))", 0.528),
        ("P(X=1 | do(X=1 - X))", 0.62),
        ("P(X == Z | do(X=Z))", 1),
        ("P(X=1 or Z=1)", 0.44),
        ("P(X=1 | X=1)", 1),
        ("Var[Z]", 0.21),
        ("P(Z)", {0: 0.7, 1: 0.3}),
        ("P(Z | do(Z=1))", {0: 0, 1: 1}),
        ("P(Z, X=1)", {0: 0.14, 1: 0.24}),
        ("P(Z + X | Z=1)", {0: 0, 1: 0.2, 2: 0.8}),
    ],
)
def test_known_answers(text, expected):
    assert exactly(M, text) == close(expected)


def test_a_soft_intervention_has_noise_of_its_own():
    assert exactly(M, "P(X[X=bernoulli(0.5)]=1 | X=1)") == close(0.5)
    assert exactly(M.abduct("X=1").do(X="bernoulli(0.5)"), "P(X=1)") == close(0.5)
    assert exactly(M, "P(X[X=bernoulli(0.5)] == X[X = bernoulli( 0.5 )])") == 1
    assert M.do(X="bernoulli(0.75)").sample(100_000, 0)["Y"].mean() == pytest.approx(0.528, abs=0.006)


def test_a_categorical_counterfactual():
    scm = SCM(
        noise={"U": "categorical([0.1, 0.2, 0.3, 0.4])"},
        equations={"T": "bernoulli(0.5)", "Y": "['low', 'mid', 'high'][(U + T) // 2]"},
    )
    assert exactly(scm, "P(Y[T=1] | T=0, Y='mid')") == close({"low": 0, "mid": 3 / 7, "high": 4 / 7})


def test_impossible_evidence_is_refused_wherever_it_lies():
    scm = SCM(equations={"A": "bernoulli(0.4)", "D": "bernoulli(0.5)", "C": "A and D", "far": "normal(0, 1)"})
    for text in ["P(D=1 | C=1, A=0)", "P(D[A=1]=1 | C=1, A=0)", "E[far | C=1, A=0]", "P(D=1 | do(A=1), A=0)"]:
        with pytest.raises(WouldaError, match="probability zero"):
            scm.query(text)
    with pytest.raises(WouldaError, match="probability zero"):
        scm.abduct({"C": 1, "A": 0})
    assert exactly(scm, "P(D=1 | do(C=1), A=0)") == 0.5


def test_a_value_that_never_occurs_can_be_set():
    scm = SCM(equations={"A": "bernoulli(0)", "B": "A"})
    assert exactly(scm, "P(B=1 | do(A=1))") == 1
    assert scm.do(A=1).sample(2, 0)["B"].to_list() == [1, 1]


def test_a_fault_that_only_an_intervention_reaches_is_reported():
    scm = SCM(equations={"A": "bernoulli(0.5)", "B": "1 - A", "Y": "bernoulli(0.7 * A + 0.7 * B)"})
    assert exactly(scm, "P(Y=1)") == close(0.7)
    with pytest.raises(WouldaError, match=r"equation of Y.*1\.4"):
        scm.query("P(Y=1 | do(B=1))")


def test_fractions_match_to_within_rounding():
    scm = SCM(equations={"A": "categorical([0.5, 0.25, 0.25])", "B": "[0.3, 0.1 + 0.2, 1][A]"})
    assert exactly(scm, "P(B=0.3)") == 0.75
    assert exactly(scm, "P(A=0 | B=0.3)") == close(2 / 3)


def test_labels_need_no_quotes_and_compare_in_their_order():
    for condition in ["dose=high", "dose == 'high'", 'dose="high"', "dose > low", "dose != low", "not dose=low"]:
        assert exactly(DOSE, f"P(Y=1 | {condition})") == 0.5
    assert exactly(DOSE, "E[Y[dose=high] - Y[dose='low']]") == close(0.4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("P(Y=1 | dose='hgih')", "'hgih' is not a value of dose. Did you mean 'high'\\? Choose from 'low', 'high'"),
        ("P(Y=1 | do(dose=hgih))", "Did you mean 'high'"),
        ("P(Y=1 | dos=high)", "Did you mean 'dose'"),
        ("P(Y=1 | do(Y=7))", "7 is not a value of Y"),
        ("P(Y=1 | do(dose != low))", "Write NAME=VALUE"),
        ("P(Y=1 | dose)", "gives no value"),
        ("E[dose]", "needs numbers"),
        ("P(do(Y=1))", "after the bar"),
        ("P(Y=1 | do(dose=low, dose=high))", "set twice"),
        ("P(Y=1 | do(dose=['low', 'high'][Y]))", "cycle"),
        ("E[Y] - E[Y]", "joins several"),
        ("Y=1", "Cannot read"),
        ("P(Y=1 | )", "empty"),
        ("P(__import__('os'))", "unknown function"),
        ("P(Y.real=1)", "not part of the expression language"),
        ("P(" + "(" * 500 + "Y" + ")" * 500 + ")", "nests"),
        ("P(" + "Y + " * 100_000 + "Y)", "characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_query_names_its_cause(text, message):
    with pytest.raises(WouldaError, match=message):
        DOSE.query(text)


PIECES = ["Y", "dose", "high", "'low'", "1", "0.5", "=", "==", "<", ",", "|", "do(", ")", "[", "]", "+", "Y[dose=", " "]


@settings(max_examples=150)
@given(st.sampled_from(["P({})", "E[{}]", "P(Y | {})"]), st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_any_text_gives_an_answer_or_a_clear_error(form, text):
    try:
        assert DOSE.query(form.format(text)).stderr == 0
    except WouldaError as error:
        assert str(error).endswith(".")


def test_a_chain_of_5000_variables():
    links = {f"X{i}": f"bernoulli([0.01, 0.99][X{i - 1}])" for i in range(2, 5001)}
    scm = SCM(equations={"X1": "bernoulli(0.5)", **links})
    assert exactly(scm, "P(X200=1 | X1=1)") == pytest.approx(0.508973, abs=1e-6)
    assert exactly(scm, "P(X5000[X4990=1]=1 | X1=1)") == close((1 + 0.98**10) / 2)
    with pytest.raises(WouldaError, match="worlds hold over"):
        scm.query(f"E[{' + '.join(f'X5000[X{i}=1]' for i in range(1, 500))}]")
    flips = ", ".join(f"X{i}={i // 2 % 2}" for i in range(2, 1002, 2))  # Their probability underflows a float.
    assert exactly(scm, f"P(X1=1 | {flips})") == exactly(scm, f"P(X1 > 0 | {flips})") == close(0.99)


def test_a_query_too_wide_to_be_exact_is_sampled():
    side = 30
    cells = {
        f"G{i}_{j}": f"bernoulli(0.2 + 0.3 * G{i - 1}_{j} + 0.3 * G{i}_{j - 1})"
        for i in range(side)
        for j in range(side)
    }
    edges = {name: "bernoulli(0.5)" for k in range(side) for name in (f"G0_{k}", f"G{k}_0")}
    answer = SCM(equations=cells | edges).query(f"P(G{side - 1}_{side - 1}=1)", samples=2000)
    assert "sampling" in answer.method
    assert answer.value == pytest.approx(0.5, abs=4 * answer.stderr)


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        ("simpson", "P(recovery=1 | treatment=open)", 273 / 350),
        ("simpson", "P(recovery=1 | treatment=keyhole)", 289 / 350),
        ("simpson", "P(recovery=1 | do(treatment=open))", 0.51 * 81 / 87 + 0.49 * 192 / 263),
        ("ice-cream", "P(thefts=1 | ice_cream=1)", 0.56),
        ("ice-cream", "P(thefts=1 | do(ice_cream=1))", 0.4),
        ("coin-bet", "P(win=1 | do(bet=tails))", 0.5),
        ("coin-bet", "P(win[bet=tails]=1 | bet=heads, win=0)", 1),
        ("firing-squad", "P(death[A=0]=0 | death=1)", 0.05 / 0.55),
        ("eye-disease", "P(B[T=0]=0 | T=1, B=1)", 1),
        ("eye-disease", "P(B=0 | do(T=0))", 0.01),
        ("linear-pair", "E[E | do(C=2)]", 8),
        ("linear-pair", "Var[E | do(C=2)]", 1),
        ("linear-pair", "E[C | do(E=2)]", 0),
        ("linear-pair", "Var[C | do(E=2)]", 1),
    ],
)
def test_textbook_answers(model, text, expected):
    assert textbook.names()[model]
    assert exactly(SCM.load(model), text) == close(expected)


def test_the_query_command(cli):
    printed = cli("query", "greedy-casino", "P(Y[X=0]=1 | X=1)", "--json")
    assert json.loads(printed.out) == {"value": 0.45, "stderr": 0, "method": "variable elimination"}
    assert cli("query", "firing-squad", "P(death=1)", "--set", "p_order=0").out.startswith("0.1 (exact")
    assert json.loads(cli("query", "coin-bet", "P(bet, win)", "--json").out)["value"]["heads, 1"] == 0.25
    failed = cli("query", "simpsn", "P(Y=1)")
    assert failed.status == 2
    assert "Did you mean 'simpson'" in failed.err
