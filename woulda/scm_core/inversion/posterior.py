"""The noise behind a discrete draw's outcome, and when a value counts as the one observed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.language.evaluator import Evaluator, Live, cut_points
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import Noise


def outcome_probabilities(draw: Expr, evaluator: Evaluator) -> Array:
    """The probability of each outcome of a discrete draw, along the last axis."""
    p = evaluator.parameters(draw)
    return np.stack([1 - p, p], axis=-1) if draw.op == "bernoulli" else p


def prior_noise(noise: Noise, kind: str, site: str, outcomes: int) -> Array:
    """The standard noise that a discrete draw reads."""
    return noise(site, "gumbel", (outcomes,)) if kind == "gumbel_max" else noise(site, "uniform", ())


def intervals(kind: str, probabilities: Array) -> tuple[Array, Array]:
    """Where each outcome's share of a uniform draw starts and ends. Outcomes run along the last axis.

    >>> [ends.tolist() for ends in intervals("bernoulli", np.array([0.75, 0.25]))]
    [[0.25, 0.0], [1.0, 0.25]]
    """
    cuts = probabilities[..., 1:] if kind == "bernoulli" else cut_points(probabilities)
    zero = np.zeros((*cuts.shape[:-1], 1))
    low = np.concatenate([zero, cuts], axis=-1)
    high = np.concatenate([cuts, zero + 1], axis=-1)
    return (low[..., ::-1], high[..., ::-1]) if kind == "bernoulli" else (low, high)


def reachable(probabilities: Array) -> Array:
    """The outcomes of a `categorical` draw that some uniform draw gives, which those far up a tail are not."""
    low, high = intervals("categorical", probabilities)
    return low < high


def noise_given(kind: str, probabilities: Array, outcome: Array, prior: Array) -> Array:
    """Turn a discrete draw's `prior` noise into noise from its posterior, given `outcome[row]`.

    `probabilities[row]` lists every outcome's, both of a `bernoulli` too. Gumbel noise is drawn from the top down:
    Oberst and Sontag (2019), "Counterfactual Off-Policy Evaluation with Gumbel-Max Structural Causal Models".

    >>> noise_given("categorical", np.array([[0.5, 0.5]]), np.array([1]), np.array([0.5])).tolist()
    [0.75]
    """
    rows = np.arange(len(outcome))
    if kind != "gumbel_max":
        low, high = (ends[rows, outcome] for ends in intervals(kind, probabilities))
        return np.asarray(np.minimum(low + (high - low) * prior, np.nextafter(high, 0)))
    arrivals = np.exp(-prior)  # A Gumbel draw is the logarithm of a waiting time. All others wait for the first.
    first = arrivals[rows, outcome]
    arrivals[rows, outcome] = 0
    with np.errstate(divide="ignore"):
        return np.asarray(-np.log(arrivals + probabilities * first[:, None]))


def rounding(unit: float) -> list[tuple[float, float]]:
    """Fractions that vary by about `unit` are equal if they are within each of these absolute plus relative errors.

    The second keeps those of a large level apart, such as timestamps.
    """
    return [(1e-12 * unit, 1e-9), (1e-7 * unit, 5e-15)]


def matches(found: Array, observed: Any, unit: float = 1.0) -> Array:
    """Where values equal an observed one. Fractions may be off by `rounding`."""
    if "f" in (found.dtype.kind, np.asarray(observed).dtype.kind) and not is_text(found):
        size = np.abs(observed)
        near, level = (absolute + relative * size for absolute, relative in rounding(unit))
        return np.asarray(np.abs(found - observed) <= np.minimum(near, level))
    return np.asarray(found == observed)


class Tie(NamedTuple):
    """An observed value that noise was solved for, or NaN in the rows where it was not."""

    seen: Array
    unit: float


class TiedEvaluator(Evaluator):
    """Takes the rounding of solved noise out of each part that repeats an observed value, so that the two tie."""

    def __init__(
        self, values: Mapping[str, Array], rows: int, noise: Noise | None, ties: Sequence[Tie], lenient: bool = True
    ) -> None:
        super().__init__(values, rows, noise, lenient)
        self.ties = ties

    def evaluate(self, expr: Expr, live: Live) -> Array:
        value = super().evaluate(expr, live)
        if self.ties and expr.args and value.dtype.kind == "f" and value.ndim == 1:
            for seen, unit in self.ties:
                value = np.where(matches(value, seen, unit), seen, value)
        return value
