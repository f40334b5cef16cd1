"""Graph algorithms, beside causalrl and networkx."""

import random
from itertools import combinations, pairwise

import networkx
from causalrl.identification import id_algorithm, intervention_sets
from causalrl.scm.graph import CausalGraph
from harness import Growth, Job

from woulda import Graph, WouldaError


def random_graph(rng, size, arcs):
    """Two children a node, so every node is an ancestor of the last, which is confounded."""
    names = [f"V{i}" for i in range(size)]
    directed = [(a, b) for i, a in enumerate(names) for b in rng.sample(names[i + 1 :], min(2, size - i - 1))]
    bidirected = [(rng.choice(names[:-1]), names[-1]), *(rng.sample(names, 2) for _ in range(arcs - 1))]
    return Graph(names, directed, bidirected)


def peer(graph):
    return CausalGraph(sorted(graph.directed), [graph.in_order(arc) for arc in graph.bidirected])


def race(name, graphs, ours, theirs, target):
    """Both sides must give the same answers, which is checked on the runs that are timed."""
    peers, answers = [peer(graph) for graph in graphs], []

    def checked(found):
        answers.append(found)
        assert answers[0] == found, f"{name}: the answers differ"

    return Job(
        name,
        lambda: checked([ours(graph, graph.nodes[-1]) for graph in graphs]),
        {"causalrl": lambda: checked([theirs(other, g.nodes[-1]) for other, g in zip(peers, graphs, strict=True)])},
        target=target,
        repeats=0,
    )


def identifiable(graph, outcome):
    try:
        return bool(graph.identify(outcome, do="V3"))
    except WouldaError:
        return False


def jobs(seed):
    rng = random.Random(seed)
    for count, arcs in [(5, 10), (1, 20)]:
        yield race(
            f"POMIS, {count} graphs of 20 nodes and {arcs} confounders",
            [random_graph(rng, 20, arcs) for _ in range(count)],
            Graph.pomis,
            lambda graph, reward: set(intervention_sets.pomis(graph, reward)),
            target=10,
        )
    yield race(
        "minimal intervention sets, 3 graphs of 14 nodes",
        [random_graph(rng, 14, 7) for _ in range(3)],
        Graph.minimal_intervention_sets,
        lambda graph, reward: set(intervention_sets.minimal_intervention_sets(graph, reward)),
        target=2,
    )
    yield race(
        "identification, 200 graphs of 20 nodes",
        [random_graph(rng, 20, 10) for _ in range(200)],
        identifiable,
        lambda graph, outcome: id_algorithm.is_identifiable_effect(graph, ["V3"], [outcome]),
        target=2,
    )

    graph = random_graph(rng, 200, 50)
    digraph, questions = graph.to_networkx(), [rng.sample(graph.nodes, 12) for _ in range(500)]
    yield Job(
        "d-separation, 500 questions on 200 nodes",
        lambda: [graph.d_separated(a, b, given) for a, b, *given in questions],
        {"networkx": lambda: [networkx.is_d_separator(digraph, a, b, set(given)) for a, b, *given in questions]},
    )

    chain = Graph((), pairwise(f"V{i}" for i in range(5000)))
    other = peer(chain)
    yield Job(
        "POMIS, chain of 5,000",
        lambda: chain.pomis("V4999"),
        {"causalrl": lambda: intervention_sets.pomis(other, "V4999")},
    )
    yield Job("minimal intervention sets, chain of 5,000", lambda: chain.minimal_intervention_sets("V4999"), limit=1)

    def asking(question, size, arcs):
        def build(times):
            graph = random_graph(rng, size * times, arcs * times)
            return lambda: question(graph, graph.nodes[-1])

        return build

    def dense(times):
        edges = rng.sample(list(combinations([f"V{i}" for i in range(1000)], 2)), 10_000 * times)
        return lambda: Graph((), edges).d_separated("V1", "V999", given=["V500"])

    yield Growth("a graph's edges, built and asked", dense)
    yield Growth("a graph's variables, parsed", asking(lambda graph, _: Graph.parse(str(graph)), 1000, 10))
    why = "Three quarters goes on building graphs' dictionaries of neighbours, which is linear in the edges."
    yield Growth("a graph's variables, identified", asking(identifiable, 1000, 2), why=why)
    yield Growth("a graph's variables, drawn", asking(lambda graph, _: graph.draw().svg(), 10, 2))
