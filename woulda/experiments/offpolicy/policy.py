"""The policy to evaluate, as a table of its probability for each logged action in each context."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.envs.logs import columns
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, suggest
from woulda.experiments.offpolicy.decisions import STEP, Decisions, binned
from woulda.files import read_text
from woulda.scm_core.language import labels, parser
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, constant, variable

MAX_BRANCHES = 1_000
_FORMS = "A policy is `uniform`, `always:VALUE`, a column, an expression over the context, or a file that holds one."


@dataclass(frozen=True)
class Target:
    """A policy: fixed `chances` for each action, an expression, or with neither, uniform over the logged actions.

    `reads` maps each name in the expression to the log's column.
    """

    chances: Mapping[Any, float] | None = None
    expr: Expr | None = None
    reads: Mapping[str, str] | None = None

    @classmethod
    def parse(cls, policy: str | PathLike[str] | Mapping[Any, float] | Callable[..., Any], log: Log) -> "Target":
        """Read a policy in any of its forms. An expression is parsed by the model language, and never run as code."""
        if isinstance(policy, Mapping):
            if min(policy.values(), default=-1) < 0 or not abs(sum(policy.values()) - 1) <= SUM_TOLERANCE:
                raise WouldaError(f"The policy's probabilities {policy!r:.80} must be 0 or more and sum to 1.")
            return cls(policy)
        if callable(policy):
            return cls._over(parser.from_function(policy, {}), log)
        if not isinstance(policy, str | PathLike):
            raise WouldaError(f"Cannot use {policy!r:.60} as a policy. {_FORMS}")
        text = str(policy).strip()
        if text != "uniform" and not columns.find(log.table, text) and (isinstance(policy, PathLike) or _is_file(text)):
            text = read_text(Path(text)).strip()
        if text == "uniform":
            return cls()
        if text.startswith("always:"):
            return cls({text.removeprefix("always:").strip(): 1.0})
        try:
            return cls._over(variable(text) if columns.find(log.table, text) else parser.parse(text, "policy"), log)
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error} {_FORMS}") from error

    @classmethod
    def _over(cls, expr: Expr, log: Log) -> "Target":
        reads = {}
        for name in expr.names:
            column = log.intent if name == "intent" and log.intent else columns.find(log.table, name)
            if column is None and name.startswith("prev("):
                column = columns.find(log.table, f"prev_{name[5:-1]}")
            if column is None and not (name == STEP and log.episode):
                raise WouldaError(f"the log has no column {name!r}. {suggest(name, log.table.columns)}")
            if column in (log.action, log.reward, *log.feedback, log.terminated or "") and column not in log.context:
                raise WouldaError(f"{name!r} is known only after acting, so a policy cannot read it.")
            reads[name] = column or STEP
        return cls(None, expr, reads)

    @property
    def columns(self) -> list[str]:
        """The columns that it looks at."""
        return list(dict.fromkeys((self.reads or {}).values()))

    def table(self, data: Decisions, edges: Array | None) -> tuple[Array, list[Any]]:
        """The probabilities (contexts, actions), and the actions that it takes but the log never does."""
        if self.expr is None and self.chances is None:
            return np.full(data.shape, 1 / data.shape[1]), []
        table, unlogged = np.zeros(data.shape), {}
        rows = np.arange(data.shape[0]) * data.shape[1]
        for chance, chosen in self._choices(data):
            values, codes = columns.encode(chosen)
            place = positions(values if edges is None else binned(values, edges), data.actions)[codes]
            chance, place = np.broadcast_to(chance, len(rows)), np.broadcast_to(place, len(rows))
            table.ravel()[rows + np.maximum(place, 0)] += np.where(place >= 0, chance, 0)
            strays = np.broadcast_to(codes, len(rows))[(place < 0) & (chance > 0)]
            unlogged |= dict.fromkeys(values.gather(np.unique(strays)))
        return table, list(unlogged)

    def _choices(self, data: Decisions) -> Iterator[tuple[Array | float, pl.Series]]:
        if self.expr is None:
            yield from ((chance, pl.Series([action])) for action, chance in (self.chances or {}).items())
            return
        values = {name: columns.to_array(data.contexts[column]) for name, column in (self.reads or {}).items()}
        known = {name: np.unique(value) for name, value in values.items() if labels.is_text(value)}
        evaluator = Evaluator(values, data.shape[0])
        try:
            for part in self.expr.walk():
                labels.check_labels(part, known)
            for count, (chance, certain) in enumerate(_branches(self.expr, evaluator)):
                chosen = evaluator.result(certain)
                if chosen.ndim > 1 or count >= MAX_BRANCHES:
                    raise WouldaError(f"it must give one action a row, from at most {MAX_BRANCHES:,} random outcomes.")
                yield chance, pl.Series(chosen)
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error}") from error


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:  # too long to be a path
        return False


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
    for outcome, chance in enumerate((1 - chances, chances) if draw.op == "bernoulli" else chances.T):
        fallen = constant(outcome)
        rest = expr.rewrite(lambda part: fallen if part.op == draw.op and part.value == draw.value else part)  # noqa: B023
        yield from ((chance * later, certain) for later, certain in _branches(rest, evaluator))


def positions(wanted: pl.Series, actions: pl.Series) -> Array:
    """Where each wanted action stands among the logged ones, or -1. The text "2", 2 and 2.0 are the same action.

    >>> positions(pl.Series(["2", "2.50", "x"]), pl.Series([2.0, 2.5])).tolist()
    [0, 1, -1]
    """
    by_text = labels.positions(*(columns.to_array(side.cast(pl.String)) for side in (actions, wanted)))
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
