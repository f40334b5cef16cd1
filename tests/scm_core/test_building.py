import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_equations import finite_equations
from sample_noise import sample_noise

from woulda import SCM, WouldaError

MODELS = finite_equations().map(lambda equations: SCM(equations=equations))
SEEDS = st.integers(0, 2**64)


def by_evaluator(scm, rows, seed):
    values = {}
    scm.system.run(values, rows, sample_noise(seed, rows))
    return {name: values[name].tolist() for name in scm.observed}


@given(MODELS, SEEDS)
def test_the_kernel_draws_what_the_evaluator_does(scm, seed):
    assert scm.network.covers(scm.observed)
    assert scm.sample(200, seed).to_dict(as_series=False) == by_evaluator(scm, 200, seed)


def test_a_wide_equation_is_split_into_small_tables():
    causes = {f"X{i}": "bernoulli(0.5)" for i in range(60)}
    scm = SCM(equations={**causes, "Y": f"bernoulli(({' + '.join(causes)}) / 60)"})
    assert scm.network.covers(["Y"])
    assert max(node.table.size for node in scm.network.nodes.values()) <= 10_000
    assert scm.sample(300, 1).to_dict(as_series=False) == by_evaluator(scm, 300, 1)


@given(MODELS, SEEDS, st.data())
def test_setting_a_variable_to_its_own_value_changes_nothing(scm, seed, data):
    name, factual = data.draw(st.sampled_from(scm.observed)), scm.sample(100, seed)
    forced = scm.do(**{name: factual[name][0]}).sample(100, seed)
    agrees = factual[name] == factual[name][0]
    assert forced.filter(agrees).rows() == factual.filter(agrees).rows()


@given(MODELS, SEEDS, st.data())
def test_an_intervention_takes_effect_and_reaches_only_descendants(scm, seed, data):
    name = data.draw(st.sampled_from(scm.observed))
    value = data.draw(st.sampled_from(scm.network.values[name].tolist()))
    factual, forced = scm.sample(100, seed), scm.do(**{name: value}).sample(100, seed)
    assert set(forced[name]) == {value}
    for other in set(scm.observed) - scm.graph.descendants(name):
        assert forced[other].to_list() == factual[other].to_list()


@given(finite_equations(), SEEDS)
def test_the_order_of_equations_does_not_matter(equations, seed):
    backwards = SCM(equations=dict(reversed(equations.items()))).sample(50, seed)
    assert backwards.to_dict(as_series=False) == SCM(equations=equations).sample(50, seed).to_dict(as_series=False)


def test_shared_noise_and_hidden_causes_are_bidirected_edges():
    scm = SCM(
        noise={"U": "bernoulli(0.5)", "own": "bernoulli(0.5)"},
        equations={"H": "own", "A": "U", "B": "U ^ H", "C": "H", "M": "A", "D": "M"},
        hidden=["H", "M"],
    )
    assert scm.graph.directed == {("A", "D")}
    assert scm.graph.bidirected == {frozenset("AB"), frozenset("BC")}
    assert scm.sample(1, 0).columns == ["A", "B", "C", "D"]


def test_labels_are_drawn_compared_and_used_as_indices_in_their_listed_order():
    scm = SCM(
        values={"dose": ["low", "mid", "high"], "mg": [-1, 0, 5]},
        equations={
            "dose": "categorical([0, 0, 1])",
            "mg": "categorical([1, 0, 0])",
            "price": "[10, 20, 30][dose]",
            "strong": "dose > 'mid'",
            "verdict": "'ok' if dose == 'low' else 'risky'",
        },
    )
    assert scm.sample(1, 0).row(0) == ("high", -1, 30, 1, "risky")
    assert scm.do(dose="low", mg=5).sample(1, 0).row(0) == ("low", 5, 10, 0, "ok")


def test_python_equations_take_parents_and_constants_by_name():
    scm = SCM(
        constants={"gain": 3},
        noise={"U": "uniform(0, 1, shape=[2, 2])"},
        equations={"A": lambda U: U.sum(axis=(1, 2)) > 2, "B": lambda A, gain: gain * A},
    )
    rows = scm.sample(100, 0, hidden=True)
    assert rows["B"].to_list() == (3 * (rows["U"].to_numpy().sum(axis=(1, 2)) > 2)).tolist()


@pytest.mark.parametrize("function", [lambda A: np.random.default_rng().random(len(A)), lambda A: A - A.mean()])
def test_a_function_with_its_own_randomness_or_across_rows_is_refused(function):
    with pytest.raises(WouldaError, match="different results for the same parents"):
        SCM(equations={"A": "bernoulli(0.5)", "B": function})


def test_a_model_cannot_be_changed_but_can_be_copied():
    table = [0.1, 0.9]
    scm = SCM(constants={"p": table}, equations={"X": "bernoulli(p[1])"})
    table[1] = 0.0
    with pytest.raises(TypeError):
        scm.equations["X"] = "0"
    with pytest.raises(AttributeError):
        scm.name = "other"
    for twin in (copy.deepcopy(scm), pickle.loads(pickle.dumps(scm))):
        assert twin.sample(50, 0).equals(scm.sample(50, 0))
        assert twin.constants["p"] == [0.1, 0.9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"equations": {"A": "B", "B": "C", "C": "A"}}, "cycle: . -> . -> . -> ."),
        ({"equations": {"A": "1"}, "noise": {"A": "1"}}, "under both"),
        ({"equations": {"A": "1"}, "noise": {"U": "A"}}, "noise is independent"),
        ({"equations": {"Alpha": "1"}, "hidden": ["Alpah"]}, "Did you mean 'Alpha'"),
        ({"equations": {"A": "p"}, "constants": {"p": float("nan")}}, "In the constant p"),
        ({"equations": {"A": "3"}, "values": {"A": [0, 1]}}, "3 is not among the values 0, 1"),
        ({"equations": {"A": "0", "B": "A == 'hgih'"}, "values": {"A": ["low", "high"]}}, "Did you mean 'high'"),
        ({"equations": {"A": "'b'"}, "values": {"A": ["a", "c"]}}, "'b' is not among the values"),
        ({"equations": {"A": "prev(A)"}}, r"under \[initial\]"),
        ({"equations": {}}, "at least one equation"),
    ],
)
def test_a_bad_model_is_refused(arguments, message):
    with pytest.raises(WouldaError, match=message):
        SCM(**arguments)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"X": 7}, "7 is not a value of X"),
        ({"X": float("nan")}, "nan is not a value of X"),
        ({"Y": float("nan")}, "finite numbers"),
        ({"dose": "hgih"}, "Did you mean 'high'"),
        ({"doze": "low"}, "Did you mean 'dose'"),
        ({"X": "Y > 0"}, "cycle"),
    ],
)
def test_a_bad_intervention_is_refused(setting, message):
    scm = SCM(values={"dose": ["low", "high"]}, equations={"X": "bernoulli(0.5)", "dose": "X", "Y": "normal(X, 1)"})
    with pytest.raises(WouldaError, match=message):
        scm.do(**setting)


def test_a_draw_from_a_large_table_chooses_among_listed_values():
    scm = SCM(
        constants={"p": np.full((300, 300, 2), [0.25, 0.75])},
        values={"Y": ["no", "yes"]},
        equations={"A": "299 * bernoulli(0.5)", "Y": "categorical(p[A][A])"},
    )
    assert scm.query("P(Y=yes)").value == 0.75
