"""Whole bandit experiments through `woulda.run`, metrics included, beside NumPy across runs, causalrl and MABWiser."""

import math
from collections import deque
from functools import partial

import numpy as np
from causalrl.agents.bandits import CausalThompsonSampling
from causalrl.envs.suite.mabuc import MABUCEnv
from harness import Growth, Job, process, scaled
from mabwiser.mab import MAB, LearningPolicy
from work import experiment

import woulda

STEPS = 1000
MABWISER = {
    "thompson": LearningPolicy.ThompsonSampling(),
    "ucb": LearningPolicy.UCB1(alpha=0.5**0.5),
    "epsilon-greedy": LearningPolicy.EpsilonGreedy(epsilon=0.1),
}
MANY_ARMS = (
    "Both sides divide once or twice for each arm, in vector code. Here most arms are untried and tie, and picking one "
    "at random takes us a second pass over them, where the peer takes the first."
)
MANY_CONTEXTS = (
    "Over a third goes on each run's simple regret in every context, which the peer does not work out. Most of the "
    "rest is the draw of the context and reading its counts from memory."
)
BATCHED_INDEX = (
    "The peer chooses once for each batch, since its problem has no context and it breaks no ties. We choose, simulate "
    "and learn at every step."
)
RING = "Copying each step into the ring and out again adds a seventh to our time. The peer keeps a reference to it."
AUTO = "Revising the played arm's posteriors takes half, and the index, with a logarithm and a root for each arm, 40%."


def bandit(means, reward="bernoulli(means[S][X])"):
    """`means[context, arm]`, with equally likely contexts."""
    contexts, arms = means.shape
    scm = woulda.SCM(
        constants={"means": means, "shares": np.full(contexts, 1 / contexts)},
        values={"X": list(range(arms))},
        equations={"S": "categorical(shares)" if contexts > 1 else "0", "X": "0", "Y": reward},
    )
    return woulda.Problem(scm, action="X", reward="Y", observe=["S"] * (contexts > 1))


def kl_bound(mean, budget):
    """Four steps of Newton's method from Pinsker's bound."""
    mean = mean.clip(1e-9, 1 - 1e-6)
    level = budget - mean * np.log(mean) - (1 - mean) * np.log1p(-mean)
    bound = np.minimum(mean + np.sqrt(budget / 2), 1 - 1e-9)
    for _ in range(4):
        bound -= (
            (-mean * np.log(bound) - (1 - mean) * np.log1p(-bound) - level).clip(0)
            * bound
            * (1 - bound)
            / (bound - mean)
        )
    return bound


def epsilon_greedy(rng, plays, wins, t):
    noise = rng.random(len(plays))
    return np.where(noise < 0.1, (noise * 10 * plays.shape[1]).astype(int), (wins / plays).argmax(axis=1))


# Each arm starts with one made-up win, which spares these a test for untried arms. They break no ties.
RULES = {
    "thompson": lambda rng, plays, wins, t: rng.beta(wins, plays + 1 - wins).argmax(axis=1),
    "gaussian": lambda rng, plays, wins, t: (wins / plays + rng.standard_normal(plays.shape) / np.sqrt(plays)).argmax(
        1
    ),
    "ucb": lambda rng, plays, wins, t: (wins / plays + np.sqrt(math.log(t) / plays)).argmax(axis=1),
    "kl-ucb": lambda rng, plays, wins, t: kl_bound(wins / plays, math.log(t) / plays).argmax(axis=1),
    "epsilon-greedy": epsilon_greedy,
}


def numpy_counting(rule, means, runs):
    (contexts, arms), rng, regret = means.shape, np.random.default_rng(0), np.zeros(runs)
    plays, wins = np.ones((2, runs * contexts, arms))
    gaps, first, choose = (means.max(axis=1, keepdims=True) - means).ravel(), np.arange(runs) * contexts, RULES[rule]
    for t in range(2, STEPS + 2):
        context = rng.integers(contexts, size=runs) if contexts > 1 else 0
        row = first + context
        arm = choose(rng, *((plays[row], wins[row]) if contexts > 1 else (plays, wins)), t)
        cell, mean = row * arms + arm, means.ravel()[context * arms + arm]
        plays.ravel()[cell] += 1
        wins.ravel()[cell] += mean + rng.standard_normal(runs) if rule == "gaussian" else rng.random(runs) < mean
        regret += gaps[context * arms + arm]


def numpy_waiting(rule, means, runs, delay, batch):
    """A batch is learned in one pass. An index is worked out once for each batch, and draws are made together."""
    (means,), rng, regret = means, np.random.default_rng(0), np.zeros(runs)
    arms, gaps, first, waiting = len(means), means.max() - means, np.arange(runs) * len(means), deque()
    plays, wins = np.ones((2, runs, arms))
    for t in range(2, STEPS + 2, batch):
        if rule == "thompson":
            arm = rng.beta(wins, plays + 1 - wins, (batch, runs, arms)).argmax(axis=2)
        else:
            arm = RULES[rule](rng, plays, wins, t)[None]
        regret += gaps[arm].sum(axis=0) * (batch // len(arm))
        waiting.append((first + arm, rng.random((batch, runs)) < means[arm]))
        if len(waiting) > delay // batch:
            cell, won = waiting.popleft()
            if len(cell) == 1:
                plays.ravel()[cell[0]] += batch
                wins.ravel()[cell[0]] += won.sum(axis=0)
            else:
                plays += np.bincount(cell.ravel(), minlength=plays.size).reshape(plays.shape)
                wins += np.bincount(cell.ravel(), won.ravel(), plays.size).reshape(plays.shape)


def numpy_exp3(means, runs):
    (means,), rng, rows, regret = means, np.random.default_rng(0), np.arange(runs), np.zeros(runs)
    arms, weights, gaps = len(means), np.ones((runs, len(means))), means.max() - means
    gamma = min(1, math.sqrt(arms * math.log(arms) / ((math.e - 1) * STEPS)))
    for _ in range(STEPS):
        below, noise = weights.cumsum(axis=1), rng.random((3, runs))
        arm = (below > (noise[0] * below[:, -1])[:, None]).argmax(axis=1)
        arm = np.where(noise[1] < gamma, (noise[1] / gamma * arms).astype(int), arm)
        own = weights[rows, arm]
        weights[rows, arm] = own * np.exp(
            gamma * (noise[2] < means[arm]) / ((1 - gamma) * arms * own / below[:, -1] + gamma)
        )
        regret += gaps[arm]


def mabwiser(agent, means, steps):
    (means,), rng = means, np.random.default_rng(0)
    learner = MAB(list(range(len(means))), MABWISER[agent])
    learner.fit([0], [0])
    for _ in range(steps):
        arm = learner.predict()
        learner.partial_fit([arm], [int(rng.random() < means[arm])])


def causalrl_casino(runs):
    for run in range(runs):
        env, agent = MABUCEnv(seed=run), CausalThompsonSampling(2, 2, seed=run)
        for _ in range(STEPS):
            obs, _ = env.reset()
            action = agent.act(obs)
            agent.update(obs, action, env.step(action)[1])


def race(agent, means, runs, target=2, why=""):
    """NumPy is timed on about 4,000 arms in all, where it is fastest, and MABWiser on a tenth of one run."""
    contexts, arms = means.shape
    timed = min(runs, max(1, 4000 // arms))
    reference = numpy_exp3 if agent == "exp3" else partial(numpy_counting, agent)
    peers = {"NumPy": scaled(lambda: reference(means, timed), runs / timed)}
    if agent in MABWISER and (runs, contexts) == (1, 1) and arms < 100:
        peers["MABWiser"] = scaled(lambda: mabwiser(agent, means, STEPS // 10), 10)
    name = f"{agent}, {arms:,} arms{f' in {contexts:,} contexts' * (contexts > 1)}, {runs:,} x 1,000 steps"
    if agent == "gaussian":
        return Job(f"thompson, {name}", experiment(bandit(means, "normal(means[S][X], 1)"), "thompson", runs), peers)
    return Job(
        name, experiment(bandit(means), agent, runs), peers, target, repeats=3 if runs * arms < 50_000 else 1, why=why
    )


def jobs(seed):
    def means(arms, contexts=1):
        return np.random.default_rng([seed, arms]).uniform(0.2, 0.8, (contexts, arms))

    for arms, runs in (2, 8), (2, 1000), (2, 10_000), (8, 1000), (32, 8), (32, 1000), (32, 10_000):
        yield race("thompson", means(arms), runs, 5)
    for agent in "thompson", "gaussian", "ucb", "kl-ucb", "epsilon-greedy", "exp3":
        for arms, runs in [(8, 1), (10_000, 1), *[(8, 1000)] * (agent != "thompson")]:
            yield race(agent, means(arms), runs, why=MANY_ARMS if arms > 8 else "")
    for agent in "thompson", "ucb":
        yield race(agent, means(4, 1000), 1000, why=MANY_CONTEXTS)
    for agent in "thompson", "ucb":
        for delay, batch in (100, 1), (0, 50):
            yield Job(
                f"{agent}, 8 arms, delay {delay}, batch {batch}, 1,000 x 1,000 steps",
                experiment(bandit(means(8)), agent, 1000, delay=delay, batch=batch),
                {"NumPy": scaled(partial(numpy_waiting, agent, means(8), 500, delay, batch), 2)},
                why="" if agent == "thompson" else BATCHED_INDEX if batch > 1 else RING,
            )
    casino, aware = woulda.Problem.load("greedy-casino"), {"name": "thompson", "intent": True}
    peer = {"causalrl": scaled(lambda: causalrl_casino(10), 100)}
    yield Job("thompson with intent, greedy casino, 1,000 x 1,000", experiment(casino, aware, 1000), peer, 200)
    causal = experiment(casino, "causal-thompson", 1000, logs={"observational": 200})
    yield Job("causal-thompson with logs, greedy casino, 1,000 x 1,000", causal, peer, 200)
    problem = bandit(means(8))
    for agent in "random", "natural", "successive-rejects", "auto":
        own = {"our thompson": experiment(problem, "thompson", 1000)}
        yield Job(
            f"{agent}, 8 arms, 1,000 x 1,000",
            experiment(problem, agent, 1000),
            own,
            1,
            why=AUTO if agent == "auto" else "",
        )
    unmapped = woulda.Problem.load("random-network", seed=seed, graph="unknown")
    yield Job(
        "auto, unknown graph of 9 variables, 51 arms, 100 x 2,000", experiment(unmapped, "auto", 100, 2000), limit=5
    )

    long = "import woulda; woulda.run('greedy-casino', [{'name': 'thompson', 'intent': True}], 1000, 10**6)"
    yield Job("thompson, 1,000 x 1,000,000 steps, in a new process", process("-c", long), limit=60, repeats=0)

    forgetful = {"name": "thompson", "forgetting": 0.999}
    yield Growth("thompson, runs from 1,000", lambda k: experiment(casino, aware, 1000 * k))
    yield Growth("thompson, 1,000 runs, steps from 5,000", lambda k: experiment(casino, aware, 1000, 5000 * k))
    for agent in "thompson", "auto":
        yield Growth(f"{agent}, arms from 1,000", lambda k, a=agent: experiment(bandit(means(1000 * k)), a, 10))
    yield Growth(
        "successive-rejects, arms from 2,000 and steps from 10,000",
        lambda k: experiment(bandit(means(2000 * k)), "successive-rejects", 10, 10_000 * k),
    )
    for name, agent in ("forgetful thompson", forgetful), ("auto", "auto"):
        yield Growth(
            f"{name}, contexts and steps from 3,000",
            lambda k, agent=agent: experiment(bandit(means(2, 3000 * k)), agent, 20, 3000 * k),
        )
