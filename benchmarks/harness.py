"""What every benchmark shares. A benchmark is a file `bench_TOPIC.py` whose `jobs(seed)` yields `Job`s."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

Work = Callable[[], object]

# A child inherits its parent's peak memory, so a small process stands between us and the one that is measured.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


@dataclass
class Job:
    """One piece of work, done by woulda and by each peer.

    Every callable does the same amount of work. It is called once to warm up, and then timed in CPU seconds. One that
    measures itself (a subprocess, or a peer scaled up from a smaller size) returns `Seconds`.
    """

    name: str
    ours: Work
    peers: dict[str, Work] = field(default_factory=dict)
    target: float = 2.0  # how many times faster than the fastest peer
    limit: float | None = None  # or: the most seconds that it may take
    repeats: int = 3  # 0 times the first call, with no warm-up
    once: bool = False  # one call that users do not make in a loop, which has no target if it is quick
    why: str = ""  # what `--profile` shows to stand between this job and its target


@dataclass
class Growth:
    """One job at two sizes: `build(1)` and `build(10)` return the work at the usual size and at ten times that."""

    name: str
    build: Callable[[int], Work]
    needed: float = 10  # how many times more work the larger job holds
    why: str = ""


class Seconds(float):
    """A time that a callable measured by itself, with the peak memory of its process if it had its own."""

    megabytes: float | None = None


def timed(work):
    """CPU seconds of one call."""
    start = time.process_time()
    result = work()
    return result if isinstance(result, Seconds) else time.process_time() - start


def scaled(work, factor):
    """A slow peer, timed on 1/factor of the job."""
    return lambda: Seconds(timed(work) * factor)


def best_time(work, repeats):
    """The least of `repeats` timings, after a warm-up."""
    first = timed(work)
    return min((timed(work) for _ in range(repeats)), default=first)


def process(*arguments, cold=False):
    """Work that runs Python with these arguments, in a new process and an empty folder; `cold` has no kernel cache."""

    def work():
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | ({"NUMBA_CACHE_DIR": folder} if cold else {})
            environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its byte code
            line = [sys.executable, "-c", METER, sys.executable, *map(str, arguments)]
            done = subprocess.run(line, cwd=folder, env=environment, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        seconds, kilobytes = done.stdout.split()
        measured = Seconds(seconds)
        measured.megabytes = int(kilobytes) / 1e3
        return measured

    return work
