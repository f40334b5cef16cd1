"""Evidence that only a rare cause explains, and evidence that rounding could blur."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from woulda import SCM, WouldaError

density, above = stats.norm.pdf, stats.norm.sf
RARE = {
    "bernoulli(1e-6)": 1e-6,
    "categorical([0.5, 1e-6, 0.499999]) == 1": 1e-6,
    "gumbel_max([0.5, 1e-6, 0.499999]) == 1": 1e-6,
    "bernoulli(0.01) and bernoulli(0.01) and bernoulli(0.01)": 1e-6,
    "bernoulli(0.001 * bernoulli(0.001))": 1e-6,
    "uniform(0, 1) > 0.999999": 1e-6,
    "normal(0, 1) > 4.75": above(4.75),
}


@pytest.mark.parametrize("cause", RARE)
@pytest.mark.parametrize(("evidence", "odds"), [("Y=6.5", 1), ("Y=6.5, alarm=1", 3)])
def test_a_rare_cause_gets_its_posterior(cause, evidence, odds):
    scm = SCM(equations={"B": cause, "Y": "normal(10 * B, 1)", "alarm": "bernoulli(0.2 + 0.4 * B)"})
    odds *= RARE[cause] * density(3.5) / density(6.5)
    answer = scm.query(f"P(B=1 | {evidence})", samples=30_000)
    assert answer.stderr < 0.02
    assert answer.value == pytest.approx(odds / (1 + odds), abs=4 * answer.stderr)


def test_random_faults_agree_with_enumeration():
    errors = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        probabilities, effects = 10 ** rng.uniform(-5, -0.5, 5), rng.uniform(-8, 8, 5)
        cases = np.array(list(itertools.product([0, 1], repeat=5)))
        seen = cases[rng.integers(32)] @ effects + rng.normal()
        weights = np.where(cases, probabilities, 1 - probabilities).prod(axis=1) * density(seen - cases @ effects)
        equations = {f"B{i}": f"bernoulli({probability})" for i, probability in enumerate(probabilities)}
        equations["mean"] = " + ".join(f"{effect} * B{i}" for i, effect in enumerate(effects))
        scm = SCM(equations=equations | {"Y": "normal(mean, 1)"})
        answer = scm.query(f"P(mean > {seen} | Y={seen})", samples=10_000, seed=seed)
        errors.append((answer.value - np.average(cases @ effects > seen, weights=weights)) / answer.stderr)
    assert np.abs(errors).max() < 4


def test_a_value_that_no_sample_explains_is_refused_unless_every_cause_was_tried():
    scm = SCM(equations={"B": "abs(normal(0, 1) - 1) < 1e-9", "Y": "normal(20 * B, 1)"})
    with pytest.raises(WouldaError, match="Y needs noise of 20 standard deviations"):
        scm.query("P(B=1 | Y=20)")
    assert SCM(equations={"B": "bernoulli(0.5)", "Y": "normal(B, 1)"}).query("E[B | Y=30]").value == pytest.approx(1)


def test_wide_draws_meet_no_fault_that_the_model_does_not():
    scm = SCM(equations={"U": "normal(7, 1)", "root": "sqrt(U)", "Y": "normal(U, 1)"})
    answer = scm.query("E[root**2 | Y=8]")
    assert answer.value == pytest.approx(7.5, abs=4 * answer.stderr)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("P(demand > sales | sales={})", 0.5),
        ("P(demand <= {0} | sales={0})", 0.5),
        ("P(lost > 0 | sales={})", 0.5),
        ("P(1.1 * demand > revenue | revenue={})", 0.5),
        ("P(stock > sales | sales={}, demand > sales)", 0),
        ("P(stock < demand | revenue={}, 1.1 * demand > revenue)", 1),
    ],
)
def test_rounding_breaks_no_tie(text, expected):
    equations = {"sales": "min(demand, stock)", "lost": "demand - sales", "revenue": "1.1 * min(demand, stock)"}
    scm = SCM(noise={"demand": "normal(10, 3)", "stock": "normal(10, 3)"}, equations=equations)
    for seen in np.linspace(1.9, 12.3, 14).round(1):
        answer = scm.query(text.format(seen), samples=4000)
        assert answer.value == pytest.approx(expected, abs=4 * answer.stderr)


@pytest.mark.parametrize(("level", "scale", "gap"), [(1.7e9, 5, 0.2), (1e6, 10, 1e-5), (0, 1e-15, 0.5), (3, 1, 1e-6)])
def test_a_value_near_its_bound_is_not_the_bound(level, scale, gap):
    scm = SCM(equations={"U": "normal(0, 1)", "Y": f"min({level} + {scale} * U, {level})"})
    assert scm.query(f"E[U | Y={level - scale * gap}]").value == pytest.approx(-gap, rel=1e-4)
    at_the_bound = scm.query(f"E[U | Y={level}]", samples=10_000)
    assert at_the_bound.value == pytest.approx(math.sqrt(2 / math.pi), abs=4 * at_the_bound.stderr)


@pytest.mark.parametrize(("level", "scale"), [(1.7e9, 1), (0, 1e-15)])
def test_an_event_tells_a_bound_from_the_values_near_it(level, scale):
    answer = SCM(equations={"U": f"normal({level}, {scale})", "Y": f"min(U, {level})"}).query(f"P(Y={level})")
    assert answer.value == pytest.approx(0.5, abs=4 * answer.stderr)


def test_finite_evidence_of_a_large_level_picks_one_value():
    scm = SCM(equations={"B": "bernoulli(0.5)", "Y": "1.7e9 + B / 2"})
    assert scm.query("P(B=1 | Y=1700000000.5)").value == 1
