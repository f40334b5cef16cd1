"""Calling a function many times in other processes: local ones, which end when this one does, or a Dask cluster's."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from woulda._base.fingerprint import fingerprint
from woulda.errors import WouldaError, import_extra

Argument = TypeVar("Argument")
Outcome = TypeVar("Outcome")

_SECONDS_BETWEEN_POLLS = 0.2
_IDLE_SECONDS_IN_A_POOL = 2  # joblib's default is five minutes


def cores() -> int:
    """How many processors this process may use."""
    import joblib

    return int(joblib.cpu_count())


def map_in_processes(
    count: int, function: Callable[[Argument], Outcome], arguments: Iterator[Argument]
) -> Iterator[Outcome]:
    """What each call returns, as it comes. A backend that the user chose for joblib is used if it can do that."""
    import joblib
    from joblib.externals.loky import BrokenProcessPool

    backend, _ = joblib.parallel.get_active_backend()
    if not backend.supports_return_generator:
        backend = joblib.parallel.LokyBackend()
    options: dict[str, Any] = {}
    if isinstance(backend, joblib.parallel.LokyBackend):
        # joblib keeps its workers for the next call with the same arguments. They inherited these as they started.
        inherited = fingerprint([str(Path.cwd()), sys.path, sorted(os.environ.items())])
        options = {"initializer": _start_worker, "initargs": (os.getpid(), inherited)}
        if multiprocessing.parent_process():  # A pool's process waits for its idle workers before it exits.
            options["idle_worker_timeout"] = _IDLE_SECONDS_IN_A_POOL
    parallel = joblib.Parallel(count, backend, batch_size=1, return_as="generator_unordered", **options)
    try:
        yield from parallel(joblib.delayed(function)(argument) for argument in arguments)
    except BrokenProcessPool as error:
        raise WouldaError(
            "A worker process died, from lack of memory or a crash in an agent. Finished blocks are safe: "
            "run the experiment again with fewer jobs."
        ) from error


def _start_worker(parent: int, inherited: str) -> None:
    sys.stdout = sys.stderr  # What an agent prints must not spoil --json.
    if os.name == "posix":
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """An orphan gets another parent. So this needs nothing of the old one, which may have had no time to tell it."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_POLLS)
    os._exit(1)


@contextlib.contextmanager
def dask_client(address: object) -> Iterator[Any]:
    """A client of the scheduler at this address, or of this cluster. A client that is given is used, and left open."""
    distributed = import_extra("distributed", "cluster", "Running on a cluster")
    # Dask logs a traceback for each lost connection, which is reported here instead.
    with _silenced("distributed"), _silenced("distributed.client"), contextlib.ExitStack() as opened:
        if isinstance(address, distributed.Client):
            client = address
            if client.status != "running" or client.asynchronous:
                raise WouldaError("The Dask client is closed or asynchronous. Give its cluster, or an address.")
        else:
            try:
                client = opened.enter_context(distributed.Client(address, set_as_default=False))
            except (OSError, ValueError, TypeError) as error:
                raise WouldaError(f"No Dask scheduler answers at {address!r} ({error}). Check its address.") from error
        try:
            yield client
        except Exception as error:
            if client.status == "running":
                raise
            raise WouldaError(
                "The cluster's scheduler is gone. Finished blocks are safe: run the experiment again."
            ) from error


def cluster_threads(client: Any) -> int:
    """How many calls the cluster can make at once."""
    return max(1, sum(client.nthreads().values()))


def map_on_cluster(
    client: Any,
    function: Callable[[Argument], Outcome],
    arguments: Iterator[Argument],
    if_lost: Callable[[Argument, Exception], Outcome],
) -> Iterator[Outcome]:
    """What each call returns, as it comes, or what `if_lost` makes of a call that the cluster gave up on.

    A few calls are kept waiting for each thread. The scheduler moves a dead worker's calls to another. joblib's Dask
    backend would not do: it hangs on a call that the cluster gave up on, and leaves a cluster of one thread unused.
    """
    from distributed import as_completed

    completed = as_completed(loop=client.loop)
    queue_length = max(256, 4 * cluster_threads(client))
    pending: dict[Any, Argument] = {}
    try:
        while True:
            for argument in itertools.islice(arguments, queue_length - len(pending)):
                future = client.submit(function, argument, pure=False)
                pending[future] = argument
                completed.add(future)
            if not pending:
                return
            future = next(completed)
            argument = pending.pop(future)
            try:
                yield future.result()
            except Exception as error:
                if client.status != "running":
                    raise
                yield if_lost(argument, error)
    finally:
        if pending and client.status == "running":  # The user's own client stays open, and would play on.
            client.cancel(list(pending))


@contextlib.contextmanager
def _silenced(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        logger.setLevel(level)
