"""Checkpoints of a batch of runs under way: when they are written, and from which a batch goes on."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from woulda._base.archive import read_archive, write_archive
from woulda.errors import WouldaError

SECONDS = 60.0  # between two checkpoints
_PLAY_PER_WRITE = 20  # times as long as a checkpoint took, so that large ones cost little too
_FORMAT = "checkpoint 1"
_NAME = re.compile(r"(?P<key>[0-9a-f]{20})-(?P<steps>\d+)-(?P<start>\d+)-(?P<stop>\d+)\.(?P<kind>mid|end)")

_log = logging.getLogger("woulda")


class Resumable(Protocol):
    """Runs that can be brought to the step, its `clock`, at which a snapshot was taken."""

    clock: int

    def restore(self, state: dict[str, Any]) -> None:
        """Take a snapshot."""


Resumed = TypeVar("Resumed", bound=Resumable)


class CheckpointFile(NamedTuple):
    """The checkpoint of some `runs` of so many `steps`. The `key` is a hash of all else that decides them.

    One that `is_end` lies just before their last step, and outlasts them, so that they can be made longer.
    """

    path: Path
    key: str
    steps: int
    runs: range
    is_end: bool

    @classmethod
    def at(cls, path: Path) -> "CheckpointFile | None":
        """What the name of a file says, if it is that of a checkpoint."""
        name = _NAME.fullmatch(path.name)
        if not name or int(name["start"]) >= int(name["stop"]):
            return None
        runs = range(int(name["start"]), int(name["stop"]))
        return cls(path, name["key"], int(name["steps"]), runs, name["kind"] == "end")


@dataclass(frozen=True)
class Checkpointing:
    """Where the checkpoints of one cell go, and those that were `found` there, of as many steps or fewer.

    `code` stands for what a hash cannot see of a user's code. A checkpoint with another is stale.
    """

    folder: Path
    key: str
    steps: int
    code: str
    title: str
    found: tuple[CheckpointFile, ...]
    seconds: float
    told: set[str] = field(default_factory=set)  # why there were none

    def path(self, runs: range, is_end: bool) -> Path:
        """The file of a batch."""
        return self.folder / f"{self.key}-{self.steps}-{runs.start}-{runs.stop}.{'end' if is_end else 'mid'}"


class Keeper:
    """Writes and reads the checkpoints of one batch, whose task `began` at that time."""

    def __init__(self, checkpointing: Checkpointing, runs: range, began: float) -> None:
        self._plan = checkpointing
        self._runs = runs
        self._long_from = began + checkpointing.seconds
        self._due = time.monotonic() + checkpointing.seconds
        self._found = [file for file in checkpointing.found if file.runs == runs]
        self.has_checkpoint = bool(self._found)
        which = f"run {runs.start}" if len(runs) == 1 else f"runs {runs.start} to {runs[-1]}"
        self._title = f"{checkpointing.title}, {which}"

    @property
    def is_long(self) -> bool:
        """Whether enough work is at stake to keep the end of it."""
        return time.monotonic() >= self._long_from

    def rest(self, snapshot: Callable[[], dict[str, Any]], is_last: bool) -> None:
        """Write a checkpoint if one is due. A run goes on whether or not that succeeds."""
        started = time.monotonic()
        if started < self._due and not (is_last and self.is_long):
            return
        try:
            state = snapshot()
            is_end = is_last and not state["plans_by_steps"]
            write_archive(self._plan.path(self._runs, is_end), {"about": self._about(), **state})
            with suppress(OSError):
                self._plan.path(self._runs, not is_end).unlink()
        except Exception as error:  # A user's state_dict may raise anything.
            if not is_last and (reason := _told(error)) not in self._plan.told:
                _log.warning(f"{self._plan.title} gets no checkpoint, so a stopped run would start over. {reason}")
                self._plan.told.add(reason)
        now = time.monotonic()
        self._due = now + max(self._plan.seconds, _PLAY_PER_WRITE * (now - started) if self._plan.seconds else 0)

    def resume(self, build: Callable[[], Resumed]) -> Resumed | None:
        """What `build` gives, brought to the batch's latest checkpoint. If that is of no use, it says why."""
        file = max(self._found, key=lambda file: (file.steps, file.is_end))
        try:
            state = read_archive(file.path)
            if not isinstance(state, dict) or state.get("about") != self._about():
                why = "" if file.steps == self._plan.steps else " That takes an old run of 10,000 steps or more."
                raise WouldaError(f"It cannot be shown to come from the code as it is now.{why}")
            if file.steps != self._plan.steps and state["plans_by_steps"]:
                raise WouldaError("The agent plans by the length of its run, which has changed.")
            match = build()
            match.restore(state)
        except Exception as error:  # So may its load_state_dict, or an environment.
            _log.warning(f"{self._title}: starting over, and not from {file.path.name}. {_told(error)}")
            return None
        _log.info(f"{self._title}: going on from step {match.clock:,}.")
        self._long_from = 0.0
        return match

    def _about(self) -> list[object]:
        return [_FORMAT, self._plan.key, self._plan.code, self._runs.start, self._runs.stop]


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, WouldaError) else f"{error!r:.300}"
