"""A forked process cannot use the threads that polars had started. It must answer or refuse, and never hang."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there does Python fork unasked")

FORK = """
import json, multiprocessing, signal

def attempt(call, answers):
    signal.alarm(60)
    try:
        exec(call, globals())
        answers.put("done")
    except Exception as error:
        answers.put("refused" if type(error).__name__ == "WouldaError" and "spawn" in str(error) else repr(error))

def forked(call):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=attempt, args=(call, answers := context.SimpleQueue()))
    child.start()
    child.join()
    return "hung" if answers.empty() else answers.get()
"""
BEFORE = """
import polars as pl, woulda
from woulda import *
casino = Problem.load("greedy-casino")
results = run(casino, "random", runs=2, steps=5)
outcomes = {"unused": forked("collect(casino, 'uniform', 50).save('early.parquet')")}
log = collect(casino, "uniform", 50)
log.save("log.csv")
log.save("log.parquet")
run(casino, "random", runs=2, steps=5, out="out")
"""
NEED_POLARS = [
    "collect(casino, 'uniform', 50)",
    "casino.scm.sample(5)",
    "log.save('again.parquet')",
    "Log.of('log.csv', action='X', reward='Y')",
    "Log.of('log.parquet', action='X', reward='Y')",
    "evaluate(log, 'always:1')",
    "replay(casino, log, 'always:1')",
    "fit(log.table, 'X -> Y')",
    "results.summary()",
    "results.trace('random')",
    "results.report('report.html')",
    "load('out').mean('random')",
    "run(casino, 'random', runs=2, steps=5, out='new')",
    "run(casino, {'name': 'fixed', 'policy': 'always:1'}, runs=2, steps=5)",
]
NEED_NONE = [
    "assert run(casino, 'random', runs=2, steps=5).mean('random') == results.mean('random')",
    "assert casino.scm.query('E(Y | do(X=1))').value > 0",
    "assert len(log.table['Y'].to_numpy()) == 50",
]


def outcomes_of(script, folder):
    code = f"{FORK}\n{script}\nprint(json.dumps(outcomes))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=folder))


def test_only_what_would_need_the_parent_s_threads_is_refused(tmp_path):
    script = f"{BEFORE}\noutcomes |= {{call: forked(call) for call in {NEED_POLARS + NEED_NONE}}}\nlog.save('end.csv')"
    expected = dict.fromkeys(NEED_POLARS, "refused") | dict.fromkeys(["unused", *NEED_NONE], "done")
    assert outcomes_of(script, tmp_path) == expected


def test_also_where_only_the_child_imports_woulda(tmp_path):
    call = "import woulda; woulda.SCM(equations={'X': '1'}).sample(5)"
    script = f"import polars as pl\npl.DataFrame({{'x': [2, 1]}}).write_csv('x.csv')\noutcomes = forked({call!r})"
    assert outcomes_of(script, tmp_path) == "refused"
