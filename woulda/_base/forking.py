"""A refusal in place of a hang, in a process that was forked after polars had started its threads.

A fork copies no threads, so polars would wait for them for ever, and it cannot start them again. In such a process,
and only there, its entry points are made to raise an error when woulda calls them. The user's own calls pass.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from woulda.errors import WouldaError

_had_threads = False  # whether polars had any at the latest fork


def watch() -> None:
    """Guard every later fork, and this process if it is a pool's worker that was forked before it imported woulda."""
    if not hasattr(os, "register_at_fork"):
        return
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    if _inherited_polars_from_pool() and _polars_has_threads(os.getppid()):
        _guard()


def _before_fork() -> None:
    global _had_threads
    _had_threads = "polars" in sys.modules and _polars_has_threads(os.getpid())


def _after_fork() -> None:
    if _had_threads:
        _guard()


def _inherited_polars_from_pool() -> bool:
    """Whether `multiprocessing` forked this process with polars loaded. An import here would have started a thread."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or "polars" not in sys.modules:
        return False
    if not multiprocessing.parent_process() or multiprocessing.get_start_method(allow_none=True) != "fork":
        return False
    return not any(name.startswith("polars") for name in _thread_names(os.getpid()))


def _polars_has_threads(process: int) -> bool:
    """Its pools start on first use. The thread that it starts on import is in no query's way."""
    pools = (os.environ.get("POLARS_THREAD_NAME", "polars") + "-0")[:15], "async-executor", "tokio-r"
    return any(name.startswith(pools) for name in _thread_names(process))


def _thread_names(process: int) -> list[str]:
    """Only Linux tells them, cut to 15 characters. It is also the only system on which Python forks unasked."""
    names = []
    for file in Path(f"/proc/{process}/task").glob("*/comm"):
        with suppress(OSError):  # The thread has just ended.
            names.append(file.read_text(errors="replace"))
    return names


def _guard() -> None:
    polars = sys.modules["polars"]
    for kind in (polars.Series, polars.DataFrame, polars.LazyFrame):
        kind.__init__ = _refusing(kind.__init__)
        kind.__getattribute__ = _refusing(kind.__getattribute__)
    for name in ("read_csv", "read_parquet"):
        setattr(polars, name, _refusing(getattr(polars, name)))


def _refusing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if _caller(sys._getframe(1)).startswith("woulda."):
            raise WouldaError(
                "This process was forked from one that had used polars, and polars would hang here. Start the "
                'processes afresh, as multiprocessing.get_context("spawn").Pool() and joblib do, or start them before '
                "the first table or log is made."
            )
        return function(*arguments, **keywords)

    return guarded


def _caller(frame: FrameType | None) -> str:
    """The module that called into polars."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and not module.startswith("polars."):
            return module
        frame = frame.f_back
    return ""
