"""Every estimator of an effect against known models: its bias, error and coverage, and its error by row.

The effect is that of always acting against never acting. In the first four designs the context shows every confounder,
and in the next three it does not. The last four have several steps. `steps` is the number of episodes in each log. A
network is left out where its extra is not installed, or the logs are too short for it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda.envs.logs.collect import collect
from woulda.envs.logs.log import Log
from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.experiments.studies import Findings, adjustment, off_policy
from woulda.offline.offpolicy.api import evaluate
from woulda.offline.offpolicy.evaluation import Evaluation
from woulda.scm_core.model import SCM

_ADJUSTING = ["naive", "ipw", "snipw", "regression", "doubly-robust", "matching", "stratification"]
_BY_ROW = {"doubly-robust": "dr-learner", "dragonnet": "dragonnet", "cevae": "cevae"}


class KnownLog(NamedTuple):
    """A log, the true effect, each row's where that is known, and the options of `evaluate`."""

    log: Log
    truth: float
    by_row: Array | None
    options: dict[str, Any]


KnownLogs: TypeAlias = Callable[[int, int], KnownLog]
"""From a number of episodes and a seed."""


def stepped_effect(rng: np.random.Generator, rows: int) -> adjustment.Population:
    """Acting adds 2.5 in a quarter of the rows, and takes 0.5 from the others."""
    x = rng.uniform(size=(2, rows))
    chance = 0.1 + 0.8 * x[0]
    effect = np.where((x > 0.5).all(axis=0), 2.5, -0.5)
    return adjustment.Population(x, np.log(chance / (1 - chance)), 2 * x[0], effect)


def adjustable(design: adjustment.Design, truth: float, rows: int, seed: int) -> KnownLog:
    """A log whose context shows every confounder."""
    rng = np.random.default_rng(seed)
    population = design(rng, rows)
    table = adjustment.log_of(population, rng)
    log = Log(table, action="action", reward="reward", context=table.columns[:-2])
    return KnownLog(log, truth, np.broadcast_to(population.effect, rows), {"estimators": _ADJUSTING})


def noisy_proxies(rows: int, seed: int, offset: float = 2, proxies: int = 5) -> KnownLog:
    """The toy of Louizos and others (2017), as in Pyro's example: the context is noisy readings of a hidden coin."""
    from scipy.special import expit

    rng = np.random.default_rng(seed)
    coin = rng.integers(2, size=rows)
    x = rng.normal(coin, 3 + 2 * coin, (proxies, rows))
    action = rng.binomial(1, 0.25 + 0.5 * coin)
    means = expit(3 * (np.arange(2)[:, None] + 2 * (2 * np.arange(2) - offset)))  # by the coin and the action
    context = {f"x{place}": column for place, column in enumerate(x)}
    table = context | {"action": action, "reward": rng.binomial(1, means[coin, action])}
    log = Log(table, action="action", reward="reward", context=list(context))
    effects = means[:, 1] - means[:, 0]
    heads = expit(((x / 3) ** 2 / 2 - ((x - 1) / 5) ** 2 / 2 + np.log(3 / 5)).sum(axis=0))
    return KnownLog(log, float(effects.mean()), effects[0] + heads * np.diff(effects), {"estimators": _ADJUSTING})


def _played(problem: Problem, policies: Sequence[str] = ("always:1", "always:0"), **options: Any) -> KnownLogs:
    """Natural logs of a model."""
    policy, against = policies
    truth = problem.value(policy) - problem.value(against)
    options |= {"policy": policy, "against": against}
    return lambda rows, seed: KnownLog(collect(problem, "natural", rows, seed=seed), truth, None, options)


def _designs() -> dict[str, KnownLogs]:
    known = adjustment.DESIGNS
    bandit, chain, veiled = (off_policy.setup(name, 1.0) for name in ("bandit", "MDP", "POMDP"))
    door = {"X": "bernoulli(0.2 + 0.6 * U)", "M": "bernoulli(0.1 + 0.7 * X)", "Y": "bernoulli(0.1 + 0.3 * M + 0.5 * U)"}
    front = Problem(SCM(equations=door, noise={"U": "bernoulli(0.5)"}), action="X", reward="Y", feedback="M")
    turns = {"X1": "bernoulli(0.5)", "S": "bernoulli(0.2 + 0.5 * X1)", "X2": "bernoulli(0.2 + 0.6 * S)"}
    turns["Y"] = "bernoulli(0.1 + 0.5 * S + 0.2 * X2)"
    regime = Problem(SCM(equations=turns), decisions={"X1": [], "X2": ["X1", "S"]}, reward="Y")
    return {
        "linear": partial(adjustable, known["linear"], 1.0),
        "stepped effect": partial(adjustable, stepped_effect, 0.25),
        "Kang and Schafer": partial(adjustable, known["Kang and Schafer"], 0.0),
        "sine of a product": partial(adjustable, known["sine of a product"], 0.0),
        "noisy proxies": noisy_proxies,
        "instrument and model": _played(bandit.problem, model=bandit.problem, **bandit.options),
        "front door": _played(front, graph=front.scm.graph),
        "two decisions": _played(regime, ("X1 = 1; X2 = 1", "X1 = 0; X2 = 0")),
        "unconfounded MDP": _played(off_policy.setup("MDP", 0.0).problem),
        "confounded MDP": _played(chain.problem, **chain.options),
        "POMDP with a proxy": _played(veiled.problem, **veiled.options),
    }


def _evaluated(case: KnownLog, seed: int) -> Evaluation:
    """Networks are tried where effects by row are known. They share the other estimators' fits."""
    options: dict[str, Any] = {"policy": "always:1", "against": "always:0", "progress": False, "seed": seed}
    options |= case.options
    for networks in (["dragonnet", "cevae"], ["dragonnet"]) if case.by_row is not None else ():
        with contextlib.suppress(WouldaError):  # An extra is missing, or the log is too short.
            tried: dict[str, Any] = options | {"estimators": [*_ADJUSTING, *networks]}
            return evaluate(case.log, **tried)
    return evaluate(case.log, **options)


def _scores(case: KnownLog, seed: int) -> Iterator[dict[str, Any]]:
    """How each estimator did on one log."""
    found = _evaluated(case, seed)
    for row in found.estimates[1:]:
        low, high = row.difference_low, row.difference_high
        score: dict[str, Any] = {"estimator": row.estimator}
        if row.difference is not None:
            score["error"] = row.difference - case.truth
        if low is not None and high is not None:
            score |= {"covered": low <= case.truth <= high, "width": high - low}
        if case.by_row is not None and row.estimator in _BY_ROW:
            with contextlib.suppress(WouldaError):  # The log is too short.
                effects = found.by_row(_BY_ROW[row.estimator]).effects
                score["row_error"] = np.sqrt(np.nanmean((effects - case.by_row) ** 2))
        yield score


def study(runs: int = 20, steps: int = 2000, seed: int = 0) -> Findings:
    """One row for each design and estimator. `given` is the share of logs with an interval; coverage is of those."""
    designs = _designs()
    scores = []
    with contextlib.closing(ProgressBar(len(designs) * runs, "Estimating effects", shown=True)) as bar:
        for design, cases in designs.items():
            for run in range(runs):
                case = cases(steps, (seed + 1) * 10**6 + run)
                scores += [{"design": design, "truth": case.truth} | score for score in _scores(case, run)]
                bar.advance(1)
    schema = {"design": pl.String, "estimator": pl.String, "covered": pl.Boolean}
    numbers = dict.fromkeys(["truth", "error", "width", "row_error"], pl.Float64)
    summary = (
        pl.DataFrame(scores, schema | numbers)
        .group_by("design", "estimator", maintain_order=True)
        .agg(
            pl.col("truth").first(),
            bias=pl.col("error").mean(),
            rmse=pl.col("error").pow(2).mean().sqrt(),
            given=pl.col("covered").count() / runs,
            coverage=pl.col("covered").mean(),
            width=pl.col("width").median(),
            row_error=pl.col("row_error").mean(),
        )
    )
    return {"summary": summary}
