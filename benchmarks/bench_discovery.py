"""The further methods of discovery, each at a usual size. bench_logs.py has PC, FCI, GES and LiNGAM."""

import logging

import gies
import numpy as np
import polars as pl
from castle.algorithms import Notears
from CausalDisco.baselines import var_sort_regress
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.search.FCMBased.ANM.ANM import ANM
from causallearn.utils.PCUtils.BackgroundKnowledge import BackgroundKnowledge
from harness import Job

from woulda import discover

COLUMNS = 10
ROWS = 1000
LIMIT = 30


def sample(rng, weights, rows, curve=lambda cause: cause, target=None):
    values = rng.normal(size=(rows, len(weights)))
    for column in range(len(weights)):
        values[:, column] += 2 if column == target else curve(values) @ weights[:, column]
    return values


def table(values):
    return pl.DataFrame(values, schema=[f"v{column:02}" for column in range(values.shape[1])], orient="row")


def ours(values, method, **options):
    rows = table(values)
    return lambda: discover(rows, method, progress=False, **options)


def jobs(seed):
    rng = np.random.default_rng(seed)
    logging.disable(logging.INFO)  # gcastle logs every round
    shape = COLUMNS, COLUMNS
    weights = np.triu(rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape) * (rng.random(shape) < 0.3), 1)
    size = f"{COLUMNS} columns, {ROWS:,} rows"
    lines, curves = sample(rng, weights, ROWS), sample(rng, weights, ROWS, lambda cause: np.sin(2 * cause))

    peers = {"gcastle": lambda: Notears().learn(lines)}
    yield Job(f"discover notears, {size}", ours(lines, "notears"), peers, repeats=1)
    peers = {"CausalDisco": lambda: var_sort_regress(lines)}
    why = "The peer only sorts by variance and regresses. We also test the noise behind every arrow."
    yield Job(f"discover equal-variance, {size}", ours(lines, "equal-variance"), peers, once=True, why=why)

    targets = [1, 4, 7]
    parts = [lines, *(sample(rng, weights, ROWS, target=target) for target in targets)]
    flags = np.repeat(np.eye(len(parts))[:, 1:], ROWS, axis=0)
    known = {f"v{COLUMNS + place}": f"v{target:02}" for place, target in enumerate(targets)}
    peers = {"gies": lambda: gies.fit_bic(parts, [[], *([target] for target in targets)])}
    work = ours(np.column_stack([np.vstack(parts), flags]), "ges", targets=known)
    yield Job(f"discover ges, 3 known targets, {size} each", work, peers, repeats=1)

    pooled = np.column_stack([np.vstack(parts[:2]), flags[: 2 * ROWS, 0]])
    outside = BackgroundKnowledge().add_forbidden_by_pattern(".*", f"X{COLUMNS + 1}")
    peers = {
        "causal-learn": lambda: fci(pooled, alpha=0.01, depth=4, background_knowledge=outside, show_progress=False)
    }
    work = ours(pooled, "fci", targets={f"v{COLUMNS}": None})
    yield Job(f"discover fci, an unknown target, {size} each", work, peers, repeats=1)

    cause = rng.uniform(-2, 2, (500, 1))
    added = cause**2 / 2 + 0.5 * rng.normal(size=cause.shape)
    peers = {"causal-learn": lambda: ANM().cause_or_effect(cause, added)}
    yield Job("discover anm, a pair, 500 rows", ours(np.hstack([cause, added]), "anm"), peers, repeats=1)
    # causal-learn's PNL tests means and not independence, so it does another job. The rest have no permissive peer.
    for method in ("anm", "pnl", "score", "diffan"):
        yield Job(f"discover {method}, {size}", ours(curves, method), limit=LIMIT, repeats=0)

    steps = rng.normal(size=(ROWS, COLUMNS))
    for t in range(1, ROWS):
        steps[t] += steps[t - 1] @ (0.5 * np.eye(COLUMNS) + 0.3 * weights)
    yield Job(f"discover pcmci, 3 lags, {size}", ours(steps, "pcmci", lags=3), limit=LIMIT)
