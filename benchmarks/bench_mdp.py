"""Sequential problems: sepsis beside ICU-Sepsis, Q-learning beside NumPy, and the time to an exact optimum."""

import subprocess
import sys

import gymnasium
import icu_sepsis  # noqa: F401
import numpy as np
from harness import Job, Seconds, scaled

import woulda

OPTIMUM = """
import time, tracemalloc
from woulda import Problem
if {traced}:
    tracemalloc.start()
assert round(Problem.load("sepsis").optimum.interventional, 6) == 0.448309
assert tracemalloc.get_traced_memory()[1] < 500e6
print(time.process_time())
"""


def step_alone(env, actions, seed):
    def work():
        env.reset(seed=seed)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return work


def step_together(envs, actions, seed):
    def work():
        envs.reset(seed=seed)
        for row in actions:
            envs.step(row)

    return work


def numpy_q_learning(constants, runs, steps, seed):
    """The same learner, with intent, on a medical problem that is written out by hand. It keeps no regret or curves."""
    rng, rows = np.random.default_rng(seed), np.arange(runs) * 8
    recovery, rise = np.ravel(constants["recovery"]), np.ravel(constants["rise"])
    q, visits = np.zeros((2, runs * 8))

    def meet(state):
        hidden = rng.integers(4, size=runs)
        return hidden, rows + state * 4 + 2 * (state ^ (hidden >> 1) ^ (hidden & 1))

    for step in range(steps):
        if step % 100 == 0:
            state = rng.integers(2, size=runs)
            hidden, place = meet(state)
        luck, first, second = rng.random((4, runs)), q[place], q[place + 1]
        action = np.where((luck[0] < 0.1) | (first == second), luck[1] < 0.5, second > first)
        reward = luck[2] < recovery[state * 8 + hidden * 2 + action]
        state = (luck[3] < rise[state * 2 + action]).astype(int)
        cell = place + action
        hidden, place = meet(state)
        visits[cell] = count = visits[cell] + 1
        q[cell] += 11 / (10 + count) * (reward + 0.9 * np.maximum(q[place], q[place + 1]) - q[cell])
    assert 8 < q.reshape(-1, 2).max(axis=1).mean() < 8.3


def fresh_optimum():
    """CPU time of a whole new process, imports included. Memory is checked in another, since tracing slows it."""
    outputs = [subprocess.check_output([sys.executable, "-c", OPTIMUM.format(traced=each)]) for each in (False, True)]
    return Seconds(outputs[0])


def jobs(seed):
    rng = np.random.default_rng(seed)
    steps, copies, rounds = 20_000, 1024, 500
    icu = step_alone(gymnasium.make("Sepsis/ICU-Sepsis-v2"), rng.integers(25, size=steps).tolist(), seed)
    yield Job(
        "sepsis, one environment, 20,000 steps",
        step_alone(gymnasium.make("woulda:woulda/Sepsis-v0"), rng.integers(8, size=steps).tolist(), seed),
        {"ICU-Sepsis": icu},
    )
    envs = gymnasium.make_vec("woulda:woulda/Sepsis-v0", num_envs=copies)
    yield Job(
        "sepsis, make_vec, 1,024 copies of 500 steps",
        step_together(envs, rng.integers(8, size=(rounds, copies)), seed),
        {"ICU-Sepsis": scaled(icu, copies * rounds / steps)},
        target=60,
    )
    medical, learner = woulda.Problem.load("medical"), {"name": "q-learning", "intent": True}
    yield Job(
        "Q-learning on medical, 1,000 runs of 5,000 steps",
        lambda: woulda.run(medical, [learner], runs=1000, steps=5000, seed=seed, jobs=1, progress=False),
        {"NumPy across runs": lambda: numpy_q_learning(medical.scm.constants, 1000, 5000, seed)},
        target=3,
    )
    yield Job("sepsis's optimum, in a new process and under 500 MB", fresh_optimum, limit=2, repeats=0)
