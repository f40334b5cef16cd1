"""Rows of a finite and of a linear-Gaussian model, as a table, beside plain NumPy, causalrl and pgmpy."""

import numpy as np
import torch
from bench_queries import NETWORKS
from causalrl.scm.graph import CausalGraph
from causalrl.scm.mechanisms import FunctionalMechanism, LinearGaussianMechanism
from causalrl.scm.scm import StructuralCausalModel
from harness import Growth, Job
from pgmpy.factors.continuous import LinearGaussianCPD
from pgmpy.models import LinearGaussianBayesianNetwork

from woulda import SCM

ROWS = 100_000


def finite_job(name, scm, seed):
    """Both peers return positions: one gather of cut points, and one comparison, for each cut."""
    nodes = scm.network.nodes
    cuts = {v: np.cumsum(node.table, -1).reshape(-1, len(node.values)).T[:-1].copy() for v, node in nodes.items()}
    rng = np.random.default_rng(seed)

    def draw(variable, columns, noise, tables, outcome):
        row = 0
        for parent in nodes[variable].parents:
            row = row * len(nodes[parent].values) + columns[parent]
        for cut in tables:
            outcome += noise >= cut.take(row if nodes[variable].parents else outcome[:1] * 0)
        return outcome

    def with_numpy():
        columns = {}
        for v in nodes:
            columns[v] = draw(v, columns, rng.random(ROWS), cuts[v], np.zeros(ROWS, np.intp))

    def mechanism(v):
        tables = torch.tensor(cuts[v], dtype=torch.float32)
        return FunctionalMechanism(
            list(nodes[v].parents), lambda given, u: draw(v, given, u, tables, torch.zeros(len(u), dtype=torch.long))
        )

    graph = CausalGraph([(parent, v) for v in nodes for parent in nodes[v].parents], nodes=list(nodes))
    noise = {v: torch.distributions.Uniform(0.0, 1.0) for v in nodes}
    peer = StructuralCausalModel(graph, {v: mechanism(v) for v in nodes}, noise)
    peers = {"numpy": with_numpy, "causalrl": lambda: peer.see(ROWS, seed=seed)}
    why = (
        "Uniform draws take about half of our time, and look-ups and columns of labels the rest. The peer returns bare "
        "positions, and its own time nearly halves when the allocator has pages to reuse."
    )
    return Job(f"{ROWS:,} rows of {name}", lambda: scm.sample(ROWS, seed), peers, repeats=5, once=True, why=why)


def linear_job(seed, size=20):
    rng = np.random.default_rng(seed)
    weights = {f"V{i}": {f"V{j}": round(rng.uniform(-1, 1), 3) for j in rng.permutation(i)[:2]} for i in range(size)}
    terms = {v: [f"{weight} * {parent}" for parent, weight in row.items()] for v, row in weights.items()}
    scm = SCM(equations={v: " + ".join([*parts, "normal(0, 1)"]) for v, parts in terms.items()})

    def with_numpy():
        columns = {}
        for v, row in weights.items():
            columns[v] = rng.standard_normal(ROWS)
            for parent, weight in row.items():
                columns[v] += weight * columns[parent]

    graph = CausalGraph([(parent, v) for v, row in weights.items() for parent in row], nodes=list(weights))
    mechanisms = {v: LinearGaussianMechanism(list(row), row) for v, row in weights.items()}
    peer = StructuralCausalModel(graph, mechanisms, {v: torch.distributions.Normal(0.0, 1.0) for v in weights})
    network = LinearGaussianBayesianNetwork([(parent, v) for v, row in weights.items() for parent in row])
    network.add_cpds(*(LinearGaussianCPD(v, [0, *row.values()], 1, list(row)) for v, row in weights.items()))
    peers = {
        "numpy": with_numpy,
        "causalrl (float32)": lambda: peer.see(ROWS, seed=seed),
        "pgmpy": lambda: network.simulate(ROWS, seed=seed),
    }
    why = "The peer works in single precision. Normal draws take 70% of our time: each takes a whole Philox block."
    name = f"{ROWS:,} rows of {size} linear-Gaussian variables"
    return Job(name, lambda: scm.sample(ROWS, seed), peers, repeats=5, once=True, why=why)


def jobs(seed):
    torch.set_num_threads(1)
    if NETWORKS.is_dir():
        alarm = SCM.load(NETWORKS / "alarm.bif")
        yield finite_job("alarm", alarm, seed)
        yield finite_job("hepar2", SCM.load(NETWORKS / "hepar2.bif"), seed)
    yield linear_job(seed)
    chain = SCM(equations={"V0": "bernoulli(0.5)", **{f"V{i}": f"normal(V{i - 1}, 1)" for i in range(1, 20)}})
    # Both sizes are past the 32 MB up to which the allocator reuses pages, so both pay for fresh ones.
    yield Growth("sample 2,500,000 rows of 20", lambda factor: lambda: chain.sample(250_000 * factor, seed))
