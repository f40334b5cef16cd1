"""UC-DTR on the relapse regime, beside the same learner in NumPy."""

import functools

import numpy as np
from harness import Growth, Job
from work import experiment

import woulda


def numpy_uc_dtr(k, runs, episodes, seed, scale):
    """It plans only over the histories that can follow each run's first observation, and keeps no regret or curves.

    Runs are the last axis, so that every maximum is one of whole rows.
    """
    rng, rows, news = np.random.default_rng(seed), np.arange(runs), 2 * k
    plays, totals = np.zeros((2, news * runs, 2, news, 2))
    paid = 0
    for episode in range(1, episodes + 1):
        luck = rng.random((8, runs))
        first = (luck[0] * news).astype(int)
        own = rows * news + first
        counts, sums = (np.ascontiguousarray(each[own].transpose(3, 2, 1, 0)) for each in (plays, totals))
        floored = np.maximum(counts, 1e-9)
        caution = scale**2 * 2 * np.log(4 * (2 * news) ** 2 * episode / 0.05)
        means = np.minimum(sums / floored + np.sqrt(caution / floored), 1)  # [X2, second, X1, run]
        values, visits = np.maximum(*means), counts[0] + counts[1]
        tried = np.maximum(visits.sum(axis=0), 1e-9)
        moved = scale * np.sqrt(6 * news * np.log(8 * news * episode / 0.05) / tried) / 2
        if news == 2:
            worse = np.where(values[0] < values[1], *visits) / tried
            q = np.maximum(*values) - np.maximum(worse - moved, 0) * np.abs(values[0] - values[1])
        else:
            order = values.argsort(axis=0)
            values, shares = np.take_along_axis(values, order, 0), np.take_along_axis(visits, order, 0) / tried
            kept = np.clip(shares.cumsum(axis=0) - moved, 0, shares)
            q = values[-1] - (kept * (values[-1] - values)).sum(axis=0)
        x1 = np.where(q[0] == q[1], luck[1] < 0.5, q[1] > q[0]).astype(int)
        s2 = luck[2] < 0.2 + 0.6 * (x1 == first // k)
        second = s2 * k + (luck[3] * k).astype(int)
        left, right = means[:, second, x1, rows]
        x2 = np.where(left == right, luck[4] < 0.5, right > left).astype(int)
        y = luck[5] < 0.05 + 0.3 * s2 + 0.2 * (x2 == s2) + 0.4 * (luck[6] < 0.5)
        cell = ((own * 2 + x1) * news + second) * 2 + x2
        plays.ravel()[cell] += 1
        totals.ravel()[cell] += y
        paid += y.mean() / episodes
    assert 0.58 < paid < 0.7


def jobs(seed):
    agent = {"name": "uc-dtr", "scale": 0.2}
    for k, runs in (1, 50), (1, 1000), (4, 50), (4, 1000):
        problem = woulda.Problem.load("relapse-regime", k=k)
        yield Job(
            f"uc-dtr, relapse-regime with k = {k}, {runs:,} x 5,000 episodes",
            experiment(problem, agent, runs, 10_000, seed),
            {"NumPy across runs": functools.partial(numpy_uc_dtr, k, runs, 5000, seed, 0.2)},
            repeats=1,
        )
    yield Growth("uc-dtr, episodes from 5,000", lambda times: experiment("relapse-regime", agent, 50, 10_000 * times))
