"""Recorded episodes as evidence: what was seen of them, under the model's own names."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import own_actions
from woulda.envs.episodes import Episodes, rows_of
from woulda.envs.observations import InformationSets, Observations, digits_of
from woulda.envs.step import MASK, NEXT_MASK, Coded
from woulda.envs.task import TaskSpec
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import positions

CUT_OFF, TERMINATED, UNKNOWN = 0, 1, -1


class ImpossibleError(WouldaError):
    """The model gives no probability to some `episodes`, which are listed by name. There may be more."""

    episodes: Array


class Variables(Mapping[str, Array]):
    """Each variable's value in some rows. One that has a legend is kept as positions in it, until it is read."""

    def __init__(self, columns: Mapping[str, Array], legends: Mapping[str, Array] | None = None) -> None:
        self._columns = columns
        self._legends = legends or {}
        self._decoded: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._legends:
            return self._columns[name]
        if name not in self._decoded:
            self._decoded[name] = self._legends[name][self._columns[name]]
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __or__(self, other: Mapping[str, Array]) -> "Variables":
        other = other if isinstance(other, Variables) else Variables(other)
        legends = {name: legend for name, legend in self._legends.items() if name not in other}
        return Variables({**self._columns, **other._columns}, {**legends, **other._legends})

    def positions(self, name: str, listed: Array) -> Array:
        """Where each row's value stands among the `listed` ones, or -1."""
        legend = self._legends.get(name)
        column = self._columns[name]
        if legend is None:
            return positions(listed, column)
        return column if legend is listed else positions(listed, legend)[column]

    def take(self, rows: Array, names: Collection[str] | None = None) -> "Variables":
        """Some rows, of all the variables or of those in `names`."""
        kept = [name for name in self if names is None or name in names]
        return Variables({name: self._columns[name][rows] for name in kept}, self._legends)


class Choice(NamedTuple):
    """What one decision saw, and what it did in each row, as its own arms number that. See `History`."""

    sees: tuple[str, ...]
    action: Array
    natural: Array
    intent: Array | None

    @property
    def shows_intent(self) -> bool:
        """Whether any row is evidence about the intent."""
        return self.intent is not None or bool(self.natural.any())

    def take(self, rows: Array) -> "Choice":
        """Some of the rows."""
        intent = None if self.intent is None else self.intent[rows]
        return Choice(self.sees, self.action[rows], self.natural[rows], intent)


@dataclass(frozen=True, eq=False)
class History:
    """A view of episodes that names what they show by the model's variables. Arrays have one row a step.

    A step is one of the model's, so an episode of several decisions is one row. Its actions are then in `turns`.

    Attributes:
        episodes: The steps, without the observations and feedback, which are in `seen`.
        seen: The observation, the reward and any feedback.
        last: Each episode's observation after its final step, where that is known.
        observed: Which of the variables make up the observation.
        ending: How each episode ended: `TERMINATED`, `CUT_OFF` or `UNKNOWN`.
        names: What messages call the episodes.
        turns: Those of several decisions that were made, or None if a step has one action.
    """

    episodes: Episodes
    seen: Variables
    last: Variables
    observed: tuple[str, ...]
    ending: Array
    names: Array
    turns: tuple[Choice, ...] | None = None

    @classmethod
    def of(cls, task: TaskSpec, episodes: Episodes) -> "History":
        """The view of episodes that are numbered as the task numbers them."""
        if isinstance(task.observations, InformationSets):
            return cls._of_decisions(task, task.observations, episodes)
        steps = episodes.steps
        bare = steps._replace(obs=None, feedback={}, next_obs=None, next_intent=None)
        natural = np.zeros(episodes.rows, bool) if task.arms.optional else episodes.natural  # It shows no intent.
        return cls(
            replace(episodes, steps=bare, natural=natural, propensity=None, recorded={}),
            seen=_revealed(task, steps.feedback) | _named(task.observations, steps.obs) | {task.reward: steps.reward},
            last=_named(task.observations, steps.next_obs[episodes.ends]),
            observed=tuple(task.observations.shapes),
            ending=steps.terminated[episodes.ends].astype(int),
            names=np.arange(episodes.count),
        )

    @classmethod
    def _of_decisions(cls, task: TaskSpec, observations: InformationSets, episodes: Episodes) -> "History":
        if (episodes.lengths != len(task.decisions)).any():
            raise WouldaError(f"Each episode of {task.name!r} has {len(task.decisions)} steps. Give whole episodes.")
        steps = episodes.steps
        whole = episodes.at(episodes.ends, np.ones(episodes.count, int))
        seen = _revealed(task, whole.steps.feedback) | {task.reward: whole.steps.reward}
        turns = []
        for turn, view in enumerate(observations.stages):
            rows = episodes.starts + turn
            seen |= _named(view, observations.own(turn, steps.obs[rows]))
            action = own_actions(task.arms, turn, steps.action[rows])
            intent = None if steps.intent is None else own_actions(task.arms, turn, steps.intent[rows])
            turns.append(Choice(tuple(view.shapes), action, episodes.natural[rows], intent))
        return cls.in_turn(task, whole, seen, tuple(turns), np.arange(episodes.count))

    @classmethod
    def in_turn(
        cls, task: TaskSpec, episodes: Episodes, seen: Variables, turns: tuple[Choice, ...], names: Array
    ) -> "History":
        """The view of episodes of several decisions, each of which is one row of `episodes`."""
        count = episodes.count
        steps = episodes.steps._replace(obs=None, intent=None, action=None, feedback={}, t=np.zeros(count, np.int32))
        bare = replace(episodes, steps=steps._replace(next_obs=None, next_intent=None), propensity=None, recorded={})
        seen = seen.take(np.arange(count), seen.keys() - set(task.arms.targets))
        observed = tuple(name for name in task.observations.shapes if name in seen)
        return cls(bare, seen, Variables({}), observed, np.full(count, TERMINATED), names)._with_turns(turns)

    def __len__(self) -> int:
        return self.episodes.count

    @property
    def choices(self) -> tuple[Choice, ...]:
        """What each of a step's decisions did, whether it has one or several."""
        return (Choice(self.observed, self.action, self.natural, self.intent),) if self.turns is None else self.turns

    @property
    def lengths(self) -> Array:
        """The number of steps in each episode."""
        return self.episodes.lengths

    @property
    def starts(self) -> Array:
        """The row at which each episode starts."""
        return self.episodes.starts

    @property
    def episode(self) -> Array:
        """The episode of each row."""
        return self.episodes.episode

    @cached_property
    def t(self) -> Array:
        """Each row's step within its episode."""
        return np.array(self.episodes.steps.t, np.int64)

    @property
    def action(self) -> Array:
        """Each row's action, as the problem numbers it."""
        return np.asarray(self.episodes.steps.action)

    @property
    def natural(self) -> Array:
        """Whether each action came naturally. If so, it is evidence about the noise, as a seen intent is.

        Of several decisions, it says whether any did.
        """
        return self.episodes.natural

    @property
    def intent(self) -> Array | None:
        """Each row's intent, if that was recorded."""
        intent: Array | None = self.episodes.steps.intent
        return intent

    @cached_property
    def intents(self) -> Array:
        """Each row's intent among finite arms, where it was seen or acted on, and otherwise -1."""
        return np.where(self.natural, self.action, -1 if self.intent is None else self.intent)

    def returns(self, task: TaskSpec) -> Array:
        """Each episode's return, under the task's discount."""
        return self.episodes.returns(task.discount)

    def take(self, episodes: Array) -> "History":
        """Some of the episodes, in any order and with any repeats."""
        rows = rows_of(self.episodes, episodes)
        return replace(
            self,
            episodes=self.episodes.at(rows, self.lengths[episodes]),
            seen=self.seen.take(rows),
            last=self.last.take(episodes),
            ending=self.ending[episodes],
            names=self.names[episodes],
            turns=self.turns and tuple(turn.take(rows) for turn in self.turns),
        )

    def head(self, steps: int) -> "History":
        """What was known after the first `steps`, or decisions, of each episode. With 0, its first observation."""
        if self.turns is not None:
            if steps >= len(self.turns):
                return self
            shown = {name for turn in self.turns[: steps + 1] for name in turn.sees}
            return replace(self, seen=self.seen.take(self.starts, shown))._with_turns(self.turns[:steps])
        cut = self.lengths > steps
        last = self.seen.take(self.starts + np.where(cut, steps, 0), self.observed)
        if not cut.all():
            mixed = dict(last) if self.last else {}
            for name, values in mixed.items():
                values[~cut] = self.last[name][~cut]
            last = Variables(mixed)
        rows = np.flatnonzero(self.t < steps)
        return replace(
            self,
            episodes=self.episodes.at(rows, np.minimum(self.lengths, steps)),
            seen=self.seen.take(rows),
            last=last,
            ending=np.where(cut, CUT_OFF, self.ending),
        )

    def as_imposed(self, decisions: Collection[int] | None = None) -> "History":
        """The same episodes, with no action taken as natural, or none of the `decisions` that have these numbers."""
        never = np.zeros(self.episodes.rows, bool)
        if self.turns is None:
            return replace(self, episodes=replace(self.episodes, natural=never))
        turns = list(self.turns)
        for number in range(len(turns)) if decisions is None else decisions:
            turns[number] = turns[number]._replace(natural=never)
        return self._with_turns(tuple(turns))

    def _with_turns(self, turns: tuple[Choice, ...]) -> "History":
        natural = np.any([np.zeros(len(self), bool), *(turn.natural for turn in turns)], axis=0)
        return replace(self, episodes=replace(self.episodes, natural=natural), turns=turns)

    def impossible(self, episodes: Array | int, step: int, cause: str = "") -> ImpossibleError:
        """The error for episodes to which the model gives no probability. `step` is that of the first."""
        names = self.names[np.atleast_1d(episodes)]
        place = f" at step {step}" if self.turns is None else ""
        message = (
            f"The model calls episode {names[:1].tolist()[0]!r} impossible{place}: "
            f"{cause or 'no noise gives what was logged up to there'}. Correct the log or the model."
        )
        if self.natural.any():
            message += ' If its actions were imposed, pass kind="imposed" (--kind imposed).'
        error = ImpossibleError(message)
        error.episodes = names
        return error


def _revealed(task: TaskSpec, feedback: Mapping[str, Array]) -> Variables:
    if isinstance(feedback, Coded):
        return Variables(dict(zip(feedback.listed, feedback.codes, strict=True)), feedback.listed)
    masks = (MASK, NEXT_MASK) if task.masked else ()
    return Variables({name: values for name, values in feedback.items() if name not in masks})


def _named(observations: Observations, obs: Array) -> Variables:
    if observations.count:
        return Variables(digits_of(observations, obs), observations.values)
    return Variables(observations.decode(obs))
