"""Time woulda beside its peers, and print the rows worst first."""

import argparse
import cProfile
import gc
import importlib
import math
import os
import pstats
import re
import sys
import tracemalloc
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from harness import Growth, Seconds, best_time

GROWTH_SLACK = 1.5  # timings differ by this much between repeats, and as arrays outgrow the processor's cache
QUICK_SECONDS = 0.1  # Nobody waits for one such call.
NO_TARGET = sys.float_info.max  # as a margin, which sorts after all the others that have a peer
SMALL_MEGABYTES = 10  # below this, growth of memory says nothing


class Row(NamedTuple):
    margin: float  # how far the job is above its target; below 1 is a miss
    seconds: float
    cells: list[str]
    why: str


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def resident_peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def peak_megabytes(work):
    """The most memory that one call adds: what Python and NumPy allocate, or the rise in resident memory if more."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_peak()
    work()
    resident = resident_peak() - before
    tracemalloc.start()
    work()
    traced = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return max(resident, traced)


def cost(work, repeats):
    """Seconds and peak megabytes. A job that is timed only once has no figure for memory, unless it is a process."""
    seconds = best_time(work, repeats)
    if isinstance(seconds, Seconds) and seconds.megabytes:
        return seconds, seconds.megabytes
    return seconds, peak_megabytes(work) if repeats else None


def row(margin, name, seconds, against, ratio, target, megabytes, why=""):
    missed = " **missed**" if margin < 1 else ""
    memory = "" if megabytes is None else f"{megabytes:.0f}"
    name = name.replace("|", "\\|")
    return Row(margin, seconds, [name, duration(seconds), against, ratio, target + missed, memory], why)


def line(cells):
    return f"| {' | '.join(cells)} |"


def measure(job):
    ours, megabytes = cost(job.ours, job.repeats)
    peer = ratio = target = ""
    margin = math.inf
    if job.peers:
        seconds, name = min((best_time(work, job.repeats), name) for name, work in job.peers.items())
        peer, ratio, target = f"{name}, {duration(seconds)}", f"{seconds / ours:,.3g}x", f"{job.target:.3g}x"
        ratio = f"{seconds / ours:,.0f}x" if "e+" in ratio else ratio
        margin = seconds / ours / job.target
        if job.once and ours < QUICK_SECONDS:
            margin, target = NO_TARGET, "none"
    elif job.limit:
        margin, target = job.limit / ours, duration(job.limit)
    return row(margin, job.name, ours, peer, ratio, target, megabytes, job.why)


def measure_growth(job):
    (small, little), (large, much) = cost(job.build(1), 1), cost(job.build(10), 1)
    allowed = job.needed * GROWTH_SLACK
    margin = allowed / max(large / small, much / max(little, SMALL_MEGABYTES))
    against = f"a tenth: {duration(small)}, {little:.0f} MB"
    ratio = f"{large / small:.3g}x the time"
    return row(margin, f"growth: {job.name}", large, against, ratio, f"{allowed:g}x", much, job.why)


def profile(job):
    work = job.build(10) if isinstance(job, Growth) else job.ours
    work()
    with cProfile.Profile() as profiler:
        work()
    print(job.name)
    pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(15)


def tables(rows):
    """What is missed and why; the rows with a target, worst first; and the rest, slowest first."""
    rows = sorted(rows, key=lambda row: (row.margin, -row.seconds))
    causes = defaultdict(list)
    for row in rows:
        if row.margin < 1:
            causes[row.why or "**Not explained.**"].append(row.cells[0])
    missed = [["<br>".join(names), why] for why, names in causes.items()]
    judged = [row.cells for row in rows if row.margin < math.inf]
    others = [[*row.cells[:2], row.cells[-1]] for row in rows if row.margin == math.inf]
    parts = {
        "## Missed\n\n| job | what its profile shows |\n|---|---|": missed,
        "## Worst first\n\n| job | woulda | against | ratio | target | peak MB |\n|---|--:|---|--:|---|--:|": judged,
        "## With no peer, slowest first\n\n| job | woulda | peak MB |\n|---|--:|--:|": others,
    }
    return "\n".join("\n".join([head, *map(line, body), ""]) for head, body in parts.items() if body)


def main():
    topics = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", default=topics, help=", ".join(topics))
    parser.add_argument("--seed", type=int, default=0, help="draws the inputs")
    parser.add_argument("--only", default="", help="jobs whose name holds this text")
    parser.add_argument("--profile", action="store_true", help="show where our time goes, instead of timing")
    parser.add_argument("--page", type=Path, help="a Markdown page, whose sections are replaced by this run's tables")
    options = parser.parse_args()
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ[variable] = "1"
    os.environ |= {"PJRT_NPROC": "1", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}  # JAX's threads
    rows = []
    for topic in options.topics:
        for job in importlib.import_module(f"bench_{topic}").jobs(options.seed):
            if options.only not in job.name:
                continue
            gc.freeze()  # One sweep over the objects of torch and jax would cost more than many a job.
            if options.profile:
                profile(job)
            else:
                rows.append(measure_growth(job) if isinstance(job, Growth) else measure(job))
                print(line(rows[-1].cells), file=sys.stderr, flush=True)
    print(f"\n{tables(rows)}")
    if options.page:
        options.page.write_text(options.page.read_text().partition("\n## ")[0] + "\n" + tables(rows))


if __name__ == "__main__":
    main()
