"""Bounds by response types, beside Autobound as CausalBoundingEngine ships it, and neural causal models."""

import contextlib
import io

import numpy as np
from causalboundingengine.scenarios import BinaryConf, BinaryIV
from harness import Growth, Job

import woulda
from woulda import SCM, Graph

QUERIES = {"ATE": "E[Y[X=1] - Y[X=0]]", "PNS": "P(Y[X=1]=1, Y[X=0]=0)"}
COIN = {"U": "bernoulli(0.5)"}
INSTRUMENT = {"Z": "bernoulli(0.5)", "X": "bernoulli(.1 + .5 * Z + .3 * U)", "Y": "bernoulli(.1 + .3 * X + .5 * U)"}
FRONT_DOOR = {"X": "bernoulli(.2 + .6 * U)", "M": "bernoulli(.1 + .7 * X)", "Y": "bernoulli(.1 + .3 * M + .5 * U)"}


def race(title, graph, scenario, kind, rows):
    """Both must give the same bounds. Only woulda adds their interval, which doubles its programmes."""
    columns = {name: rows[name].to_numpy() for name in graph.nodes}
    expected = tuple(graph.bounds(QUERIES[kind], columns))

    def theirs():
        with contextlib.redirect_stdout(io.StringIO()):
            found = getattr(scenario(**columns), kind).autobound()
        assert np.allclose(found, expected, atol=1e-5), f"{title}: {found} against {expected}"

    name = f"{kind}, {title}, {len(rows):,} rows"
    return Job(name, lambda: graph.bounds(QUERIES[kind], columns), {"autobound": theirs}, once=True)


def in_strata(count, seed):
    """An effect under hidden confounding, with a covariate of `count` values."""
    rng = np.random.default_rng(seed)
    rows = {name: rng.integers(size, size=100_000) for name, size in (("C", count), ("X", 2), ("Y", 2))}
    return lambda: Graph.parse("C -> X -> Y; C -> Y; X <-> Y").bounds(QUERIES["ATE"], rows)


def jobs(seed):
    instrument, front_door = (SCM(noise=COIN, equations=each) for each in (INSTRUMENT, FRONT_DOOR))
    rows = instrument.sample(10_000, seed)
    for kind in QUERIES:
        yield race("an instrument", instrument.graph, BinaryIV, kind, rows)
        yield race("a hidden confounder", instrument.graph.project(["X", "Y"]), BinaryConf, kind, rows)
    yield Job("PNS, a front door, by SCIP", lambda: front_door.graph.bounds(QUERIES["PNS"], front_door), limit=1)
    yield Job("fit a neural causal model", lambda: woulda.fit(rows, instrument.graph, kind="ncm"), limit=30, repeats=1)
    yield Job(
        "the neural test of identifiability",
        lambda: instrument.graph.bounds(QUERIES["ATE"], rows, neural=True),
        limit=30,
        repeats=1,
    )
    yield Growth("bounds in 50 and 500 strata", lambda size: in_strata(50 * size, seed))
