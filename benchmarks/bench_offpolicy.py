"""Off-policy estimators, from arrays in memory to a value with its interval, beside Open Bandit Pipeline and causalrl.

Open Bandit Pipeline pins old versions of its dependencies: install it with `pip install --no-deps obp`.
"""

import dataclasses
import importlib.util
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from causalrl import CausalGraph
from causalrl.estimate.estimators import estimate_ate
from causalrl.identification.bounds import manski_bounds, tipping_gamma
from causalrl.identification.id_algorithm import estimate_effect
from causalrl.ope.bounds import msm_policy_value_bounds
from causalrl.ope.ipw import ipw_value
from causalrl.ope.sequential import estimate_sequential_value
from harness import Growth, Job
from statsmodels.sandbox.regression.gmm import IV2SLS

from woulda import Log, Problem, causation_bounds, collect, evaluate

ROLES = {"action": "action", "reward": "reward"}
ACTIONS = 10
SMALL, LARGE = 2_000, 200_000
METHODS = {"ipw": "ipw", "regression": "plugin", "doubly-robust": "dml"}  # ours, and causalrl's name


LEARNERS = (
    "The peer fits straight lines, which interactions and steps mislead, and checks neither overlap nor balance. Our "
    "time goes on choosing terms, trying trees and those checks. EconML's rows have a peer that adapts too."
)
LINES_IN_TURN = LEARNERS.replace("EconML's rows have", "Another row has")
WHY = {  # by the start of a job's name
    "ipw, estimated": LEARNERS,
    "regression, ": LEARNERS,
    "doubly-robust, ": LEARNERS,
    "iv-linear": "It is some thirty passes over the rows, a third of them to take out the context.",
    "manski": "The peer takes one masked mean. Half of our time goes on three paired intervals, and a third on checks.",
    "sensitivity": "A third is the sort of the rewards, which the peer needs too. The rest gives the intervals.",
    "fitted-q": "The peer takes arrays that are shaped by step. Finding a long table's episodes, states and "
    "transitions takes two thirds of our time, and each row's part in the interval most of the rest.",
}


def bandit(rng, rows, actions=ACTIONS):
    probabilities = rng.dirichlet(np.full(actions, 5)).round(4)
    action = rng.choice(actions, rows, p=probabilities / probabilities.sum())
    return {"action": action, "reward": rng.binomial(1, 0.1 + 0.5 * action / actions), "prob": probabilities[action]}


def observed(rng, x, actions=2):
    """A log whose actions and rewards both rise with the contexts `x`, and the names of those."""
    logits = np.outer(np.linspace(0, 1, actions), x.mean(axis=0))
    action = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    context = {f"x{i}": column for i, column in enumerate(x)}
    return {"action": action, "reward": rng.normal(action + x.sum(axis=0))} | context, list(context)


def episodes(rng, count, steps):
    """Arrays of the shape (steps, episodes), and the same as a log. Acting makes the paying state likelier."""
    action = rng.integers(0, 2, (steps, count))
    state = rng.binomial(1, 0.3 + 0.4 * np.vstack([np.zeros(count), action[:-1]]))
    grid = {"episode": np.tile(np.arange(count), (steps, 1)), "state": state, "action": action, "reward": state}
    return grid, {name: column.T.ravel() for name, column in grid.items()}


def ours(rows, policy, *estimators, **options):
    return lambda: evaluate(rows, policy, estimators=estimators or None, **ROLES, **options)


def from_a_file(rng):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        numbered = pl.DataFrame(bandit(rng, 10_000_000))
        reading = {"polars.read_csv alone": lambda: pl.read_csv(path)}
        work = ours(path, "uniform", "ipw", propensity="prob")
        why = "Beyond reading: copying columns into NumPy, a scan for codes such as `007`, and coding any labels."
        for kind, action in {"numbered": pl.col("action"), "named": pl.format("arm {}", "action")}.items():
            numbered.with_columns(action=action).write_csv(path)
            yield Job(f"ipw from a CSV file of 10M rows, {kind} actions", work, reading, 0.5, repeats=2, why=why)


def beside_obp(rng, count):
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

    work = ours(rows, "uniform", "snipw", propensity="prob")
    yield Job(f"snipw, {count:,} rows", work, peer(ope.SelfNormalizedInverseProbabilityWeighting()), repeats=2)
    for name, estimator, folds in (("regression", ope.DirectMethod(), 1), ("doubly-robust", ope.DoublyRobust(), 5)):
        work = ours(rows | context, "uniform", name, propensity="prob", context=list(context))
        yield Job(f"{name}, {count:,} rows, 10 actions, 3 continuous contexts", work, peer(estimator, folds), repeats=2)


def one_step(rng, count):
    rows, target = bandit(rng, count), np.full(count, 1 / ACTIONS)
    lists = [column.tolist() for column in (*rows.values(), target)]
    peer = {"causalrl, with no interval": lambda: ipw_value(*lists)}
    yield Job(f"ipw, {count:,} rows", ours(rows, "uniform", "ipw", propensity="prob"), peer)

    for kind, x in {"discrete": rng.integers(0, 2, (3, count)), "continuous": rng.normal(size=(3, count))}.items():
        table, context = observed(rng, x)
        for name, method in METHODS.items():
            peer = {"causalrl": lambda t=table, c=context, m=method: estimate_ate(t, "action", "reward", c, method=m)}
            work = ours(table, "always:1", name, context=context)
            yield Job(f"{name}, estimated propensities, {count:,} rows, 3 {kind} contexts", work, peer)


def confounded(rng, count):
    hidden, nudge, coins = rng.random(count) < 0.5, rng.integers(0, 2, count), rng.random((3, count))
    action = (coins[0] < 0.1 + 0.4 * hidden + 0.4 * nudge).astype(int)
    mediator = (coins[1] < 0.1 + 0.8 * action).astype(int)
    rows = {"action": action, "mediator": mediator, "reward": (coins[2] < 0.1 + 0.5 * mediator + 0.3 * hidden) * 1}
    nudged, size = rows | {"nudge": nudge}, f"{count:,} rows"

    peer = {"causalrl, with no interval": lambda: manski_bounds(rows, treatment="action", outcome="reward", action=1)}
    yield Job(f"manski, {size}", ours(rows, "always:1", "manski"), peer)

    graph = CausalGraph([("action", "mediator"), ("mediator", "reward")], [("action", "reward")])
    peer = {
        "causalrl, with no interval": lambda: estimate_effect(graph, ["action"], ["reward"], rows, do={"action": 1})
    }
    work = ours(rows, "always:1", "identified", graph="action -> mediator -> reward; action <-> reward")
    yield Job(f"front door, {size}", work, peer, why="Two thirds of the time is the interval's 200 resamples.")

    designs = [np.column_stack([np.ones(count), column]) for column in (action, nudge)]
    peer = {"statsmodels": lambda: IV2SLS(rows["reward"], *designs).fit().conf_int()}
    yield Job(f"iv-linear, {size}", ours(nudged, "always:1", "iv-linear", instrument="nudge"), peer)
    yield Job(f"balke-pearl, {size}", ours(nudged, "always:1", "balke-pearl", instrument="nudge"), limit=0.05)
    yield Job(f"PN, PS and PNS, {size}", lambda: causation_bounds(Log(rows, **ROLES), 1), limit=0.05)

    paid, target = bandit(rng, count), np.full(count, 1 / ACTIONS)
    paid["reward"] = rng.normal(paid["reward"] + 10 * paid["prob"])

    def bounds(odds):
        return msm_policy_value_bounds(paid["reward"], paid["prob"], target, gamma=odds, return_certificate=False)

    def sweep():
        return [*map(bounds, (1, 1.25, 1.5, 2, 3, 4, 6, 10)), tipping_gamma(bounds, reference=paid["reward"].mean())]

    for name, odds, peer in (("at one odds ratio", [2], lambda: bounds(2)), ("and the tipping point", True, sweep)):
        work = ours(paid, "uniform", "logged", propensity="prob", sensitivity=odds)
        yield Job(f"sensitivity {name}, {size}", work, {"causalrl, with no interval": peer}, repeats=1)


def sequential(rng, count, steps=5):
    grid, table = episodes(rng, count // steps, steps)
    size, roles = f"{count // steps:,} episodes of {steps} steps", {"context": "state", "episode": "episode"}
    given = list(grid["state"]), list(grid["action"]), list(np.ones_like(grid["action"])), grid["reward"].sum(axis=0)
    peer = {"causalrl": lambda: estimate_sequential_value(*given, method="gcomp")}
    yield Job(f"fitted-q, {size}", ours(table, "always:1", "fitted-q", **roles), peer)

    logged = pl.DataFrame(table).with_columns(prob=0.5)
    weighted = (((pl.col("action") == 1) / pl.col("prob")).cum_prod() * pl.col("reward")).sum().alias("value")
    summary = pl.col("value").mean(), pl.col("value").std().alias("spread")
    peer = {"polars, by hand": lambda: logged.group_by("episode").agg(weighted).select(summary)}
    yield Job(f"per-decision, {size}", ours(logged, "always:1", "per-decision", propensity="prob", **roles), peer)

    yield Job(f"manski and bellman, {size}", ours(table, "always:1", "manski", "bellman", **roles), limit=0.1)
    work = ours(table, "always:1", "logged", sensitivity=True, **roles)
    yield Job(f"sensitivity and the tipping point, {size}", work, limit=1, repeats=1)

    hidden = grid["state"].T.ravel()
    noisy = {name: hidden ^ (rng.random(len(hidden)) < 0.2) for name in ("state", "proxy", "action")}
    yield Job(f"proximal, {size}", ours(table | noisy, "always:1", "proximal", proxy="proxy", **roles), limit=0.2)

    casino = Problem.load("greedy-casino")
    log = collect(casino, "natural", count, seed=int(rng.integers(1000)))
    yield Job(f"cf-pe, {count:,} rows", lambda: evaluate(log, "always:1", estimators="cf-pe", model=casino), limit=0.2)


def regimes(rng, count):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    boosting = {"outcome_model": HistGradientBoostingRegressor, "propensity_model": HistGradientBoostingClassifier}
    for kind in ("discrete", "continuous"):
        rows, decisions, state, action, reward = {}, {}, 0, 0, rng.normal(size=count)
        for turn in range(3):
            state = rng.normal(0.5 * state + 0.5 * action - 0.5, size=count)
            state = (state > 0) * 1 if kind == "discrete" else state
            action = rng.binomial(1, 0.5 + 0.3 * np.tanh(state))
            reward += np.sin(state) + action * (state - 0.3)
            decisions[f"X{turn}"] = [*rows, f"S{turn}"]
            rows |= {f"S{turn}": state, f"X{turn}": action}
        histories = [np.column_stack([rows[name] for name in sees]) for sees in decisions.values()]
        chosen = [rows[sees[-1]] > 0.3 for sees in decisions.values()]
        peer = partial(estimate_sequential_value, histories, [rows[name] for name in decisions], chosen, reward)
        regime = {name: f"{sees[-1]} > 0.3" for name, sees in decisions.items()}
        work = partial(evaluate, rows | {"Y": reward}, regime, decisions=decisions, reward="Y", progress=False)
        name = f"a regime of 3 decisions, {count:,} rows, {kind} states"
        yield Job(name, work, {"causalrl": partial(peer, method="dr")}, repeats=1, why=LINES_IN_TURN)
        if kind == "continuous" and count == SMALL:
            peers = {"causalrl, with boosting": partial(peer, method="dr", **boosting)}
            yield Job(f"{name}, beside a peer that adapts", work, peers, repeats=1)


def growth(rng):
    def continuous(rows=50_000, columns=3, actions=2):
        table, context = observed(rng, rng.normal(size=(columns, rows)), actions)
        return ours(table, "uniform", context=context)

    def labelled(rows, labels, numbers=0):
        table, context = observed(rng, rng.normal(size=(1, rows)))
        shop = {"shop": pl.select(pl.format("shop {}", pl.Series(rng.integers(labels, size=rows)))).to_series()}
        return ours(table | shop, "uniform", context=["shop", *context[:numbers]])

    def long(steps):
        return ours(episodes(rng, 200, steps)[1], "always:1", context="state", episode="episode")

    yield Growth("every estimator, rows (to 1M)", lambda n: continuous(rows=100_000 * n))
    yield Growth("every estimator, actions (to 50)", lambda n: continuous(actions=5 * n))
    yield Growth("every estimator, continuous contexts (to 30)", lambda n: continuous(columns=3 * n), needed=100)
    yield Growth("every estimator, distinct contexts (to 10,000)", lambda n: labelled(50_000 * n, 1000 * n))
    yield Growth("every estimator, labels beside a number (to 300)", lambda n: labelled(50_000, 30 * n, 1))
    yield Growth("every estimator, steps in an episode (to 1,000)", lambda n: long(100 * n))


def jobs(seed):
    rng = np.random.default_rng(seed)
    topics = [one_step, confounded, sequential, regimes]
    if importlib.util.find_spec("obp"):
        topics.append(beside_obp)
    for topic in topics:
        for count in (SMALL, LARGE):
            for job in topic(rng, count):
                why = next((why for start, why in WHY.items() if job.name.startswith(start)), "")
                yield dataclasses.replace(job, once=True, why=job.why or why)
    yield from growth(rng)
    yield from from_a_file(rng)
