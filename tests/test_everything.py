"""The product as one piece."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import woulda
from woulda.agents.registry import AgentSpec, built_in
from woulda.envs import catalogue_index
from woulda.envs.offline_data import LogDomain, LogSizes
from woulda.experiments.play import Setting, check, play

ROOT = Path(__file__).parents[1]
OPTIONS = {"fixed": {"policy": "uniform"}}
# Quick settings for the slow agents. They change how well an agent learns, and not which problems it takes.
OPTIONS |= {
    name: {"policy_kwargs": {"net_arch": [4]}, "n_envs": 4} for name in ("ppo", "maskable-ppo", "a2c", "dqn", "sac")
}
OPTIONS["fast-ppo"] = OPTIONS["ppo"]
OPTIONS |= {name: {"updates": 2} for name in ("cloning", "causal-cloning")}
OPTIONS |= {name: {"updates": 2, "hidden": [4]} for name in ("offline-dqn", "causal-dqn")}
BASE = {"rewards": [0, 1], "mapped": [0, 1], "chances": [[0.5, 0.5]], "images": ["do(X=1)"], "error": 0}
OPTIONS["transfer"] = {"base": BASE, "base_steps": 4}
load = cache(woulda.Problem.load)


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("agent", built_in())
def test_every_agent_plays_every_problem_or_is_refused_with_a_reason(agent):
    spec, played = AgentSpec.parse({"name": agent, **OPTIONS.get(agent, {})}), 0
    for name in catalogue_index.names():
        problem = load(name)
        sources = [LogDomain(problem=problem, differs=(), experimental=20)] if agent == "invariant" else []
        logs = LogSizes(observational=20, experimental=20, sources=sources)
        setting = Setting(problem, spec, 8, logs=logs, model=problem.granted_model)
        try:
            check(setting)
        except woulda.WouldaError as refusal:
            assert re.search(f"does not suit '{name}'. [A-Z].+", str(refusal))
            continue
        finals = play(setting, range(1)).finals
        assert all(np.isfinite(values).all() for values in finals.values()), name
        assert finals.get("counterfactual_regret", 0) >= -1e-9, name
        played += 1
    assert played


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, woulda.cli.main as cli; cli.build(); print(*sys.modules)"
    assert {"torch", "numba", "matplotlib", "polars", "scipy", "pydantic"}.isdisjoint(python(code).split())


def test_the_core_needs_no_extra_and_names_the_one_that_is_missing():
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "stable_baselines3", "sklearn", "pandas", "distributed", "marimo"]))
import woulda
print(woulda.Problem.load("greedy-casino").scm.query("E[Y | do(X=1)]").value)
print(woulda.run("greedy-casino", ["thompson"], runs=2, steps=10).summary()["runs"][0])
try:
    woulda.run("greedy-casino", ["ppo"])
except woulda.WouldaError as error:
    print(error)
"""
    value, runs, error = python(code).splitlines()
    assert (float(value), runs) == (pytest.approx(0.3), "2")
    assert 'pip install ".[deep]"' in error


def test_a_plain_install_brings_no_deep_learning_and_caps_only_numba():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert not [each for each in required if re.search("torch|jax|tensorflow|baselines", each)]
    assert [each.partition(">")[0] for each in required if re.search("<|==|~=", each)] == ["numba"]


def test_kernels_work_with_nowhere_to_cache_them(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "doubling.py").write_text(
        "from woulda._base.compiled import kernel\n@kernel\ndef double(x): return 2 * x"
    )
    (tmp_path / "__pycache__").touch()
    nowhere = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(tmp_path / "file"))
    assert python("import doubling; print(doubling.double(21))", PYTHONPATH=str(tmp_path), **nowhere) == "42\n"


def test_the_kernel_cache_outlives_a_class_that_it_names(tmp_path):
    (tmp_path / "first.py").write_text(
        "from woulda._base.compiled import kernel\n@kernel\ndef first(pair): return pair[0]"
    )
    for module, hits in [("old", 0), ("new", 0), ("new", 1)]:
        (tmp_path / f"{module}.py").write_text("import typing\nclass Pair(typing.NamedTuple):\n a: int\n b: int")
        script = f"from first import first; from {module} import Pair; print(first(Pair(7, 8)), len(first._cache_hits))"
        assert python(script, PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path)) == f"7 {hits}\n"
        (tmp_path / f"{module}.py").unlink()


def test_a_cached_kernel_notices_a_change_in_another_file(tmp_path):
    header = "from woulda._base.compiled import kernel\n"
    (tmp_path / "outer.py").write_text(f"{header}from inner import base\n@kernel\ndef more(): return base() + 1")
    for base in (1, 20):
        (tmp_path / "inner.py").write_text(f"{header}@kernel\ndef base(): return {base}")
        printed = python("import outer; print(outer.more())", PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path))
        assert int(printed) == base + 1


def test_the_contributors_agent_registers_and_runs():
    (source,) = re.findall(r"```py\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    race = "print(woulda.run('no-confounding', ['win-stay'], runs=200, steps=200).summary()['mean'][0])"
    assert float(python(source + race)) == pytest.approx(0.505, abs=0.01)


@pytest.mark.parametrize("name", woulda.__all__)
def test_every_public_name_has_a_docstring_with_an_example(name):
    assert ">>>" in getattr(woulda, name).__doc__


def test_public_names_are_few():
    assert len(woulda.__all__) <= 40


def test_the_command_line_tells_its_version(cli):
    ended = cli("--version")
    assert (ended.status, ended.out) == (0, f"woulda {importlib.metadata.version('woulda')}\n")
