"""Whole commands in new processes, with a warm kernel cache and a cold one."""

import os
import re
import subprocess
import sys
import tempfile

from harness import Job, Seconds


def process(*arguments, cold=False):
    """CPU seconds of one Python process, in an empty folder."""

    def work():
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | ({"NUMBA_CACHE_DIR": folder} if cold else {})
            before = os.times()
            subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True)
            after = os.times()
        return Seconds(after.children_user + after.children_system - before.children_user - before.children_system)

    return work


def command(line, **options):
    return process("-m", "woulda", *re.findall(r"P\(.*\)|\S+", line), **options)


def jobs(seed):
    yield Job(
        "woulda --help", command("--help"), {"import gymnasium": process("-c", "import gymnasium")}, 0.4, repeats=5
    )
    warm, cold = command("run mabuc-2015 --out out"), command("run mabuc-2015 --out out", cold=True)
    yield Job("woulda run mabuc-2015", warm, limit=5, repeats=1)
    yield Job("woulda run mabuc-2015, the first time: compiling", lambda: Seconds(cold() - warm()), limit=10, repeats=0)
    pgmpy = {"import pgmpy": process("-c", "import pgmpy.models, pgmpy.inference")}
    yield Job("woulda query", command("query greedy-casino P(Y[X=0]=1 | X=1)"), pgmpy, repeats=1)
    yield Job("woulda sample, 100,000 rows", command("sample simpson -n 100000 -o rows.csv"), pgmpy, repeats=1)
    for line in ("list", "show pomis-3", "collect medical -n 1000 -o log.csv"):
        yield Job(f"woulda {line}", command(line), limit=2, repeats=1)
