"""Every command, as on Windows: output redirected under cp1252, and workers that start from nothing."""

import io
import json
import shlex
import sys

import pytest

from woulda.cli.main import COMMANDS, main
from woulda.experiments import suite

MODEL = """
name = "казино → Λ"
[noise]
mood = "bernoulli(0.5)"
[values]
X = ["左", "右"]
[equations]
X = "'右' if mood else '左'"
Y = "bernoulli(0.2 + 0.3 * mood + 0.2 * (X == '左'))"
[problem]
action = "X"
reward = "Y"
"""
RACE = 'problem = "model.toml"\nagents = [{ name = "racing:Switcher", label = "ε → 1" }]\nruns = 4\nsteps = 5'
SUITE = {
    "agents": ["random"],
    "parts": [{"description": "Λ", "agents": [], "steps": 5, "problems": [{"name": "model.toml"}]}],
}
LINES = [
    "list",
    "learn",
    "show model.toml",
    'query model.toml "P(X | Y=1)"',
    "sample model.toml -n 100 -o rows.csv",
    "collect model.toml --policy uniform -n 200 -o log.csv",
    "evaluate log.csv --action X --reward Y --policy always:左 --sensitivity",
    "evaluate log.csv --action X --reward Y --policy always:中 --json",
    "learn-policy log.csv --action X --reward Y --cost 左=0.1 -o Λ.txt",
    "replay model.toml log.csv --at 0=左 --draws 2",
    "fit log.csv --graph 'X -> Y' -o Λ.toml",
    "discover rows.csv",
    "bounds E[Y[X=左]] rows.csv --graph 'X -> Y; X <-> Y'",
    "play model.toml --rounds 1 --seed 0",
    "run race.toml --out Λ --jobs 2",
    "run race.toml --out Λ --json",
    "report Λ",
    "bench racing:Switcher --runs 2",
]


def test_every_command_survives_cp1252(tmp_path, monkeypatch):
    pytest.importorskip("causallearn")
    assert {line.split()[0] for line in LINES} == set(COMMANDS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    monkeypatch.setattr(suite, "read_toml", lambda path: SUITE)
    (tmp_path / "model.toml").write_text(MODEL, encoding="utf-8")
    (tmp_path / "race.toml").write_text(RACE, encoding="utf-8")
    for line in LINES:
        out, err = (io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True) for _ in range(2))
        with monkeypatch.context() as windows, pytest.raises(SystemExit) as ended:
            for name, stream in {"stdin": io.StringIO("1\n"), "stdout": out, "stderr": err}.items():
                windows.setattr(sys, name, stream)
            main(shlex.split(line))
        printed, said = (stream.buffer.getvalue().decode("cp1252") for stream in (out, err))
        assert not ended.value.code, (line, said)
        assert json.loads(printed) if "--json" in line else printed or said, line
