"""The file of a saved agent: its state, and enough of how it was built to tell whether another can take that."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from woulda._base.archive import read_archive, write_archive
from woulda.agents.protocol import BatchRng
from woulda.agents.state import Node, Unfit, capture, expect, restore, without_built
from woulda.envs.briefing import Briefing, Logs
from woulda.errors import WouldaError

_FORMAT = "agent 1"
_MOST_STEPS = 2**31  # which a run's clock can count


class WatchedBriefing(Briefing):
    """A briefing that notes whether `steps` was read. Until it is, a run goes as it would with any other length."""

    _reads: set[str]  # shared with those that are `varied` from it

    @classmethod
    def around(cls, briefing: Briefing) -> "WatchedBriefing":
        """One that shares all that the briefing holds."""
        watched = object.__new__(cls)
        vars(watched).update(vars(briefing), _reads=set())
        return watched

    @property
    def steps(self) -> int:
        self._reads.add("steps")
        return int(vars(self)["steps"])

    @steps.setter
    def steps(self, steps: int) -> None:
        vars(self).update(steps=steps, _reads=set())


def varied(briefing: Briefing, **changes: object) -> Briefing:
    """`dataclasses.replace`, which would count as a reading of `steps`."""
    other = copy.copy(briefing)
    vars(other).update(changes)
    return other


def steps_up_to(briefing: Briefing, most: int) -> int:
    """The steps of the run, or `most`. An agent that gets the latter would get it in any longer run too."""
    return most if vars(briefing)["steps"] >= most else briefing.steps


@dataclass(eq=False)
class Origin:
    """How an agent was built.

    Attributes:
        name: That of a built-in agent, or of a user's class.
        briefing: What it was told.
        key: That of its random numbers.
        options: Those of a built-in agent that must be the same wherever it is loaded.
        rebuild: Builds a built-in agent again.
        watched: The copies of the briefing that it holds.
    """

    name: str
    briefing: Briefing
    key: np.int64
    options: Mapping[str, object] = field(default_factory=dict)
    rebuild: Callable[[Briefing, BatchRng], object] | None = None
    watched: list[WatchedBriefing] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        """Options may be functions that pickle alone would refuse, such as a schedule."""
        return _unpickled, (cloudpickle.dumps((self.options, self.rebuild)), self.name, self.briefing, self.key)

    def watch(self, briefing: Briefing) -> Briefing:
        """The briefing, to be handed to the agent."""
        self.watched.append(WatchedBriefing.around(briefing))
        return self.watched[-1]

    @property
    def plans_by_steps(self) -> bool:
        """Whether it has looked up the length of its run."""
        return any(each._reads for each in self.watched)

    def note_plan(self) -> None:
        """Hear that it did so before the checkpoint from which it goes on."""
        self.watched[0]._reads.add("steps")

    def terms(self) -> dict[str, str]:
        """What gives its state a meaning, in words. A user's class is asked to fit only the spaces."""
        briefing = self.briefing
        arms, seen = briefing.arms, briefing.observations
        terms: dict[str, object] = {
            "agent": self.name,
            "space of actions": arms.space(),
            "space of observations": seen.space(),
            "option intent": briefing.intent,
        }
        if self.rebuild:
            terms |= {f"option {name}": value for name, value in self.options.items()}
            terms |= {
                "list of actions": [arms.targets, arms.values, arms.table],
                "list of observations": [list(seen.shapes), seen.values],
                "mask": [briefing.masked, briefing.allowed],
                "feedback": briefing.feedback,
                "graph": [sorted(briefing.graph.directed), sorted(map(sorted, briefing.graph.bidirected))],
                "range of rewards": [float(each) for each in briefing.reward_range],
                "horizon": briefing.horizon,
                "time limit": briefing.time_limit,
                "discount": float(briefing.discount),
                "number of runs": briefing.runs,
                "granted model": briefing.model is not None,
            }
        return {name: json.dumps(value, default=_plain) for name, value in terms.items()}


def _unpickled(building: bytes, name: str, briefing: Briefing, key: np.int64) -> Origin:
    return Origin(name, briefing, key, *cloudpickle.loads(building))


def _plain(thing: Any) -> object:
    if isinstance(thing, np.ndarray | np.generic):
        return thing.tolist()
    if isinstance(thing, Mapping):
        return dict(thing)
    return "a function" if callable(thing) else str(thing)


def write_agent(path: str | os.PathLike[str], origin: Origin, state: Node, played: int) -> None:
    """Write the state of an agent that has `played` so many steps.

    A built-in one is built again with other random numbers, and only what differs from that is its own.
    """
    briefing = origin.briefing
    logs = None
    if origin.rebuild:
        built = origin.rebuild(briefing, BatchRng(~origin.key, np.arange(briefing.runs)))
        state = without_built(state, capture(built, "agent", of_the_run=False, learned=False))
        logs = capture(briefing.logs, "logs")
    header = {"format": _FORMAT, "terms": origin.terms(), "steps": briefing.steps, "played": played}
    write_archive(as_path(path), header | {"logs": logs, "state": state})


def as_path(path: object) -> Path:
    """A path that a user gave."""
    if not isinstance(path, str | os.PathLike) or not Path(path).name or "\0" in os.fspath(path):
        raise WouldaError(f"{path!r:.60} is no path for an agent's file. Give one such as 'trained.agent'.")
    return Path(path)


@dataclass(frozen=True)
class SavedAgent:
    """What such a file holds."""

    state: Node
    steps: int
    played: int
    logs: Node

    @classmethod
    def read(cls, path: Path, origin: Origin) -> "SavedAgent":
        """The file, unless it is that of another agent or problem."""
        table = read_archive(path)
        if not isinstance(table, dict) or table.get("format") != _FORMAT or not isinstance(table.get("terms"), dict):
            raise WouldaError("The file is no saved agent, or a later version of woulda wrote it.")
        for name, now in origin.terms().items():
            if (then := table["terms"].get(name, now)) != now:
                raise WouldaError(f"Its {name} was {then!s:.150} when it was saved, and here is {now:.150}.")
        steps, played = table.get("steps"), table.get("played")
        expect(type(steps) is type(played) is int and 0 < steps < _MOST_STEPS and 0 <= played < _MOST_STEPS)
        return cls(table.get("state"), table["steps"], table["played"], table.get("logs"))

    def briefing_for(self, briefing: Briefing) -> Briefing:
        """A built-in agent's new briefing. It keeps the logs that it had, and plans for its old and new steps."""
        logs = restore(None, self.logs, "logs", briefing)
        if logs is not None and not (isinstance(logs, Logs) and logs.parts):
            raise Unfit("its logs have no known form")
        steps = self.steps if briefing.steps == 1 else self.played + briefing.steps
        if steps >= _MOST_STEPS:
            raise WouldaError(f"Its old and new steps must be fewer than {_MOST_STEPS:,} together.")
        return replace(briefing, logs=logs, steps=steps)
