"""By default, no learner evaluates the true model's equations.

An agent is built from its briefing and then sees only steps, so it can evaluate only what the briefing holds.
"""

from functools import cache

import pytest
from reaching import reachable

from woulda import SCM, Problem
from woulda.agents.registry import AgentSpec, built_in
from woulda.envs.offline_data import LogSizes
from woulda.envs.parent_laws import ParentLaws
from woulda.envs.problem import Hooks
from woulda.errors import WouldaError
from woulda.experiments.play import Setting
from woulda.experiments.play.setting import _brief
from woulda.scm_core.finite.network import Node
from woulda.scm_core.kernels import CompiledSystem
from woulda.scm_core.language.expression import Expr

PROBLEMS = ["greedy-casino", "pomis-3", "linear-soft", "medical", "pig-farm", "windy-cartpole"]
YARDSTICKS = {"model-planning": "true model"}
YARDSTICKS |= dict.fromkeys(["c-ucb", "c-thompson", "hac-ucb", "importance-bandit"], "true parent laws")
load = cache(Problem.load)


def equations_in(briefing):
    """All that it holds of any model: equations, their tables or compiled forms, or laws worked out from them."""
    return [item for item in reachable(briefing) if isinstance(item, SCM | Expr | Node | CompiledSystem | ParentLaws)]


def briefings(agent, problems):
    for problem in problems:
        options = {"name": agent, "policy": "uniform"} if agent == "fixed" else agent
        setting = Setting(problem, AgentSpec.parse(options), 10, logs=LogSizes(experimental=2))
        try:
            briefing, _ = _brief(setting, range(1))
        except WouldaError:
            continue
        yield setting, briefing


@pytest.mark.parametrize("agent", built_in())
def test_only_a_yardstick_is_told_the_truth_and_its_results_say_so(agent):
    found = list(briefings(agent, map(load, PROBLEMS)))
    assert found
    for setting, briefing in found:
        assert bool(equations_in(briefing)) == (agent in YARDSTICKS)
        told = [each for each in setting.given if each.startswith("true")]
        assert told == ([YARDSTICKS[agent]] if agent in YARDSTICKS else [])


@pytest.mark.parametrize("agent", ["cf-gps", "gps-like", "mb-ps", "counterfactual-regret"])
def test_the_truth_takes_a_word_from_the_user_and_a_mistaken_model_does_not(agent):
    ((setting, briefing),) = briefings({"name": agent, "model": True}, [load("medical")])
    assert any(item is setting.problem.scm for item in equations_in(briefing))
    true, mistaken = (SCM(equations={"X": "bernoulli(0.5)", "Y": f"bernoulli({p} * X)"}) for p in (0.2, 0.7))
    hooks = Hooks(model=lambda: Problem(mistaken, action="X", reward="Y"))
    ((setting, briefing),) = briefings(agent, [Problem(true, action="X", reward="Y", hooks=hooks)])
    assert briefing.model is setting.problem.granted_model
    assert not any(item is setting.problem.scm for item in equations_in(briefing))
    assert setting.given[0] == "mistaken model"
