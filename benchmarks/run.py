"""Time woulda beside its peers: `python benchmarks/run.py [--seed N] [--only TEXT] [TOPIC ...]`."""

import argparse
import importlib
import math
import os
import tracemalloc
from pathlib import Path

from harness import best_time

HEADER = "| job | woulda | fastest peer | ratio | target | peak MB |\n|---|--:|---|--:|---|--:|"


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def peak_megabytes(work):
    """The most memory that Python and NumPy allocate during one call."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure(job):
    """How far the job is above its target (below 1 is a miss), and its row of the table."""
    ours = best_time(job.ours, job.repeats)
    memory = f"{peak_megabytes(job.ours):.0f}" if job.repeats else ""
    peer = ratio = target = ""
    margin = math.inf
    if job.peers:
        seconds, name = min((best_time(work, job.repeats), name) for name, work in job.peers.items())
        peer, ratio, target = f"{name}, {duration(seconds)}", f"{seconds / ours:.3g}x", f"{job.target:.3g}x"
        margin = seconds / ours / job.target
    elif job.limit:
        margin, target = job.limit / ours, duration(job.limit)
    missed = " **missed**" if margin < 1 else ""
    return margin, f"| {job.name} | {duration(ours)} | {peer} | {ratio} | {target}{missed} | {memory} |"


def main():
    topics = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", default=topics, help=", ".join(topics))
    parser.add_argument("--seed", type=int, default=0, help="draws the inputs")
    parser.add_argument("--only", default="", help="jobs whose name holds this text")
    options = parser.parse_args()
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ[variable] = "1"
    rows = []
    for topic in options.topics:
        for job in importlib.import_module(f"bench_{topic}").jobs(options.seed):
            if options.only in job.name:
                rows.append(measure(job))
                print(rows[-1][1], flush=True)
    print("\nWorst first:\n", HEADER, *(row for _, row in sorted(rows)), sep="\n")


if __name__ == "__main__":
    main()
