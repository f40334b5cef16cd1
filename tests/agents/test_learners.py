import numpy as np
import pytest
from bandit_checks import assert_matches, scores
from scipy import optimize, special, stats

import woulda
from woulda import SCM, Briefing, Problem, Step, WouldaError
from woulda.agents.bandits.optimism import kl_bounds
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting
from woulda.experiments.play.match import Match

LEARNERS = ["epsilon-greedy", "ucb", "kl-ucb", "thompson", "exp3", "successive-rejects"]
PAPER_LOGS = LogSizes(observational=200, expected=True)


def bandit(means, reward="bernoulli(means[X])"):
    scm = SCM(constants={"means": means}, values={"X": list(range(len(means)))}, equations={"X": "0", "Y": reward})
    return Problem(scm, action="X", reward="Y")


def built(agent, problem, runs=1):
    return AgentSpec.parse(agent).build(Briefing.of(problem, runs, 100), BatchRng(np.int64(0), np.arange(runs)))


def teach(agent, arm, reward):
    zero = np.zeros(1, int)
    agent.update(Step(zero, None, zero + arm, zero + reward, {}, zero, None, zero + 1, zero, zero))


@pytest.mark.parametrize(
    ("casino", "regrets", "errors"),
    [
        ("greedy-casino", (150.08, 10.78, 1.36, 1.01), (0.08, 0.06, 0.03, 0.03)),
        ("paradoxical-switching", (83.86, 13.87, 4.86, 4.50), (0.12, 0.13, 0.10, 0.14)),
        ("generous-casino", (149.89, 10.91, 10.00, 6.02), (0.08, 0.07, 0.05, 0.04)),
        ("sometimes-switch", (6.39, 11.20, 5.96, 4.29), (0.05, 0.07, 0.05, 0.04)),
        ("no-confounding", (11.89, 18.42, 13.97, 11.49), (0.19, 0.19, 0.15, 0.20)),
        ("inevitable-regret", (500.1, 3.24, 0, 0), (0.25, 0.02, 0, 0)),
    ],
)
def test_regret_in_the_casinos(casino, regrets, errors):
    aware = {"name": "thompson", "intent": True}
    agents = ["thompson", aware, {**aware, "logs": True}, "causal-thompson"]
    for agent, regret, error in zip(agents, regrets, errors, strict=True):
        assert_matches(scores(Problem.load(casino), agent, 3000, 1000, logs=PAPER_LOGS), regret, error)


@pytest.mark.parametrize(
    ("agent", "m", "regret"),
    [
        *[
            ("parallel-bandit", m, regret)
            for m, regret in [(2, 0), (10, 0.0395), (20, 0.1399), (30, 0.2095), (48, 0.2612)]
        ],
        ("successive-rejects", 2, 0.168),
        ("thompson", 2, 0.189),
        ("ucb", 2, 0.236),
    ],
)
def test_simple_regret_in_the_parallel_bandit(agent, m, regret):
    assert_matches(scores(Problem.load("parallel", m=m), agent, 2000, 400, "simple_regret"), regret, 0.0015)


@pytest.mark.parametrize("agent", [*LEARNERS, "random"])
def test_relabelling_arms_changes_no_regret_distribution(agent):
    one, other = (scores(bandit(means), agent, 4000, 25) for means in ([0.2, 0.4, 0.7], [0.7, 0.2, 0.4]))
    assert stats.ks_2samp(one.round(6), other.round(6)).pvalue > 0.001


@pytest.mark.parametrize("agent", LEARNERS)
def test_each_learner_finds_the_best_arm_for_each_observation_and_intent(agent):
    equations = {"S": "bernoulli(0.5)", "X": "U", "Y": "bernoulli(0.8 if X == S ^ U else 0.2)"}
    problem = Problem(SCM(noise={"U": "bernoulli(0.5)"}, equations=equations), action="X", reward="Y", observe=["S"])
    assert scores(problem, {"name": agent, "intent": True}, 50, 1000, "simple_regret").mean() < 0.01
    for partial in ({"name": agent}, {"name": agent, "intent": True, "observe": False}):
        assert scores(problem, partial, 50, 1000, "simple_regret") == pytest.approx(0.3)


@pytest.mark.parametrize("agent", ["thompson", "ucb", "epsilon-greedy"])
def test_the_scale_of_gaussian_rewards_does_not_matter(agent):
    small = scores(bandit([0, 0.5, 1], "normal(means[X], 1)"), agent, 100, 400)
    large = scores(bandit([5000, 5500, 6000], "normal(means[X], 1000)"), agent, 100, 400)
    assert large / 1000 == pytest.approx(small)
    assert small.mean() < 0.6 * 400 * 0.5


def test_thompson_draws_graded_rewards_from_a_beta_law_with_their_variance():
    rewards, zero = np.array([0, 1, 1, 1, 1, 2, 2, 1, 1, 1]), np.zeros(4000, int)
    agent = built("thompson", bandit([0, 1], "means[X] + bernoulli(0.5)"), 4000)
    for reward in rewards:
        agent.update(Step(zero, None, zero, zero + reward, {}, zero, None, zero + 1, zero, zero))
    agent.act(zero, None, zero)
    padded = np.append(rewards / 2, [0, 1])
    size = len(padded) * padded.mean() * (1 - padded.mean()) / padded.var()
    law = stats.beta(size * padded.mean(), size * (1 - padded.mean()))
    assert stats.kstest(agent.turn.scores[0], law.cdf).pvalue > 0.001


def test_with_no_known_range_the_bound_of_ucb_follows_each_arm_s_deviation():
    agent, paid = (
        built("ucb", bandit([0, 1], "normal(means[X], 1)")),
        np.random.default_rng(0).normal(50, [1, 3], (9, 2)),
    )
    for row in paid:
        teach(agent, 0, row[0]), teach(agent, 1, row[1])
    agent.act(0, None, 0)
    deviation = np.sqrt(paid.var(axis=0) + (np.ptp(paid) / 2) ** 2 / 9)
    assert paid[0, 0] + agent.turn.scores[:, 0] == pytest.approx(
        paid.mean(axis=0) + 2 * deviation * (np.log(18) / 9) ** 0.5
    )


def test_a_run_of_many_arms_breaks_ties_as_it_does_in_a_batch():
    problem = bandit(np.linspace(0, 1, 300).tolist())
    assert (scores(problem, "ucb", 3, 700) == scores(problem, "ucb", 20, 700)[:3]).all()


def test_ties_are_broken_evenly():
    greedy, zeros = built({"name": "epsilon-greedy", "epsilon": 0}, bandit([0.1, 0.5, 0.9]), 3000), np.zeros(3000, int)
    for choices in (greedy.act(zeros, None, zeros), greedy.recommend(zeros, None, zeros)):
        assert np.abs(np.bincount(choices) - 1000).max() <= 130


@pytest.mark.parametrize("epsilon", [0, 0.5, 1])
def test_estimates_can_be_read_without_changing_later_choices(epsilon):
    read, unread = (built({"name": "epsilon-greedy", "epsilon": epsilon}, bandit([0.5, 0.5])) for _ in range(2))
    zero = np.zeros(1, int)
    for arm, reward in [(0, 1), (0, 0), (1, 1)]:
        teach(read, arm, reward), teach(unread, arm, reward)
    assert (read.means[0, 0].tolist(), read.recommend(zero, None, zero).tolist()) == ([0.5, 1], [1])
    for _ in range(20):
        assert read.act(zero, None, zero) == unread.act(zero, None, zero)
        teach(read, 1, 0), teach(unread, 1, 0)


@pytest.mark.parametrize("forgetting", [0.1, 0.95])
def test_forgetting_multiplies_every_count_at_every_step(forgetting):
    learner = {"name": "ucb", "intent": True, "forgetting": forgetting}
    match, plays = (
        Match(Setting(Problem.load("greedy-casino"), AgentSpec.parse(learner), 250), range(1)),
        np.zeros((2, 2)),
    )
    agent, totals = match.player.agent, plays.copy()
    while not match.finished:
        step = match.step(agent.act(*match.seen()))
        own, paid = plays[step.intent[0]], totals[step.intent[0]]
        if own.all():
            assert agent.turn.scores[:, 0] == pytest.approx(paid / own + np.sqrt(np.log(max(own.sum(), 1)) / own))
        agent.update(step)
        plays, totals = plays * forgetting, totals * forgetting
        plays[step.intent, step.action] += 1
        totals[step.intent, step.action] += step.reward
    assert agent.plays[0] == pytest.approx(plays)


def test_exp3_weighs_a_reward_by_the_probability_that_its_arm_had():
    agent, logs, zero = (
        built({"name": "exp3", "gamma": 0.3, "forgetting": 0.8}, bandit([0.5] * 3)),
        np.zeros(3),
        np.zeros(1, int),
    )
    for _ in range(30):
        arm, logs = agent.act(zero, None, zero)[0], 0.8 * logs
        teach(agent, arm, 1)
        logs[arm] += 0.1 / (0.7 * special.softmax(logs)[arm] + 0.1)
    assert np.log(agent.state.weights[0, 0]) == pytest.approx(logs)


def test_exploration_is_uniform_and_fresh_at_every_step():
    agent, zero = built({"name": "epsilon-greedy", "epsilon": 0.3}, bandit([0.5] * 3), 20_000), np.zeros(20_000, int)

    def after(arm, reward):
        agent.update(Step(zero, None, zero + arm, zero + reward, {}, zero, None, zero + 1, zero, zero))
        return agent.act(zero, None, zero)

    choices = np.array([after(*lesson) for lesson in [(1, 0), (2, 0), *[(0, 1)] * 8]][2:])
    assert np.bincount(choices.ravel()) / choices.size == pytest.approx([0.8, 0.1, 0.1], abs=0.004)
    assert np.abs(np.corrcoef(choices) - np.eye(8)).max() < 0.03


def test_the_kl_bound_is_the_root_of_its_equation():
    bound = np.empty(1)
    for mean in (0, 1e-4, 0.02, 0.3, 0.5, 0.9, 0.999, 1):
        for budget in (1e-7, 1e-4, 0.01, 0.3, 2, 15):

            def excess(u, mean=mean, budget=budget):
                return special.rel_entr(mean, u) + special.rel_entr(1 - mean, 1 - u) - budget

            root = 1 if excess(1 - 1e-13) < 0 else optimize.brentq(excess, mean, 1 - 1e-13, xtol=1e-14)
            kl_bounds(np.array([mean], float), np.array([budget], float), np.empty(1), bound)
            assert bound[0] == pytest.approx(root, abs=1e-5)


def test_natural_and_random_earn_their_exact_values():
    casino = Problem.load("paradoxical-switching")
    assert scores(casino, "natural", 200, 1000, "reward").mean() == pytest.approx(0.275, abs=0.004)
    assert scores(casino, "random", 200, 1000, "reward").mean() == pytest.approx(casino.random_value, abs=0.004)


@pytest.mark.parametrize(
    ("problem", "agent", "message"),
    [
        ("greedy-casino", "thomson", "Did you mean 'thompson'"),
        ("greedy-casino", {"name": "ucb", "intnet": True}, "Did you mean 'intent'"),
        ("greedy-casino", {"name": "epsilon-greedy", "epsilon": 2}, "epsilon"),
        ("greedy-casino", {"name": "ucb", "c": float("nan")}, "finite"),
        ("greedy-casino", "parallel-bandit", "does not suit 'greedy-casino'"),
        ("parallel", "causal-thompson", "about to take"),
        ("parallel", "successive-rejects", "more steps than arms"),
        ("windy-cartpole", "thompson", "finite observations"),
    ],
)
def test_an_unknown_or_unsuitable_agent_is_refused(problem, agent, message):
    with pytest.raises(WouldaError, match=message):
        woulda.run(problem, [agent], runs=2, steps=50)


@pytest.mark.parametrize(
    ("problem", "agent", "budget", "message"),
    [
        ("greedy-casino", "causal-thompson", 3, "at most 3 pairs of context and arm, not 4"),
        ("greedy-casino", "auto", 23, "at most 3 pairs of context and arm, not 4"),
        ("medical", "ucbvi", 23, "at most 3 pairs of context and arm, not 4"),
        (Problem.load("medical", horizon=3), "q-learning", 11, "at most 11 values of Q, not 12"),
        ("contextual", "linucb", 1280, "at most 10 arms times features squared, not 64"),
        ("benign", "importance-bandit", 60_000, "at most 1 arms"),
        ("cbo-toy", {"name": "cbo", "sets": "mis"}, 2**23, "at most 2 sets, not 3"),
    ],
)
def test_tables_past_the_budget_are_refused(problem, agent, budget, message, monkeypatch):
    monkeypatch.setattr("woulda.agents.protocol.MAX_TABLE_NUMBERS", budget)
    with pytest.raises(WouldaError, match=message):
        woulda.train(problem, agent, steps=50)
