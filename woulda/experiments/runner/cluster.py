"""Calling a function many times on a Dask cluster."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from woulda.errors import WouldaError, import_extra

T = TypeVar("T")
Arguments = tuple[Any, ...]


@contextlib.contextmanager
def connected(address: Any) -> Iterator[Any]:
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


def threads(client: Any) -> int:
    """How many calls the cluster can make at once."""
    return max(1, sum(client.nthreads().values()))


def outcomes(
    client: Any, function: Callable[..., T], calls: Iterator[Arguments], lost: Callable[[Arguments, Exception], T]
) -> Iterator[T]:
    """What each call returns, as it comes, or what `lost` makes of a call that the cluster gave up on.

    A few calls are kept waiting for each thread. The scheduler moves a dead worker's calls to another.
    """
    from distributed import as_completed

    running, most = as_completed(loop=client.loop), max(256, 4 * threads(client))
    waiting: dict[Any, Arguments] = {}
    try:
        while True:
            for arguments in itertools.islice(calls, most - len(waiting)):
                future = client.submit(function, *arguments, pure=False)
                waiting[future] = arguments
                running.add(future)
            if not waiting:
                return
            future = next(running)
            arguments = waiting.pop(future)
            try:
                yield future.result()
            except Exception as error:
                if client.status != "running":
                    raise
                yield lost(arguments, error)
    finally:
        if waiting and client.status == "running":  # The user's own client stays open, and would play on.
            client.cancel(list(waiting))


@contextlib.contextmanager
def _silenced(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        logger.setLevel(level)
