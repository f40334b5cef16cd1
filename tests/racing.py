"""A model and some agents for the tests of the runner."""

import time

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
