"""The agents that learn the mechanisms of decisions and MDPs, beside the same learners in NumPy.

The peers are written for one problem each. They plan at the same steps, have fixed priors, test nothing, and keep no
regret or curves.
"""

import functools

import numpy as np
from harness import Growth, Job
from work import experiment

import woulda

HORIZON = 6
SMALL_TABLES = (
    "A third is the simulator, which also draws the covariates and scores each step, and a third the draws, which go "
    "run by run through tables too small to vectorise."
)


def numpy_ps_dtr(runs, episodes, seed):
    """On the relapse regime, with tables for S2 given S1 and X1, and for Y given S2 and X2."""
    rng, rows, due, paid = np.random.default_rng(seed), np.arange(runs), 0, 0
    moves, wins = np.ones((2, runs * 8))
    for episode in range(episodes):
        if episode >= due:
            due = episode + max(1, episode // 100)
            rise, pay = (rng.beta(each[1::2], each[::2]).reshape(runs, 2, 2) for each in (moves, wins))
            values = np.maximum(pay[..., 0], pay[..., 1])
            first = ((rise[..., 1] > rise[..., 0]) == (values[:, 1:] > values[:, :1])).ravel()
            second = (pay[..., 1] > pay[..., 0]).ravel()
        luck = rng.random((4, runs))
        s1 = luck[0] < 0.5
        x1 = first[before := 2 * rows + s1]
        s2 = luck[1] < 0.2 + 0.6 * (x1 == s1)
        x2 = second[after := 2 * rows + s2]
        y = luck[2] < 0.05 + 0.3 * s2 + 0.2 * (x2 == s2) + 0.4 * (luck[3] < 0.5)
        moves[4 * before + 2 * x1 + s2] += 1
        wins[4 * after + 2 * x2 + y] += 1
        paid += np.count_nonzero(y) / runs / episodes
    assert 0.67 < paid < 0.7


def numpy_factored(problem, runs, steps, seed):
    """On `random-factored-mdp`. A sweep contracts the values with the laws of the two halves of the next state."""
    rng, rows, due = np.random.default_rng(seed), np.arange(runs), 0
    bits = list(problem.scm.initial)
    names, states = [*bits, "X", "Y"], 2 ** len(bits)
    state, fourth, action = np.indices((states, 2, 2))  # the fourth is U1 in the world, and the intent in the tables
    known = {f"prev({bit})": state >> (len(bits) - 1 - place) & 1 for place, bit in enumerate(bits)} | {"X": action}
    truth, cells = [], []
    for number, name in enumerate(names):
        parents = [each[:-1] for each in problem.scm.equations[name][:-1].split("[")[1:]]
        digits = [known.get(parent, fourth) for parent in parents]
        truth.append(np.array(problem.scm.constants[f"p_{name}"])[tuple(digits)].ravel())
        digits += [known[each] for each in problem.graph.parents("X") if name == "Y" and each not in parents]
        if name == "X":
            digits.pop()
        cells.append(64 * number + np.ravel_multi_index(digits, [2] * len(digits)).ravel())
    truth, cells = np.transpose(truth), np.transpose(cells)
    used, cells = np.unique(cells, return_inverse=True)
    blind = cells.reshape(states, 2, 2, -1)[:, 0].reshape(2 * states, -1)
    counts, places, paid = np.ones((runs, len(used), 2)), 2 ** np.arange(len(bits))[::-1], 0

    def joint(drawn, some):
        law = np.ones((runs, 1, 2 * states))
        for bit in some:
            up = law * drawn[:, None, blind[:, bit]]
            law = np.stack([law - up, up], axis=2).reshape(runs, -1, 2 * states)
        return law

    for step in range(steps):
        if step >= due:
            due = step + HORIZON * max(1, int(step * 0.03) // HORIZON)
            drawn = rng.beta(1.5 * counts[..., 1], 1.5 * counts[..., 0])
            high, low = joint(drawn, range(3)), joint(drawn, range(3, len(bits)))
            pay, urge = drawn[:, cells[:, -1]].reshape(runs, states, 2, 2), drawn[:, blind[::2, -2]]
            values, plan = np.zeros((runs, states)), []
            for _ in range(HORIZON):
                q = pay + ((values.reshape(runs, 8, -1) @ low) * high).sum(axis=1).reshape(runs, states, 1, 2)
                plan.insert(0, q[..., 1] > q[..., 0])
                best = np.maximum(q[..., 0], q[..., 1])
                values = best[..., 0] + urge * (best[..., 1] - best[..., 0])
        if step % HORIZON == 0:
            state = rng.integers(states, size=runs)
        luck = rng.random((runs, len(names) + 1))
        hidden = 4 * state + 2 * (luck[:, -1] < 0.5)
        intent = (luck[:, -3] < truth[hidden, -2]).astype(int)
        action = plan[step % HORIZON][rows, state, intent]
        outcomes = (luck[:, :-1] < truth[hidden + action]).astype(int)
        counts[rows[:, None], cells[4 * state + 2 * intent + action], outcomes] += 1
        state = outcomes[:, :-2] @ places
        paid += outcomes[:, -1].mean() * HORIZON / steps
    assert paid > 0.97 * problem.optimum.counterfactual


def jobs(seed):
    relapse, mdp = woulda.Problem.load("relapse-regime", k=4), woulda.Problem.load("random-factored-mdp")
    for runs in 50, 1000:
        yield Job(
            f"ps-dtr, relapse-regime with k = 4, {runs:,} x 5,000 episodes",
            experiment(relapse, "ps-dtr", runs, 10_000, seed),
            {"NumPy across runs": functools.partial(numpy_ps_dtr, runs, 5000, seed)},
            repeats=1,
            why=SMALL_TABLES,
        )
    for runs in 5, 100:
        yield Job(
            f"auto, random-factored-mdp, {runs} x 6,000 steps",
            experiment(mdp, "auto", runs, 6000, seed),
            {"NumPy across runs": functools.partial(numpy_factored, mdp, runs, 6000, seed)},
            repeats=1,
        )
    yield Growth("auto on an MDP, steps from 6,000", lambda times: experiment(mdp, "auto", 10, 6000 * times))
