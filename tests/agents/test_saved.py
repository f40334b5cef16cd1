import zipfile
from collections import Counter, deque

import numpy as np
import pytest
from stateful import CASES, Averages, logs_for, problem_named

import woulda
from woulda import WouldaError
from woulda._base.archive import read_archive, write_archive
from woulda.agents.state import Unsavable, capture_data, restore_data

STEPS = 60


def answers(agent, problem):
    """Its recommendations on some real questions, or the probabilities that it draws them from."""
    if agent.policy_tables() is not None:
        return agent.policy_tables()
    rows = agent.copies
    simulator = problem.simulate(np.arange(8 * rows), 0)
    obs = simulator.obs if agent.origin.options["observe"] else np.zeros(8 * rows, np.int32)
    obs, natural, t = (each.reshape(8, rows, *each.shape[1:]) for each in (obs, simulator.natural, simulator.t))
    return agent.recommend_each(obs, natural if agent.briefing.intent else None, t)


@pytest.mark.parametrize("case", CASES)
def test_every_agent_is_saved_is_loaded_as_it_was_and_goes_on(case, tmp_path):
    name, agent = CASES[case]
    problem, file = problem_named(name), tmp_path / "agent.zip"
    trained = woulda.train(problem, agent, STEPS, logs=logs_for(agent), save=file)
    loaded = woulda.train(problem, {**agent, "load": file}, 0)
    assert np.array_equal(answers(loaded, problem), answers(trained, problem))
    assert loaded.conclusions == trained.conclusions
    woulda.train(problem, {**agent, "load": file}, 2 * STEPS, seed=1, run=3).save(file)
    assert woulda.train(problem, {**agent, "load": file}, 0).briefing.steps in (1, STEPS + 2 * STEPS)
