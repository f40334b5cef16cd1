"""Counterfactual regret where a hidden state lasts, against the exact values of policies."""

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.counterfactual import regret
from woulda.envs.briefing import Briefing

AGENT = {"name": "counterfactual-regret"}


def guessing(**roles):
    """Guess a hidden bit twice. Guessing 1 and switching after a loss is worth 1.48, and never switching 1.32."""
    equations = {"G": "prev(G)", "X": "bernoulli(0.5)", "S": "bernoulli(0.9 if X == G else 0.1)", "Y": "S"}
    scm = SCM(initial={"G": "bernoulli(0.7)", "S": "0", "X": "0"}, equations=equations, hidden=["G"])
    return Problem(scm, action="X", reward="Y", **{"observe": "prev(S)", "horizon": 2, "intent": False} | roles)


def drawn(seed):
    """Three steps with random tables, where the action moves the hidden bit."""
    moves, signs, pays = np.random.default_rng(seed).beta(0.4, 0.4, (3, 2, 2)).clip(0.03, 0.97).round(2).tolist()
    equations = {
        "X": "bernoulli(0.5)",
        "G": f"bernoulli({moves}[prev(G)][X])",
        "S": f"bernoulli({signs}[G][X])",
        "Y": f"bernoulli({pays}[G][X])",
    }
    scm = SCM(initial={"G": "bernoulli(0.6)", "S": "0"}, equations=equations, hidden=["G"])
    return Problem(scm, action="X", reward="Y", observe="prev(S)", horizon=3, intent=False)


def values(problem, agent, steps):
    """That of the trained policy, and the best among those that differ from it in one entry."""
    trained = woulda.train(problem, AGENT | agent, steps)
    table = getattr(trained, "state", trained).regrets[0].argmax(axis=-1)
    flips = np.eye(table.size, dtype=int).reshape(-1, *table.shape)
    own, *others = (problem.value(lambda obs, intent, t, each=each: each[t, obs]) for each in [table, *table ^ flips])
    return own, max(others)


@pytest.mark.parametrize(
    ("agent", "steps"), [({"model": True}, 2000), ({"model": True, "plus": True}, 2000), ({"model": False}, 20_000)]
)
def test_it_learns_what_an_observation_says_after_its_own_actions(agent, steps):
    assert values(guessing(), agent, steps)[0] == pytest.approx(1.48)


def test_replay_learns_it_too(monkeypatch):
    monkeypatch.setattr(regret, "tabulated", lambda *_: None)
    assert values(guessing(), {"model": True}, 200)[0] == pytest.approx(1.48)


@pytest.mark.parametrize("seed", [1, 9])  # Leading up at random misses a local optimum on each of these.
def test_no_one_entry_improves_its_policy_on_a_random_problem(seed):
    problem = drawn(seed)
    for model, steps in ((True, 6000), (False, 60_000)):
        own, best = values(problem, {"model": model}, steps)
        assert best <= own + 0.005


def test_random_actions_lead_up_where_the_state_or_the_history_is_seen():
    def forgets(problem, intent=False):
        return regret._forgets(Briefing.of(problem, 1, 1, intent))

    assert not forgets(Problem.load("medical", horizon=3), intent=True)
    recalling = guessing(observe=["prev(S)", "prev(X)"], intent=True)
    assert not forgets(recalling)
    assert forgets(recalling, intent=True)


def test_a_learned_model_is_refused_since_it_has_no_hidden_state():
    with pytest.raises(WouldaError, match="hidden"):
        woulda.train(guessing(), AGENT | {"model": "learned"}, 10)
