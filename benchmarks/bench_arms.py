"""Soft arms in linear models, against plain NumPy that values every arm at once."""

from itertools import pairwise

import numpy as np
from harness import Job, scaled

import woulda
from woulda.envs.truth.linear import linear_model

GUARDED = "The peer is plain LinSEM-TS. We also test each regression at each step, and score a flat learner's arms."


def tables(problem):
    """For each variable, its parents' numbers and its `[mechanism, weight]`. Number 0 is the constant."""
    linear = linear_model(problem.intervened)
    starts, parents, widths = linear.graph
    rows = pairwise(starts[1:])
    return [(parents[first, : widths[first]], linear.weights[first:end, : widths[first]]) for first, end in rows]


def every_arm(nodes, weights):
    """The mean reward of `[run, arm]`, for `weights[node][run, mechanism, weight]`. Each node adds an axis of arms."""
    runs = len(weights[0])
    means = [np.ones((runs, *[1] * len(nodes)))]
    for place, ((parents, _), own) in enumerate(zip(nodes, weights, strict=True)):
        shape = runs, *(-1 if axis == place else 1 for axis in range(len(nodes)))
        means.append(sum(own[..., slot].reshape(shape) * means[parent] for slot, parent in enumerate(parents)))
    return means[-1].reshape(runs, -1)


def numpy_thompson(nodes, runs, steps, seed):
    """LinSEM-TS-Gaussian with known noise, for all runs at once."""
    rng = np.random.default_rng(seed)
    each = np.arange(runs)
    precisions = [np.tile(np.eye(true.shape[1]), (runs, len(true), 1, 1)) for _, true in nodes]
    moments = [np.zeros((runs, *true.shape, 1)) for _, true in nodes]
    for _ in range(steps):
        drawn = []
        for precision, moment in zip(precisions, moments, strict=True):
            noise = np.linalg.cholesky(precision) @ rng.normal(size=moment.shape)
            drawn.append(np.linalg.solve(precision, moment + noise)[..., 0])
        choices = np.unravel_index(every_arm(nodes, drawn).argmax(axis=1), [len(true) for _, true in nodes])
        values = np.ones((runs, len(nodes) + 1))
        for place, ((parents, true), choice) in enumerate(zip(nodes, choices, strict=True)):
            x = values[:, parents]
            values[:, place + 1] = y = (true[choice] * x).sum(axis=1) + rng.normal(size=runs)
            precisions[place][each, choice] += x[:, :, None] * x[:, None]
            moments[place][each, choice, :, 0] += x * y[:, None]


def racing(size, runs, steps, shortened, seed, agent="linsem-thompson"):
    problem = woulda.Problem.load("linear-soft", nodes=size, seed=seed)
    nodes = tables(problem)
    return Job(
        f"{agent} on {size} nodes: {runs} x {steps:,} steps",
        lambda: woulda.run(problem, [agent], runs=runs, steps=steps, seed=seed, progress=False),
        {"NumPy": scaled(lambda: numpy_thompson(nodes, runs, steps // shortened, seed), shortened)},
        why=GUARDED if agent == "auto" else "",
    )


def jobs(seed):
    yield racing(8, 1, 2000, 1, seed)
    yield racing(8, 100, 2000, 4, seed)
    yield racing(8, 100, 2000, 4, seed, "auto")
    yield racing(20, 10, 1000, 100, seed)
    for size in (20, 40):
        yield Job(
            f"linear-soft, {size} nodes: load and exact optimum",
            lambda size=size: woulda.Problem.load("linear-soft", nodes=size, seed=seed).optimum,
            limit=0.5,
        )
