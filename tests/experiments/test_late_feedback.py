import json
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play, trace
from woulda.experiments.play.match import Match
from woulda.experiments.runner.experiment import Experiment

MEANS = np.array([0.2, 0.5, 0.6])
CASINO = Problem.load("greedy-casino")


def bandit(means=MEANS):
    scm = SCM(
        constants={"means": means},
        values={"X": list(range(len(means)))},
        equations={"X": "0", "Y": "bernoulli(means[X])"},
    )
    return Problem(scm, action="X", reward="Y")


def setting(agent, problem=CASINO, steps=100, **rest):
    return Setting(problem, AgentSpec.parse(agent), steps, **rest)


class Diary:
    """Notes how many steps it had heard of at each choice."""

    def __init__(self, briefing, rng):
        self.rng, self.played, self.heard, self.known = rng, [], [], []

    def act(self, obs, intent):
        self.known.append(len(self.heard))
        self.played.append((intent, int(self.rng.integers(2))))
        return self.played[-1][1]

    def update(self, step):
        self.heard.append((step.intent, step.action))


@given(st.integers(0, 25), st.integers(1, 25))
def test_a_step_arrives_with_its_batch_once_that_is_old_enough_and_the_rest_at_the_end(delay, batch):
    diary = woulda.train(CASINO, Diary, steps=20, delay=delay, batch=batch)
    last_of_batch = [(n // batch + 1) * batch - 1 for n in range(20)]
    assert diary.known == [sum(last + delay < now for last in last_of_batch) for now in range(20)]
    assert diary.heard == diary.played


def test_the_steps_of_copies_all_count_towards_a_delay():
    class Fours:
        batched, copies = True, 4

        def __init__(self, briefing, rng):
            self.heard, self.known = 0, []

        def act(self, obs, intent, t):
            self.known.append(self.heard)
            return intent

        def update(self, step):
            self.heard += len(step.reward)

    assert woulda.train(CASINO, Fours, steps=24, delay=5).known == [0, 0, 0, 4, 8, 12]


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        *[(name, "greedy-casino") for name in ("thompson", "causal-thompson", "ucb", "epsilon-greedy", "exp3")],
        ("successive-rejects", "greedy-casino"),
        *[(name, "parallel") for name in ("parallel-bandit", "auto")],
        ("hac-ucb", "benign"),
        *[(name, "medical") for name in ("q-learning", "ucbvi", "posterior-sampling")],
    ],
)
@pytest.mark.parametrize(("delay", "batch"), [(3, 1), (0, 7), (40, 9)])
def test_the_fused_loop_waits_just_as_the_plain_one_does(agent, problem, delay, batch):
    chosen = setting(agent, Problem.load(problem), 150, delay=delay, batch=batch, logs=LogSizes(observational=20))
    fused, plain = Match(chosen, range(3)), Match(chosen, range(3))
    fused.finish()
    plain.player.agent.drive(plain)
    assert np.array_equal(fused.scorer.running.history, plain.scorer.running.history, equal_nan=True)
    obs, t = np.zeros((2, 3), np.int32)
    for ask in ("recommend", "act"):
        assert np.array_equal(*(getattr(each.player.agent, ask)(obs, obs, t) for each in (fused, plain)))


def numpy_regrets(rule, runs, steps, delay, batch):
    rng, rows = np.random.default_rng(0), np.arange(runs)
    plays, wins = np.zeros((2, runs, len(MEANS)))
    travelling, arrived, regret = deque(), [], np.zeros(runs)
    for _ in range(steps):
        arm = rule(rng, plays, wins).argmax(axis=1)
        regret += MEANS.max() - MEANS[arm]
        travelling.append((arm, rng.random(runs) < MEANS[arm]))
        if len(travelling) > delay:
            arrived.append(travelling.popleft())
        if len(arrived) == batch:
            for arm, reward in arrived:
                plays[rows, arm] += 1
                wins[rows, arm] += reward
            arrived = []
    return regret


def thompson(rng, plays, wins):
    return rng.beta(wins + 1, plays - wins + 1)


def ucb(rng, plays, wins):
    bonus = np.sqrt(np.log(plays.sum(axis=1, keepdims=True).clip(1)) / plays.clip(1))
    return np.where(plays > 0, wins / plays.clip(1) + bonus, 100) + 1e-10 * rng.random(plays.shape)


@pytest.mark.parametrize("rule", [thompson, ucb])
@pytest.mark.parametrize(("delay", "batch"), [(30, 1), (0, 50), (10, 20)])
def test_regret_is_that_of_numpy_with_a_queue(rule, delay, batch):
    chosen = setting(rule.__name__, bandit(), 200, delay=delay, batch=batch)
    ours, theirs = (
        play(chosen, range(2000)).finals["counterfactual_regret"],
        numpy_regrets(rule, 2000, 200, delay, batch),
    )
    assert ours.mean() == pytest.approx(theirs.mean(), abs=3.5 * np.sqrt((ours.var() + theirs.var()) / 2000))
    assert ours.std() == pytest.approx(theirs.std(), rel=0.1)


@pytest.mark.parametrize("agent", ["thompson", "random", "epsilon-greedy", "exp3", "linear-thompson"])
def test_each_choice_of_a_batch_has_its_own_noise(agent):
    actions = trace(setting(agent, bandit(), 600, batch=600), 0)["action"].to_numpy()
    assert np.bincount(actions) == pytest.approx([200] * 3, abs=45)


def test_exp3_weighs_a_late_reward_by_the_chance_that_its_arm_had():
    chosen = setting({"name": "exp3", "gamma": 0.3}, bandit(), 120, delay=25)
    steps, match = trace(chosen, 0), Match(chosen, range(1))
    match.finish()
    weights, chances = np.ones(3), []
    for now in range(120 + 25):
        chances.append(0.7 * weights / weights.sum() + 0.1)
        if now >= 25:
            arm, reward = steps["action"][now - 25], steps["reward"][now - 25]
            weights[arm] *= np.exp(0.1 * reward / chances[now - 25][arm])
    assert match.player.agent.state.weights[0, 0] == pytest.approx(weights)


def test_exp3s_weights_survive_a_long_batch():
    agent = woulda.train(bandit([1.0, 0.0]), {"name": "exp3", "gamma": 0.9}, steps=8000, batch=4000)
    assert np.isfinite(agent.state.weights).all()


def test_successive_rejects_shares_its_steps_evenly_while_it_waits():
    problem = bandit(np.linspace(0, 1, 6))
    assert woulda.train(problem, "successive-rejects", steps=120, delay=500).plays.max() == 20
    late = play(setting("successive-rejects", problem, 600, delay=100), range(200)).finals
    assert late["simple_regret"].mean() < 0.002


def test_parallel_bandit_leaves_time_for_the_rare_arms():
    prompt, late = (
        play(setting("parallel-bandit", Problem.load("parallel"), steps, delay=delay), range(400)).finals
        for steps, delay in [(400, 0), (1000, 600)]
    )
    assert late["simple_regret"].mean() == pytest.approx(prompt["simple_regret"].mean(), abs=0.02)


def test_a_planner_has_room_for_a_whole_batch_of_new_transitions():
    agent = woulda.train({"name": "random-mdp"}, "ucbvi", steps=3000, batch=3000)
    assert agent.state.known.room >= 0
    assert agent.state.known.counts.rounds.sum() == 3000


@pytest.mark.parametrize(
    ("problem", "agent", "message"),
    [
        ("greedy-casino", "ppo", "learn from each step before it plays the next"),
        ("cbo-toy", "bo", "learn from each step before it plays the next"),
        ("greedy-casino", "counterfactual-regret", "a model to learn from late feedback"),
        ("parallel", "parallel-bandit", "before the run ends"),
    ],
)
def test_agents_that_cannot_wait_refuse(problem, agent, message):
    with pytest.raises(WouldaError, match=f"'{agent}' does not suit .*{message}"):
        woulda.run(problem, [agent], runs=1, steps=10, delay=10)


def test_a_class_whose_update_reads_its_last_choice_is_refused_unless_it_says_that_it_waits():
    class Forgetful:
        def __init__(self, briefing, rng):
            self.wins, self.choices = [0, 0], 0

        def act(self, obs, intent):
            self.choices += 1
            return self._choose()

        def _choose(self):
            self.arm = int(np.argmax(self.wins))
            return self.arm

        def update(self, step):
            self.wins[self.arm] += step.reward / self.choices

    with pytest.raises(WouldaError, match=r"`update` reads self\.arm"):
        woulda.train(CASINO, Forgetful, steps=5, batch=2)
    assert woulda.train(CASINO, Forgetful, steps=5).choices == 5
    Forgetful.waits = True
    assert woulda.train(CASINO, Forgetful, steps=5, batch=2).choices == 5


@pytest.mark.parametrize("keys", [{"delay": -1}, {"delay": 10**9}, {"batch": 0}, {"batch": 1.5}, {"delay": True}])
def test_a_bad_delay_or_batch_is_refused(keys):
    with pytest.raises(WouldaError, match=next(iter(keys))):
        woulda.run(CASINO, ["random"], **keys)


def test_a_folder_knows_the_delay_and_the_batch(tmp_path):
    def run(agent="thompson", **keys):
        return woulda.run("greedy-casino", [agent], runs=4, steps=30, out=tmp_path, **keys)

    late = run(delay=5, batch=2)
    loaded = woulda.load(tmp_path)
    assert "Feedback came with delay = 5 and batch = 2 on 'greedy-casino'." in repr(loaded)
    assert loaded.summary().select("delay", "batch").unique().rows() == [(5, 2)]
    assert loaded.trace("thompson").equals(late.trace("thompson"))
    assert json.loads((tmp_path / "manifest.json").read_text())["cells"][0]["recipe"]["delay"] == 5
    for agent in ("thompson", "ucb"):
        with pytest.raises(WouldaError, match="the delay changed"):
            run(agent, batch=2)
    assert "delay" not in run(replace=True).summary().columns


def test_a_sweep_of_the_delay_meets_the_same_noise_at_each_point():
    swept = woulda.run(bandit(), ["thompson"], runs=50, steps=100, sweep={"delay": [0, 60]})
    prompt = woulda.run(bandit(), ["thompson"], runs=50, steps=100)
    regrets = swept.summary().filter(metric="counterfactual_regret")
    assert regrets["delay"].to_list() == [0, 60]
    assert prompt.mean("thompson") == regrets["mean"][0] < regrets["mean"][1]


LADDER = Problem(
    SCM(equations={"A": "normal(0, 1)", "Y": "A + normal(0, 1)"}),
    intervene={"A": [f"A + {rung}" for rung in range(1, 10)]},
    reward="Y",
)


@pytest.mark.parametrize("agent", ["linsem-thompson", "linsem-ucb", "linear-thompson", "linucb", "posterior-sampling"])
def test_a_forced_start_tries_every_arm_within_the_first_batch(agent):
    """That batch costs 900 at random. One arm for each batch would cost up to 7,000."""
    assert woulda.run(LADDER, [agent], runs=4, steps=1000, batch=200).mean(agent, "counterfactual_regret") < 1300


def test_under_a_cap_every_target_has_its_turn_within_the_first_batch():
    scm = SCM(equations={**dict.fromkeys("ABCD", "normal(0, 1)"), "Y": "A + B + C + D + normal(0, 1)"})
    problem = Problem(scm, intervene={name: [f"{name} + 1"] for name in "ABCD"}, max_targets=1, reward="Y")
    played = trace(setting("linsem-thompson", problem, steps=40, batch=40), 0)["action"]
    assert (played.value_counts()["count"] >= 8).sum() == 4


@pytest.mark.parametrize("held", ["item", "slice"])
def test_a_choice_that_is_kept_inside_an_attribute_is_noticed(held):
    class InDict:
        def __init__(self, briefing, rng):
            self.kept, self.last = {"wins": [0, 0]}, np.zeros(1, int)

        def act(self, obs, intent):
            self.kept["arm"] = self.last[:] = int(np.argmax(self.kept["wins"]))
            return self.kept["arm"]

        def update(self, step):
            self.kept["wins"][self.kept.get("arm")] += step.reward

    class InArray(InDict):
        def update(self, step):
            self.kept["wins"][self.last[0]] += step.reward

    class Sound(InDict):
        def update(self, step):
            self.kept["wins"][step.action] += step.reward

    with pytest.raises(WouldaError, match=r"reads self\.kept\['arm'\]" if held == "item" else r"reads self\.last"):
        woulda.train(CASINO, InDict if held == "item" else InArray, steps=5, batch=2)
    woulda.train(CASINO, Sound, steps=5, batch=2)


def test_a_bad_option_is_not_blamed_on_the_file():
    with pytest.raises(WouldaError, match=r"^On the command line: batch"):
        Experiment.parse({"problem": "no-confounding", "agents": ["ucb"]}, place="race.toml", batch=0)
