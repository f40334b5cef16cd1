"""Every problem through each interface, and every agent. The other topics race the typical ones against peers."""

import logging

import gymnasium
import numpy as np
from harness import Job
from work import batched, single

import woulda
from woulda.agents.registry import built_in
from woulda.envs import catalogue_index

# For each agent, the first of these that it suits.
PROBLEMS = [
    "greedier-casino",
    "pomis-2",
    "medical",
    "cbo-toy",
    "parallel-xor",
    "email",
    "linear-soft",
    "relapse-regime",
    "warning-lamp",
    "shaky-hand",
    "crossing",
    "flipping-cue",
]
SIZES = [(1, 1000), (200, 1000)]  # runs and steps
SLOW = dict.fromkeys(["a2c", "dqn", "ppo", "maskable-ppo", "sac", "cf-gps", "gps-like", "mb-ps"], ((1, 200), (2, 400)))
SLOW |= dict.fromkeys(["offline-dqn", "causal-dqn"], ((1, 200), (10, 200)))
SLOW["fast-ppo"] = (1, 200), (32, 400)
SLOW |= dict.fromkeys(["bo", "cbo"], ((1, 20), (4, 40)))


def drawn(space, seed, steps):
    space.seed(seed)
    return [space.sample() for _ in range(steps)]


def problem_jobs(name, seed):
    yield Job(f"{name}: load and optima", lambda: woulda.Problem.load(name).optimum, repeats=1)
    env = gymnasium.make(catalogue_index.gymnasium_id(name))
    yield Job(f"{name}: gymnasium.make, 1,000 steps", single(env, drawn(env.action_space, seed, 1000), seed), repeats=1)
    envs = gymnasium.make_vec(catalogue_index.gymnasium_id(name), 1024)
    rows = drawn(envs.action_space, seed, 100)
    yield Job(f"{name}: make_vec, 1,024 x 100 steps", batched(envs, rows), repeats=1)
    envs = woulda.sb3_env(name, 64)
    rows = np.array(drawn(envs.action_space, seed, 6400))
    yield Job(f"{name}: sb3_env, 64 x 100 steps", batched(envs, np.split(rows, 100)), repeats=1)


def racing(agent, runs, steps, seed):
    form = {"name": agent, **({"policy": "uniform"} if agent == "fixed" else {})}
    if agent == "transfer":
        form = woulda.Abstraction("pomis-2", "pomis-2").transfer()
    granted = {"logs": {"observational": 100, "experimental": 100}, "model": True, "progress": False}
    if agent == "invariant":
        granted["logs"]["sources"] = [{"problem": {"flip": 0.1}, "differs": ["S"], "experimental": 100}]
    for name in PROBLEMS:
        problem = woulda.Problem.load(name)
        try:
            woulda.run(problem, [form], runs=1, steps=steps, **granted)
        except woulda.WouldaError:
            continue
        return name, lambda: woulda.run(problem, [form], runs=runs, steps=steps, seed=seed, **granted)  # noqa: B023
    raise AssertionError(f"{agent} suits none of {PROBLEMS}")


def jobs(seed):
    logging.getLogger("woulda").setLevel(logging.ERROR)  # Logs are granted to all agents, and most read none.
    for name in catalogue_index.names():
        yield from problem_jobs(name, seed)
    for agent in built_in():
        for runs, steps in SLOW.get(agent, SIZES):
            name, work = racing(agent, runs, steps, seed)
            yield Job(f"{agent} on {name}: {runs} x {steps:,} steps", work, repeats=1)
