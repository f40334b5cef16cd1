"""Loading, summarising and plotting results, beside a table of every run's curve in pandas, and plain matplotlib."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Growth, Job
from matplotlib.figure import Figure

import woulda

AGENTS = ["thompson", "ucb", "epsilon-greedy", "causal-thompson"]


def stored(parent, runs, seed, cells=0):
    sweep = {"ucb.c": np.linspace(0.1, 2, cells)} if cells else None
    folder = tempfile.mkdtemp(dir=parent)
    woulda.run("greedy-casino", AGENTS, runs, 100, seed, sweep=sweep, out=folder, progress=False)
    return folder


def stored_by_hand(parent, runs, seed):
    """What a user of any peer keeps: one row a run, with its regret at each of 100 steps."""
    curves = np.random.default_rng(seed).random((len(AGENTS) * runs, 100)).cumsum(axis=1)
    table = pd.DataFrame(curves, index=pd.CategoricalIndex(np.repeat(AGENTS, runs)))
    table.to_pickle(path := Path(parent, f"{runs}.pickle"))
    return path


def curves_by_hand(path):
    by_agent = pd.read_pickle(path).groupby(level=0)
    return by_agent.mean(), by_agent.sem()


def plot_by_hand(path):
    means, errors = curves_by_hand(path)
    figure = Figure(figsize=(5.2, 3.7), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="regret", title="greedy casino")
    for agent in AGENTS:
        mean, half = means.loc[agent], 1.96 * errors.loc[agent]
        axes.plot(mean, label=agent)
        axes.fill_between(mean.index, mean - half, mean + half, alpha=0.2)
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(io.BytesIO())


def read_all(folder):
    results = woulda.load(folder)
    return results.summary(), results.curves(), results.spread(), results.compare("thompson"), results.ranking()


def sized_jobs(parent, runs, seed):
    folder, path = stored(parent, runs, seed), stored_by_hand(parent, runs, seed)
    size = f"4 agents x {runs:,} runs"
    yield Job(
        f"load and curves, {size}",
        lambda: woulda.load(folder).curves(),
        {"pandas, one metric": lambda: curves_by_hand(path)},
        once=True,
        why="We check a manifest and read all the metrics, from a Parquet file for each block of runs, at 0.3 ms a "
        "file. The peer unpickles one array.",
    )
    yield Job(
        f"load and plot, {size}",
        lambda: woulda.load(folder).plot().savefig(io.BytesIO()),
        {"pandas and matplotlib": lambda: plot_by_hand(path)},
        once=True,
        why="Nine tenths of our time is matplotlib's layout and drawing, which the peer pays too.",
    )
    yield Job(f"load and report, {size}", lambda: woulda.load(folder).report(Path(parent, "report.html")), limit=2)


def jobs(seed):
    with tempfile.TemporaryDirectory() as parent:
        for runs in (1000, 100_000):
            yield from sized_jobs(parent, runs, seed)

        def reading(runs, cells):
            folder = stored(parent, runs, seed, cells)
            return lambda: read_all(folder)

        yield Growth("runs, in all tables of results", lambda times: reading(10_000 * times, 0))
        yield Growth("cells, in all tables of results", lambda times: reading(20, 100 * times))
        yield Growth("cells, played into a folder", lambda times: lambda: stored(parent, 20, seed, 50 * times))
