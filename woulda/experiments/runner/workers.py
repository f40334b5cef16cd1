"""Playing blocks: in this process, in local processes, or on a Dask cluster. Only this process ever writes results."""

import contextlib
import functools
import itertools
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from woulda.errors import WouldaError
from woulda.experiments.play import Setting, play
from woulda.experiments.results.blocks import Block, missing
from woulda.experiments.results.cell import Cell, version
from woulda.experiments.results.store import Folder, Store
from woulda.experiments.runner import cluster
from woulda.experiments.runner.progress import Bar

_WORTH_WORKERS = 10.0  # seconds of work left; starting workers takes about two
_ENOUGH_CELLS_A_WORKER = 16


class Failure(NamedTuple):
    """An exception, as text. A `WouldaError` explains itself, and has no traceback."""

    reason: str
    traceback: str


class _Task(NamedTuple):
    cell: int
    runs: range


@dataclass(frozen=True)
class Workers:
    """Who plays. With `jobs=None` this process starts alone, and calls on every core if the job proves long."""

    jobs: int | None = 1
    cluster: Any = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.jobs is not None and (not isinstance(self.jobs, Integral) or (self.jobs < 1 and self.jobs != -1)):
            raise WouldaError(f"jobs is {self.jobs!r}. Give a number of processes, or -1 for one on each core.")

    def fill(self, store: Store, cells: list[Cell], title: str = "Running") -> dict[Cell, Failure]:
        """Play every block that the store lacks, and return the cells that raised an exception."""
        job = _Job(store, cells, title, self.progress)
        try:
            if self.cluster is not None:
                job.on_cluster(self.cluster)
            elif self.jobs in (1, None):
                job.here(may_hand_over=self.jobs is None)
            else:
                job.in_processes(int(self.jobs or -1))
        finally:
            job.bar.close()
        return {cells[index]: failure for index, failure in sorted(job.failures.items())}


class _Job:
    def __init__(self, store: Store, cells: list[Cell], title: str, progress: bool) -> None:
        self.store, self.cells = store, cells
        self.settings: list[Setting] = [cell.setting for cell in cells if cell.setting]
        self.failures: dict[int, Failure] = {}
        self.bar = Bar(sum(map(self._steps, self._tasks(1))), title, progress)

    def here(self, may_hand_over: bool) -> None:
        paces = deque([0.0], maxlen=2)  # the lesser of two, since a kernel may have been compiled during one
        for task in self._tasks(1):
            if may_hand_over and min(paces) * (self.bar.total - self.bar.done) > _WORTH_WORKERS and _cores() > 1:
                return self.in_processes(-1)
            started = time.perf_counter()
            self._keep(task, _attempt(self.settings[task.cell], task.runs, self.bar.advance))
            paces.append((time.perf_counter() - started) / self._steps(task))
        return None

    def in_processes(self, jobs: int) -> None:
        import joblib
        from joblib.externals.loky import BrokenProcessPool

        count = _cores() if jobs == -1 else min(jobs, 4 * _cores())
        calls = (joblib.delayed(_play_packed)(*packed) for packed in self._packed(count))
        try:
            self._collect(joblib.Parallel(count, batch_size=1, return_as="generator_unordered")(calls))
        except BrokenProcessPool as error:
            raise WouldaError(
                "A worker process died, from lack of memory or a crash in an agent. Finished blocks are safe: "
                "run the experiment again with fewer jobs."
            ) from error

    def on_cluster(self, address: Any) -> None:
        def lost(arguments: tuple[Any, ...], error: Exception) -> tuple[_Task, Failure]:
            return arguments[1], Failure(f"The cluster could not play it: {error!r}", traceback.format_exc())

        with cluster.connected(address) as client:
            self._collect(cluster.outcomes(client, _play_packed, self._packed(cluster.threads(client)), lost))

    def _tasks(self, workers: int) -> Iterator[_Task]:
        """The blocks still to play, of a size that is a power of two. Few cells are cut finer, to keep workers busy."""
        pieces = 1 if workers == 1 or len(self.cells) >= _ENOUGH_CELLS_A_WORKER * workers else 2 * workers
        leaves = workers > 1 or isinstance(self.store, Folder)
        for index, cell in enumerate(self.cells):
            size = min(_largest_block(self.settings[index], leaves), 1 << (-(-cell.runs // pieces) - 1).bit_length())
            for runs in list(missing(self.store.finished(cell), cell.runs, size)):
                if index not in self.failures:
                    yield _Task(index, runs)

    def _packed(self, workers: int) -> Iterator[tuple[bytes, _Task, str]]:
        import cloudpickle

        for index, tasks in itertools.groupby(self._tasks(workers), key=lambda task: task.cell):
            try:
                setting = cloudpickle.dumps(self.settings[index])
            except Exception as error:
                self.failures[index] = Failure(f"It cannot be sent to a worker ({error}). Run it with one job.", "")
                continue
            yield from ((setting, task, version("woulda")) for task in tasks)

    def _collect(self, outcomes: Iterable[tuple[_Task, Block | Failure]]) -> None:
        for task, outcome in outcomes:
            self._keep(task, outcome)
            self.bar.advance(self._steps(task))

    def _keep(self, task: _Task, outcome: Block | Failure) -> None:
        if isinstance(outcome, Failure):
            self.failures.setdefault(task.cell, outcome)
        else:
            self.store.put(self.cells[task.cell], outcome)

    def _steps(self, task: _Task) -> int:
        return len(task.runs) * self.cells[task.cell].steps


def _largest_block(setting: Setting, leaves: bool) -> int:
    """A power of two. Short batched runs are so fast that if each batch `leaves` memory, that adds a tenth."""
    if setting.problem.simulator:
        return min(setting.agent.batch, 16)
    return setting.agent.batch * (4 if leaves and setting.agent.batch >= 512 and setting.steps <= 2000 else 1)


def _cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def _attempt(setting: Setting, runs: range, progress: Callable[[int], None] | None = None) -> Block | Failure:
    try:
        return Block.of(play(setting, runs, progress), runs)
    except WouldaError as error:
        return Failure(str(error), "")
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())


def _play_packed(setting: bytes, task: _Task, wanted: str) -> tuple[_Task, Block | Failure]:
    if version("woulda") != wanted:
        return task, Failure(f"A worker has woulda {version('woulda')}. Install {wanted} on every worker.", "")
    try:
        unpacked = _unpack(setting, threading.get_ident())
    except Exception as error:
        return task, Failure(f"A worker cannot load it ({error}). Install what it imports.", traceback.format_exc())
    with contextlib.redirect_stdout(sys.stderr):  # what an agent prints must not spoil --json
        return task, _attempt(unpacked, task.runs)


@functools.lru_cache(maxsize=8)
def _unpack(setting: bytes, thread: int) -> Setting:
    """Each thread keeps its latest settings, and so whatever their problems have worked out."""
    import cloudpickle

    unpacked: Setting = cloudpickle.loads(setting)
    return unpacked
