"""Counterfactual regret from twin tables, against the replay that it stands for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woulda
from woulda import SCM, Problem
from woulda.agents.counterfactual import regret
from woulda.agents.counterfactual.twin_tables import coupling
from woulda.agents.kernel_agent import KernelAgent
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import AgentSpec
from woulda.envs.episodes import take_steps
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.experiments.play import Setting, play
from woulda.experiments.play.setting import Player

REPLAYING = {"name": "counterfactual-regret", "model": True}
RUNS = 3000


def walk(draw="categorical", start=(0.5, 0.3, 0.2), bonus=1, habit="H ^ bernoulli(0.2)", **roles):
    """A walk on three cells, with a hidden mood that lasts and a clock."""
    moves = np.random.default_rng(0).dirichlet([1, 1, 1], (3, 2)).tolist()
    equations = {
        "H": "prev(H) ^ bernoulli(0.1)",
        "X": habit,
        "S": f"{draw}({moves}[prev(S)][X])",
        "F": "H ^ bernoulli(0.1)",
        "Y": f"{bonus} * bernoulli(0.1 + 0.5 * (X == H) + 0.1 * S + 0.05 * t)",
        "done": "S == 2",
    }
    scm = SCM(initial={"H": "bernoulli(0.3)", "S": f"categorical({list(start)})"}, equations=equations, hidden=["H"])
    return Problem(scm, action="X", reward="Y", **{"observe": "prev(S)", "horizon": 3} | roles)


CASES = {
    "bandit": lambda: (Problem.load("greedy-casino"),) * 2,
    "arms and feedback": lambda: (Problem.load("parallel", n=3),) * 2,
    "seen state": lambda: (Problem.load("inventory", horizon=3),) * 2,
    "hidden state": lambda: (walk(feedback=["F"], discount=0.7),) * 2,
    "gumbel, blind and ending": lambda: (walk("gumbel_max", intent=False, terminal="done"),) * 2,
    "mask": lambda: (
        (walk(habit="(prev(S) != 1) * bernoulli(0.5)", allowed="X == 0 or prev(S) != 1", intent=False),) * 2
    ),
    "impossible starts": lambda: (walk(start=(0, 0, 1)), walk(start=(0.5, 0.5, 0))),
    "impossible rewards": lambda: (walk(bonus=3), walk()),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tables_add_the_mean_of_what_replay_adds(case):
    problem, model = CASES[case]()
    briefing = Player.of(Setting(problem, AgentSpec.parse(REPLAYING), 10, model=model), range(RUNS)).briefing
    episodes = rollout(problem, "uniform", range(3), 1, Options(intent=briefing.intent))
    largest = 0
    for number in range(episodes.count):
        episode = episodes.take(np.array([number]))
        rng = BatchRng(np.uint64(number), np.arange(RUNS))
        fast = regret.counterfactual_regret(briefing, rng)
        assert isinstance(fast, KernelAgent)
        before = np.random.default_rng(number).normal(size=fast.state.regrets.shape[1:])
        fast.state.regrets[:] = before
        slow = regret._Replaying(briefing, rng, fast.state.regrets.copy(), -np.inf)
        fast.state.episodes[:] = slow.episodes[:] = 30 * number
        for t in range(episode.rows):
            for agent in (fast, slow):
                agent.update(take_steps(episode.steps, np.full(RUNS, t)))
        allowed = 1 if briefing.allowed is None else briefing.allowed
        gap = (fast.state.regrets - slow.regrets) * allowed
        largest = max(largest, np.abs(fast.state.regrets - before).max())
        assert (np.abs(gap.mean(axis=0)) <= 4.5 * gap.std(axis=0) / RUNS**0.5 + 2e-3).all()
    assert largest > 0.1


laws = st.lists(st.integers(0, 5), min_size=4, max_size=4).filter(any).map(lambda own: np.divide(own, sum(own)))
GUMBELS = np.random.default_rng(0).gumbel(size=(20_000, 4))


@given(laws, laws)
def test_the_coupling_of_gumbel_max_is_that_of_its_noise(p, q):
    with np.errstate(divide="ignore"):
        first, second = ((np.log(law) + GUMBELS).argmax(axis=1) for law in (p, q))
    joint = coupling("gumbel_max", p, q)
    np.testing.assert_allclose([joint.sum(axis=1), joint.sum(axis=0)], [p, q], atol=1e-12)
    np.testing.assert_allclose(joint.ravel(), np.bincount(4 * first + second, minlength=16) / len(first), atol=0.015)


@pytest.mark.parametrize("name", ["sepsis", "pig-farm", "drifting-casino"])
def test_a_model_with_no_twin_tables_is_replayed(name):
    problem = Problem.load(name, **{"horizon": 3} if name == "sepsis" else {})
    assert isinstance(Player.of(Setting(problem, AgentSpec.parse(REPLAYING), 10), range(1)).agent, regret._Replaying)


def test_a_run_with_a_hidden_state_and_late_feedback_is_the_same_alone_as_in_a_batch():
    setting = Setting(walk(terminal="done"), AgentSpec.parse(REPLAYING), 60, delay=2, batch=5)
    together, alone = (play(setting, runs).curves["reward"] for runs in (range(6), range(4, 5)))
    assert np.array_equal(together[4], alone[0])


@pytest.mark.parametrize(("model", "reward"), [(True, "bernoulli({})"), (True, "normal({}, 0.1)"), (False, "{}")])
def test_cfr_plus_keeps_no_negative_regret(model, reward):
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": reward.format("0.2 + 0.6 * X")})
    problem = Problem(scm, action="X", reward="Y", intent=False)
    plain, plus = (woulda.train(problem, REPLAYING | {"model": model, "plus": plus}, 40) for plus in (False, True))
    plain, plus = (getattr(agent, "state", agent).regrets.ravel() for agent in (plain, plus))
    assert plain[0] < 0 <= plus[0] < plus[1]


def test_cfr_plus_follows_a_change_sooner():
    agents = [REPLAYING | {"plus": plus, "label": str(plus)} for plus in (False, True)]
    scm = SCM(constants={"best": 0}, equations={"X": "bernoulli(0.5)", "Y": "X == best"})
    changing = Problem(scm, action="X", reward="Y", intent=False, drift={"every": 100, "best": [0, 1]})
    model = Problem(
        SCM(equations={"B": "bernoulli(0.5)", "X": "bernoulli(0.5)", "Y": "X == B"}, hidden=["B"]),
        action="X",
        reward="Y",
        intent=False,
    )
    results = woulda.run(changing, agents, runs=4, steps=200, model=model, progress=False)
    assert results.mean("False", "reward") < 0.6 < 0.95 < results.mean("True", "reward")
