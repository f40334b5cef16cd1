import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woulda import SCM, WouldaError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.parser import parse

FORMS = [
    *(f"({{}} {op} {{}})" for op in ["+", "-", "*", "/", "//", "%", "<", "<=", "==", "!=", "and", "or"]),
    *[
        "({} - {} + {})",
        "({} < a <= {})",
        "({} if {} else {})",
        "({} in [{}, 2, b])",
        "({} not in (a, -2))",
        "min({}, {})",
        "max({}, {})",
        "(not {})",
        "-{}",
        "abs({})",
    ],
]


@st.composite
def arithmetic(draw, depth=3):
    if not draw(st.integers(0, depth)):
        return draw(st.sampled_from(["a", "b", "0", "1", "2", "3", "-2", "True"]))
    form = draw(st.sampled_from(FORMS))
    return form.format(*(draw(arithmetic(depth - 1)) for _ in range(form.count("{}"))))


@settings(max_examples=300)
@given(arithmetic())
def test_an_expression_means_what_it_does_in_python(text):
    a, b = (column.ravel() for column in np.mgrid[-2:3, -2:3])
    evaluator = Evaluator({"a": a, "b": b}, len(a), lenient=True)
    result = evaluator.result(parse(text))
    for row in range(len(a)):
        try:
            expected = eval(text, {"a": int(a[row]), "b": int(b[row])})
        except ZeroDivisionError:
            assert evaluator.faulty[row]
        else:
            assert (evaluator.faulty[row], result[row]) == (0, pytest.approx(float(expected)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("True + True", 2),
        ("(5 ^ 1) + (6 & 3) + (4 | 1)", 11),
        ("2 ** 3 ** 2", 512),
        ("(2 ** 3) ** 2", 64),
        ("2 ** -1", 0.5),
        ("10 ** 18 * 100", 1e20),
        ("[[1, 2], [3, 4]][1][0] + [[1, 2], [3, 4]][0, 1]", 5),
        ("max([1, 7, 3]) + min(4, 2, 9) + clip(5, 0, 3)", 12),
        ("exp(1) + log(2) + sqrt(9)", math.e + math.log(2) + 3),
        ("sin(1) + cos(1) + tanh(1) + sigmoid(0) + sigmoid(-1000)", math.sin(1) + math.cos(1) + math.tanh(1) + 0.5),
        ("normal(mean=3, sd=0) + uniform(2, b=2)", 5),
        ("1 +\n  2", 3),
        (" + ".join(["1"] * 1000), 1000),
    ],
)
def test_values(text, expected):
    assert SCM(equations={"X": text}).sample(1, seed=0)["X"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "not part of the expression language"),
        ("A.real", "not part of the expression language"),
        ("1 in 2", "Write a list"),
        ("1 in []", "empty"),
        ("(" * 30 + "1" + " in [0, 1])" * 30, "too many comparisons"),
        ("[a for a in [1]]", "not part of the expression language"),
        ("lambda: 1", "not part of the expression language"),
        ("None", "not part of the expression language"),
        ("bernouli(0.5)", "Did you mean 'bernoulli'"),
        ("bernoulli(0.5, 1)", r"Write bernoulli\(p\)"),
        ("bernoulli(0.5", "cannot read"),
        ("Alpah + 1", "unknown name 'Alpah'. Did you mean 'Alpha'"),
        ("0.5 ^ 2", r"For a power, write \*\*"),
        ("bernoulli(0.5 + A)", "probability 1.5 when A=1"),
        ("bernoulli(-0.1)", r"within \[0, 1\]"),
        ("categorical([1.2, -0.2])", r"within \[0, 1\]"),
        ("categorical([0.7, 0.7])", "sum to 1.4"),
        ("[5, 6][A + 1]", "index 2 is outside its table when A=1"),
        ("[5, 6][A - 1]", "index -1 is outside its table"),
        ("[5, 6][A / 2]", "index 0.5 is outside its table"),
        ("A / A", "0 / 0 has no finite value"),
        ("log(A)", r"log\(0\) has no finite value"),
        ("exp(1000 + normal(0, 1))", "the result is inf"),
        ("normal(0, -1)", "standard deviation -1"),
        ("1e999", "finite numbers"),
        ("[[1, 2], [3]][0][0]", "differ in length"),
        ("'low' + 1", "is used as a number"),
        ("9 ** 9 ** 9 ** 9", "no finite value"),
        ("-" * 500 + "1", "nests"),
        ("(" * 500 + "1" + ")" * 500, "nested"),
        ("1 + " * 40_000 + "1", "nests"),
        ("1" * 300_000, "characters long"),
        ("uniform(0, 1, shape=[100000, 100000])", "product is at most"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_equation_is_refused_when_the_model_is_made(text, message):
    with pytest.raises(WouldaError, match=f"In the equation of X: .*{message}"):
        SCM(equations={"A": "bernoulli(0.5)", "Alpha": "A", "X": text})


def test_a_fault_too_rare_to_be_sampled_is_still_found():
    with pytest.raises(WouldaError, match="probability 2"):
        SCM(equations={"A": "bernoulli(1e-9)", "X": "bernoulli(2 * A)"})


@pytest.mark.parametrize(
    "text", ["bernoulli(0.5 + A - B)", "1 / A if A else 0", "bernoulli(2 * A) if not A else 1", "A and 1 // A"]
)
def test_a_fault_that_cannot_happen_is_no_fault(text):
    assert len(SCM(equations={"A": "bernoulli(0.5)", "B": "A", "X": text}).sample(200, seed=0)) == 200


def test_an_intervention_that_reaches_a_fault_is_refused():
    scm = SCM(equations={"A": "bernoulli(0.5)", "B": "A", "X": "bernoulli(0.5 + A - B)"})
    with pytest.raises(WouldaError, match="bernoulli gets the probability"):
        scm.do(B=0)


def test_probabilities_that_sum_to_one_but_for_rounding_are_accepted():
    assert set(SCM(equations={"X": "categorical([0.7, 0.2, 0.1])"}).sample(500, seed=0)["X"]) == {0, 1, 2}


def test_in_takes_labels_and_draws_once():
    equations = {"X": "categorical([0.2, 0.3, 0.5])", "Y": "X in ['a', 'c']", "Z": "bernoulli(0.5) in [0, 1]"}
    scm = SCM(equations=equations, values={"X": ["a", "b", "c"]})
    asked = ["E[Y]", "E[Z]", "P(X not in ['a', 'c'])", "P(X = a | X in ('a', 'b'))"]
    assert [float(scm.query(each)) for each in asked] == pytest.approx([0.7, 1, 0.3, 0.4])
    with pytest.raises(WouldaError, match="'d' is not a value of X"):
        SCM(equations=equations | {"Y": "X in ['a', 'd']"}, values={"X": ["a", "b", "c"]})
