"""What a model keeps of its fit to data: the rows, each form's held-out score, and how uncertain its constants are."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.files import Schema
from woulda.errors import WouldaError, printable

REFITS = 20  # models that the data could as well have given. Their spread is known to about a sixth.


class Form(Schema):
    """The form that was `chosen` for an equation or a part of one, and the held-out `scores` of all that were tried.

    A score is the share of a constant's loss that the form removes.
    """

    chosen: str
    scores: dict[str, float] = {}

    def __str__(self) -> str:
        if self.chosen not in self.scores:
            return self.chosen
        others = ", ".join(f"{form} {score:z.3f}" for form, score in self.scores.items() if form != self.chosen)
        return f"{self.chosen} {self.scores[self.chosen]:z.3f}" + (f" (against {others})" if others else "")


class Fitted(Schema):
    """The `[fitted]` table of a model file. Printing it gives each equation's form and scores.

    Attributes:
        rows: How many rows the model was fitted to.
        forms: The form of each equation.
        counts: For each constant that is a table of probabilities, the rows behind each of its distributions.
        errors: For each constant of independent numbers, their standard errors.
        deviations: For each other constant, some draws of its sampling error.

    >>> print(Fitted(rows=1000, forms={"y": Form(chosen="curves", scores={"linear": 0.01, "curves": 0.4})}))
    Fitted to 1,000 rows. A score is the share of the held-out loss that a form removes.
    y: curves 0.400 (against linear 0.010)
    """

    rows: Annotated[int, Field(ge=1)]
    forms: dict[str, Form] = {}
    counts: dict[str, Any] = {}
    errors: dict[str, Any] = {}
    deviations: dict[str, Any] = {}

    def __str__(self) -> str:
        head = f"Fitted to {self.rows:,} rows. A score is the share of the held-out loss that a form removes."
        return "\n".join([head, *(printable(f"{name}: {form}") for name, form in self.forms.items())])

    def __repr__(self) -> str:
        return f"<Fitted to {self.rows:,} rows>"

    def without(self, constants: Mapping[str, object]) -> "Fitted":
        """The same, but for some constants that a user has set, which are no longer uncertain."""
        tables = {"counts": self.counts, "errors": self.errors, "deviations": self.deviations}
        return self.model_copy(
            update={
                key: {name: value for name, value in table.items() if name not in constants}
                for key, table in tables.items()
            }
        )


def redrawn(fitted: Fitted, constants: Mapping[str, object], refit: int) -> dict[str, object]:
    """The constants as another sample of as many rows might have given them. Each `refit` has a draw of its own."""
    rng = np.random.default_rng(refit)
    drawn = dict(constants)
    name = ""
    try:
        for name, counts in fitted.counts.items():
            table = _numbers(constants[name])
            weights = rng.gamma(table * _numbers(counts)[..., None] + 1 / table.shape[-1])  # Perks's Dirichlet prior
            drawn[name] = weights / weights.sum(axis=-1, keepdims=True)
        for name, errors in fitted.errors.items():
            drawn[name] = rng.normal(_numbers(constants[name]), _numbers(errors))
        for name, deviations in fitted.deviations.items():
            drawn[name] = _numbers(constants[name]) + _numbers(deviations[refit % len(deviations)])
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        raise WouldaError(
            f"The entry {name!r} under [fitted] matches no constant of that name and shape. Remove it, or fit again."
        ) from None
    return drawn


def spread(values: Sequence[float]) -> float:
    """The standard error that a fit leaves in a value, from that value in each refitted model."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else float("nan")


def _numbers(table: object) -> Array:
    return np.asarray(table, dtype=float)
