"""Off-policy estimators, from arrays in memory to a value with its interval, beside Open Bandit Pipeline and causalrl.

Open Bandit Pipeline pins old versions of its dependencies: install it with `pip install --no-deps obp`.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from harness import Job

from woulda.experiments.offpolicy.api import evaluate

ROLES = {"action": "action", "reward": "reward"}
ACTIONS = 10


def bandit(rng, rows):
    chances = rng.dirichlet(np.full(ACTIONS, 5)).round(4)
    action = rng.choice(ACTIONS, rows, p=chances / chances.sum())
    return {"action": action, "reward": rng.binomial(1, 0.1 + 0.05 * action), "prob": chances[action]}


def ours(rows, policy, estimator, **options):
    return lambda: evaluate(rows, policy, estimators=[estimator], **ROLES, **options)


def from_a_file(rng):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        numbered = pl.DataFrame(bandit(rng, 10_000_000))
        reading = {"polars.read_csv alone": lambda: pl.read_csv(path)}
        work = ours(path, "uniform", "ipw", propensity="prob")
        for kind, table in {
            "numbered": numbered,
            "named": numbered.with_columns(action=pl.format("arm {}", "action")),
        }.items():
            table.write_csv(path)
            yield Job(
                f"IPW with its interval, from a CSV file of 10M rows, {kind} actions", work, reading, 0.5, repeats=2
            )


def beside_obp(rng, count=200_000):
    from obp import ope
    from sklearn.linear_model import Ridge

    rows, x = bandit(rng, count), rng.normal(size=(count, 3))
    context = {f"x{i}": column.copy() for i, column in enumerate(x.T)}
    uniform = np.full((count, ACTIONS, 1), 1 / ACTIONS)
    given = {"action": rows["action"], "reward": rows["reward"], "pscore": rows["prob"], "action_dist": uniform}

    def peer(estimator, folds=0):
        def work():
            fitted = {}
            if folds:
                model = ope.RegressionModel(Ridge(), n_actions=ACTIONS)
                means = model.fit_predict(x, rows["action"], rows["reward"], n_folds=folds, random_state=0)
                fitted = {"estimated_rewards_by_reg_model": means}
            return estimator.estimate_interval(**given, **fitted, n_bootstrap_samples=100, random_state=0)

        return {"obp, 100 resamples": work}

    for name, estimator in {
        "ipw": ope.InverseProbabilityWeighting(),
        "snipw": ope.SelfNormalizedInverseProbabilityWeighting(),
    }.items():
        yield Job(f"{name}, 200k rows, 10 actions", ours(rows, "uniform", name, propensity="prob"), peer(estimator))
    for name, estimator, folds in (("regression", ope.DirectMethod(), 1), ("doubly-robust", ope.DoublyRobust(), 5)):
        work = ours(rows | context, "uniform", name, propensity="prob", context=list(context))
        yield Job(f"{name}, 200k rows, 10 actions, 3 continuous contexts", work, peer(estimator, folds), repeats=2)


def beside_causalrl(rng, count=200_000):
    from causalrl.estimate.estimators import estimate_ate
    from causalrl.ope.bounds import msm_policy_value_bounds
    from causalrl.ope.ipw import ipw_value
    from causalrl.ope.sequential import estimate_sequential_value

    rows, target = bandit(rng, count), np.full(count, 1 / ACTIONS)
    lists = [column.tolist() for column in (*rows.values(), target)]
    peer = {"causalrl, with no interval": lambda: ipw_value(*lists)}
    yield Job("ipw, 200k rows", ours(rows, "uniform", "ipw", propensity="prob"), peer)

    paid = rows | {"reward": rng.normal(rows["reward"])}
    peer = {
        "causalrl, with no interval": lambda: msm_policy_value_bounds(
            paid["reward"], rows["prob"], target, gamma=2, return_certificate=False
        )
    }
    yield Job(
        "sensitivity bounds, 200k rows", ours(paid, "uniform", "logged", propensity="prob", sensitivity=[2]), peer
    )

    for kind, x in {"discrete": rng.integers(0, 2, (3, count)), "continuous": rng.normal(size=(3, count))}.items():
        action = rng.binomial(1, 1 / (1 + np.exp(-x.mean(axis=0))))
        table = {"action": action, "reward": rng.normal(action + x.sum(axis=0))} | dict(zip("uvw", x, strict=True))
        for name, method in {"ipw": "ipw", "regression": "plugin", "doubly-robust": "dml"}.items():
            peer = {"causalrl": lambda t=table, m=method: estimate_ate(t, "action", "reward", tuple("uvw"), method=m)}
            work = ours(table, "always:1", name, context=list("uvw"))
            yield Job(f"{name}, estimated propensities, 200k rows, 3 {kind} contexts", work, peer, repeats=2)

    episodes, steps = count // 5, 5
    action = rng.integers(0, 2, (steps, episodes))
    state = rng.binomial(1, 0.3 + 0.4 * np.vstack([np.zeros(episodes), action[:-1]]))
    columns = {"episode": np.tile(np.arange(episodes), (steps, 1)), "state": state, "action": action, "reward": state}
    table = {name: column.T.ravel() for name, column in columns.items()}
    given = list(state), list(action), list(np.ones_like(action)), state.sum(axis=0)
    peer = {"causalrl": lambda: estimate_sequential_value(*given, method="gcomp")}
    yield Job(
        "fitted Q, 40k episodes of 5 steps",
        ours(table, "always:1", "fitted-q", context="state", episode="episode"),
        peer,
    )


def jobs(seed):
    rng = np.random.default_rng(seed)
    yield from from_a_file(rng)
    for peer, more in {"obp": beside_obp, "causalrl": beside_causalrl}.items():
        if importlib.util.find_spec(peer):
            yield from more(rng)
