"""Collecting a log, fitting a model to one and learning its graph, from Python and as whole commands."""

import contextlib
import functools
import itertools
import logging
import tempfile
from pathlib import Path

import causalrl
import numpy as np
import pandas as pd
import polars as pl
import pyagrum
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.search.ConstraintBased.PC import pc
from causallearn.search.FCMBased.lingam import DirectLiNGAM
from causallearn.search.ScoreBased.GES import ges
from causalrl.envs.suite.dtr import DTREnv
from harness import Growth, Job, process, scaled
from pgmpy.models import DiscreteBayesianNetwork, LinearGaussianBayesianNetwork

from woulda import Problem, collect, discover, fit

TESTS = "The time is in counting each test's table. MIIC runs far fewer tests."
NOISE = "We also test the noise behind every arrow, in both directions."
CHECKS = "We score forms on held-out rows, and work out errors. The peers solve one least-squares problem each."
WHY = {"pc": TESTS, "fci": TESTS, "ges": "", "lingam": NOISE}


def network(rng, rows, columns, kind):
    """A table drawn from a random graph with up to two parents a variable, and the graph's edges."""
    table, edges = {}, []
    for name in (f"v{i:02}" for i in range(columns)):
        parents = rng.choice(list(table), min(len(table), 2), replace=False).tolist() if table else []
        edges += [(parent, name) for parent in parents]
        if kind == "discrete":
            cuts = rng.dirichlet(np.ones(3), (3,) * len(parents)).cumsum(axis=-1)[..., :2]
            table[name] = (rng.random((rows, 1)) > cuts[tuple(table[parent] for parent in parents)]).sum(axis=1)
        else:
            weights = rng.uniform(0.3, 0.8, len(parents)) * rng.choice([-1, 1], len(parents))
            table[name] = sum(w * table[p] for w, p in zip(weights, parents, strict=True)) + rng.uniform(-1, 1, rows)
    return table, edges


def written(edges):
    return "; ".join(f"{cause} -> {effect}" for cause, effect in edges)


def quietly(search, *arguments, **options):
    with contextlib.redirect_stdout(None):
        return search(*arguments, **options)


def learner(frame):
    found = pyagrum.BNLearner(frame)
    found.setNumberOfThreads(1)
    return found


def collecting(seed):
    medical = Problem.load("medical")
    for episodes in (100, 20_000):
        steps = len(collect(medical, "natural", episodes, seed=seed))
        share = steps / len(causalrl.generate_logs(DTREnv(), 100, seed).transitions)
        peer = {"causalrl, its own problem": scaled(lambda: causalrl.generate_logs(DTREnv(), 100, seed), share)}
        yield Job(f"collect, {steps:,} steps", lambda n=episodes: collect(medical, "natural", n, seed=seed), peer)


def fitting(rng, rows):
    table, edges = network(rng, rows, 20, "discrete")
    frame = pd.DataFrame(table)

    def by_pyagrum():
        found, dag = learner(frame), pyagrum.DAG()
        found.useSmoothingPrior(1e-6)
        for cause, effect in edges:
            for node in map(found.idFromName, (cause, effect)):
                dag.existsNode(node) or dag.addNodeWithId(node)
            dag.addArc(found.idFromName(cause), found.idFromName(effect))
        return found.learnParameters(dag)

    peers = {
        "pyAgrum": by_pyagrum,
        "pgmpy": lambda: DiscreteBayesianNetwork(edges).fit(frame),
        "causalrl": lambda: causalrl.fit_scm(table, graph=causalrl.CausalGraph(edges)),
    }
    why = "Two thirds of the time goes on parsing, checking and tabulating the new model, whatever the rows."
    yield Job(f"fit 20 tables, {rows:,} rows", lambda: fit(table, written(edges)), peers, repeats=2, once=True, why=why)

    numbers, arrows = network(rng, rows, 20, "continuous")
    peers = {
        "pgmpy": lambda: LinearGaussianBayesianNetwork(arrows).fit(pd.DataFrame(numbers)),
        "causalrl": lambda: causalrl.fit_scm(numbers, graph=causalrl.CausalGraph(arrows)),
    }
    for kind, title in (("linear", "linear equations"), ("auto", "equations, choosing their forms")):
        yield Job(
            f"fit 20 {title}, {rows:,} rows",
            lambda kind=kind: fit(numbers, written(arrows), kind=kind),
            peers,
            repeats=2,
            once=True,
            why=CHECKS,
        )

    x = rng.normal(size=rows // 10)
    curve, graph = {"x": x, "y": rng.normal(np.sin(2 * x), 0.3)}, causalrl.CausalGraph([("x", "y")])
    peer = {"causalrl": lambda: causalrl.fit_scm(curve, graph=graph, families={"y": causalrl.NeuralFit()})}
    why = "It trains a network for each held-out fold and one on all rows. The peer trains one, and scores none."
    yield Job(
        f"fit a network, {len(x):,} rows",
        lambda: fit(curve, "x -> y", kind="neural"),
        peer,
        repeats=1,
        once=True,
        why=why,
    )


def deciding(rng, rows, limit):
    """A log whose 20 context columns go together, and whose reward has a curve and interactions."""
    x = rng.normal(size=(20, rows)) + rng.normal(size=rows)
    action = (rng.logistic(size=rows) < x[0] / 2).astype(int)
    reward = rng.normal(x[0] * x[1] + np.sin(x[2]) + action * (1 + x[3]))
    context = {f"x{place}": column for place, column in enumerate(x)}
    table = pl.DataFrame(context | {"a": action, "y": reward})
    graph = written([("a", "y"), *itertools.product(context, "ay")])
    yield Job(
        f"fit a decision problem, 20 columns, {rows:,} rows",
        lambda: fit(table, graph, action="a", reward="y", context=list(context)),
        limit=limit,
        repeats=1,
        once=True,
    )


def discovering(rng, rows, columns):
    size = f"{columns} columns, {rows:,} rows"
    for kind, test, score in (("discrete", "chisq", "BDeu"), ("continuous", "fisherz", "BIC")):
        table = network(rng, rows, columns, kind)[0]
        matrix, frame = np.column_stack(list(table.values())), pd.DataFrame(table)
        peers = {
            "pc": {"causal-learn": lambda m=matrix, t=test: pc(m, 0.01, t, max_k=4, show_progress=False)},
            "fci": {"causal-learn": lambda m=matrix, t=test: quietly(fci, m, t, 0.01, 4, show_progress=False)},
            "ges": {"causal-learn": lambda m=matrix, s=score: ges(m, f"local_score_{s}")},
        }
        if kind == "discrete":
            peers["pc"]["pyAgrum's MIIC"] = lambda f=frame: learner(f).learnEssentialGraph()
        else:
            peers["lingam"] = {"causal-learn": lambda m=matrix: DirectLiNGAM().fit(m)}
        for method, beside in peers.items():
            yield Job(
                f"discover {method}, {kind}, {size}",
                lambda t=table, m=method: discover(t, m),
                beside,
                repeats=1,
                why=WHY[method],
            )


def commands(rng):
    pgmpy = {"import pgmpy": functools.cache(process("-c", "import pgmpy.models, pgmpy.inference"))}
    with tempfile.TemporaryDirectory() as folder:
        for rows in (2_000, 1_000_000):
            path = Path(folder, f"{rows}.csv")
            table, edges = network(rng, rows, 5, "discrete")
            pl.DataFrame(table).write_csv(path)
            roles = "--action", "v02", "--reward", "v04", "--context", "v00", "--context", "v01"
            lines = {
                "evaluate": (path, *roles, "--policy", "uniform"),
                "fit": (path, "--graph", written(edges), "-o", "model.toml"),
                "discover": (path,),
                "collect": ("greedy-casino", "-n", rows, "-o", "log.csv"),
            }
            for name, line in lines.items():
                yield Job(f"woulda {name}, {rows:,} rows", process("-m", "woulda", name, *line), pgmpy, repeats=1)


def growth(rng, seed):
    def fitted(rows, columns, kind):
        table, edges = network(rng, rows, columns, kind)
        return lambda: fit(table, written(edges))

    def found(rows, columns):
        table = network(rng, rows, columns, "continuous")[0]
        return lambda: discover(table)

    medical = Problem.load("medical")
    yield Growth("collect, episodes (to 50,000)", lambda n: lambda: collect(medical, "uniform", 5000 * n, seed=seed))
    yield Growth("fit, rows (to 1M)", lambda n: fitted(100_000 * n, 10, "continuous"))
    yield Growth("fit, columns (to 1,000)", lambda n: fitted(2000, 100 * n, "discrete"))
    yield Growth("discover, rows (to 1M)", lambda n: found(100_000 * n, 8))
    why = "PC tests each edge against every set of up to four neighbours, and the larger graph has larger hubs."
    yield Growth("discover, columns (to 50)", lambda n: found(2000, 5 * n), needed=100, why=why)


def jobs(seed):
    rng = np.random.default_rng(seed)
    logging.getLogger("woulda").setLevel(logging.ERROR)  # random tables leave some cells empty
    yield from collecting(seed)
    yield from itertools.chain(fitting(rng, 2_000), fitting(rng, 100_000))
    yield from itertools.chain(deciding(rng, 10_000, limit=3), deciding(rng, 1_000_000, limit=60))
    yield from itertools.chain(discovering(rng, 1_000, 5), discovering(rng, 10_000, 10))
    yield from growth(rng, seed)
    yield from commands(rng)
