"""Whole commands in new processes, with a warm kernel cache and a cold one."""

import re

from harness import Job, Seconds, process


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
