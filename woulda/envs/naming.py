"""Between a problem's numbered arms and observations, and the names and values in which logs and policies have them."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from itertools import pairwise

import numpy as np
import polars as pl

from woulda._base import cells, columns, dtypes
from woulda._base.arrays import Array
from woulda.envs.arms import Arms, action_values, do_text
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language import labels
from woulda.scm_core.language.expression import COMPARISONS, Expr, constant, current


def next_column(name: str) -> str:
    """The column that holds what a context column showed after the step."""
    return f"next_{name}"


def column_for(variable: str, names: Collection[str], variables: Container[str] = ()) -> str | None:
    """The name that stands for a variable: in any letter case, `prev_V` for `prev(V)`, and V for `missing(V)`.

    One that is spelled as another of the `variables` stands for that alone.

    >>> column_for("prev(S)", ["x", "Prev_S"]), column_for("X", ["x"]), column_for("X", ["x"], variables=["x"])
    ('Prev_S', 'x', None)
    """
    found = columns.of_variable(names, variable, variables)
    if found is None and current(variable) != variable:
        return columns.find(names, f"prev_{current(variable)}")
    if found is None and variable.startswith("missing("):
        return column_for(variable.removeprefix("missing(")[:-1], names, variables)
    return found


def arm_values(arms: Arms) -> pl.Series:
    """What a log calls each finite arm: the action's value, or where arms set any subset, `do(X=1, Z=0)`."""
    return pl.Series(action_values(arms, np.arange(len(arms))))


def range_labels(edges: Array) -> list[str]:
    """What the ranges between some edges are called."""
    digits = next(d for d in range(4, 18) if len({f"{edge:.{d}g}" for edge in edges}) == len(set(edges)))
    shown = [f"{float(f'{edge:.{digits}g}'):.15g}" for edge in edges]
    return [f"[{low}, {high}{']' if high == shown[-1] else ')'}" for low, high in pairwise(shown)]


def written(arms: Arms, actions: Array) -> pl.Series:
    """The simulator's actions, as a log holds them."""
    if len(arms):
        return arm_values(arms).gather(actions)
    return pl.Series(action_values(arms, actions))


def numbered(arms: Arms, logged: pl.Series, encoded: tuple[pl.Series, Array] | None = None) -> Array:
    """A log's actions, as the simulator takes them. `encoded` has their values and codes, if those are at hand."""
    if not len(arms) and arms.optional and logged.dtype == pl.String and not logged.has_nulls():
        return amounts(arms, [(1.0, logged.to_numpy())], len(logged))
    if not len(arms):
        return np.asarray(logged.to_numpy(), dtype=float).reshape(len(logged), -1)
    distinct, codes = encoded or columns.encode(logged)
    place = matches(distinct, arm_values(arms))[codes]
    columns.refuse_cells(logged, pl.Series(place < 0), f"The model's actions are {listing(arm_values(arms))}.")
    return np.asarray(place, dtype=np.int32)


def matches(wanted: pl.Series, listed: pl.Series) -> Array:
    """Where each wanted value stands among the listed ones, or -1. The text "2", 2 and 2.0 are the same value.

    So are "10%" and 0.1.

    >>> matches(pl.Series(["2", "2.50", "x"]), pl.Series([2.0, 2.5])).tolist()
    [0, 1, -1]
    """
    by_text = labels.positions(_as_text(listed), _as_text(wanted))
    if (by_text >= 0).all():
        return by_text
    numbers = _as_numbers(listed)
    numeric = np.flatnonzero(np.isfinite(numbers))
    if not len(numeric):
        return by_text
    by_number = labels.positions(numbers[numeric], _as_numbers(wanted))
    return np.where((by_text < 0) & (by_number >= 0), numeric[by_number], by_text)


def tabulate(
    outcomes: Iterable[tuple[Array | float, Array]],
    rows: int,
    actions: pl.Series,
    recode: Callable[[pl.Series], pl.Series],
) -> tuple[Array, list[object]]:
    """The probability of each of `actions` in each row, and any other actions that a policy's outcomes hold.

    `recode` turns the policy's values into those of `actions`.
    """
    table = np.zeros((rows, len(actions)))
    others: dict[object, None] = {}
    for probability, chosen in outcomes:
        distinct, codes = columns.encode(pl.Series(chosen if chosen.dtype.kind != "O" else chosen.tolist()))
        place = matches(recode(distinct), actions)[codes]
        if len(place) == 1 and place[0] >= 0:
            table[:, place[0]] += probability
            continue
        table[np.arange(rows), np.maximum(place, 0)] += np.where(place >= 0, probability, 0)
        strays = np.broadcast_to(codes, rows)[np.broadcast_to((place < 0) & (probability > 0), rows)]
        others |= dict.fromkeys(distinct.gather(np.unique(strays)))
    return table, list(others)


def arm_probabilities(arms: Arms, outcomes: Iterable[tuple[Array | float, Array]], rows: int) -> Array:
    """`tabulate` for finite arms. As in a model's equations, a whole number picks among labels by position.

    The name of a range stands for the arm in it.
    """
    actions = arm_values(arms)
    ranges: dict[str, str] = {}
    if arms.edges is not None:
        names = pl.Series(range_labels(arms.edges)).gather(np.searchsorted(arms.edges[1:-1], actions, "right"))
        ranges = dict(zip(names, actions.cast(pl.String), strict=True))

    def as_actions(chosen: pl.Series) -> pl.Series:
        if ranges and chosen.dtype == pl.String:
            return chosen.replace(ranges)
        if arms.soft and chosen.dtype == pl.String:
            others = chosen.filter(chosen.str.starts_with("do(") & ~chosen.is_in(actions.implode()))
            return chosen.replace({text: do_text(arms, arms.index(**_settings(arms, text))) for text in others})
        if actions.dtype != pl.String or not chosen.dtype.is_integer():
            return chosen
        return chosen.replace_strict(range(len(actions)), actions, default=chosen.cast(pl.String))

    table, others = tabulate(outcomes, rows, actions, as_actions)
    if others:
        remedy = suggest(others[0], actions)
        if ranges and isinstance(others[0], str):
            remedy = f"The model's ranges are {listing(ranges)}. Fit it with the policy's bins."
        raise WouldaError(f"The policy takes the action {others[0]!r}, which is none. {remedy}")
    return table


def amounts(arms: Arms, outcomes: Iterable[tuple[Array | float, Array]], rows: int) -> Array:
    """The vector of each row, which must be the only outcome. Where targets are optional, one is `do(X=1, V=#1)`."""
    (_, chosen), *more = outcomes
    if arms.optional:
        if more:
            raise WouldaError("These arms have no numbers, so the policy must be `uniform` or have no draws.")
        texts, places = np.unique(chosen, return_inverse=True)
        return np.array([arms.vector(**_settings(arms, str(text))) for text in texts])[np.broadcast_to(places, rows)]
    numbers = pl.Series(chosen).cast(pl.Float64, strict=False)
    if more or numbers.has_nulls():
        raise WouldaError("The action is continuous, so the policy must be `uniform` or give a number, with no draws.")
    return np.broadcast_to(numbers.to_numpy(), rows)[:, None]


def _settings(arms: Arms, text: str) -> dict[str, object]:
    """What `do(X=1, V=#1)` sets. A mechanism may be written out, with commas within its brackets."""
    inner = text.strip().removeprefix("do(").removesuffix(")").strip()
    parts: list[str] = []
    for part in inner.split(",") if inner else ():
        is_open = parts and len(re.findall(r"[(\[]", parts[-1])) > len(re.findall(r"[)\]]", parts[-1]))
        parts.append(f"{parts.pop()},{part}" if is_open else part)
    pairs = [each.split("=", 1) for each in parts]
    if not text.strip().startswith("do(") or any(len(pair) < 2 for pair in pairs):
        raise WouldaError(f"{text!r:.60} is not an action. Write one as do({arms.targets[0]}=VALUE, ...), or do().")
    settings: dict[str, object] = {}
    for name, value in ((name.strip(), value.strip()) for name, value in pairs):
        if name in settings:
            raise WouldaError(f"{text!r:.60} sets {name} twice. Give it one value.")
        place = matches(pl.Series([value]), pl.Series(arms.values[name]))[0] if name in arms.values else -1
        settings[name] = arms.values[name][place] if place >= 0 else value
    return settings


def in_column_terms(expr: Expr, types: Mapping[str, pl.DataType]) -> Expr:
    """A policy's expression in which ordered labels compare by their order, and a date or an amount is its number.

    `types` has the type of each name that stands for a column.
    """
    orders = {name: np.array(dtype.categories.to_list()) for name, dtype in types.items() if isinstance(dtype, pl.Enum)}

    def compared(side: Expr, other: Expr, op: str) -> Expr:
        if other.op != "name" or other.value not in types:
            return side
        name = other.value
        if op not in ("==", "!=") and types[name] in (pl.String, pl.Categorical):
            raise WouldaError(
                f"{op} needs an order, which the labels of {name} do not have. Compare them with ==, or make the "
                "column an ordered pandas category or a polars Enum."
            )
        if side.op != "constant" or side.value.size != 1:
            return side
        return constant(_as_cell(side.value.item(), name, types[name]))

    def rewritten(part: Expr) -> Expr:
        if part.op in COMPARISONS:
            left, right = part.args
            part = part.over(compared(left, right, part.op), compared(right, left, part.op))
        return labels.order_labels(part, orders)

    return expr.rewrite(rewritten)


def _as_cell(value: str | float, name: str, dtype: pl.DataType) -> str | float:
    """What a policy compares a column with, as an expression reads that column's cells."""
    written = pl.Series([value])
    if isinstance(dtype, pl.Enum):
        place = matches(written, dtype.categories)[0]
        if place < 0:
            raise WouldaError(f"{value!r:.60} is not a value of {name}. {suggest(value, dtype.categories)}")
        return str(dtype.categories[int(place)])
    read, written_as = cells.interpreted(written)
    if dtype in (pl.Date, pl.Datetime) and read.dtype not in (pl.Date, pl.Datetime):
        raise WouldaError(f"{name} holds dates, unlike {value!r:.60}. Write a date in quotes, such as '2026-01-31'.")
    if dtype == pl.Time and read.dtype != pl.Time:
        raise WouldaError(f"{name} holds times, unlike {value!r:.60}. Write a time in quotes, such as '09:30:00'.")
    if dtype == pl.Duration and read.dtype == pl.String:
        raise WouldaError(f"{name} holds times, unlike {value!r:.60}. Write one as '09:30:00', or as a number of days.")
    if dtype.is_temporal() or dtype == dtypes.NUMBERED or (dtype.is_numeric() and written_as):
        number = float(_as_numbers(read)[0])
        return number if np.isfinite(number) else value
    return value


def _as_text(values: pl.Series) -> Array:
    return np.array(values.cast(pl.String).to_list(), dtype=str)


def _as_numbers(values: pl.Series) -> Array:
    numbers = cells.numbers_among(values) if values.dtype == pl.String else dtypes.numeric(values)
    return np.asarray(numbers.cast(pl.Float64, strict=False).to_numpy())
