"""Dragonnet, CEVAE and transport at their usual sizes, beside Pyro's own `fit` and `ite`, and POT's plan."""

import numpy as np
import ot
import pyro
import torch
from harness import Job

from woulda import evaluate
from woulda.experiments.studies.effect_estimators import adjustable, noisy_proxies, stepped_effect
from woulda.offline.features import Features
from woulda.offline.learners import Learner
from woulda.offline.neural import cevae
from woulda.offline.transport import by_plan


def ours(table):
    learner = Learner(Features.of(table[:, :-2]), np.zeros(len(table), int))
    return cevae.predict(learner, table["action"].to_numpy(), table["reward"].to_numpy().astype(float))


def by_pyro(table):
    """The same networks, steps and draws."""
    columns = torch.tensor(table.to_numpy(), dtype=torch.float32)
    pyro.clear_param_store()
    network = cevae.built(table.width - 2, is_binary=True)
    network.fit(columns[:, :-2], columns[:, -2], columns[:, -1], num_epochs=20, learning_rate=0.005)
    return network.ite(columns[:, :-2])


def by_pot(source, target):
    plan = ot.emd(ot.unif(len(source)), ot.unif(len(target)), ot.dist(source, target), numItermax=10**8)
    return len(source) * plan @ target


def jobs(seed):
    table = noisy_proxies(2000, seed).log.table
    yield Job("CEVAE, 2,000 rows", lambda: ours(table), {"Pyro": lambda: by_pyro(table)}, repeats=1)
    log = adjustable(stepped_effect, 0.25, 10_000, seed).log
    for name in ("dragonnet", "cevae"):
        work = lambda name=name: evaluate(log, "always:1", estimators=[name], progress=False)  # noqa: E731
        yield Job(f"{name}, 10,000 rows, within its limit", work, limit=30, repeats=0)
    rng = np.random.default_rng(seed)
    usual = rng.normal(size=(2000, 2)), rng.exponential(size=(2040, 2))
    yield Job("a transport plan, 2,000 rows to 2,040", lambda: by_plan(*usual), {"POT": lambda: by_pot(*usual)})
    largest = rng.normal(size=(19_000, 2)), rng.exponential(size=(880, 2))
    yield Job("the largest transport plan, within its limit", lambda: by_plan(*largest), limit=30, repeats=0)
