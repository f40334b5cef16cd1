"""Whether the default interval of `evaluate` covers the truth, under each kind of confounding that a context shows.

Every confounder is in the context, and every action has a chance in every row. The estimate is the average
treatment effect. `steps` is the number of rows in each log.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.experiments.studies import Findings
from woulda.offline.offpolicy.api import evaluate


class Population(NamedTuple):
    """Some rows' contexts, their log odds of acting, their mean reward if they do not, and what acting adds."""

    context: Array
    log_odds: Array
    baseline: Array
    effect: Array | float = 0.0


Design: TypeAlias = Callable[[np.random.Generator, int], Population]


def _linear(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(5, rows))
    return Population(x, 0.8 * x[0] - 0.5 * x[1], x[0] + x[1] + 0.5 * x[2], effect=1.0)


def _linear_wide(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(20, rows))
    return Population(x, 0.2 * x.sum(axis=0), 0.4 * x.sum(axis=0), effect=1 + 0.5 * x[0])


def _interaction(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(5, rows))
    return Population(x, 2 * np.tanh(x[0] * x[1]), 2 * x[0] * x[1] + x[2])


def _thresholds(rng: np.random.Generator, rows: int) -> Population:
    x = rng.uniform(size=(5, rows))
    both = (x[0] > 0.6) & (x[1] > 0.3)
    return Population(x, -1 + 2.0 * both, 3.0 * both + (x[2] > 0.9))


def _slanted_threshold(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(5, rows))
    over = x[:3].sum(axis=0) > 0
    return Population(x, -1 + 2.0 * over, 3.0 * over)


def _round_threshold(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(5, rows))
    near = np.square(x[:3]).sum(axis=0) < 2.4
    return Population(x, -1 + 2.0 * near, 3.0 * near)


def _ripples(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(5, rows))
    wave = np.sin(2 * x[0] * x[1])
    return Population(x, 1.5 * np.tanh(wave), 2 * wave)


def _three_way(rng: np.random.Generator, rows: int) -> Population:
    x = rng.normal(size=(5, rows))
    product = x[:3].prod(axis=0)
    return Population(x, 1.5 * np.tanh(product), 2 * product)


def _periodic(rng: np.random.Generator, rows: int) -> Population:
    x = rng.uniform(size=(5, rows))
    wave = np.sin(8 * np.pi * x[0])
    return Population(x, 1.5 * wave, 2 * wave + x[1])


def _heavy_tails(rng: np.random.Generator, rows: int) -> Population:
    x = np.vstack([rng.lognormal(0, 1.5, (2, rows)), rng.standard_t(3, (3, rows))])
    return Population(x, 1.5 * np.tanh(np.log(x[0]) / 2 + np.abs(x[2]) - 1), 2 * np.log(x[0]) + np.abs(x[2]))


def _numbered_groups(rng: np.random.Generator, rows: int) -> Population:
    group = rng.integers(50, size=rows)
    quality = np.random.default_rng(0).uniform(-1.5, 1.5, 50)[group]
    x = np.vstack([group, rng.normal(size=(2, rows))])
    return Population(x, quality, 1.5 * quality + x[1])


def _kang_schafer(rng: np.random.Generator, rows: int) -> Population:
    """Kang and Schafer (2007): everything is linear in four causes, of which the context shows only distortions."""
    z = rng.normal(size=(4, rows))
    x = [np.exp(z[0] / 2), z[1] / (1 + np.exp(z[0])) + 10, (z[0] * z[2] / 25 + 0.6) ** 3, (z[1] + z[3] + 20) ** 2]
    log_odds = -z[0] + 0.5 * z[1] - 0.25 * z[2] - 0.1 * z[3]
    return Population(np.array(x), log_odds, 210 + 27.4 * z[0] + 13.7 * z[1:].sum(axis=0))


DESIGNS: dict[str, Design] = {
    "linear": _linear,
    "linear, 20 columns": _linear_wide,
    "interaction": _interaction,
    "three-way interaction": _three_way,
    "thresholds": _thresholds,
    "threshold on a sum": _slanted_threshold,
    "threshold on a distance": _round_threshold,
    "periodic": _periodic,
    "heavy tails": _heavy_tails,
    "numbered groups": _numbered_groups,
    "Kang and Schafer": _kang_schafer,
    "sine of a product": _ripples,
}


def log_of(population: Population, rng: np.random.Generator) -> pl.DataFrame:
    """The columns `x0`, `x1` and so on, then the `action` and the `reward`."""
    action = (rng.logistic(size=len(population.log_odds)) < population.log_odds).astype(int)
    reward = rng.normal(population.baseline + action * population.effect)
    context = {f"x{place}": column for place, column in enumerate(population.context)}
    return pl.DataFrame(context | {"action": action, "reward": reward})


def measured(design: Design, runs: int, rows: int, seed: int) -> dict[str, float | None]:
    """A design's row of the table. A log that is given no interval counts as one that is not covered."""
    large = design(np.random.default_rng(seed), 100 * rows)
    truth = float(np.mean(large.effect))
    errors = []
    intervals = []
    for run in range(runs):
        rng = np.random.default_rng([seed, run + 1])
        log = log_of(design(rng, rows), rng)
        found = evaluate(
            log, "always:1", against="always:0", action="action", reward="reward", context=log.columns[:-2], seed=run
        ).best
        if found and found.difference is not None:
            errors.append(found.difference - truth)
        if found and found.difference_low is not None and found.difference_high is not None:
            intervals.append((found.difference_low, found.difference_high))
    return {
        "truth": truth,
        "bias": float(np.mean(errors)) if errors else None,
        "rmse": float(np.sqrt(np.mean(np.square(errors)))) if errors else None,
        "given": len(intervals) / runs,
        "coverage": sum(low <= truth <= high for low, high in intervals) / runs,
        "width": float(np.median(np.diff(intervals))) if intervals else None,
    }


def study(runs: int = 100, steps: int = 2000, seed: int = 0) -> Findings:
    """One row for each design: the share of logs that were given an interval, its coverage and its median width."""
    rows = [{"design": name} | measured(design, runs, steps, seed) for name, design in DESIGNS.items()]
    return {"summary": pl.DataFrame(rows)}
