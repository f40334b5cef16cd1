"""Each metric means one thing, whatever the problem's size and however the agent is written."""

from collections import deque

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError


def run(problem, agents, **options):
    return woulda.run(problem, agents, progress=False, **options)


def always(action):
    return {"name": "fixed", "policy": f"always:{action}", "label": f"always {action}"}


def measured(results, agent, metric):
    return results.summary().filter(agent=agent, metric=metric).select("mean", "stderr").row(0)


def corridor(length=3, slip=0.0, **roles):
    """Action 1 walks towards a prize, unless it slips. Action 0 stays."""
    equations = {
        "X": "bernoulli(0.5)",
        "S": f"min(prev(S) + X * bernoulli({1 - slip}), {length})",
        "Y": f"S == {length}",
    }
    scm = SCM(initial={"S": "0"}, equations=equations)
    return Problem(scm, action="X", reward="Y", observe="prev(S)", terminal="Y", **roles)


@pytest.mark.parametrize("states", [3, 600])
def test_the_final_return_obeys_the_time_limit_at_any_size(states):
    equations = {"X": "bernoulli(0.5)", "S": f"(prev(S) + categorical([0.5, 0.25, 0.25])) % {states}", "Y": "X"}
    scm = SCM(initial={"S": "0"}, values={"S": list(range(states))}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", time_limit=700, discount=0.999)
    results = run(problem, always(1), runs=2, steps=700)
    assert results.mean("always 1", "final_return") == pytest.approx((1 - 0.999**700) / 0.001)
    assert results.mean("always 1", "episode_return") == pytest.approx((1 - 0.999**700) / 0.001)


class Tosser:
    def __init__(self, briefing, rng):
        self.rng = rng

    def act(self, obs, intent):
        return self.rng.integers(2)

    recommend = act


@pytest.mark.parametrize("agent", ["random", {"name": "fixed", "policy": "bernoulli(0.5)"}, Tosser])
def test_a_random_policy_is_judged_as_one_and_not_as_one_of_its_draws(agent):
    problem = corridor(discount=0.9, time_limit=300)
    results = run(problem, agent, runs=20, steps=10)
    mean, error = measured(results, results.summary()["agent"][0], "final_return")
    assert mean == pytest.approx((0.45 / 0.55) ** 3 / 0.9, abs=4 * error)
    assert error < 0.01


def test_the_test_of_a_short_run_is_short():
    class Counter(Tosser):
        asked = 0

        def recommend(self, obs, intent):
            Counter.asked += 1
            return 1

    scm = SCM(initial={"S": "0.0"}, equations={"X": "bernoulli(0.5)", "S": "normal(prev(S) / 2, 1)", "Y": "X"})
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", time_limit=1000)
    assert run(problem, Counter, runs=1, steps=100).mean("Counter", "final_return") == 1000
    assert Counter.asked == 2000


CLOCKWORK = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": "X == t % 2"}), action="X", reward="Y", horizon=3)


def test_an_agent_that_asks_for_t_gets_it():
    class Timely(Tosser):
        def act(self, obs, intent, t):
            return t % 2

        recommend = act

    results = run(CLOCKWORK, Timely, runs=2, steps=9)
    assert [results.mean("Timely", metric) for metric in ("episode_return", "final_return")] == [3, 3]


@pytest.mark.parametrize("limit", [10, 3000])
def test_a_policy_may_depend_on_t_where_the_model_does_not(limit):
    class Tiring(Tosser):
        def recommend(self, obs, intent, t):
            return int(t < 4)

    problem = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y", time_limit=limit)
    results = run(problem, [Tiring, {"name": "fixed", "policy": "t < 4", "label": "rule"}], runs=2, steps=5)
    assert [results.mean(agent, "final_return") for agent in ("Tiring", "rule")] == [4, 4]


def test_an_agent_whose_clock_would_stand_still_is_not_judged():
    class Clocked(Tosser):
        clock = 0

        def act(self, obs, intent):
            return self.clock % 2

        def recommend(self, obs, intent):
            return self.act(obs, intent)

        def update(self, step):
            self.clock = 0 if step.terminated else self.clock + 1

    results = run(CLOCKWORK, Clocked, runs=2, steps=9)
    assert "No final_return for 'Clocked'" in repr(results)
    with pytest.raises(WouldaError, match=r"reads self\.clock.*parameter t"):
        results.mean("Clocked", "final_return")


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("declared", [{}, {"remembers": True}])
def test_an_agent_is_judged_with_its_memory(batched, declared):
    def act(self, obs, intent, t):
        self.cue = np.where(t == 0, obs, self.cue)
        return self.cue

    members = {"__init__": lambda self, briefing, rng: None, "cue": 0, "act": act, "recommend": act}
    equations = {"C": "prev(C)", "O": "3 if t else C", "X": "0", "Y": "t == 2 and X == C"}
    start = {"C": "categorical([0.3, 0.3, 0.4])"}
    scm = SCM(hidden=["C"], initial=start, values={"X": [0, 1, 2, 3]}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="O", horizon=3)
    results = run(problem, type("Echo", (), members | declared | {"batched": batched}), runs=3, steps=30)
    assert results.mean("Echo", "final_return") == 1


@pytest.mark.parametrize("empty", [tuple, list, lambda: deque([0, 0], maxlen=2)])
def test_a_history_that_update_keeps_is_noticed(empty):
    class Historian(Tosser):
        def __init__(self, briefing, rng):
            self.rng, self.history = rng, empty()

        def update(self, step):
            self.history += (step.t,)
            if step.terminated and not isinstance(self.history, deque):
                self.history = empty()

        def recommend(self, obs, intent, t):
            return sum(self.history) % 2

    assert "reads self.history" in repr(run(CLOCKWORK, Historian, runs=2, steps=9))


def test_what_an_agent_learns_is_not_taken_for_a_memory():
    class Averager(Tosser):
        def __init__(self, briefing, rng):
            self.rng, self.paid, self.steps, self.rewards = rng, np.zeros((3, 2)), 0, []

        def update(self, step):
            self.paid[step.t, step.action] += step.reward
            self.steps += 1
            self.rewards.append(step.reward)

        def recommend(self, obs, intent, t):
            return np.argmax(self.paid[t] / self.steps - np.mean(self.rewards))

    assert run(CLOCKWORK, Averager, runs=2, steps=150).mean("Averager", "final_return") == 3


def test_an_agent_without_a_memory_is_judged_exactly():
    class Contrarian(Tosser):
        def recommend(self, obs, intent):
            return 1 - intent

    inventory = Problem.load("inventory", time_limit=400)
    assert measured(run(inventory, Contrarian, runs=3, steps=5), "Contrarian", "final_return") == pytest.approx((9, 0))


@pytest.mark.parametrize("metric", ["episode_return", "episode_regret"])
def test_a_fixed_policy_does_not_seem_to_learn(metric):
    problem = corridor(slip=0.5, discount=0.9, time_limit=400)
    curve = run(problem, "natural", runs=1000, steps=400).curves().filter(metric=metric)
    value = (0.225 / 0.325) ** 3 / 0.9
    expected = value if metric == "episode_return" else (0.45 / 0.55) ** 3 / 0.9 - value
    assert curve["step"][0] > 20
    assert ((curve["mean"] - expected).abs() < 4 * curve["stderr"]).all()


def test_unfinished_episodes_have_no_return(tmp_path):
    run("windy-cartpole", "natural", runs=3, steps=5, out=tmp_path)
    results = woulda.load(tmp_path)
    assert "episode_return" not in results.summary()["metric"]
    assert "Some runs finished no episode" in repr(results)
    results.report(tmp_path / "page.html")
    assert "Some runs finished no episode" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("limit", [{"time_limit": 50}, {"horizon": 50}, {}])
@pytest.mark.parametrize("discount", [0.9, 1])
def test_an_agent_that_stalls_ranks_below_one_that_arrives(limit, discount):
    problem = corridor(discount=discount, **limit)
    results = run(problem, [always(0), "q-learning", always(1)], runs=4, steps=3000)
    assert results.table().columns[2] == "episode_regret"
    assert results.mean("always 0") == pytest.approx(discount**2)
    assert results.mean("always 1") == pytest.approx(0, abs=1e-12)
    assert results.ranking()["agent"][-1] == "always 0"


@pytest.mark.parametrize("limit", [{"time_limit": 1000}, {}])
def test_an_agent_that_stalls_after_one_good_episode_does_not_rank_first(limit):
    class Retiring(Tosser):
        retired = False

        def act(self, obs, intent):
            return int(not self.retired)

        def update(self, step):
            self.retired |= step.terminated

    results = run(corridor(discount=0.9, **limit), [Retiring, "q-learning"], runs=4)
    assert results.mean("Retiring") == pytest.approx(0.81 / 2)
    for metric in ("episode_regret", "episode_return"):
        assert results.ranking(metric)["agent"][0] == "q-learning"


@pytest.mark.parametrize(("reward", "earned"), [("X * (t < 6)", 3.439), ("X * t", 4.707)])
def test_the_optima_of_a_model_that_reads_t_stop_at_its_time_limit(reward, earned):
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": reward})
    problem = Problem(scm, action="X", reward="Y", time_limit=4, discount=0.9)
    assert (problem.optimum.interventional, problem.value(1)) == pytest.approx((earned, earned))
    assert run(problem, always(1), runs=1, steps=4).mean("always 1", "final_return") == pytest.approx(earned)
    only_seen = SCM(equations={"X": "bernoulli(0.5)", "Y": "X", "odd": "t % 2"})
    problem = Problem(only_seen, action="X", reward="Y", observe="odd", time_limit=4, discount=0.9)
    assert problem.optimum.interventional == pytest.approx(10)


def test_the_regret_of_an_episode_is_the_optimum_less_its_expected_return():
    problem = corridor(slip=0.3, discount=0.9, time_limit=6)
    chances, earned = np.array([1.0, 0, 0]), 0.0
    for t in range(6):
        earned += 0.9**t * 0.35 * chances[2]
        chances = 0.65 * chances + 0.35 * np.append(0, chances[:2])
    for agent in ("random", Tosser):
        results = run(problem, agent, runs=30, steps=1000)
        mean, error = measured(results, results.summary()["agent"][0], "episode_regret")
        assert mean == pytest.approx((0.63 / 0.73) ** 3 / 0.9 - earned, abs=4 * error)


def test_each_problem_has_noise_of_its_own_in_any_company():
    twins = [{"name": "greedy-casino", "label": label} for label in "ab"]
    together = run(twins, "random", runs=50, steps=100).per_run().filter(metric="reward")
    first, second = (together.filter(problem=label)["value"].to_numpy() for label in "ab")
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.4
    alone = run(twins[1], "random", runs=50, steps=100).per_run().filter(metric="reward")
    assert (alone["value"].to_numpy() == second).all()


def test_a_swept_problem_meets_the_noise_that_it_meets_alone():
    swept = run("parallel", "random", runs=5, steps=50, sweep={"problem.m": [2, 3]})
    alone = run({"name": "parallel", "m": 3}, "random", runs=5, steps=50)
    assert swept.mean("random", "reward", "parallel (m=3)") == alone.mean("random", "reward")


def test_one_run_on_each_of_many_problems_gives_a_ranking_with_an_interval(tmp_path):
    problems = [{"name": "no-confounding", "label": str(number)} for number in range(30)]
    agents = [{"name": "random", "label": "chance"}, "natural"]
    ranking = run(problems, agents, runs=1, steps=20).ranking("reward")
    assert ((ranking["beats_high"] - ranking["beats_low"]) > 0.1).all()
    lone = run(problems[0], agents, runs=1, steps=20)
    assert lone.ranking()["beats_low"].is_null().all()
    lone.report(tmp_path / "page.html")


@pytest.mark.parametrize(
    ("problem", "metric", "reason"),
    [
        ("windy-cartpole", "counterfactual_regret", "continuous"),
        ("FrozenLake-v1", "episode_regret", "no model"),
        ("greedy-casino", "final_return", "Only a sequential problem"),
        ("greedy-casino", "rewrad", "Did you mean 'reward'"),
    ],
)
def test_an_absent_metric_says_why(problem, metric, reason):
    with pytest.raises(WouldaError, match=reason):
        run(problem, "random", runs=1, steps=5).mean("random", metric)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", ["medical", "cbo-toy"])
def test_nothing_that_an_agent_writes_reaches_the_world_or_its_other_runs(name, batched):
    def spoil(item, seen):
        if id(item) in seen or callable(item):
            return
        seen[id(item)] = item
        if isinstance(item, np.ndarray) and item.flags.writeable and item.dtype.kind in "if":
            item += 1
        parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else []
        for part in [*parts, *getattr(item, "__dict__", {}).values()]:
            spoil(part, seen)
        if isinstance(item, dict | list):
            item.clear()

    class Vandal:
        def __init__(self, briefing, rng):
            action = 0 if len(briefing.arms) else briefing.arms.bounds[0].copy()
            self.action = [action] * briefing.runs if batched else action
            assert briefing.model.optimum.kind != "unavailable"
            spoil(briefing, {})

        def act(self, obs, intent, t):
            return self.action

    Vandal.batched = batched
    size = {"runs": 3, "steps": 20, "model": True}
    raced = run(Problem.load(name), [Vandal, "random"], **size)
    assert not raced.notes.failures
    assert raced.summary().filter(agent="random").equals(run(Problem.load(name), "random", **size).summary())


def test_a_trained_agent_is_that_of_the_same_run_of_an_experiment():
    class Banker(Tosser):
        def __init__(self, briefing, rng):
            self.rng, self.paid, self.model, self.logs = rng, [], briefing.model, briefing.logs

        def update(self, step):
            self.paid.append(step.reward)

    problem, shared = {"name": "parallel", "n": 4}, {"seed": 5, "model": True, "logs": {"observational": 9}}
    trained = woulda.train(problem, Banker, 200, run=2, **shared)
    rewards = run(problem, Banker, runs=3, steps=200, **shared).per_run().filter(metric="reward")["value"]
    assert np.mean(trained.paid) == pytest.approx(rewards[2])
    assert (len(trained.model.arms), trained.logs.observational.weight.sum()) == (9, 9)
    assert len(woulda.train("FrozenLake-v1", Banker, 7).paid) == 7


def test_a_run_that_does_not_repeat_is_not_traced():
    class Drifter(Tosser):
        arm = 0

        def act(self, obs, intent):
            return intent ^ Drifter.arm

    results = run("inevitable-regret", Drifter, runs=1, steps=10)
    Drifter.arm = 1
    with pytest.raises(WouldaError, match="does not come out as it did"):
        results.trace("Drifter")
