"""What a trained agent does with input that its problem could not have given."""

from functools import cache

import cloudpickle
import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, Step, WouldaError

LOGS = {"observational": 20, "experimental": 20}
LABELLED = Problem(
    SCM(equations={"F": "normal(0, 1)", "day": "['wet', 'dry'][bernoulli(0.5)]", "X": "bernoulli(0.5)", "Y": "F * X"}),
    action="X",
    reward="Y",
    observe=["F", "day"],
)
PROBLEMS = {
    **dict.fromkeys(["thompson", "ucb", "kl-ucb", "epsilon-greedy", "exp3", "successive-rejects"], "no-confounding"),
    **dict.fromkeys(["causal-thompson", "data-fusion", "b-kl-ucb", "random"], "greedy-casino"),
    **dict.fromkeys(["c-thompson", "c-ucb", "hac-ucb", "importance-bandit"], "benign"),
    **dict.fromkeys(["parallel-bandit", "auto"], Problem.load("parallel", n=3)),
    **dict.fromkeys(["linucb", "linear-thompson"], LABELLED),
    **dict.fromkeys(["bo", "cbo"], "cbo-toy"),
    **dict.fromkeys(
        ["q-learning", "ucbvi", "posterior-sampling", "naive-planning", "causal-ucbvi"],
        Problem.load("medical", horizon=3),
    ),
}


@cache
def problem_of(name):
    return Problem.load(PROBLEMS[name])


def trained(name):
    agent = {"name": name, "trials": 1} if name in ("bo", "cbo") else name
    return woulda.train(problem_of(name), agent, 6, logs=None if name == "cbo" else LOGS)


def valid_step(agent):
    briefing, zero = agent.briefing, np.zeros(1, int)
    obs = zero if briefing.observations.count else np.zeros((1, briefing.observations.width))
    feedback = {name: np.zeros(1) if values is None else values[:1] for name, values in briefing.feedback.items()}
    return Step(obs, zero, agent.act(obs, zero, zero), zero + 1.0, feedback, obs, zero, zero == 1, zero == 1, zero)


def faults(briefing, step):
    """Pairs of a field and a value that it cannot have."""
    arms, seen = len(briefing.arms), briefing.observations
    shapes = [[0, 0], [[0], [0, 0]], None, ["0"]]
    for field in ("obs", "next_obs"):
        wrong = [[seen.count], [-1], [0.5], [2**32]] if seen.count else [[[np.nan, 0]], [[0, 2]], [[0, -1]], [[0]]]
        yield from ((field, value) for value in [*wrong, *shapes[1:], [0, 0, 0]])
    for field in ("intent", "next_intent") if briefing.intent else ():
        yield from ((field, value) for value in [[arms], [-1], *shapes])
    actions = [[arms], [-1], [0.5], [2**32], *shapes] if arms else [step.action + 1e6, step.action * np.nan, [0.0]]
    yield from (("action", value) for value in actions)
    yield from (("t", value) for value in [[briefing.horizon], [-1], [0.5], *shapes])
    rewards = [[7.0], [-0.1], [0.5]] if briefing.binary_reward else []
    yield from (("reward", value) for value in [*rewards, [np.nan], [np.inf], *shapes])
    yield from ((field, value) for field in ("terminated", "truncated") for value in [[2], *shapes])
    for name, values in briefing.feedback.items():
        yield from (("feedback", {**step.feedback, name: value}) for value in [[np.nan], [0, 0], [None]])
        yield "feedback", {other: value for other, value in step.feedback.items() if other != name}
        if values is not None:
            yield "feedback", {**step.feedback, name: [999]}


def arrays(value):
    """Every array in an agent's state."""
    if isinstance(value, np.ndarray):
        return [value.tobytes()]
    return [found for each in value for found in arrays(each)] if isinstance(value, tuple | list) else []


def state(agent):
    return arrays([*vars(agent).values(), *vars(getattr(agent, "rng", agent)).values()])


@pytest.mark.parametrize("name", PROBLEMS)
def test_impossible_input_is_refused_by_name_and_changes_nothing(name):
    agent = trained(name)
    step = valid_step(agent)
    before = state(agent)
    for field, value in faults(agent.briefing, step):
        wrong = step._replace(**{field: value})
        with pytest.raises(WouldaError, match=rf"\b{field}\b"):
            agent.update(wrong)
        if field in ("obs", "intent") or (field == "t" and (value is not None or agent.briefing.horizon != 1)):
            for method in agent.act, agent.recommend:
                with pytest.raises(WouldaError):
                    method(wrong.obs, wrong.intent, wrong.t)
    with pytest.raises(WouldaError, match="Step"):
        agent.update(tuple(step))
    assert state(agent) == before
    agent.update(step)
    assert state(agent) != before


def test_a_reward_is_held_to_its_range_but_for_rounding():
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "0.1 * X"})
    agent = woulda.train(Problem(scm, action="X", reward="Y"), "ucb", 2)
    agent.update(Step(0, None, 1, np.float32(0.1), {}, None, None, True, False, 0))
    with pytest.raises(WouldaError, match=r"reward 0\.11\. Give a number from 0\.0 to 0\.1"):
        agent.update(Step(0, None, 1, 0.11, {}, None, None, True, False, 0))
    assert (agent.plays.ravel().tolist(), agent.means.ravel().tolist()) == ([1, 2], [0, 0.1])


@pytest.mark.parametrize("name", ["q-learning", "ucbvi", "thompson", "auto", "linucb"])
def test_an_agent_of_one_run_answers_many_questions_as_it_does_each_alone(name):
    """It has hardly played, so most answers are ties."""
    scm = SCM(equations={"S": f"categorical({[0.05] * 20})", "X": "categorical([0.3, 0.3, 0.4])", "Y": "X == S % 3"})
    agent = woulda.train(Problem(scm, action="X", reward="Y", observe="S"), {"name": name, "intent": False}, 9)
    together = agent.recommend(np.arange(20), None, np.zeros(20, int))
    assert together.tolist() == [agent.recommend(obs, None, 0)[0] for obs in range(20)]


def test_an_ending_counts_even_if_the_step_is_also_cut_off_or_the_horizon_goes_unmarked():
    def learned(t, terminated, truncated):
        agent = woulda.train(Problem.load("medical", horizon=2), {"name": "q-learning", "initial": 5}, 1)
        agent.update(Step(0, None, 0, 1, {}, 0, None, terminated, truncated, t))
        return state(agent)[0]

    assert learned(0, True, True) == learned(0, True, False) != learned(0, False, True)
    assert learned(1, False, False) == learned(1, True, False)


def test_exp3_learns_the_same_from_a_step_whether_or_not_it_was_asked_to_act():
    asked, unasked = (woulda.train("greedy-casino", {"name": "exp3", "intent": True}, 50) for _ in range(2))
    for intent in (0, 1, 1):
        asked.act(0, intent, 0), unasked.act(0, 0, 0)
        for agent in asked, unasked:
            agent.update(Step(0, intent, 1, 1, {}, 0, intent, True, False, 0))
    assert (asked.state.weights == unasked.state.weights).all()


def test_bayesian_optimisation_refuses_an_action_that_it_did_not_choose():
    agent = trained("bo")
    step = valid_step(agent)
    with pytest.raises(WouldaError, match="own trials"):
        agent.update(step._replace(action=agent.briefing.arms.bounds.mean(axis=0)[None]))
    agent.update(step._replace(action=step.action.astype(np.float32)))


@pytest.mark.parametrize("name", ["thompson", "linucb"])
def test_a_kept_agent_still_checks_and_learns(name):
    original = trained(name)
    agent = cloudpickle.loads(cloudpickle.dumps(original))
    for each in agent, original:
        each.update(valid_step(each))
    assert state(agent) == state(original)
    with pytest.raises(WouldaError, match="action 2"):
        agent.update(valid_step(agent)._replace(action=[2]))


def test_a_bandit_agent_needs_no_t():
    agent = woulda.train("inevitable-regret", "causal-thompson", steps=100)
    assert (agent.act(0, 1).item(), agent.recommend(0, 0).item()) == (0, 1)
