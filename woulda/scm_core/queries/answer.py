"""What a query returns."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from woulda._base.arrays import Array
from woulda.errors import WouldaError


@dataclass(frozen=True)
class Answer:
    """What `SCM.query` returns. `float(answer)` is its value, where that is one number.

    Args:
        value: A probability, mean or variance. For a whole distribution, it is a dict from each outcome to its
            probability, with tuples for several variables.
        stderr: The standard error, which is 0.0 where the value is exact. That of a distribution is the largest of any
            outcome.
        method: How the value was found.
        fit_error: In a fitted model, the part of `stderr` that comes from fitting it to a sample. Otherwise None.
        bounds: In a neural causal model, the range of a value that its data do not determine, or the widest of any
            outcome. Otherwise None.

    >>> print(Answer(0.25, 0.0, "variable elimination"))
    0.25 (exact, by variable elimination)
    """

    value: float | dict[object, float]
    stderr: float
    method: str
    fit_error: float | None = None
    bounds: tuple[float, float] | None = None

    def __float__(self) -> float:
        if isinstance(self.value, dict):
            raise WouldaError("This answer is a whole distribution. Pick one outcome from its .value.")
        return float(self.value)

    def __str__(self) -> str:
        is_exact = not self.stderr and self.fit_error is None
        how = f"exact, by {self.method}" if is_exact else f"standard error {self.stderr:.2g}, by {self.method}"
        if not isinstance(self.value, dict):
            return f"{self.value:.6g} ({how})"
        width = max(len(outcome_text(outcome)) for outcome in self.value)
        rows = (f"{outcome_text(outcome):<{width}}  {probability:.6g}" for outcome, probability in self.value.items())
        return "\n".join([*rows, f"({how})"])


def outcome_text(outcome: object) -> str:
    """One key of a distribution, as it is printed."""
    return ", ".join(map(str, outcome)) if isinstance(outcome, tuple) else str(outcome)


def distribution(values: Sequence[Sequence[object]], probabilities: Array) -> float | dict[object, float]:
    """A table with one axis for each list of values, as the value of an answer."""
    if not values:
        return tidy(float(probabilities))
    outcomes: Iterable[object] = values[0] if len(values) == 1 else itertools.product(*values)
    return dict(zip(outcomes, map(tidy, probabilities.ravel().tolist()), strict=True))


def tidy(value: float) -> float:
    """A result without the last digit's rounding error, so that 0.15 is not 0.15000000000000002."""
    return float(f"{value:.15g}")


def moment(kind: str, values: Array, probabilities: Array) -> float:
    """The mean ("E") or variance ("Var") of a finite distribution."""
    mean = float(probabilities @ values)
    return mean if kind == "E" else float(probabilities @ (values - mean) ** 2)


def impossible() -> WouldaError:
    """The error for evidence that the model rules out."""
    return WouldaError(
        "The evidence has probability zero in this model, so nothing follows from it. Check its values, or use "
        "do(...) to force a value that would not occur by itself."
    )
