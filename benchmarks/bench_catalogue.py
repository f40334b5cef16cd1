"""Every problem and every agent, small and large. There is no peer for most: these rows show what is slow."""

import gymnasium
from harness import Job

import woulda
from woulda.agents.registry import built_in
from woulda.envs import catalogue

# For each agent, the first of these that it suits.
PROBLEMS = ["greedier-casino", "pomis-2", "medical", "cbo-toy", "parallel-xor", "email"]
SLOW = {"a2c", "dqn", "ppo", "sac", "bo", "cbo", "cf-gps", "gps-like", "mb-ps"}


def stepping(name, copies, steps, seed):
    envs = gymnasium.make_vec(catalogue.gymnasium_id(name), copies)
    envs.reset(seed=seed), envs.action_space.seed(seed)
    actions = [envs.action_space.sample() for _ in range(steps)]
    return lambda: [envs.step(row) and None for row in actions]


def racing(agent, runs, steps, seed):
    form = {"name": agent, **({"policy": "uniform"} if agent == "fixed" else {})}
    for name in PROBLEMS:
        problem = woulda.Problem.load(name)
        granted = {"logs": {"observational": 100, "experimental": 100}, "model": True, "progress": False}
        try:
            woulda.run(problem, [form], runs=1, steps=steps, **granted)
        except woulda.WouldaError:
            continue
        return name, lambda: woulda.run(problem, [form], runs=runs, steps=steps, seed=seed, **granted)  # noqa: B023
    raise AssertionError(f"{agent} suits none of {PROBLEMS}")


def jobs(seed):
    for name in catalogue.names():
        yield Job(f"{name}: load and optima", lambda name=name: woulda.Problem.load(name).optimum, repeats=1)
        for copies in (1, 1024):
            yield Job(f"{name}: {copies:,} x 100 steps", stepping(name, copies, 100, seed), repeats=1)
    for agent in built_in():
        for runs, steps in [(1, 20 if agent in ("bo", "cbo") else 200)] if agent in SLOW else [(1, 1000), (200, 1000)]:
            name, work = racing(agent, runs, steps, seed)
            yield Job(f"{agent} on {name}: {runs} x {steps:,} steps", work, repeats=1)
