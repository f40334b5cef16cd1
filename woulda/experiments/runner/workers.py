"""Playing blocks: in this process, in local processes, or on a Dask cluster. Only this process ever writes results."""

import itertools
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from woulda.errors import WouldaError
from woulda.experiments.play import Setting, play
from woulda.experiments.results.blocks import Block, missing
from woulda.experiments.results.cell import Cell
from woulda.experiments.results.store import Folder, Store
from woulda.experiments.runner import cluster, processes
from woulda.experiments.runner.parcels import OtherCode, Packer, Parcel, unpack
from woulda.experiments.runner.progress import Bar

_WORTH_WORKERS = 10.0  # seconds of work left; starting workers takes about two
_ENOUGH_CELLS_A_WORKER = 16

Progress = Callable[[int], None] | None


class Failure(NamedTuple):
    """An exception, as text. A `WouldaError` explains itself, and has no traceback."""

    reason: str
    traceback: str


class Task(NamedTuple):
    """Some runs of one of a job's settings, and the function that plays them."""

    setting: int
    runs: range
    function: Callable[[Setting, range, Progress], Any]


class Work(Protocol):
    """What a job is to play, and what becomes of the outcomes."""

    settings: list[Setting]

    def tasks(self, workers: int) -> Iterator[Task]:
        """Those that are not done yet, setting by setting, cut for so many workers."""

    def keep(self, task: Task, outcome: Any) -> None:
        """Take what a task's function returned."""


@dataclass(frozen=True)
class Workers:
    """Who plays. With `jobs=None` this process starts alone, and calls on every core if the job proves long."""

    jobs: int | None = 1
    cluster: Any = None
    progress: bool = True
    experiment: str = field(default_factory=lambda: uuid.uuid4().hex)  # For each, workers import the user's code anew.

    def __post_init__(self) -> None:
        if self.jobs is not None and (not isinstance(self.jobs, Integral) or (self.jobs < 1 and self.jobs != -1)):
            raise WouldaError(f"jobs is {self.jobs!r}. Give a number of processes, or -1 for one on each core.")

    def fill(self, store: Store, cells: list[Cell], title: str = "Running") -> dict[Cell, Failure]:
        """Play every block that the store lacks, and return the cells that raised an exception."""
        return {cells[index]: failure for index, failure in self.do(_Blocks(store, cells), title).items()}

    def do(self, work: Work, title: str) -> dict[int, Failure]:
        """Play every task, and return the settings that raised an exception."""
        job = _Job(work, Packer(self.experiment), title, self.progress)
        try:
            if self.cluster is not None:
                job.on_cluster(self.cluster)
            elif self.jobs in (1, None):
                job.here(may_hand_over=self.jobs is None)
            else:
                job.in_processes(int(self.jobs or -1))
        finally:
            job.bar.close()
        return dict(sorted(job.failures.items()))


class _Blocks:
    """The blocks that a store lacks."""

    def __init__(self, store: Store, cells: list[Cell]) -> None:
        self.store, self.cells = store, cells
        self.settings: list[Setting] = [cell.setting for cell in cells if cell.setting]

    def tasks(self, workers: int) -> Iterator[Task]:
        """Their size is a power of two. Few cells are cut finer, to keep workers busy."""
        pieces = 1 if workers == 1 or len(self.cells) >= _ENOUGH_CELLS_A_WORKER * workers else 2 * workers
        leaves = workers > 1 or isinstance(self.store, Folder)
        for index, cell in enumerate(self.cells):
            size = min(_largest_block(self.settings[index], leaves), 1 << (-(-cell.runs // pieces) - 1).bit_length())
            for runs in list(missing(self.store.finished(cell), cell.runs, size)):
                yield Task(index, runs, _block)

    def keep(self, task: Task, outcome: Block) -> None:
        self.store.put(self.cells[task.setting], outcome)


class _Job:
    def __init__(self, work: Work, packer: Packer, title: str, progress: bool) -> None:
        self.work, self.packer = work, packer
        self.failures: dict[int, Failure] = {}
        self.bar = Bar(sum(map(self._steps, self._tasks(1))), title, progress)

    def here(self, may_hand_over: bool) -> None:
        paces = deque([0.0], maxlen=2)  # the lesser of two, since a kernel may have been compiled during one
        for task in self._tasks(1):
            if may_hand_over and min(paces) * (self.bar.total - self.bar.done) > _WORTH_WORKERS and _cores() > 1:
                return self.in_processes(-1)
            started = time.perf_counter()
            self._keep(task, _attempt(self.work.settings[task.setting], task, self.bar.advance))
            paces.append((time.perf_counter() - started) / self._steps(task))
        return None

    def in_processes(self, jobs: int) -> None:
        count = _cores() if jobs == -1 else min(jobs, 4 * _cores())
        self._send(count, lambda calls: processes.outcomes(count, _play_parcel, calls))

    def on_cluster(self, address: Any) -> None:
        def lost(arguments: tuple[Any, ...], error: Exception) -> tuple[Task, Failure]:
            return arguments[1], Failure(f"The cluster could not play it: {error!r}", traceback.format_exc())

        with cluster.connected(address) as client:
            self._send(cluster.threads(client), lambda calls: cluster.outcomes(client, _play_parcel, calls, lost))

    def _send(self, workers: int, outcomes: Callable[[Iterator[Any]], Iterable[tuple[Task, Any]]]) -> None:
        """Tasks come back unplayed where a worker finds other code than this process has, and then go with its own."""
        came_back = True
        while came_back:
            came_back = False
            for task, outcome in outcomes(self._parcels(workers)):
                if isinstance(outcome, OtherCode):
                    self.packer.enclose(outcome)
                    came_back = True
                else:
                    self._keep(task, outcome)
                    self.bar.advance(self._steps(task))

    def _tasks(self, workers: int) -> Iterator[Task]:
        return (task for task in self.work.tasks(workers) if task.setting not in self.failures)

    def _parcels(self, workers: int) -> Iterator[tuple[Parcel, Task]]:
        for index, tasks in itertools.groupby(self._tasks(workers), key=lambda task: task.setting):
            try:
                parcel = self.packer.pack(self.work.settings[index])
            except WouldaError as error:
                self.failures[index] = Failure(str(error), "")
                continue
            yield from ((parcel, task) for task in tasks)

    def _keep(self, task: Task, outcome: Any) -> None:
        if isinstance(outcome, Failure):
            self.failures.setdefault(task.setting, outcome)
        else:
            self.work.keep(task, outcome)

    def _steps(self, task: Task) -> int:
        return len(task.runs) * self.work.settings[task.setting].steps


def _largest_block(setting: Setting, leaves: bool) -> int:
    """A power of two. Short batched runs are so fast that if each batch `leaves` memory, that adds a tenth."""
    if setting.problem.largest_batch:
        return min(setting.agent.batch, setting.problem.largest_batch)
    return setting.agent.batch * (4 if leaves and setting.agent.batch >= 512 and setting.steps <= 2000 else 1)


def _cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def _block(setting: Setting, runs: range, progress: Progress) -> Block:
    return Block.of(play(setting, runs, progress), runs)


def _attempt(setting: Setting, task: Task, progress: Progress = None) -> Any:
    try:
        return task.function(setting, task.runs, progress)
    except WouldaError as error:
        return Failure(str(error), "")
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())


def _play_parcel(parcel: Parcel, task: Task) -> tuple[Task, Any]:
    try:
        unpacked = unpack(parcel)
    except WouldaError as error:
        return task, Failure(str(error), "")
    except (Exception, SystemExit) as error:
        return task, Failure(f"A worker cannot load it ({error}). Install what it imports.", traceback.format_exc())
    return task, unpacked if isinstance(unpacked, OtherCode) else _attempt(unpacked, task)
