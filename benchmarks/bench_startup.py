"""Whole commands in new processes, with a warm kernel cache and a cold one."""

import shlex
import tempfile
from pathlib import Path

from harness import Job, Seconds, process

import woulda


def command(line, **options):
    return process("-m", "woulda", *shlex.split(line), **options)


def jobs(seed):
    gymnasium = {"import gymnasium": process("-c", "import gymnasium")}
    yield Job("woulda --help", command("--help"), gymnasium, target=0.4, repeats=5)
    study = f"run mabuc-2015 --out out --seed {seed}"
    warm, cold = command(study), command(study, cold=True)
    yield Job("woulda run mabuc-2015", warm, limit=5, repeats=1)
    yield Job("woulda run mabuc-2015, the first time: compiling", lambda: Seconds(cold() - warm()), limit=10, repeats=0)

    pgmpy = {"import pgmpy": process("-c", "import pgmpy.models, pgmpy.inference")}
    for name, line in {
        "query": "query greedy-casino 'P(Y[X=0]=1 | X=1)'",
        "sample, 100,000 rows": f"sample simpson -n 100000 --seed {seed} -o rows.csv",
    }.items():
        yield Job(f"woulda {name}", command(line), pgmpy, repeats=1)
        yield Job(f"woulda {name}, with no kernel cache", command(line, cold=True), limit=10, repeats=0)
    for problem in ("GreedyCasino", "WindyCartpole"):
        first = f"import gymnasium; env = gymnasium.make('woulda:woulda/{problem}-v0'); env.reset(); env.step(0)"
        yield Job(
            f"a first step of {problem}, with no kernel cache", process("-c", first, cold=True), limit=10, repeats=0
        )

    with tempfile.TemporaryDirectory() as folder:
        woulda.run("greedy-casino", ["thompson", "ucb"], 1000, 1000, seed, out=folder, progress=False)
        woulda.collect("medical", episodes=1000, seed=seed).save(log := Path(folder, "log.csv"))
        for line in ("list", "learn", "play", "show pomis-3", "show sepsis", f"report {folder}"):
            yield Job(f"woulda {line.replace(folder, 'DIR')}", command(line), limit=3, repeats=1)
        why = "Of 10,000,000 replayed steps, abduction takes 45% and the rollouts 40%."
        yield Job(
            "woulda replay, 1,000 episodes x 100 draws", command(f"replay medical {log}"), limit=3, repeats=1, why=why
        )
    yield Job("woulda bench --quick", command(f"bench thompson --quick --seed {seed} --jobs 1"), limit=60, repeats=0)
