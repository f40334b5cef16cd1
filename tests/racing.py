"""A model and some agents for the tests of the runner."""

import importlib
import sys
import textwrap
import time
from pathlib import Path

import pytest

MODEL = """
name = "casino"
[constants]
bonus = 0.3
[noise]
mood = "bernoulli(0.5)"
[equations]
X = "mood"
Y = "bernoulli(0.15 + bonus * (X != mood))"
[problem]
action = "X"
reward = "Y"
"""


class Switcher:
    """Leaves its intent with some probability."""

    def __init__(self, briefing, rng, rate=1.0, nap=0.0):
        self.rng, self.rate = rng, rate
        time.sleep(nap)

    def act(self, obs, intent):
        return 1 - intent if self.rng.random() < self.rate else intent

    def update(self, step):
        pass


class Broken(Switcher):
    def update(self, step):
        print("about to slip")
        raise KeyError("a slip of mine")


@pytest.fixture
def casino(tmp_path, monkeypatch):
    """A working folder that holds `casino.toml`."""
    (tmp_path / "casino.toml").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def write(casino, monkeypatch):
    """Write a user's file into the working folder, and forget what was imported from there, as a new process would."""
    monkeypatch.syspath_prepend(casino)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python takes an edit within a second for none.
    packages = set()

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write(name, text):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
        if name.endswith(".py"):
            packages.add(Path(name).parts[0].removesuffix(".py"))
        forget()

    yield write
    forget()


def agent_source(choice, head="", body=""):
    """A module whose class `Mine` switches from its intent where the expression `choice` is 1."""
    return (
        f"{textwrap.dedent(head)}\n"
        "class Mine:\n"
        "    def __init__(self, briefing, rng):\n"
        "        self.steps, self.rng = 0, rng\n"
        "    def act(self, obs, intent):\n"
        "        self.steps += 1\n"
        f"        return intent ^ int({choice})\n"
        f"{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    )
