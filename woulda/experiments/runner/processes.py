"""Calling a function many times in local processes, which end when this one does."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from woulda._base.fingerprint import fingerprint
from woulda.errors import WouldaError

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.2
_IDLE_SECONDS_IN_A_POOL = 2  # joblib's default is five minutes


def outcomes(count: int, function: Callable[..., T], calls: Iterator[tuple[Any, ...]]) -> Iterator[T]:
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
        yield from parallel(joblib.delayed(function)(*arguments) for arguments in calls)
    except BrokenProcessPool as error:
        raise WouldaError(
            "A worker process died, from lack of memory or a crash in an agent. Finished blocks are safe: "
            "run the experiment again with fewer jobs."
        ) from error


def _start_worker(parent: int, inherited: str) -> None:
    sys.stdout = sys.stderr  # What an agent prints must not spoil --json.
    if os.name == "posix":
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """An orphan gets another parent. So this needs nothing of the old one, which may have had no time to tell it."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)
