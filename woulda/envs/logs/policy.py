"""A policy as users write one. The same text is evaluated on a log, collects a log, and is played by `fixed`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.files import read_text
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language import labels, parser
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, constant, variable

MAX_BRANCHES = 1_000
_FORMS = "A policy is `uniform`, `always:VALUE`, a column, an expression over the context, or a file that holds one."


@dataclass(frozen=True)
class GivenPolicy:
    """Fixed `chances` for each action, an expression, or with neither, the uniform policy.

    `reads` maps each name in the expression to the variable or column that it stands for.

    >>> policy = GivenPolicy.parse("'b' if age > 30 or bernoulli(0.25) else 'a'", ["Age"])
    >>> policy.table({"Age": np.array([20, 40])}, 2, pl.Series(["a", "b"]))[0].tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """

    chances: Mapping[Any, float] | None = None
    expr: Expr | None = None
    reads: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, policy: Any, known: Sequence[str]) -> "GivenPolicy":
        """Read a policy that may look at the `known` names. An expression is parsed, and never run as code."""
        if isinstance(policy, Mapping):
            valid = all(isinstance(chance, int | float) and chance >= 0 for chance in policy.values())
            if not valid or abs(sum(policy.values()) - 1) > SUM_TOLERANCE:
                raise WouldaError(f"The policy's probabilities {policy!r:.80} must be 0 or more and sum to 1.")
            return cls(policy)
        if not callable(policy) and not isinstance(policy, str | PathLike):
            raise WouldaError(f"Cannot use {policy!r:.60} as a policy. {_FORMS}")
        if not callable(policy):
            named = policy == "uniform" or columns.find(known, str(policy))
            is_file = isinstance(policy, PathLike) or (not named and (policy.endswith(".txt") or names_a_file(policy)))
            policy = (read_text(Path(policy)) if is_file else policy).strip()
            if policy == "uniform":
                return cls()
            if policy.startswith("always:"):
                return cls({policy.removeprefix("always:").strip(): 1.0})
        try:
            if callable(policy):
                expr = parser.from_function(policy, {})
            else:
                expr = variable(policy) if columns.find(known, policy) else parser.parse(policy, "policy")
            return cls(None, expr, {name: _resolve(name, known) for name in expr.names})
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error} {_FORMS}") from error

    @property
    def needs(self) -> list[str]:
        """The variables or columns that it looks at."""
        return list(dict.fromkeys(self.reads.values()))

    def table(
        self,
        values: Mapping[str, Array],
        rows: int,
        actions: pl.Series,
        recode: Callable[[pl.Series], pl.Series] = lambda chosen: chosen,
    ) -> tuple[Array, list[Any]]:
        """Its probability for each of `actions` in each row, and any other actions that it takes."""
        if self.expr is None and self.chances is None:
            return np.full((rows, len(actions)), 1 / len(actions)), []
        table, others = np.zeros((rows, len(actions))), dict[Any, None]()
        for chance, chosen in self.choices(values, rows):
            distinct, codes = columns.encode(chosen)
            place = positions(recode(distinct), actions)[codes]
            if len(place) == 1 and place[0] >= 0:
                table[:, place[0]] += chance
                continue
            table[np.arange(rows), np.maximum(place, 0)] += np.where(place >= 0, chance, 0)
            strays = np.broadcast_to(codes, rows)[np.broadcast_to((place < 0) & (chance > 0), rows)]
            others |= dict.fromkeys(distinct.gather(np.unique(strays)))
        return table, list(others)

    def choices(self, values: Mapping[str, Array], rows: int) -> Iterator[tuple[Array | float, pl.Series]]:
        """Each way that its luck can fall: the probability, and the actions taken, for each row or one for all."""
        if self.expr is None:
            yield from ((chance, pl.Series([action])) for action, chance in (self.chances or {}).items())
            return
        evaluator = Evaluator({name: values[source] for name, source in self.reads.items()}, rows)
        try:
            for count, (chance, certain) in enumerate(_branches(self.expr, evaluator)):
                chosen = evaluator.result(certain)
                if chosen.ndim > 1 or count >= MAX_BRANCHES:
                    raise WouldaError(f"it must give one action a row, from at most {MAX_BRANCHES:,} random outcomes.")
                yield chance, pl.Series(chosen)
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error}") from error

    def check_labels(self, values: Mapping[str, Array]) -> None:
        """Refuse a comparison with a label that never occurs, which is nearly always a slip."""
        listed = {name: values[source] for name, source in self.reads.items() if source in values}
        listed = {name: np.unique(found) for name, found in listed.items() if labels.is_text(found)}
        try:
            for part in self.expr.walk() if self.expr else ():
                labels.check_labels(part, listed)
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error}") from error


def is_batched(policy: Any) -> bool:
    """Whether it is the simulator's own kind of policy, a function of (obs, intent, t)."""
    return callable(policy) and list(inspect.signature(policy).parameters) == ["obs", "intent", "t"]


def names_a_file(text: str) -> bool:
    """Whether some text, which may be far too long for a path, is the path of a file."""
    try:
        return Path(text).is_file()
    except OSError:
        return False


def _resolve(name: str, known: Sequence[str]) -> str:
    found = columns.of_variable(known, name) or (name.startswith("prev(") and columns.find(known, f"prev_{name[5:-1]}"))
    if not found:
        raise WouldaError(f"nothing called {name!r} is known before acting. {suggest(name, known)}")
    return found


def _branches(expr: Expr, evaluator: Evaluator) -> Iterator[tuple[Array | float, Expr]]:
    """Every way that the expression's draws can fall: its probability, and the expression with the draws filled in."""
    draws = [part for part in expr.walk() if part.op in DISTRIBUTIONS]
    if not draws:
        yield 1.0, expr
        return
    draw = draws[-1]  # the last holds no other
    if draw.op not in DISCRETE or draw.value.shape or len(draws) > 100:
        raise WouldaError("its draws cannot be listed. Use a few single draws of bernoulli(p) or categorical([...]).")
    chances = evaluator.parameters(draw)
    if chances.ndim != (1 if draw.op == "bernoulli" else 2):
        raise WouldaError(f"{draw.op} gets a table. Index it, so that it makes one draw.")

    def fallen(outcome: int) -> Expr:
        return expr.rewrite(lambda part: constant(outcome) if part.op == draw.op and part.value == draw.value else part)

    for outcome, chance in enumerate((1 - chances, chances) if draw.op == "bernoulli" else chances.T):
        yield from ((chance * later, certain) for later, certain in _branches(fallen(outcome), evaluator))


def positions(wanted: pl.Series, actions: pl.Series) -> Array:
    """Where each wanted action stands among the actions, or -1. The text "2", 2 and 2.0 are the same action.

    >>> positions(pl.Series(["2", "2.50", "x"]), pl.Series([2.0, 2.5])).tolist()
    [0, 1, -1]
    """
    by_text = labels.positions(*(np.array(side.cast(pl.String).to_list(), dtype=str) for side in (actions, wanted)))
    if (by_text >= 0).all():
        return by_text
    logged, asked = (_as_numbers(side) for side in (actions, wanted))
    numeric = np.flatnonzero(np.isfinite(logged))
    if not len(numeric):
        return by_text
    by_number = labels.positions(logged[numeric], asked)
    return np.where((by_text < 0) & (by_number >= 0), numeric[by_number], by_text)


def _as_numbers(values: pl.Series) -> Array:
    if values.dtype == pl.String:
        values = values.str.to_lowercase().replace({"true": "1", "false": "0"})
    return np.asarray(values.cast(pl.Float64, strict=False).to_numpy())
