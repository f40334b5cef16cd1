"""Transport, cloning and curricula, beside causalrl, plain PyTorch and scikit-learn."""

import random
import warnings

import causalrl
import numpy as np
import torch
from bench_graphs import peer, race, random_graph
from causalrl.shaping import TabularMDP
from harness import Job, scaled
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import woulda
from woulda import SCM, Problem, SelectionDiagram, WouldaError

ROWS = 100_000
UPDATES, MINIBATCH, HIDDEN = 1000, 64, (64, 64)  # the defaults of `cloning`
CELLS = 10


def succeeds(call, *arguments):
    try:
        call(*arguments)
    except WouldaError:
        return False
    return True


def arrays(table):
    return {name: table[name].to_numpy() for name in table.columns}


def transport_jobs(seed):
    rng = random.Random(seed)
    names = [f"V{i}" for i in range(20)]
    sites = {f"s{k}": (rng.sample(names, 2), rng.sample(names[:10], 2)) for k in range(3)}
    sources = {name: {"differs": differs} for name, (differs, _) in sites.items()}
    sources |= {f"{name} trial": {"differs": differs, "do": do} for name, (differs, do) in sites.items()}
    domains = [
        causalrl.Domain(name, frozenset(differs), frozenset([frozenset(do)])) for name, (differs, do) in sites.items()
    ]
    yield race(
        "transport from 3 domains, 200 graphs of 20 nodes",
        [random_graph(rng, 20, 15) for _ in range(200)],
        lambda graph, outcome: succeeds(SelectionDiagram(graph, sources).identify, outcome, "V3"),
        lambda graph, outcome: causalrl.is_transportable_general(graph, ["V3"], [outcome], domains),
        target=2,
    )

    equations = {"W": "bernoulli(old)", "X": "U ^ bernoulli(0.1)", "Y": "bernoulli(0.2 + 0.3 * (X == W) + 0.4 * U)"}
    clinic = SCM(constants={"old": 0.8}, noise={"U": "bernoulli(0.5)"}, equations=equations)
    target = arrays(clinic.sample(ROWS, seed))
    trial = arrays(clinic.with_constants(old=0.2).do(X="bernoulli(0.5)").sample(ROWS, seed + 1))
    diagram = SelectionDiagram(clinic.graph, {"trial": {"differs": "W", "do": "X"}})
    site = causalrl.Domain("trial", frozenset("W"), frozenset([frozenset("X")]))
    data = {"domain_data": {"target": target}, "experiment_data": {("trial", frozenset("X")): trial}}

    def ours():
        return diagram.identify("Y", "X").mean({"target": target, "trial": trial}, {"X": 1})

    def theirs():
        return causalrl.estimate_transport_general(peer(clinic.graph), "X", "Y", [site], do={"X": 1}, **data)[1,]

    assert abs(ours() - theirs()) < 0.01  # Its answer changes a little with Python's hash seed.
    yield Job("a transported effect from 2 x 100,000 rows", ours, {"causalrl": theirs})


def table_jobs(seed):
    rng = random.Random(seed)

    def allowed(graph):
        return set(graph.nodes) - graph.descendants("V8")

    graphs = [random_graph(rng, 14, 4) for _ in range(200)]
    others = [(peer(graph), allowed(graph)) for graph in graphs]

    def ours():
        return [succeeds(graph.pi_backdoor, {"V8": allowed(graph)}, "V13") for graph in graphs]

    def theirs():
        return [causalrl.is_imitable(graph, action="V8", outcome="V13", observable=seen) for graph, seen in others]

    assert all(mine or not other for mine, other in zip(ours(), theirs(), strict=True))  # It tries at most 3 inputs.
    yield Job("π-backdoor, 200 graphs of 14 nodes", ours, {"causalrl": theirs}, repeats=1)

    lamp = Problem.load("warning-lamp")
    rows = arrays(lamp.scm.sample(ROWS, seed))
    imitator = causalrl.CausalImitator(2, ["Z"], seed)

    def fit():
        clone = woulda.train(lamp, "causal-cloning", 0, logs={"observational": rows})
        clone.act(0, None)
        return clone

    yield Job("causal cloning of 100,000 rows", fit, {"causalrl": lambda: imitator.fit(rows, action="X")})

    clone = fit()
    imitator.fit(rows, action="X")
    seen, t = np.arange(10_000) % 4, np.zeros(10_000, int)

    def acts():
        return [imitator.act({"Z": obs // 2}) for obs in range(4) for _ in range(2500)]

    yield Job("a clone's 10,000 actions at once", lambda: clone.recommend(seen, None, t), {"causalrl": acts})
    yield Job(
        "a clone's 10,000 actions in turn",
        scaled(lambda: [clone.act(seen[k : k + 1], None, t[:1]) for k in range(1000)], 10),
        {"causalrl": acts},
        why="Each call checks its arguments and draws by address, in some twenty calls to NumPy.",
    )


def plain_torch(inputs, actions):
    widths = [inputs.shape[1], *HIDDEN]
    layers = [part for k in range(2) for part in (torch.nn.Linear(*widths[k : k + 2]), torch.nn.ReLU())]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(widths[-1], 2))
    optimiser = torch.optim.Adam(network.parameters(), 0.01, fused=True)
    inputs, actions = torch.as_tensor(inputs), torch.as_tensor(actions)
    for rows in torch.randint(len(inputs), (UPDATES, MINIBATCH)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs[rows]), actions[rows]).backward()
        optimiser.step()


def scikit_learn(inputs, actions):
    epochs = UPDATES * MINIBATCH // len(inputs)
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        MLPClassifier(HIDDEN, batch_size=MINIBATCH, max_iter=epochs, n_iter_no_change=epochs).fit(inputs, actions)


def network_jobs(seed):
    seen = dict.fromkeys("ABCD", "normal(0, 1)")
    scm = SCM(equations={**seen, "X": "A * B + C + normal(0, 0.3) > 0", "Y": "X == (A * B + C > 0)"})
    problem = Problem(scm, action="X", reward="Y", observe=list(seen))
    rows = scm.sample(6400, seed)
    inputs, actions = rows.select(*seen).to_numpy().astype(np.float32), rows["X"].to_numpy().astype(np.int64)
    peers = {"PyTorch": lambda: plain_torch(inputs, actions), "scikit-learn": lambda: scikit_learn(inputs, actions)}
    logs = {"observational": len(rows)}
    yield Job(
        "a network clone, 1,000 updates",
        lambda: woulda.train(problem, "cloning", 0, logs=logs).act(inputs[0], None),
        peers,
        repeats=2,
        why="With one small network, most time goes on PyTorch's dispatch and autograd, and little on arithmetic.",
    )
    yield Job(
        "32 network clones, 1,000 updates each",
        lambda: woulda.run(problem, "cloning", 32, 0, seed, jobs=1, logs=logs, progress=False),
        {name: scaled(work, 32) for name, work in peers.items()},
        repeats=2,
    )


def curriculum_jobs(seed):
    """A chain that pays ever further from the start. No episode ends early, so both sides play the same steps."""
    limit, episodes, goals, runs = 4 * CELLS, 50, (3, 6, 9), 100
    moves = {(cell, move): min(max(cell + 2 * move - 1, 0), CELLS - 1) for cell in range(CELLS) for move in (0, 1)}
    tasks = [
        TabularMDP(CELLS, 2, moves, {pair: float(moves[pair] == goal) for pair in moves}, frozenset(), 0.9)
        for goal in goals
    ]
    equations = {"X": "bernoulli(0.5)", "S": f"min(max(prev(S) + 2 * X - 1, 0), {CELLS - 1})", "Y": "S == goal"}
    scm = SCM(constants={"goal": goals[-1]}, initial={"S": "0"}, equations=equations)
    chain = Problem(scm, action="X", reward="Y", observe="prev(S)", time_limit=limit, discount=0.9)
    curriculum = [{"problem": {"goal": goal}, "steps": limit * episodes} for goal in goals]
    agent = {"name": "q-learning", "rate": 0.5}
    yield Job(
        "Q-learning through a curriculum, 100 runs of 3 x 2,000 steps",
        lambda: woulda.run(chain, agent, runs, 0, seed, jobs=1, curriculum=curriculum, progress=False),
        {"causalrl": scaled(lambda: causalrl.curriculum_q_learning(tasks, episodes_per_task=episodes), runs)},
    )


def jobs(seed):
    for some in (transport_jobs, table_jobs, network_jobs, curriculum_jobs):
        yield from some(seed)
