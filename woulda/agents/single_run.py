"""A user's agent for one run, as a batched agent."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.isolation import copier
from woulda.agents.protocol import Dice
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.step import Step


class OnePerRun:
    """One instance of `kind(briefing, rng, **parameters)` for each run, called with plain Python values.

    Each has a briefing of its own. An `act` or `recommend` that has a parameter `t` gets the step within the episode,
    and where the problem rules some actions out, each gets its row of the `mask`.
    """

    def __init__(self, kind: Callable[..., Any], briefing: Briefing, dice: Dice, **parameters: Any) -> None:
        copied = copier(briefing)
        self.agents = [
            kind(_briefing_of(copied(), row), dice.generator(row), **copy.deepcopy(parameters))
            for row in range(briefing.runs)
        ]
        first = self.agents[0]
        asking = _asking_with_mask if briefing.masked else _asking
        self.act = asking([each.act for each in self.agents])
        self._updates = [each.update for each in self.agents if hasattr(each, "update")]
        if hasattr(first, "recommend"):
            self.recommend = asking([each.recommend for each in self.agents])
        if hasattr(first, "remembers"):
            self.remembers = first.remembers

    def update(self, step: Step) -> None:
        """Hand each instance its own row of the step."""
        names = list(step.feedback)
        revealed = zip(*map(_rows, step.feedback.values()), strict=True) if names else itertools.repeat(())
        feedback = (dict(zip(names, row, strict=True)) for row in revealed) if names else iter(dict, None)
        columns = (feedback if column is step.feedback else _rows(column) for column in step)
        for update, row in zip(self._updates, zip(*columns, strict=False), strict=False):
            update(tuple.__new__(Step, row))


def takes_t(method: Callable[..., Any]) -> bool:
    """Whether a user's `act` or `recommend` asks for the step within the episode."""
    return "t" in list(inspect.signature(method).parameters)[2:]


def _asking(methods: list[Callable[..., Any]]) -> Callable[..., list[Any]]:
    """One batched method from that of each instance."""

    def ask(obs: Array, intent: Array | None, t: Array) -> list[Any]:
        return [method(*seen) for method, *seen in zip(methods, _rows(obs), _rows(intent), strict=False)]

    def ask_with_t(obs: Array, intent: Array | None, t: Array) -> list[Any]:
        rows = zip(methods, _rows(obs), _rows(intent), t.tolist(), strict=False)
        return [method(seen, meant, t=step) for method, seen, meant, step in rows]

    return ask_with_t if takes_t(methods[0]) else ask


def _asking_with_mask(methods: list[Callable[..., Any]]) -> Callable[..., list[Any]]:
    def ask(obs: Array, intent: Array | None, t: Array, mask: Array) -> list[Any]:
        masked = [functools.partial(method, mask=row) for method, row in zip(methods, _rows(mask), strict=True)]
        return _asking(list(masked))(obs, intent, t)

    return ask


def _rows(column: Any) -> Any:
    if column is None:
        return itertools.repeat(None)
    return column.tolist() if column.ndim == 1 else [row.copy() for row in column]


def _briefing_of(briefing: Briefing, row: int) -> Briefing:
    def own(part: Episodes) -> Episodes:
        first, end = np.searchsorted(part.run, [row, row + 1])
        return replace(part.at(np.arange(first, end)), run=np.zeros(end - first, int), runs=1)

    return replace(briefing, runs=1, logs=briefing.logs and briefing.logs.map(own))
