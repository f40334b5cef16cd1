"""A history as links: each episode's start, its steps, and the observation that follows them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.rows import grouped
from woulda.envs.intervened import PHASE, IntervenedModel, following
from woulda.envs.replay.history import CUT_OFF, UNKNOWN, History
from woulda.scm_core.kernels import EPISODE, RUN
from woulda.scm_core.language.expression import current, previous

FLAG = "@flag"  # whether `terminal`, or at the start `require`, is other than 0


class Links(NamedTuple):
    """Links that have the same variables known. The start is at t = -1. If they go on, a later link reads the state."""

    episode: Array
    t: Array
    known: Mapping[str, Array]
    go_on: bool

    def take(self, rows: Array) -> "Links":
        """Some of the links."""
        known = {name: values[rows] for name, values in self.known.items()}
        return Links(self.episode[rows], self.t[rows], known, self.go_on)

    def address(self, episodes: Array) -> Array:
        """Each link's address, from that of each episode."""
        return np.stack(
            [episodes[RUN].take(self.episode), episodes[EPISODE].take(self.episode), self.t], dtype=np.int32
        )

    def places(self, history: History) -> Array:
        """Each link's place, where an episode takes one for its start, one for each step, and one for what follows."""
        return np.asarray((history.starts + 2 * np.arange(len(history)))[self.episode] + self.t + 1)


class LogProbabilities(NamedTuple):
    """The log probability of each link, at its place. An estimate is from `particles`, of which a `share` counted."""

    log: Array
    share: Array
    particles: Array

    @classmethod
    def exact(cls, log: Array) -> "LogProbabilities":
        """Probabilities that were not estimated."""
        return cls(log, np.ones(len(log)), np.full(len(log), np.inf))

    @property
    def variance(self) -> Array:
        """The relative variance of each probability."""
        return (1 / self.share - 1) / self.particles


def links_of(model: IntervenedModel, history: History, address: Array) -> list[Links]:
    """The starts, and then every kind of step. The action and the intent are known as arms.

    The state is known as `following(V)` in one link exactly if it is known as `prev(V)` in the next. That is so if the
    history has seen either.
    """
    count = len(history)
    first = _handed_on(model, history.seen, history.starts) if len(history.t) else _handed_on(model, history.last)
    found = [Links(np.arange(count), np.full(count, -1), first | {FLAG: np.ones(count, np.int32)}, go_on=True)]
    inputs = model.system.inputs
    limit = model.horizon or model.time_limit
    for links in _steps(model, history):
        known = {name: values for name, values in links.known.items() if name != "t" or "t" in model.system.equations}
        if "t" in inputs:
            known["t"] = np.minimum(links.t, limit - 1) if limit else links.t
        if PHASE in inputs:
            known[PHASE] = (address[EPISODE] // model.period % model.phases)[links.episode]
        found.append(links._replace(known=known))
    return found


def endings(model: IntervenedModel, history: History) -> Array:
    """How each episode ended. At the horizon, an end says nothing."""
    return np.where(history.lengths == model.horizon, UNKNOWN, history.ending)


def _steps(model: IntervenedModel, history: History) -> Iterator[Links]:
    seen = history.seen
    ending = endings(model, history)
    ends = history.episodes.ends
    passed = [name for name in model.scm.carried if following(name) in seen and previous(name) not in seen]
    current_names = [name for name in seen if name not in map(following, model.scm.carried)]
    shows_new_draws = any(name == current(name) and name != "t" for name in history.last)
    choices = list(zip(model.stages, history.choices, strict=False))
    for rows in _alike(history, ending, first_apart=bool(passed)):
        episode = history.episode[rows]
        t = history.t[rows]
        last = rows[0] == ends[episode[0]]
        ended = ending[episode[0]] if last else CUT_OFF
        go_on = bool(not last or (shows_new_draws and ended == CUT_OFF))
        known = {name: seen[name].take(rows, axis=0) for name in current_names}
        known |= {stage.arm: choice.action[rows] for stage, choice in choices}
        if t[0] > 0:
            known |= {previous(name): seen[following(name)][rows - 1] for name in passed}
        if go_on:
            known |= {following(name): seen[following(name)][rows] for name in passed}
        known |= _handed_on(model, history.last, episode) if last else _handed_on(model, seen, rows + 1)
        for stage, choice in choices:
            if stage.intent and (choice.intent is not None or choice.natural[rows[0]]):
                known[stage.intent] = known[stage.arm] if choice.intent is None else choice.intent[rows]
        if model.roles.terminal and ended != UNKNOWN:
            known[FLAG] = np.full(len(rows), ended, np.int32)
        yield Links(episode, t, known, go_on)
    episode = np.flatnonzero(ending == CUT_OFF)  # An episode that has ended draws nothing more.
    if shows_new_draws and len(episode):
        known = {previous(name): seen[following(name)][ends[episode]] for name in passed} if len(history.t) else {}
        known |= {name: values[episode] for name, values in history.last.items()}
        yield Links(episode, history.lengths[episode], known, go_on=False)


def _alike(history: History, ending: Array, first_apart: bool) -> list[Array]:
    """The rows of each kind of step: natural or not, first or not, and last with each ending."""
    if history.turns:
        _, kinds = grouped([(turn.natural & (turn.intent is None)).astype(np.int32) for turn in history.turns])
        return np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])
    kinds = history.natural.astype(np.int8)
    has_steps = history.lengths > 0
    if first_apart:
        kinds[history.starts[has_steps]] += 2
    kinds[history.episodes.ends[has_steps]] += 4 * (1 + ending[has_steps] - UNKNOWN)
    return [np.flatnonzero(kinds == kind) for kind in np.flatnonzero(np.bincount(kinds))]


def _handed_on(model: IntervenedModel, seen: Mapping[str, Array], rows: Array | None = None) -> dict[str, Array]:
    """What the link before these observations must have handed on."""
    shown = {following(name): seen[previous(name)] for name in model.scm.carried if previous(name) in seen}
    return shown if rows is None else {name: values.take(rows, axis=0) for name, values in shown.items()}
