"""What the runner adds to simulation: blocks, files, a user's plain agent, and workers."""

import tempfile
import time
from functools import partial

from harness import Job, Seconds, best_time, scaled

import woulda
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play


class Idle:
    """Costs next to nothing, so that what is timed is the work outside the agent."""

    def __init__(self, briefing, rng):
        pass

    def act(self, obs, intent):
        return 0

    def update(self, step):
        pass


def causalrl_casino(steps):
    from causalrl.envs.suite.mabuc import MABUCEnv

    env = MABUCEnv()
    env.reset(seed=0)
    for _ in range(steps):
        env.step(0)
        env.reset()


def five_arms(rng):
    equations = {"X": "categorical([0.2, 0.2, 0.2, 0.2, 0.2])", "Y": "bernoulli(means[X])"}
    return woulda.Problem(woulda.SCM(equations=equations, constants={"means": rng.random(5)}), action="X", reward="Y")


def into_folder(*arguments, **keywords):
    with tempfile.TemporaryDirectory() as folder:
        woulda.run(*arguments, **keywords, out=folder, progress=False)


def wall_clock(work):
    start = time.perf_counter()
    work()
    return Seconds(time.perf_counter() - start)


def jobs(seed):
    casino = woulda.Problem.load("greedy-casino")
    thompson = Setting(casino, AgentSpec.parse("thompson"), 1000, seed)
    alone = {"simulation alone": lambda: play(thompson, range(10_000))}
    yield Job(
        "woulda.run, 10,000 runs, against simulation alone",
        lambda: woulda.run(casino, "thompson", 10_000, 1000, seed, progress=False).summary(),
        alone,
        target=1 / 1.1,
    )
    why = "Each block is written as a table, and flushed to the disk."
    stored = partial(into_folder, casino, "thompson", 10_000, 1000, seed)
    yield Job("the same, into a folder", stored, alone, 1 / 1.1, why=why)
    yield Job(
        "outside a user's plain agent, 100 runs of 1,000 steps",
        lambda: woulda.run(casino, Idle, 100, 1000, seed, progress=False),
        {"causalrl's casino": scaled(lambda: causalrl_casino(20_000), 5)},
    )

    why = "Two thirds of the time goes on parsing, checking and tabulating each model of five variables and 81 arms."
    families = {"five arms, from a function": five_arms, "random-bandit": {"name": "random-bandit", "seed": "fresh"}}
    for name, family in families.items():
        fresh = partial(woulda.run, family, "thompson", 1000, 1000, seed, progress=False)
        yield Job(f"1,000 fresh instances of 1,000 steps: {name}", fresh, limit=10, repeats=1, why=why)

    def race(runs, workers):
        return woulda.run(casino, "thompson", runs, 10_000, seed, workers, progress=False)

    runs = int(31 * 1024 / best_time(lambda: race(1024, 1), 1))
    yield Job(
        "a job of 30 s on two workers, wall clock, their start included",
        lambda: wall_clock(lambda: race(runs, 2)),
        {"one worker": lambda: wall_clock(lambda: race(runs, 1))},
        target=1.7,
        repeats=0,
    )
