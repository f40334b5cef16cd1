"""Sequential problems: sepsis beside ICU-Sepsis, tabular learners beside NumPy, and the time to an exact optimum."""

import functools
import subprocess
import sys

import gymnasium
import icu_sepsis  # noqa: F401
import numpy as np
from harness import Growth, Job, Seconds, scaled
from work import batched, experiment, single

import woulda

HORIZON = 10
OPTIMUM = """
import time, tracemalloc
from woulda import Problem
if {traced}:
    tracemalloc.start()
assert round(Problem.load("sepsis").optimum.interventional, 6) == 0.448309
assert tracemalloc.get_traced_memory()[1] < 500e6
print(time.process_time())
"""

PLANNING = "Over half is value iteration: each plan visits every state, and more steps bring more plans."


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


def random_mdp(states, seed):
    """Each of four actions leads to one of three states. Returns the problem, its mean rewards and those states."""
    rng = np.random.default_rng(seed)
    pay, go = rng.random((states, 4)), rng.integers(states, size=(states, 4, 3))
    scm = woulda.SCM(
        constants={"pay": pay, "go": go},
        values={"S": list(range(states)), "X": list(range(4))},
        initial={"S": "0"},
        equations={"X": "0", "Y": "bernoulli(pay[prev(S)][X])", "S": "go[prev(S)][X][categorical([0.4, 0.3, 0.3])]"},
    )
    return woulda.Problem(scm, action="X", reward="Y", observe="prev(S)", horizon=HORIZON), pay, go


def numpy_planning(agent, pay, go, runs, steps):
    """UCBVI or posterior sampling on dense counts, which plans at the same steps. It keeps no regret or curves."""
    (states, arms), rng, rows, due = pay.shape, np.random.default_rng(0), np.arange(runs), 0
    moves, (plays, paid) = np.zeros((runs, states * arms, states)), np.zeros((2, runs, states * arms))
    for step in range(steps):
        if step >= due:
            due, values, plan = step + HORIZON * max(1, step // 20 // HORIZON), np.zeros((runs, states, 1)), []
            reward, rate = paid / np.maximum(plays, 1), 0.5 * np.log(2 + step) / np.maximum(plays, 1e-9)
            weights = moves.copy()
            if agent == "posterior-sampling":
                reward, seen = rng.beta(paid + 1, plays - paid + 1), moves > 0
                weights[seen] = rng.standard_gamma(moves[seen])
                weights[rows[:, None], np.arange(states * arms), rng.integers(states, size=plays.shape)] += 1
            weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1e-9)
            for left in range(1, HORIZON + 1):
                q = reward + (ahead := (weights @ values)[..., 0])
                if agent == "ucbvi":
                    noise = reward * (1 - reward) + (weights @ values**2)[..., 0] - ahead**2
                    q = np.minimum(q + np.sqrt(noise.clip(0) * rate) + rate, left)
                plan.insert(0, q.reshape(runs, states, arms))
                values = functools.reduce(np.maximum, plan[0].T).T[..., None]
        if step % HORIZON == 0:
            state = np.zeros(runs, int)
        luck = rng.random((2 + arms, runs))
        action = (plan[step % HORIZON][rows, state] + 1e-12 * luck[2:].T).argmax(axis=1)
        cell = state * arms + action
        plays[rows, cell] += 1
        paid[rows, cell] += luck[0] < pay[state, action]
        state = go[state, action, (luck[1] >= 0.4).astype(int) + (luck[1] >= 0.7)]
        moves[rows, cell, state] += 1


def fresh_optimum():
    """CPU time of a whole new process, imports included. Memory is checked in another, since tracing slows it."""
    outputs = [subprocess.check_output([sys.executable, "-c", OPTIMUM.format(traced=each)]) for each in (False, True)]
    return Seconds(outputs[0])


def jobs(seed):
    rng = np.random.default_rng(seed)
    steps, copies, rounds = 20_000, 1024, 500
    icu = single(gymnasium.make("Sepsis/ICU-Sepsis-v2"), rng.integers(25, size=steps).tolist(), seed)
    yield Job(
        "sepsis, one environment, 20,000 steps",
        single(gymnasium.make("woulda:woulda/Sepsis-v0"), rng.integers(8, size=steps).tolist(), seed),
        {"ICU-Sepsis": icu},
    )
    envs = gymnasium.make_vec("woulda:woulda/Sepsis-v0", num_envs=copies)
    yield Job(
        "sepsis, make_vec, 1,024 copies of 500 steps",
        batched(envs, rng.integers(8, size=(rounds, copies)), seed=seed),
        {"ICU-Sepsis": scaled(icu, copies * rounds / steps)},
        target=60,
    )
    medical, learner = woulda.Problem.load("medical"), {"name": "q-learning", "intent": True}
    yield Job(
        "Q-learning on medical, 1,000 runs of 5,000 steps",
        experiment(medical, learner, 1000, 5000, seed=seed),
        {"NumPy across runs": lambda: numpy_q_learning(medical.scm.constants, 1000, 5000, seed)},
        target=3,
    )
    yield Job("sepsis's optimum, in a new process and under 500 MB", fresh_optimum, limit=2, repeats=0)
    for states, runs in (10, 1), (10, 200), (300, 10):
        problem, pay, go = random_mdp(states, seed)
        for agent in "ucbvi", "posterior-sampling":
            peer = {"NumPy across runs": functools.partial(numpy_planning, agent, pay, go, runs, 2000)}
            name = f"{agent}, {states} states, {runs} x 2,000 steps"
            yield Job(name, experiment(problem, agent, runs, 2000), peer, repeats=1, why=PLANNING)
    for agent in "q-learning", "posterior-sampling":
        yield Growth(
            f"{agent}, states and steps from 500",
            lambda k, agent=agent: experiment(random_mdp(500 * k, seed)[0], agent, 10, 5000 * k),
            why=PLANNING,
        )
    yield Growth("ucbvi, steps from 10,000", lambda k: experiment(medical, "ucbvi", 100, 10_000 * k))
    yield Growth(
        "causal-ucbvi, logged episodes from 500",
        lambda k: experiment(medical, "causal-ucbvi", 4, 100, logs={"observational": 500 * k}),
    )
