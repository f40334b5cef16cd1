"""Exact evidence on values that pass through bounds, conditions and other many-to-one maps."""

import math

import numpy as np
import pytest
from random_pieces import NOISE, TARGET, draw_noise, random_piece
from scipy import integrate, stats

from woulda import SCM, WouldaError

density, below = stats.norm.pdf, stats.norm.cdf


def by_rejection(values, seen, kept):
    """The rows that have the value `seen`. If it is no atom, the nearest rows that are not at an atom either."""
    gaps = np.abs(values - seen)
    if (gaps < 1e-11).sum() > 3:
        return np.flatnonzero(gaps < 1e-11)
    common, counts = np.unique(values[:20_000].round(11), return_counts=True)
    gaps[np.isin(values.round(11), common[counts > 1])] = np.inf
    return np.flatnonzero(gaps <= np.partition(gaps, kept)[kept])


def query_error(seed, rows=200_000, kept=500, samples=5000):
    """How many standard errors a random query is from rejection, or None if it is refused.

    Y is observed, at a value that the model gave. In half of the models so is Z, which has noise of its own.
    """
    rng = np.random.default_rng(seed)
    first, second = random_piece(rng, rng.integers(1, 4)), random_piece(rng, 1)
    noise, is_pair = draw_noise(rng, rows), rng.random() < 0.5
    values = first.of(noise)
    near = by_rejection(values, values[0], kept)
    noise = {name: each[near] for name, each in noise.items()}
    means, targets = second.of(noise), TARGET.of(noise)
    weights = density(means, means[0], 2) if is_pair else np.ones(len(near))
    expected = np.average(targets, weights=weights)
    spread = np.linalg.norm(weights * (targets - expected)) / weights.sum()
    scm = SCM(noise=NOISE, equations={"Y": first.text, "Z": f"normal({second.text}, 2)"})
    evidence = f"Y={values[0]}, Z={means[0]}" if is_pair else f"Y={values[0]}"
    try:
        answer = scm.query(f"E[{TARGET.text} | {evidence}]", samples=samples, seed=seed)
    except WouldaError as error:
        assert "cannot be solved" in str(error) or "too few to trust" in str(error)
        return None
    return (answer.value - expected) / math.hypot(answer.stderr, spread)


def test_random_expressions_agree_with_narrow_band_rejection():
    errors = np.array([error for seed in range(100) if (error := query_error(seed)) is not None])
    assert len(errors) > 80
    assert np.abs(errors).max() < 4.5
    assert 0.8 < errors.std() < 1.25


def model(equations):
    noise = {"U": "normal(0, 1)", "V": "normal(0, 1)", "W": "uniform(0, 1)", "C": "bernoulli(0.5)"}
    equations = equations if isinstance(equations, dict) else {"Y": equations}
    return SCM(noise=noise, equations=equations)


def share(part, rest):
    return part / (part + rest)


def area(function, low, high):
    return integrate.quad(function, low, high)[0]


AT_THE_FLOOR = share(density(1, 0, 2) / 2, area(lambda u: density(u) * density(1 - u, 0, 2), 0, 9))
BOTH_ABOVE = area(lambda u: density(u) * density(1 - u), 0, 1)
HALF_NORMAL = math.sqrt(2 / math.pi)
KNOWN = [
    ("2 * V + max(U, 0)", "P(U < 0 | Y=1)", AT_THE_FLOOR),
    (lambda V, U: 2 * V + np.maximum(U, 0), "P(U < 0 | Y=1)", AT_THE_FLOOR),
    ("min(U, V)", "E[U | Y=0]", HALF_NORMAL / 2),
    ("max(U, 0) + max(V, 0)", "P(U < 0 | Y=1)", density(1) / 2 / (density(1) + BOTH_ABOVE)),
    ("abs(U - 1)", "P(U > 1 | Y=1)", share(density(2), density(0))),
    ("(U + 1)**2", "P(U > 0 | Y=4)", share(density(1), density(3))),
    ("U + U**2", "P(U > 0 | Y=2)", share(density(1), density(2))),
    ("U**2 + V**2", "E[U**2 | Y=3]", 1.5),
    ("U if U > 0 else -U / 2", "P(U > 0 | Y=1)", share(density(1), 2 * density(2))),
    ("U - min(U, V)", "E[V | Y=1]", -0.5),
    ("U - min(U, V)", "E[V | Y=0]", 1 / math.sqrt(math.pi)),
    ("U % 3", "P(U > 0 | Y=1)", share(density(1) + density(4), density(2) + density(5))),
    ("C * U + (1 - C) * 2 * V", "P(C=1 | Y=0)", 2 / 3),
    ("U * (1 + W)", "E[W | Y=0]", 1 / math.log(2) - 1),
    ({"A": "min(U, V)", "Y": "U < V"}, "E[V | A=0, Y=1]", HALF_NORMAL),
    ({"A": "min(U, V)", "Y": "max(V - U, 0)"}, "E[U | A=0, Y=0]", HALF_NORMAL),
    ({"A": "2 * U", "Y": "max(U, V)"}, "E[V | A=2, Y=1]", -density(1) / below(1)),
    ({"A": "bernoulli(sigmoid(U))", "Y": "max(A, bernoulli(0.3))"}, "P(A=1 | Y=1)", 10 / 13),
]


@pytest.mark.parametrize(("equations", "text", "expected"), KNOWN)
def test_known_posteriors(equations, text, expected):
    answer = model(equations).query(text, samples=30_000)
    assert 0 < answer.stderr < 0.02
    assert answer.value == pytest.approx(expected, abs=4 * answer.stderr)


def test_intervals_from_several_roots_cover_95_times_in_100():
    covered = []
    for equations, text, expected in (KNOWN[2], KNOWN[3], KNOWN[7], KNOWN[9]):
        scm = model(equations)
        answers = [scm.query(text, samples=1000, seed=seed) for seed in range(100)]
        covered += [abs(answer.value - expected) < 1.96 * answer.stderr for answer in answers]
    assert 0.92 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("rare", "equation"),
    [
        ("bernoulli(0.0005)", "0 if rare else U"),
        ("bernoulli(0.0005)", "normal(0, 1 - rare)"),
        ("categorical([0.5, 0.0005, 0.4995])", "[U, 0, V][rare]"),
    ],
)
def test_a_rare_value_with_a_probability_outweighs_any_density(rare, equation):
    assert model({"rare": rare, "Y": equation}).query("P(rare=1 | Y=0)", samples=200).value == pytest.approx(1)


@pytest.mark.parametrize(("evidence", "expected"), [("gain=2, loss=0", 2), ("gain=0, loss=1", -1)])
def test_of_two_readings_of_one_draw_the_one_off_its_bound_fixes_it(evidence, expected):
    answer = model({"gain": "max(U, 0)", "loss": "max(-U, 0)"}).query(f"E[U | {evidence}]")
    assert (answer.value, answer.stderr) == (expected, 0)


def squared(U):
    return U**2


squared.abduct = lambda value: np.sqrt(value)


@pytest.mark.parametrize(
    ("equations", "evidence", "cause"),
    [
        (lambda U, V: np.minimum(U, V), "Y=1", "cannot be inverted"),
        (lambda U: np.abs(U), "Y=1", "cannot be inverted"),
        (squared, "Y=1", "cannot be inverted"),
        ("max(U, max(normal(0, 1, shape=[3])))", "Y=1", "cannot be inverted"),
        ("U**2 if C else V", "Y=0", "density at that value is infinite"),
        ({"A": "min(U, V)", "Y": "max(V - U, 0)"}, "A=0, Y=1", "other observed values need too"),
    ],
)
def test_evidence_whose_density_would_be_missed_is_refused_by_its_cause(equations, evidence, cause):
    with pytest.raises(WouldaError, match=cause):
        model(equations).query(f"E[U | {evidence}]", samples=1000)
