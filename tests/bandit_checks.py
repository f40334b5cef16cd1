"""Playing an agent, and comparing its scores with a table's."""

import numpy as np
import pytest

from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play


def scores(problem, agent, runs, steps, metric="counterfactual_regret", **setting):
    return play(Setting(problem, AgentSpec.parse(agent), steps, **setting), range(runs)).finals[metric]


def assert_matches(measured, published, published_error):
    error = np.hypot(measured.std(ddof=1) / np.sqrt(len(measured)), published_error)
    assert measured.mean() == pytest.approx(published, abs=3.5 * error + 0.005)
