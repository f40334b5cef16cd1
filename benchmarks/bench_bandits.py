"""Whole bandit experiments through `woulda.run`, metrics included, beside NumPy across runs and causalrl."""

import numpy as np
from causalrl.agents.bandits import CausalThompsonSampling
from causalrl.envs.suite.mabuc import MABUCEnv
from harness import Job, scaled

import woulda

STEPS = 1000


def bandit(means, reward="bernoulli(means[X])"):
    values = {"X": list(range(len(means)))}
    scm = woulda.SCM(constants={"means": means.tolist()}, values=values, equations={"X": "0", "Y": reward})
    return woulda.Problem(scm, action="X", reward="Y")


def numpy_thompson(means, runs):
    rng, rows, regret = np.random.default_rng(0), np.arange(runs), np.zeros(runs)
    wins, losses, gaps = np.ones((runs, len(means))), np.ones((runs, len(means))), means.max() - means
    for _ in range(STEPS):
        arm = rng.beta(wins, losses).argmax(axis=1)
        paid = rng.random(runs) < means[arm]
        wins[rows, arm] += paid
        losses[rows, arm] += ~paid
        regret += gaps[arm]


def numpy_gaussian_thompson(means, runs):
    rng, rows, regret = np.random.default_rng(0), np.arange(runs), np.zeros(runs)
    plays, totals, gaps = np.ones((runs, len(means))), np.zeros((runs, len(means))), means.max() - means
    for _ in range(STEPS):
        arm = (totals / plays + rng.standard_normal(plays.shape) / np.sqrt(plays)).argmax(axis=1)
        plays[rows, arm] += 1
        totals[rows, arm] += means[arm] + rng.standard_normal(runs)
        regret += gaps[arm]


def causalrl_casino(runs):
    for run in range(runs):
        env, agent = MABUCEnv(seed=run), CausalThompsonSampling(2, 2, seed=run)
        for _ in range(STEPS):
            obs, _ = env.reset()
            action = agent.act(obs)
            agent.update(obs, action, env.step(action)[1])


def experiment(problem, agent, runs, steps=STEPS):
    return lambda: woulda.run(problem, [agent], runs=runs, steps=steps, progress=False)


def jobs(seed):
    rng = np.random.default_rng(seed)
    for arms in (2, 8, 32):
        means = rng.uniform(0.2, 0.8, arms)
        for runs in (1, 8, 1000, 10_000):
            timed = min(runs, 2000 if arms == 2 else 250)
            peer = scaled(lambda means=means, timed=timed: numpy_thompson(means, timed), runs / timed)
            name = f"thompson, {arms} arms, {runs:,} x 1,000 steps"
            yield Job(name, experiment(bandit(means), "thompson", runs), {"NumPy": peer}, 5 if runs > 1 else 2)
    for runs in (1, 1000):
        gaussian = experiment(bandit(means[:8], "normal(means[X], 1)"), "thompson", runs)
        peer = {"NumPy": lambda runs=runs: numpy_gaussian_thompson(means[:8], runs)}
        yield Job(f"thompson, 8 Gaussian arms, {runs:,} x 1,000 steps", gaussian, peer)
    casino, aware = woulda.Problem.load("greedy-casino"), {"name": "thompson", "intent": True}
    peer = {"causalrl": scaled(lambda: causalrl_casino(10), 100)}
    yield Job("thompson with intent, greedy casino, 1,000 x 1,000", experiment(casino, aware, 1000), peer, 200)
    problem = bandit(means[:8])
    for agent in ("random", "natural", "epsilon-greedy", "ucb", "exp3", "successive-rejects"):
        own = {"our thompson": experiment(problem, "thompson", 1000)}
        yield Job(f"{agent}, 8 arms, 1,000 x 1,000", experiment(problem, agent, 1000), own, 1)
    peer = {"NumPy thompson": scaled(lambda: numpy_thompson(means[:8], 250), 4)}
    yield Job("kl-ucb, 8 arms, 1,000 x 1,000", experiment(problem, "kl-ucb", 1000), peer, 1)
    yield Job(
        "thompson at length, 1,000 x 1,000,000 steps", experiment(casino, aware, 1000, 10**6), limit=60, repeats=0
    )
