"""Structural bandits: a study beside causalrl's rate, agents beside NumPy across runs, and the means of many arms."""

import math
import time
from functools import partial

import numpy as np
from bench_queries import NETWORKS
from causalrl.agents.scbandit import BruteForceInterventionTS
from causalrl.envs.suite.scbandit import make_confounded_chain_env
from harness import Growth, Job, Seconds, process
from work import experiment

import woulda
from woulda.agents.structural.importance import best_shares
from woulda.envs.parent_laws import parent_laws

AGENTS = [
    {"name": name, "arms": arms} for name in ("thompson", "kl-ucb") for arms in ("pomis", "mis", "all", "all-at-once")
]
TASKS = {"pomis-1": 1000, "pomis-2": 1000, "pomis-3": 10_000}
RUNS = 64  # of the paper's 300


def pomis_study():
    """Timed once, after a few steps that load its kernels."""
    for task in TASKS:
        woulda.run(task, AGENTS, runs=1, steps=10, progress=False)
    start = time.process_time()
    for task, steps in TASKS.items():
        woulda.run(task, AGENTS, runs=RUNS, steps=steps, progress=False)
    return Seconds(time.process_time() - start)


def causalrl_for(steps, timed=3000):
    """Thompson sampling on its own structural bandit, which has 27 arms to the study's 4 to 243."""
    env = make_confounded_chain_env(seed=0, n_mc=10)
    agent, start = BruteForceInterventionTS(env.arms, seed=0), time.process_time()
    for _ in range(timed):
        obs, _ = env.reset()
        action = agent.act(obs)
        agent.update(obs, action, env.step(action)[1])
    return Seconds((time.process_time() - start) * steps / timed)


def ladder(n=9):
    """A confounded chain of `n` variables, all of which can be set."""
    noise = {f"U{i}": "bernoulli(0.3)" for i in range(n + 1)}
    chain = {f"X{i}": f"bernoulli(0.1) ^ U{i} ^ U{i + 1} ^ {f'X{i - 1}' if i else 0}" for i in range(n)}
    scm = woulda.SCM(noise=noise, equations={**chain, "Y": f"bernoulli(0.1) ^ X{n - 1} ^ U{n} ^ X0"})
    return woulda.Problem(scm, intervene=list(chain), reward="Y")


def exact_means():
    assert ladder().optimum.kind == "exact"


def through_parents(laws, pay):
    """Each arm draws the reward's one parent from its row of `laws`."""
    scm = woulda.SCM(
        constants={"laws": laws, "pay": pay},
        values={"X": list(range(len(laws)))},
        equations={"X": "0", "Z": "categorical(laws[X])", "Y": "bernoulli(pay[Z])"},
    )
    return woulda.Problem(scm, action="X", reward="Y", feedback=["Z"])


def numpy_through_parents(agent, laws, pay, runs):
    rng, rows, regret, cuts = np.random.default_rng(0), np.arange(runs), np.zeros(runs), laws.cumsum(axis=1)[:, :-1]
    (plays, wins), gaps = np.ones((2, runs, len(pay))), (laws @ pay).max() - laws @ pay
    for _ in range(1000):
        scores = (
            wins / plays + np.sqrt(math.log(1000) / plays) if agent == "c-ucb" else rng.beta(wins, plays + 1 - wins)
        )
        arm, noise = (scores @ laws.T).argmax(axis=1), rng.random((2, runs))
        value = (noise[0][:, None] >= cuts[arm]).sum(axis=1)
        plays[rows, value] += 1
        wins[rows, value] += noise[1] < pay[value]
        regret += gaps[arm]


def jobs(seed):
    rng = np.random.default_rng(seed)
    laws, pay = rng.dirichlet(np.ones(8), 16), rng.random(8)
    for agent in "c-ucb", "c-thompson":
        for runs in 1, 1000:
            peer = {"NumPy": partial(numpy_through_parents, agent, laws, pay, runs)}
            name = f"{agent}, 16 arms and 8 values of a parent, {runs:,} x 1,000 steps"
            yield Job(name, experiment(through_parents(laws, pay), agent, runs), peer)
    for agent in "parallel-bandit", "auto":
        yield Growth(
            f"{agent}, causes from 20", lambda k, a=agent: experiment(woulda.Problem.load("parallel", n=20 * k), a, 20)
        )
    network = woulda.Problem.load("random-network")
    yield Job("auto, nine variables and 51 arms, 100 x 2,000 steps", experiment(network, "auto", 100, 2000), limit=5)
    yield Growth("auto on a network, steps from 2,000", lambda k: experiment(network, "auto", 100, 2000 * k))
    for name in ("alarm", "hepar2") if NETWORKS.is_dir() else ():
        problem = f"woulda.Problem.load('random-network', file={str(NETWORKS / f'{name}.bif')!r}, levers=8)"
        work = process("-c", f"import woulda; woulda.run({problem}, ['auto'], 100, 2000, jobs=1)")
        yield Job(f"auto on {name}, eight levers, 100 x 2,000 steps, in a new process", work, limit=20, repeats=1)
    yield Growth(
        "data-fusion, logged rounds from 100,000",
        lambda k: experiment(
            "greedier-casino", "data-fusion", 100, logs={"observational": 10**5 * k, "experimental": 10**5 * k}
        ),
    )
    steps = RUNS * len(AGENTS) * sum(TASKS.values())
    peer = {"causalrl": lambda: causalrl_for(steps)}
    yield Job(f"pomis-2018, {steps:,} steps", pomis_study, peer, target=100, repeats=0)
    yield Job("exact means of 19,683 arms", exact_means, limit=3, repeats=1)
    yield Job("optimum of cbo-synthetic", lambda: woulda.Problem.load("cbo-synthetic").optimum, limit=2, repeats=1)
    laws = parent_laws(woulda.Problem.load("parallel-confounded"))
    yield Job("best shares of 103 arms, 50 parents", lambda: best_shares.__wrapped__(laws), limit=2, repeats=1)
