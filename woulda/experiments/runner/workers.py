"""Playing blocks: in this process, in local processes, or on a Dask cluster. Only this process ever writes results.

A local worker writes the checkpoints of its own runs. One on a cluster may not see the folder, and writes none.
"""

import functools
import heapq
import itertools
import math
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError
from woulda.experiments.play import Setting, play
from woulda.experiments.play.instances import KEPT_INSTANCES
from woulda.experiments.play.resuming import Checkpointing
from woulda.experiments.results.blocks import Block, chain, missing, runs_with_curves
from woulda.experiments.results.cell import Cell
from woulda.experiments.results.store import Folder, Store
from woulda.experiments.runner import pools
from woulda.experiments.runner.arguments import ClusterLike
from woulda.experiments.runner.serialization import CodeMismatch, Payload, Serializer, deserialize

_WORTH_WORKERS = 10.0  # seconds of work left; starting workers takes about two
_ENOUGH_CELLS_A_WORKER = 16

Progress = Callable[[int], None] | None


class Failure(NamedTuple):
    """An exception, as text. A `WouldaError` explains itself, and has no traceback."""

    reason: str
    traceback: str = ""


class Task(NamedTuple):
    """Some runs of one of a workload's settings, by its number, and the function that plays them."""

    setting: int
    runs: range
    function: Callable[[Setting, range, Progress], Any]


class Workload(Protocol):
    """The `settings` to play for some `cells`, and what becomes of the outcomes."""

    cells: list[Cell]
    settings: list[Setting]

    def tasks(self, workers: int) -> Iterator[Task]:
        """Those that are not done yet, cut for so many workers."""

    def keep(self, task: Task, outcome: Any) -> None:
        """Take what a task's function returned."""


@dataclass(frozen=True)
class Workers:
    """Who plays. With `jobs=None` this process starts alone, and calls on every core if the job proves long."""

    jobs: int | None = 1
    cluster: ClusterLike | None = None
    progress: bool = True
    experiment: str = field(default_factory=lambda: uuid.uuid4().hex)  # For each, workers import the user's code anew.

    def __post_init__(self) -> None:
        if self.jobs is not None and (not isinstance(self.jobs, Integral) or (self.jobs < 1 and self.jobs != -1)):
            raise WouldaError(f"jobs is {self.jobs!r}. Give a number of processes, or -1 for one on each core.")

    def fill(self, store: Store, cells: list[Cell], title: str = "Running") -> dict[Cell, Failure]:
        """Play every block that the store lacks, and return the cells that raised an exception."""
        return self.complete(_MissingBlocks(store, cells, is_local=self.cluster is None), title)

    def complete(self, workload: Workload, title: str) -> dict[Cell, Failure]:
        """Play every task, and return the cells that raised an exception."""
        job = _Job(workload, Serializer(self.experiment), title, self.progress)
        try:
            if self.cluster is not None:
                job.on_cluster(self.cluster)
            elif self.jobs is None or self.jobs == 1:
                job.here(may_hand_over=self.jobs is None)
            else:
                job.in_processes(int(self.jobs))
        finally:
            job.bar.close()
        return {workload.cells[number]: failure for number, failure in sorted(job.failures.items())}


class _MissingBlocks:
    """The workload of the blocks that a store lacks."""

    def __init__(self, store: Store, cells: list[Cell], is_local: bool) -> None:
        self.cells = cells
        self.settings = [cell.live_setting for cell in cells]
        self._store = store
        self._is_local = is_local

    def tasks(self, workers: int) -> Iterator[Task]:
        """Their size is a power of two. Few cells are cut finer, to keep workers busy. A checkpoint's runs stay one."""
        pieces = 1 if workers == 1 or len(self.cells) >= _ENOUGH_CELLS_A_WORKER * workers else 2 * workers
        leaves = workers > 1 or isinstance(self._store, Folder)
        kept = runs_with_curves(len(self.cells))

        def of_cell(number: int) -> Iterator[Task]:
            cell = self.cells[number]
            size = min(_largest_block(cell.live_setting, leaves), _power_of_two_from(math.ceil(cell.runs / pieces)))
            store = self._store
            checkpointing = store.checkpointing(cell) if isinstance(store, Folder) and self._is_local else None
            begun = chain([file.runs for file in checkpointing.found] if checkpointing else [], cell.runs)
            others = missing([*chain(store.finished(cell), cell.runs), *begun], cell.runs, size)
            play_block = functools.partial(_play_block, kept, checkpointing)
            return (Task(number, runs, play_block) for runs in heapq.merge(begun, others, key=lambda runs: runs.start))

        # Cells that share their instances take turns, so that each instance is built once.
        for _, rivals in itertools.groupby(range(len(self.cells)), lambda n: self.settings[n].instances or n):
            yield from heapq.merge(*map(of_cell, rivals), key=lambda task: task.runs.start // KEPT_INSTANCES)

    def keep(self, task: Task, outcome: Block) -> None:
        self._store.put(self.cells[task.setting], outcome)


def _largest_block(setting: Setting, leaves: bool) -> int:
    """A power of two. Short batched runs are so fast that if each batch `leaves` memory, that adds a tenth."""
    if setting.instances:
        return min(setting.agent.batch, KEPT_INSTANCES)
    if setting.problem.largest_batch:
        return min(setting.agent.batch, setting.problem.largest_batch)
    return setting.agent.batch * (4 if leaves and setting.agent.batch >= 512 and setting.steps <= 2000 else 1)


def _power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _play_block(
    kept: int, checkpointing: Checkpointing | None, setting: Setting, runs: range, progress: Progress
) -> Block:
    return Block.of(play(setting, runs, progress, checkpointing), runs, kept)


class _RemoteTask(NamedTuple):
    task: Task
    payload: Payload  # its setting


class _Job:
    """A workload under way."""

    def __init__(self, workload: Workload, serializer: Serializer, title: str, progress: bool) -> None:
        self._workload = workload
        self._serializer = serializer
        self.failures: dict[int, Failure] = {}  # by the setting's number
        self.bar = ProgressBar(sum(map(self._steps, self._tasks(1))), title, progress)

    def here(self, may_hand_over: bool) -> None:
        seconds_a_step = deque([0.0], maxlen=2)  # the lesser of two, since a kernel may have been compiled during one
        for task in self._tasks(1):
            seconds_left = min(seconds_a_step) * (self.bar.total - self.bar.done)
            if may_hand_over and seconds_left > _WORTH_WORKERS and pools.cores() > 1:
                self.in_processes(-1)
                return
            started = time.perf_counter()
            self._keep(task, _attempt(self._workload.settings[task.setting], task, self.bar.advance))
            seconds_a_step.append((time.perf_counter() - started) / self._steps(task))

    def in_processes(self, jobs: int) -> None:
        count = pools.cores() if jobs == -1 else min(jobs, 4 * pools.cores())
        self._send(count, functools.partial(pools.map_in_processes, count, _play_remotely))

    def on_cluster(self, cluster: ClusterLike) -> None:
        with pools.dask_client(cluster) as client:
            play_all = functools.partial(pools.map_on_cluster, client, _play_remotely, if_lost=_report_loss)
            self._send(pools.cluster_threads(client), play_all)

    def _send(self, workers: int, play_all: Callable[[Iterator[_RemoteTask]], Iterator[tuple[Task, Any]]]) -> None:
        """Tasks come back unplayed where a worker finds other code than this process has, and then go with its own."""
        came_back = True
        while came_back:
            came_back = False
            for task, outcome in play_all(self._remote_tasks(workers)):
                if isinstance(outcome, CodeMismatch):
                    self._serializer.send_by_value(outcome)
                    came_back = True
                else:
                    self._keep(task, outcome)
                    self.bar.advance(self._steps(task))

    def _tasks(self, workers: int) -> Iterator[Task]:
        return (task for task in self._workload.tasks(workers) if task.setting not in self.failures)

    def _remote_tasks(self, workers: int) -> Iterator[_RemoteTask]:
        for number, tasks in itertools.groupby(self._tasks(workers), key=lambda task: task.setting):
            try:
                payload = self._serializer.serialize(self._workload.settings[number])
            except WouldaError as error:
                self.failures[number] = Failure(str(error))
                continue
            for task in tasks:
                yield _RemoteTask(task, payload)

    def _keep(self, task: Task, outcome: Any) -> None:
        if isinstance(outcome, Failure):
            self.failures.setdefault(task.setting, outcome)
        else:
            self._workload.keep(task, outcome)

    def _steps(self, task: Task) -> int:
        return len(task.runs) * max(self._workload.settings[task.setting].steps, 1)


def _attempt(setting: Setting, task: Task, progress: Progress = None) -> Any:
    try:
        return task.function(setting, task.runs, progress)
    except WouldaError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())


def _play_remotely(remote: _RemoteTask) -> tuple[Task, Any]:
    """In a worker: the task, with its outcome, a `Failure` or a `CodeMismatch`."""
    task, payload = remote
    try:
        received = deserialize(payload)
    except WouldaError as error:
        return task, Failure(str(error))
    except (Exception, SystemExit) as error:
        return task, Failure(f"A worker cannot load it ({error}). Install what it imports.", traceback.format_exc())
    if isinstance(received, CodeMismatch):
        return task, received
    return task, _attempt(received, task)


def _report_loss(remote: _RemoteTask, error: Exception) -> tuple[Task, Any]:
    return remote.task, Failure(f"The cluster could not play it: {error!r}", traceback.format_exc())
