"""Structural bandits: a whole study beside causalrl's rate, and the exact means of many arms."""

import time

from causalrl.agents.scbandit import BruteForceInterventionTS
from causalrl.envs.suite.scbandit import make_confounded_chain_env
from harness import Job, Seconds

import woulda
from woulda.agents.structural.importance import best_shares
from woulda.envs.parent_laws import parent_laws

AGENTS = [
    {"name": name, "arms": arms} for name in ("thompson", "kl-ucb") for arms in ("pomis", "mis", "all", "all-at-once")
]
TASKS = {"pomis-1": 1000, "pomis-2": 1000, "pomis-3": 10_000}
RUNS = 300


def pomis_study(runs):
    for task, steps in TASKS.items():
        woulda.run(task, AGENTS, runs=runs, steps=min(steps, 10 if runs == 1 else steps), progress=False)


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


def jobs(seed):
    pomis_study(1)
    steps = RUNS * len(AGENTS) * sum(TASKS.values())
    peer = {"causalrl": lambda: causalrl_for(steps)}
    yield Job(f"pomis-2018, {steps:,} steps", lambda: pomis_study(RUNS), peer, target=100, repeats=0)
    yield Job("exact means of 19,683 arms", exact_means, limit=3, repeats=1)
    yield Job("optimum of cbo-synthetic", lambda: woulda.Problem.load("cbo-synthetic").optimum, limit=2, repeats=1)
    laws = parent_laws(woulda.Problem.load("parallel-confounded"))
    yield Job("best shares of 103 arms, 50 parents", lambda: best_shares.__wrapped__(laws), limit=2, repeats=1)
