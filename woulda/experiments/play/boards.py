"""TensorBoard's event files, written while runs are under way."""

import hashlib
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, import_extra

LOGGED_RUNS = 100  # of each cell
_LONGEST_NAME = 60  # characters, which take up to four bytes each
_NOT_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$')


def board_folder(root: Path, problem: str, agent: str) -> Path:
    """Where the runs of one cell are logged."""
    import_extra("tensorboard", "tensorboard", "The key `tensorboard`")
    return root.resolve() / _file_name(problem) / _file_name(agent)


def _file_name(label: str) -> str:
    """The label itself where it can name a folder. Otherwise a hash keeps it apart from others.

    >>> _file_name("ucb (c=0.5)"), _file_name("../up")
    ('ucb (c=0.5)', '_._up-8c722b8a')
    """
    name = _NOT_IN_A_FILE_NAME.sub("_", label[:_LONGEST_NAME])
    return name if name == label else f"{name}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"


class Board:
    """The event files of a batch of runs, each in the folder `run-K`."""

    def __init__(self, folder: Path, runs: range) -> None:
        self._folders = [folder / f"run-{run}" for run in runs if run < LOGGED_RUNS]
        self._writers: list[Any] = []

    def write(self, steps: Array, curves: Mapping[str, Array]) -> None:
        """Log the known values of `curves[name][run, step]`."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        if not self._writers:
            self._open(int(steps[0]))
        for row, writer in enumerate(self._writers):
            for column, step in enumerate(steps.tolist()):
                known = {name: curve[row, column] for name, curve in curves.items() if not np.isnan(curve[row, column])}
                summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in known.items()])
                writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
            writer.flush()

    def _open(self, first_step: int) -> None:
        """The mark of a start tells TensorBoard to drop what an earlier try logged from that step on."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for folder in self._folders:
            try:
                self._writers.append(EventFileWriter(str(folder), max_queue_size=0))
            except OSError as error:
                raise WouldaError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
            start = SessionLog(status=SessionLog.START)
            self._writers[-1].add_event(Event(wall_time=time.time(), step=first_step, session_log=start))

    def close(self) -> None:
        """Close the files."""
        while self._writers:
            self._writers.pop().close()
