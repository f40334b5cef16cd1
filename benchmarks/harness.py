"""What every benchmark shares. A benchmark is a file `bench_TOPIC.py` whose `jobs(seed)` yields `Job`s."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Job:
    """One piece of work, done by woulda and by each peer.

    Every callable does the same amount of work. It is called once to warm up, and then timed in CPU seconds. One that
    measures itself (a subprocess, or a peer scaled up from a smaller size) returns `Seconds`.
    """

    name: str
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]] = field(default_factory=dict)
    target: float = 2.0  # how many times faster than the fastest peer
    limit: float | None = None  # or: the most seconds that it may take
    repeats: int = 3  # 0 times the first call, with no warm-up


class Seconds(float):
    """A time that a callable measured by itself."""


def timed(work):
    """CPU seconds of one call."""
    start = time.process_time()
    result = work()
    return float(result) if isinstance(result, Seconds) else time.process_time() - start


def scaled(work, factor):
    """A slow peer, timed on 1/factor of the job."""
    return lambda: Seconds(timed(work) * factor)


def best_time(work, repeats):
    """The least of `repeats` timings, after a warm-up."""
    first = timed(work)
    return min((timed(work) for _ in range(repeats)), default=first)
