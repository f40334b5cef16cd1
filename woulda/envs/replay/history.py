"""What was seen of some episodes, under the model's own names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.step import Step
from woulda.errors import WouldaError

CUT_OFF, TERMINATED, UNKNOWN = 0, 1, -1


class ImpossibleError(WouldaError):
    """The model gives no probability to some `episodes`, which are listed by name. There may be more."""

    episodes: Array


@dataclass(frozen=True, eq=False)
class History:
    """Episodes of these `lengths`, as flat arrays with one row a step.

    `seen` holds the observation, the reward and any feedback. `last` holds each episode's observation after its final
    step, where that is known, and `ending` says how it ended. A `natural` action, like a seen `intent`, is evidence
    about the noise. An imposed one is not. `names` is what messages call the episodes.
    """

    lengths: Array
    action: Array
    natural: Array
    intent: Array | None
    seen: Mapping[str, Array]
    last: Mapping[str, Array]
    ending: Array
    names: Array

    @classmethod
    def of(cls, problem: Problem, steps: Step, natural: Any = False) -> "History":
        """The history of steps as agents get them, episode after episode, each from its step 0."""
        starts = np.flatnonzero(steps.t == 0)
        lengths = np.diff(starts, append=len(steps.t))
        ends, decode = starts + lengths - 1, problem.observations.decode
        seen = {**steps.feedback, **decode(steps.obs), problem.roles.reward: steps.reward}
        return cls(
            lengths,
            steps.action,
            np.broadcast_to(natural & (problem.roles.action is not None), len(steps.t)),
            steps.intent,
            seen,
            decode(steps.next_obs[ends]),
            steps.terminated[ends].astype(int),
            np.arange(len(starts)),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Array:
        """The row at which each episode starts."""
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def episode(self) -> Array:
        """The episode of each row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def t(self) -> Array:
        """Each row's step within its episode."""
        return np.asarray(np.arange(len(self.episode)) - self.starts[self.episode])

    @cached_property
    def intents(self) -> Array:
        """Each row's intent among finite arms, where it was seen or acted on, and otherwise -1."""
        return np.where(self.natural, self.action, -1 if self.intent is None else self.intent)

    def take(self, episodes: Array) -> "History":
        """Some of the episodes, in any order and with any repeats."""
        lengths = self.lengths[episodes]
        rows = np.arange(lengths.sum()) + np.repeat(self.starts[episodes] - np.cumsum(lengths) + lengths, lengths)
        last = {name: values[episodes] for name, values in self.last.items()}
        return replace(self._rows(rows, lengths), last=last, ending=self.ending[episodes], names=self.names[episodes])

    def head(self, problem: Problem, steps: int) -> "History":
        """What was known after the first `steps` of each episode. With 0, that is its first observation."""
        cut = self.lengths > steps
        last, observed = {}, [name for name in self.seen if name in problem.roles.observe]
        for name in observed if self.last or cut.all() else ():
            last[name] = self.seen[name][self.starts + steps * cut]
            if not cut.all():
                last[name][~cut] = self.last[name][~cut]
        early = self._rows(np.flatnonzero(self.t < steps), np.minimum(self.lengths, steps))
        return replace(early, last=last, ending=np.where(cut, CUT_OFF, self.ending))

    def returns(self, problem: Problem) -> Array:
        """Each episode's discounted return."""
        return np.bincount(self.episode, self.seen[problem.roles.reward] * problem.discount**self.t, len(self))

    def impossible(self, episodes: Any, step: int, cause: str = "") -> ImpossibleError:
        """The error for episodes to which the model gives no probability. `step` is that of the first."""
        names = self.names[np.atleast_1d(episodes)]
        error = ImpossibleError(
            f"The model calls episode {names[:1].tolist()[0]!r} impossible at step {step}: "
            f"{cause or 'no noise gives what was logged up to there'}. Correct the log or the model."
            + (' If its actions were imposed, pass kind="imposed" (--kind imposed).' if self.natural.any() else "")
        )
        error.episodes = names
        return error

    def _rows(self, rows: Array, lengths: Array) -> "History":
        intent = None if self.intent is None else self.intent[rows]
        seen = {name: values[rows] for name, values in self.seen.items()}
        return replace(
            self, lengths=lengths, action=self.action[rows], natural=self.natural[rows], intent=intent, seen=seen
        )
