"""What a model keeps of its fit to data: the rows, each form's held-out score, and how uncertain its constants are."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from woulda._base.arrays import Array
from woulda._base.files import Schema
from woulda.errors import WouldaError, printable
from woulda.scm_core.language.parser import quoted

REFITS = 20  # models that the data could as well have given. Their spread is known to about a sixth.
_TOLERATED = 0.05  # the share of cases that may lie beyond the rows, with no warning
_EPOCH = datetime(1970, 1, 1)
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[+-]?\d+)?")

_logger = logging.getLogger("woulda")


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


class Mark(Schema):
    """A cell was missing where this `variable` has this `value`."""

    variable: str
    value: int | str


class WeightedSum(Schema):
    """A sum that stands in an equation. Its first weight is the intercept, and `refits` has the same for each refit.

    Once the equation is edited, the sum is no longer found in it, and counts as known.
    """

    terms: list[str]
    weights: list[float]
    refits: Annotated[list[str], Field(min_length=1)]

    def __str__(self) -> str:
        return written_sum(self.terms, self.weights)

    def refitted(self, refit: int) -> str:
        """Its expression in one refit."""
        return written_sum(self.terms, [float(weight) for weight in self.refits[refit % len(self.refits)].split()])

    @model_validator(mode="after")
    def _has_a_weight_for_each_term(self) -> Self:
        str(self)
        for refit in range(len(self.refits)):
            self.refitted(refit)
        return self


def written_sum(terms: Sequence[str], weights: Sequence[float]) -> str:
    """An intercept and some weighted terms, as an expression.

    >>> written_sum(["x", "y"], [1.0, -0.5, 2.0])
    '1.0 - 0.5 * x + 2.0 * y'
    """
    if len(weights) != len(terms) + 1:
        raise ValueError("a sum needs an intercept, and a weight for each term")
    pairs = zip(weights[1:], terms, strict=True)
    return repr(weights[0] + 0.0) + "".join(f" {'-' if w < 0 else '+'} {abs(w)!r} * {term}" for w, term in pairs)


class Fitted(Schema):
    """The `[fitted]` table of a model file. Printing it gives each equation's form and scores.

    Attributes:
        rows: How many rows the model was fitted to.
        forms: The form of each equation, or of a part of one.
        unsupported: For some variables, where the rows do not show what setting them does.
        supported: For an action that is an amount, a condition that holds where rows with like causes show it.
        ranges: The least and the greatest value of each continuous variable.
        dates: The variables that count days since 1970.
        times: The times of day and the durations, which are in days.
        bins: For an action that was cut into ranges, their edges.
        missing: For each variable whose column had missing cells, the variable that marks them, and its value there.
        counts: For each constant that is a table of probabilities, the rows behind each of its distributions.
        errors: For each constant of independent numbers, their standard errors.
        sums: The regressions in the equations.
        tables: For each table of a neural causal model, what it is in each refit.
        graph: That of a neural causal model. Its queries are checked against the bounds that this allows.

    >>> print(Fitted(rows=1000, forms={"y": Form(chosen="curves", scores={"linear": 0.01, "curves": 0.4})}))
    Fitted to 1,000 rows. A score is the share of the held-out loss that a form removes.
    y: curves 0.400 (against linear 0.010)
    """

    rows: Annotated[int, Field(ge=1)]
    forms: dict[str, Form] = {}
    unsupported: dict[str, str] = {}
    supported: dict[str, str] = {}
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    dates: list[str] = []
    times: list[str] = []
    bins: dict[str, Annotated[list[float], Field(min_length=2)]] = {}
    missing: dict[str, Mark] = {}
    counts: dict[str, Any] = {}
    errors: dict[str, Any] = {}
    sums: list[WeightedSum] = []
    tables: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    graph: str = ""

    def __str__(self) -> str:
        head = f"Fitted to {self.rows:,} rows."
        if not self.graph:
            head += " A score is the share of the held-out loss that a form removes."
        lines = [*self.unsupported.values(), *(f"{name}: {form}" for name, form in self.forms.items())]
        return "\n".join([head, *map(printable, lines)])

    def __repr__(self) -> str:
        return f"<Fitted to {self.rows:,} rows>"

    def without(self, constants: Mapping[str, object]) -> "Fitted":
        """The same, but for some constants that a user has set, which are no longer uncertain."""
        tables = {"counts": self.counts, "errors": self.errors, "tables": self.tables}
        return self.model_copy(
            update={
                key: {name: value for name, value in table.items() if name not in constants}
                for key, table in tables.items()
            }
        )

    def only_readings(self) -> "Fitted | None":
        """What it takes to read a policy or a query in the terms of the table, if it takes anything."""
        kept = Fitted(rows=self.rows, dates=self.dates, times=self.times, bins=self.bins, missing=self.missing)
        return None if kept == Fitted(rows=self.rows) else kept

    def as_held(self, name: str, value: object) -> object:
        """A value as the variable holds it, which for a date or a time in quotes is its number of days."""
        if name in self.times and isinstance(value, str):
            return days_of_time(name, value)
        if name not in self.dates or not isinstance(value, str):
            return value
        try:
            return (datetime.fromisoformat(value).replace(tzinfo=None) - _EPOCH) / timedelta(days=1)
        except ValueError:
            raise WouldaError(f"{name} holds dates, unlike {value!r:.60}. Write one as '2026-01-31'.") from None

    def as_date(self, name: str, value: object) -> object:
        """The reverse of `as_held` for a date, to the second."""
        if name not in self.dates or not isinstance(value, int | float):
            return value
        return str(_EPOCH + timedelta(seconds=round(value * 86_400))).removesuffix(" 00:00:00")

    def caution(self, settings: Iterable[tuple[str, object]], chance: Callable[[str, object, str], float]) -> None:
        """Warn of the settings whose effects the rows do not show. Each is a variable, and what it is set to.

        `chance(name, to, condition)` is that of a condition under one setting.
        """
        cautions = []
        for name, to in dict.fromkeys(settings):
            cautions.append(self.unsupported.get(name, ""))
            shown = self.supported.get(name)
            if name in self.ranges:
                low, high = self.ranges[name]
                if not _NUMBER.fullmatch(str(to)):
                    shown = shown or f"{low!r} <= {quoted(name)} <= {high!r}"
                elif not low <= (at := float(str(to))) <= high:
                    cautions.append(
                        f"The rows show {name} from {low:.4g} to {high:.4g}. At {at:g} the model extrapolates."
                    )
                    continue
            if shown:
                cautions.append(beyond_rows(f"Setting {name} so", name, 1 - chance(name, to, shown)))
        for text in filter(None, dict.fromkeys(cautions)):
            _logger.warning("%s", printable(text))


def days_of_time(name: str, text: str) -> float:
    """A time of day or a duration in days, read as a table's cell is."""
    import polars as pl

    from woulda._base import cells, dtypes

    read, _ = cells.interpreted(pl.Series([text]))
    if read.dtype not in (pl.Time, pl.Duration):
        raise WouldaError(f"{name} holds times, unlike {text!r:.60}. Write one as '09:30:00', or as a number of days.")
    return float(dtypes.numeric(read).item())


def beyond_rows(subject: str, name: str, share: float) -> str:
    """A warning that `subject` takes a variable beyond the rows in a `share` of the cases, unless that is small."""
    if not share > _TOLERATED:
        return ""
    return (
        f"{subject} takes {name} beyond what like rows show in {share:.0%} of all cases. There the model "
        "extrapolates, and its error does not cover that."
    )


def refitted(fitted: Fitted, tables: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """A model's `tables` as other samples of as many rows might have given them."""
    texts = [(each, str(each)) for each in fitted.sums]
    places = [
        (key, name, each, re.compile(rf"(?<![\w.]){re.escape(text)}(?![\w.])"))
        for key in ("equations", "initial")
        for name, source in tables[key].items()
        for each, text in texts
        if isinstance(source, str) and text in source
    ]
    for refit in range(REFITS):
        changed = {key: dict(tables[key]) for key in ("equations", "initial")}
        for key, name, each, pattern in places:
            changed[key][name] = each.refitted(refit).join(pattern.split(changed[key][name]))
        yield changed | {"constants": _redrawn(fitted, tables["constants"], refit)}


def _redrawn(fitted: Fitted, constants: Mapping[str, object], refit: int) -> dict[str, object]:
    rng = np.random.default_rng(refit)
    drawn = dict(constants)
    name = ""
    try:
        for name, counts in fitted.counts.items():
            table = _numbers(constants[name])
            weights = rng.gamma(table * _numbers(counts)[..., None].clip(1)) + 1e-12  # a Dirichlet draw around it
            drawn[name] = weights / weights.sum(axis=-1, keepdims=True)
        for name, errors in fitted.errors.items():
            drawn[name] = rng.normal(_numbers(constants[name]), _numbers(errors))
        for name, tables in fitted.tables.items():
            drawn[name] = _numbers(tables[refit % len(tables)]).reshape(_numbers(constants[name]).shape)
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
