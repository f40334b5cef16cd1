"""Exact queries that were not asked before, and loading BIF, beside pyAgrum. Needs the public networks."""

import random
from pathlib import Path

import numpy as np
import pyagrum
from harness import Job

from woulda import SCM

NETWORKS = Path(__file__).parents[2] / "shared" / "data" / "networks"
QUERIES = 50


def peer_posterior(network, target, evidence, cut=()):
    if cut:
        network = pyagrum.BayesNet(network)
        for name in cut:
            for parent in list(network.parents(name)):
                network.eraseArc(parent, network.idFromName(name))
            network.cpt(name).fillWith(1).normalize()
    engine = pyagrum.VariableElimination(network)
    engine.setNumberOfThreads(1)
    engine.setEvidence(evidence)
    engine.addTarget(target)
    engine.makeInference()
    return engine.posterior(target).toarray()


def race(name, scm, network, rng, findings, forced):
    """Each call asks new questions, whose evidence is a sampled row's. Both sides must agree."""
    rows = scm.sample(4 * QUERIES, seed=rng.randrange(2**32)).to_dicts()
    cases = []
    for row in rows:
        target, *given = rng.sample(list(row), 1 + findings)
        listed = ", ".join(f"{each}={row[each]!r}" for each in given)
        text = f"P({target} | do({listed}))" if forced else f"P({target} | {listed})"
        cases.append((text, target, {each: str(row[each]) for each in given}, given if forced else ()))
    ours, theirs = iter(cases), iter(cases)
    answers = {}

    def ask():
        for _, (text, *_) in zip(range(QUERIES), ours, strict=False):
            answers[text] = scm.query(text).value

    def ask_peer():
        for _, (text, *question) in zip(range(QUERIES), theirs, strict=False):
            answers[text, "peer"] = peer_posterior(network, *question)

    yield Job(f"{name}: {QUERIES} queries {'under do' if forced else 'given 3 findings'}", ask, {"pyagrum": ask_peer})
    for text, *_ in cases:
        if text in answers and (text, "peer") in answers:
            assert np.allclose(list(answers[text].values()), answers[text, "peer"], atol=1e-5), text


def jobs(seed):
    rng = random.Random(seed)
    for name in ("asia", "sachs", "alarm", "hepar2", "andes") if NETWORKS.is_dir() else ():
        path = NETWORKS / f"{name}.bif"
        scm, network = SCM.load(path), pyagrum.loadBN(str(path))
        yield from race(name, scm, network, rng, 3, forced=False)
        yield from race(name, scm, network, rng, 1, forced=True)
        if name not in ("asia", "sachs"):
            peers = {"pyagrum": lambda path=path: pyagrum.loadBN(str(path))}
            yield Job(f"{name}: load the BIF file", lambda path=path: SCM.load(path), peers)
