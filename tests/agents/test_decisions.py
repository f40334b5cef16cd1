"""The tabular and counterfactual agents, on several decisions and under masks."""

import numpy as np
import pytest
from pytest import approx

from woulda import SCM, Problem, WouldaError
from woulda.agents.registry import AgentSpec
from woulda.agents.tabular.histories import forgotten
from woulda.envs.briefing import Briefing
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play
from woulda.experiments.play.match import Match

PLANNERS = ["ucbvi", "posterior-sampling"]
SAMPLING = {"name": "counterfactual-regret", "model": False, "intent": False}
REPLAYING = {"name": "counterfactual-regret", "model": True, "intent": False}
LEARNERS = [*PLANNERS, "q-learning", SAMPLING]
RELAPSE = Problem.load("relapse-regime")
WILDCATTER = Problem.load("oil-wildcatter", test_cost=4)

# B does not see A. Its best answer to a random A is 2, but A = 0 is never worse for that, and then B = 0 is best.
MEETING = Problem(
    SCM(
        equations={
            "A": "categorical([0.5, 0.5])",
            "B": "categorical([0.4, 0.3, 0.3])",
            "Y": "[[1, 0, 0.7], [0, 0.1, 0.5]][A][B]",
        }
    ),
    decisions={"A": [], "B": []},
    reward="Y",
)


def setting(problem, agent, steps, logs=0, **options):
    table = {"name": agent} if isinstance(agent, str) else agent
    return Setting(problem, AgentSpec.parse(table | options), steps, logs=LogSizes(observational=logs))


def returns(*arguments, runs=4, **options):
    return play(setting(*arguments, **options), range(runs)).finals["final_return"]


@pytest.mark.parametrize("agent", LEARNERS)
@pytest.mark.parametrize("problem", [RELAPSE, WILDCATTER])
def test_learners_reach_the_optimum(agent, problem):
    assert returns(problem, agent, 400_000) == approx(problem.optimum.interventional)


@pytest.mark.parametrize(("agent", "steps"), [(REPLAYING, 600), ("cf-gps", 4000), ("model-planning", 2)])
def test_agents_with_a_model_soon_come_near_the_optimum(agent, steps):
    assert returns(RELAPSE, agent, steps, runs=2) == approx(0.69, abs=0.03)


@pytest.mark.parametrize("agent", [*PLANNERS, "q-learning"])
def test_one_table_serves_all_decisions(agent):
    state = Match(setting(RELAPSE, agent, 2), range(3)).player.agent.state
    assert (state.q if agent == "q-learning" else state.planned).size == 3 * 10 * 2


@pytest.mark.parametrize("agent", PLANNERS)
@pytest.mark.parametrize("reward", ["Y", "Y + normal(0, 0.1)"])
@pytest.mark.parametrize("logs", [0, 20])
def test_the_level_of_rewards_does_not_matter_to_a_planner(agent, reward, logs):
    def actions(level):
        problem = RELAPSE.with_parameters(reward=f"{level} + {reward}")
        spec = AgentSpec.parse({"name": agent, "logs": True})
        match = Match(Setting(problem, spec, 600, logs=LogSizes(observational=logs)), range(2))
        match.finish()
        return match.player.agent.state.known.counts.cells[..., 0]

    assert np.array_equal(actions(0), actions(64))


def test_naive_planning_is_misled_on_the_relapse_regime():
    assert returns(RELAPSE, "naive-planning", 2, 100_000, runs=1) == approx(0.49)


def test_the_graph_says_what_may_be_forgotten():
    def gap(problem, intent=False):
        return forgotten(Briefing.of(problem, 1, 1, intent))

    brief = RELAPSE.with_parameters(decisions={"X1": ["S1"], "X2": ["S2"]})
    assert gap(RELAPSE) == gap(RELAPSE, intent=True) == gap(brief) == gap(brief, intent=True) == ""
    assert returns(brief, "ucbvi", 20_000) == approx(0.69)
    assert gap(Problem.load("pig-farm")) == "treat2 does not see positive1, treat1"
    assert gap(RELAPSE.with_parameters(assume_edges="X1 <-> Y"), intent=True) == "X2 does not see the intent of X1"


def random_diagram(seed):
    """Three decisions with 2 or 3 values, each of which sees some of the past."""
    rng = np.random.default_rng(seed)
    equations, tables, sizes, decisions = {}, {}, {}, {}
    for name in ["U", "S1", "X1", "S2", "X2", "S3", "X3", "Y"]:
        parents = [each for place, each in enumerate(sizes) if rng.random() < (0.8 if place > len(sizes) - 3 else 0.2)]
        if name[0] == "X":
            decisions[name] = [each for each in sizes if each != "U" and rng.random() < 0.7]
        sizes[name] = int(rng.integers(2, 4)) if name[0] == "X" else 2
        tables[f"p{name}"] = rng.dirichlet([0.5] * sizes[name], [sizes[each] for each in parents])
        equations[name] = f"categorical(p{name}{''.join(f'[{each}]' for each in parents)})"
    return Problem(SCM(equations=equations, constants=tables, hidden=["U"]), decisions=decisions, reward="Y")


def test_a_planner_that_knows_every_table_is_optimal_or_refuses():
    logs, forgetful = LogSizes(experimental=10**6, expected=True), 0
    for seed in range(60):
        problem = random_diagram(seed)
        briefing = Briefing.of(problem, 1, 1)
        if not forgotten(briefing):
            found = play(Setting(problem, AgentSpec.parse("naive-planning"), 3, logs=logs), range(1)).finals
            assert found["final_return"] == approx(problem.optimum.interventional), seed
            forgetful += briefing.recall is None
    assert forgetful > 5


@pytest.mark.parametrize("agent", ["q-learning", SAMPLING, REPLAYING])
def test_with_limited_recall_no_decision_can_do_better_alone(agent):
    assert returns(MEETING, agent, 300 if agent is REPLAYING else 20_000) == approx(1)


def test_an_earlier_intent_is_not_bootstrapped_away():
    """Only the first intent tells which first action pays, so the second decision's values are all the same."""
    scm = SCM(noise={"U": "bernoulli(0.5)"}, equations={"A": "U", "B": "bernoulli(0.5)", "Y": "A != U"})
    problem = Problem(scm, decisions={"A": [], "B": ["A"]}, reward="Y")
    for agent in "q-learning", SAMPLING:
        assert returns(problem, agent, 2000, intent=True) == approx(1)
    with pytest.raises(WouldaError, match="B does not see the intent of A"):
        returns(problem, "ucbvi", 2, intent=True)


@pytest.mark.parametrize(
    ("problem", "agent", "message"),
    [
        *((Problem.load("pig-farm"), name, "treat2 does not see") for name in [*PLANNERS, "naive-planning"]),
        (RELAPSE, "causal-ucbvi", "Use 'uc-dtr'"),
    ],
)
def test_unsuitable_settings_are_named(problem, agent, message):
    with pytest.raises(WouldaError, match=message):
        returns(problem, agent, 2, 10)


def locked_door(kind, noise=""):
    """Every action costs. After A = 1, the best one that is allowed costs more than the best after A = 0."""
    if kind == "decisions":
        equations = {"A": "bernoulli(0.5)", "B": "2", "Y": f"-[[4, 2, 3], [0, 5, 6]][A][B]{noise}"}
        scm = SCM(equations=equations, values={"B": [0, 1, 2]})
        return Problem(scm, decisions={"A": [], "B": ["A"]}, reward="Y", allowed={"B": "B >= A"})
    equations = {"X": "2", "Y": f"-[[4, 2, 3], [0, 5, 6], [0, 0, 7]][prev(X)][X] if t else 0.5 * X{noise}"}
    scm = SCM(initial={"X": "0"}, equations=equations, values={"X": [0, 1, 2]})
    return Problem(scm, action="X", reward="Y", observe=["t", "prev(X)"], horizon=2, allowed="X >= prev(X)")


@pytest.mark.parametrize("kind", ["decisions", "horizon"])
@pytest.mark.parametrize("agent", [*LEARNERS, "uc-dtr", "causal-ucbvi", "model-planning", REPLAYING, "cf-gps"])
def test_what_is_ruled_out_is_neither_played_nor_hoped_for(kind, agent):
    steps = 200 if agent is REPLAYING else 4000
    assert returns(locked_door(kind), agent, steps, runs=2) == approx(-2)


@pytest.mark.parametrize("kind", ["decisions", "horizon"])
@pytest.mark.parametrize("agent", PLANNERS)
def test_detours_keep_to_the_mask(kind, agent):
    finals = play(setting(locked_door(kind, " + normal(0, 0.1)"), agent, 4000), range(2)).finals
    assert finals["reward"].min() > -1.2
