"""Every method of `SCM.query` on questions that were not asked before, beside the peers, and loading BIF."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum
import torch
from causalrl.scm.graph import CausalGraph
from causalrl.scm.mechanisms import FunctionalMechanism
from causalrl.scm.scm import StructuralCausalModel
from harness import Growth, Job, scaled
from pgmpy.factors.continuous import LinearGaussianCPD
from pgmpy.models import LinearGaussianBayesianNetwork
from pyagrum import clg
from scipy import stats

from woulda import SCM

NETWORKS = Path(__file__).parents[2] / "shared" / "data" / "networks"
QUERIES, SAMPLES = 20, 100_000
FOLDER = tempfile.TemporaryDirectory()
WHY_BUILDING = (
    "Each equation is parsed (15%), tried on example rows (30%) and tabulated by the evaluator (55%). The peer is "
    "C++, and takes its tables as they are."
)
WHY_SMALL = "Half is reading the query and building its worlds in Python, and the rest is NumPy calls on a few cells."
WHY_SOLVING = "A quarter each goes to reading the query, solving the equations and replaying both worlds, in Python."
WHY_SAMPLING = (
    "A third is NumPy's normal draws and half the evaluator's array passes, which do the peer's work and check it for "
    "faults. On few variables with findings, a third goes to solving each finding's equation for its noise."
)
WHY_PAIRS = "The kernel that orders an elimination keeps a table of all pairs of variables, up to 8,192 of them."
WHY_CUBIC = (
    "Nine tenths is the SVD of a dense matrix from noise to findings, which copes with redundant ones but is cubic."
)


def random_parents(rng, size, most=3, reach=10):
    """Up to `most` parents each, from among the `reach` variables before it, which bounds an exact sum's tables."""
    near = [np.arange(max(i - reach, 0), i) for i in range(size)]
    return {f"V{i}": [f"V{j}" for j in rng.permutation(near[i])[: rng.integers(1, most + 1)]] for i in range(size)}


def random_bif(rng, size, states=(2, 3, 4), most=3, reach=10):
    parents = random_parents(rng, size, most, reach)
    labels = {v: [f"s{k}" for k in range(rng.choice(states))] for v in parents}
    lines = ["network random {\n}"]
    lines += [f"variable {v} {{\n  type discrete [ {len(s)} ] {{ {', '.join(s)} }};\n}}" for v, s in labels.items()]
    for v, causes in parents.items():
        lines.append(f"probability ( {' | '.join([v, ', '.join(causes)]) if causes else v} ) {{")
        for case in itertools.product(*(labels[cause] for cause in causes)):
            counts = 1 + rng.multinomial(10_000 - len(labels[v]), rng.dirichlet(np.ones(len(labels[v]))))
            head = f"({', '.join(case)})" if case else "table"
            lines.append(f"  {head} {', '.join(map(str, counts / 10_000))};")
        lines.append("}")
    path = Path(FOLDER.name, f"{rng.integers(2**62)}.bif")
    path.write_text("\n".join(lines))
    return path


def race(name, cases, ours, peers, count=QUERIES, agree=1e-5, **options):
    """Each call asks `count` questions that its side has not seen. Unless `agree` is None, the answers must agree."""
    answers = {}

    def side(ask):
        waiting = itertools.cycle(enumerate(cases))

        def work():
            for number, case in itertools.islice(waiting, count):
                found = ask(*case)
                assert agree is None or np.allclose(answers.setdefault(number, found), found, atol=agree), (name, case)

        return work

    return Job(name, side(ours), {peer: side(ask) for peer, ask in peers.items()}, **options)


def listed(values):
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def questions(scm, rng, findings, count=6 * QUERIES):
    """A target, and the values that a sampled row has for some other variables."""
    for row in scm.sample(count, seed=int(rng.integers(2**32))).to_dicts():
        target, *given = rng.permutation(list(row))[: 1 + findings].tolist()
        yield target, {name: row[name] for name in given}


def probabilities(scm, text, **options):
    return list(scm.query(text, **options).value.values())


def peer_posterior(network, targets, evidence, cut=()):
    if cut:
        network = pyagrum.BayesNet(network)
        for name in cut:
            for parent in list(network.parents(name)):
                network.eraseArc(parent, network.idFromName(name))
            network.cpt(name).fillWith(1).normalize()
    engine = pyagrum.VariableElimination(network)
    engine.setNumberOfThreads(1)
    engine.setEvidence(evidence)
    if isinstance(targets, str):
        engine.addTarget(targets)
        return engine.posterior(targets).toarray()
    engine.addJointTarget(set(targets))
    return engine.jointPosterior(set(targets)).reorganize(targets[::-1]).toarray().ravel()


def network_jobs(name, path, rng, every_kind):
    scm, network = SCM.load(path), pyagrum.loadBN(str(path))
    seen = list(questions(scm, rng, 3))
    yield Job(f"{name}: load BIF", lambda: SCM.load(path), limit=1)
    yield race(
        f"{name}: load BIF and ask once",
        seen[:1],
        lambda y, e: probabilities(SCM.load(path), f"P({y} | {listed(e)})"),
        {"pyagrum": lambda y, e: peer_posterior(pyagrum.loadBN(str(path)), y, e)},
        count=1,
        once=True,
        why=WHY_BUILDING,
    )
    yield race(
        f"{name}: {QUERIES} queries given 3 findings",
        seen,
        lambda y, e: probabilities(scm, f"P({y} | {listed(e)})"),
        {"pyagrum": lambda y, e: peer_posterior(network, y, e)},
    )
    if not every_kind:
        return
    yield race(
        f"{name}: {QUERIES} queries under do",
        list(questions(scm, rng, 1)),
        lambda y, e: probabilities(scm, f"P({y} | do({listed(e)}))"),
        {"pyagrum": lambda y, e: peer_posterior(network, y, e, cut=e)},
    )
    yield race(
        f"{name}: {QUERIES} joint distributions of 3 variables",
        [([y, *list(e)[:2]], dict(list(e.items())[2:])) for y, e in seen],
        lambda ys, e: probabilities(scm, f"P({', '.join(ys)} | {listed(e)})"),
        {"pyagrum": lambda ys, e: peer_posterior(network, ys, e)},
    )
    yield race(
        f"{name}: {QUERIES} queries given 3 inequalities",
        seen,
        lambda y, e: probabilities(scm, f"P({y} | {listed(e).replace('=', ' != ')})"),
        {"pyagrum": lambda y, e: peer_posterior(network, y, {v: [float(s != e[v]) for s in scm.values[v]] for v in e})},
    )


def too_wide_job(rng, samples=20_000):
    """Parents from far before a variable leave no order of elimination that fits."""
    path = random_bif(rng, 600, reach=150)
    scm, network = SCM.load(path), pyagrum.loadBN(str(path))
    row = scm.sample(1, seed=0).row(0, named=True)
    evidence = {f"V{i}": row[f"V{i}"] for i in range(590, 595)}
    needed = scm.graph.ancestors(["V599", *evidence])
    for name in set(row) - needed:  # pyAgrum's own pruning, by `addTarget`, raises NotFound on this network.
        network.erase(name)

    def ours():
        assert scm.query(f"P(V599 | {listed(evidence)})", samples=samples).stderr

    def theirs():
        engine = pyagrum.WeightedSampling(network)
        engine.setEvidence(evidence)
        engine.setMaxIter(samples // 200)
        engine.makeInference()

    name = f"{samples:,} weighted samples of a network too wide to be exact"
    return Job(name, ours, {"pyagrum": scaled(theirs, 200)}, repeats=1)


def first_query_job(rng, size):
    tables = {v: (ps, rng.dirichlet([1, 1], [2] * len(ps))) for v, ps in random_parents(rng, size).items()}

    def ours(target, seen):
        equations = {v: f"categorical(p{v}{''.join(f'[{p}]' for p in ps)})" for v, (ps, _) in tables.items()}
        scm = SCM(constants={f"p{v}": table for v, (_, table) in tables.items()}, equations=equations)
        return probabilities(scm, f"P({target} | {seen}=1)")

    def theirs(target, seen):
        network = pyagrum.BayesNet()
        for v, (ps, table) in tables.items():
            network.add(v, 2)
            network.addArcs([(p, v) for p in ps[::-1]])
            network.cpt(v).fillWith(table.ravel().tolist())
        return peer_posterior(network, target, {seen: 1})

    return race(
        f"build {size} variables and ask once",
        [("V0", f"V{size - 1}")],
        ours,
        {"pyagrum": theirs},
        count=1,
        once=True,
        why=WHY_BUILDING,
    )


def counterfactual_job(rng, size, count):
    """All noise is in root variables, since pyAgrum abducts no other. It abducts each alone, so its answers differ."""
    parents = random_parents(rng, size, most=2, reach=4)
    flips = {f"N{v}": round(rng.uniform(0.1, 0.4), 2) for v in parents}
    equations = {v: f"N{v} ^ min({', '.join(causes) or 0}, 1)" for v, causes in parents.items()}
    scm = SCM(noise={n: f"bernoulli({p})" for n, p in flips.items()}, equations=equations)
    network = pyagrum.BayesNet()
    for name in [*flips, *parents]:
        network.add(name, 2)
    for v, causes in parents.items():
        network.addArcs([(cause, v) for cause in [f"N{v}", *causes]])
        network.cpt(f"N{v}").fillWith([1 - flips[f"N{v}"], flips[f"N{v}"]])
        network.cpt(v).fillFromFunction(f"(N{v} + {' * '.join(causes) or 0}) % 2")
    model, last = pyagrum.CausalModel(network), f"V{size - 1}"
    causes = scm.graph.in_order(scm.graph.ancestors(last))[:-1]
    cases = [(rng.choice(causes).item(), *rng.integers(2, size=2).tolist()) for _ in range(6 * count)]
    return race(
        f"{count} exact counterfactuals, {size} variables",
        cases,
        lambda x, a, b: scm.query(f"P({last}[{x}={1 - a}] | {x}={a}, {last}={b})"),
        {
            "pyagrum": lambda x, a, b: pyagrum.counterfactual(
                model, on=last, whatif=x, profile={x: str(a), last: str(b)}, values={x: str(1 - a)}
            )
        },
        count=count,
        agree=None,
        why=WHY_SMALL,
    )


def weighted_sums(rng, size, most=3):
    return {v: {p: rng.uniform(-0.7, 0.7) for p in ps} for v, ps in random_parents(rng, size, most).items()}


def additive(weights, link=""):
    sums = {v: " + ".join(f"{weight} * {parent}" for parent, weight in row.items()) or 0 for v, row in weights.items()}
    return SCM(equations={v: f"{link}({total}) + normal(0, 1)" for v, total in sums.items()})


def gaussian_job(rng, size, count):
    weights = weighted_sums(rng, size)
    scm, network, other = additive(weights), clg.CLG(), LinearGaussianBayesianNetwork()
    for v, row in weights.items():
        network.add(clg.GaussianVariable(v, 0, 1))
        other.add_node(v)
        for parent, weight in row.items():
            network.addArc(parent, v, weight)
            other.add_edge(parent, v)
        other.add_cpds(LinearGaussianCPD(v, [0, *row.values()], 1, list(row)))

    def with_pyagrum(target, evidence):
        engine = clg.CLGVariableElimination(network)
        engine.updateEvidence(evidence)
        return engine.posterior(target).mu()

    def with_pgmpy(target, evidence):
        names, means, _ = other.predict_probability(pd.DataFrame([evidence]))
        return means[0, names.index(target)]

    return race(
        f"{count} linear-Gaussian means given 3 values, {size} variables",
        list(questions(scm, rng, 3)),
        lambda y, e: scm.query(f"E[{y} | {listed(e)}]").value,
        {"pyagrum": with_pyagrum, "pgmpy": with_pgmpy},
        count=count,
        repeats=2,
        why=WHY_SMALL,
    )


def inversion_job(rng, size):
    from dowhy import gcm

    class Squashed(gcm.ml.PredictionModel):
        fit = clone = None

        def __init__(self, row):
            self.weights = [row[parent] for parent in sorted(row)]

        def predict(self, parents):
            return np.tanh(parents @ self.weights)[:, None]

    weights = weighted_sums(rng, size)
    scm, last = additive(weights, "tanh"), f"V{size - 1}"
    peer = gcm.InvertibleStructuralCausalModel(scm.graph.to_networkx())
    for v, row in weights.items():
        noise = gcm.ScipyDistribution(stats.norm)
        peer.set_causal_mechanism(v, gcm.AdditiveNoiseModel(Squashed(row), noise) if row else noise)
        peer.graph.nodes[v][gcm.causal_models.PARENTS_DURING_FIT] = sorted(row)
    return race(
        f"a counterfactual by inverting the noise, {size} variables",
        [[row] for row in scm.sample(6, seed=int(rng.integers(2**32))).to_dicts()],
        lambda row: scm.query(f"E[{last}[V0=0] | {listed(row)}]").value,
        {"dowhy": lambda row: gcm.counterfactual_samples(peer, {"V0": lambda _: 0.0}, pd.DataFrame([row]))[last][0]},
        count=1,
        why=WHY_SOLVING,
    )


def weighting_job(rng, size):
    """No peer weighs by a density, so NumPy stands in."""
    weights = weighted_sums(rng, size)
    scm = additive(weights, "tanh")

    def mean(v, values):
        return np.tanh(sum(weight * values[parent] for parent, weight in weights[v].items()))

    def weighted(target, evidence):
        values, log_weight, needed = {}, 0, scm.graph.ancestors([target, *evidence])
        for v in scm.graph.in_order(needed):
            values[v] = evidence[v] if v in evidence else mean(v, values) + rng.standard_normal(SAMPLES)
            log_weight = log_weight - (0.5 * (values[v] - mean(v, values)) ** 2 if v in evidence else 0)
        return np.average(values[target], weights=np.exp(log_weight) + np.zeros(SAMPLES))

    return race(
        f"3 means by weighted sampling, {size} variables",
        list(questions(scm, rng, 3)),
        lambda y, e: scm.query(f"E[{y} | {listed(e)}]").value,
        {"numpy": weighted},
        count=3,
        agree=0.1,
        why=WHY_SAMPLING,
    )


def rejection_job(rng, size):
    """Evidence that thresholds a continuous variable, which is the kind that causalrl can abduct."""
    weights = weighted_sums(rng, size)
    last, flag = f"V{size - 1}", f"V{size - 2}"
    scm = SCM(equations={**additive(weights, "tanh").equations, "high": f"{flag} > 0"})

    def mechanism(row):
        return FunctionalMechanism(
            list(row), lambda given, u: torch.tanh(sum(w * given[p] for p, w in row.items())) + u if row else u
        )

    mechanisms = {v: mechanism(row) for v, row in weights.items()}
    mechanisms["high"] = FunctionalMechanism([flag], lambda given, u: (given[flag] > 0).float())
    graph = CausalGraph(sorted(scm.graph.directed), nodes=list(mechanisms))
    peer = StructuralCausalModel(graph, mechanisms, dict.fromkeys(mechanisms, torch.distributions.Normal(0.0, 1.0)))
    return race(
        f"a counterfactual by sampling, {size} variables",
        [[x] for x in rng.normal(size=6).tolist()],
        lambda x: scm.query(f"E[{last}[V0={x}] | high=1]").value,
        {"causalrl": lambda x: peer.counterfactual({"high": 1}, {"V0": x}, SAMPLES)[last].mean().item()},
        count=1,
        agree=0.1,
        why=WHY_SAMPLING,
    )


def growth(rng):
    def asking(name, model, text, **options):
        def build(times):
            scm = model(times)
            return lambda: scm.query(text(times), **({"samples": SAMPLES * times} if name == "samples" else {}))

        return Growth(f"a query's {name}", build, **options)

    def chain(link):
        return lambda times: SCM(
            equations={"V0": link.format(0)} | {f"V{i + 1}": link.format(f"V{i}") for i in range(200 * times)}
        )

    def every_other(last):
        return ", ".join(f"V{i}=1" for i in range(2, last + 1, 2))

    def loading(times):
        path = random_bif(rng, 300 * times)
        return lambda: SCM.load(path).query(f"P(V0 | V{300 * times - 1}=s0)")

    coins, walk = chain("bernoulli([0.1, 0.8][{}])"), chain("normal(0.9 * {}, 1)")
    yield Growth("variables of a BIF file, loaded and asked", loading, why=WHY_PAIRS)
    yield asking("variables, counterfactual", coins, lambda times: f"P(V{200 * times}[V0=1]=1 | V{200 * times}=0)")
    yield asking("findings, finite", coins, lambda times: f"P(V1=1 | {every_other(200 * times)})")
    yield asking("findings, linear-Gaussian", walk, lambda times: f"E[V1 | {every_other(200 * times)}]", why=WHY_CUBIC)
    yield asking("findings, weighted", chain("normal(sin({}), 9)"), lambda times: f"E[V1 | {every_other(20 * times)}]")
    yield asking(
        "worlds",
        lambda _: additive(weighted_sums(rng, 20)),
        lambda times: f"E[{' + '.join(f'V19[V0={k}]' for k in range(20 * times))}]",
        why="Each world is copied, tried and read in Python. In a process of its own that is linear, up to 2,000.",
    )
    yield asking("samples", lambda _: additive(weighted_sums(rng, 10), "tanh"), lambda _: "E[V8 | V9=1]")
    yield asking(
        "states", lambda times: SCM.load(random_bif(rng, 4, [30 * times], 1)), lambda _: "P(V0 | V3 != s0)", needed=100
    )


def jobs(seed):
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    for size in (10, 300):
        yield from network_jobs(f"random network of {size}", random_bif(rng, size), rng, every_kind=True)
    for name in ("alarm", "hepar2", "andes") if NETWORKS.is_dir() else ():
        yield from network_jobs(name, NETWORKS / f"{name}.bif", rng, every_kind=False)
    yield too_wide_job(rng)
    yield first_query_job(rng, 10)
    yield first_query_job(rng, 300)
    yield counterfactual_job(rng, 5, QUERIES)
    yield counterfactual_job(rng, 12, 2)
    yield gaussian_job(rng, 10, QUERIES)
    yield gaussian_job(rng, 200, 2)
    for size in (5, 100):
        yield inversion_job(rng, size)
        yield weighting_job(rng, size)
        yield rejection_job(rng, size)
    yield from growth(rng)
