import pytest

from woulda import Problem, WouldaError, run

KINDS = [("random-bandit", {}), ("random-bandit", {"shape": "action"}), ("random-mdp", {})]


@pytest.mark.parametrize(("name", "shape"), KINDS)
def test_a_seed_fixes_the_problem(name, shape):
    first, again, other = (Problem.load(name, seed=seed, **shape).fingerprint for seed in (1, 1, 2))
    assert first == again != other


def test_the_default_bandit_never_changes():
    problem = Problem.load("random-bandit")
    assert str(problem.graph) == "V1 -> V4; V2 -> V3; V3 -> Y; V4 -> Y; V4 <-> Y"
    assert problem.optimum.interventional == pytest.approx(0.82233)


@pytest.mark.parametrize(("name", "shape"), KINDS)
def test_confounding_and_density_shape_the_graph(name, shape):
    def graph(**parameters):
        """Without the links that earlier steps make among the `prev` values."""
        whole = Problem.load(name, size=4, **shape, **parameters).graph
        return whole.cut(into=[node for node in whole.nodes if node.startswith("prev(")])

    assert graph().bidirected and not graph(confounding=0).bidirected
    assert graph().directed == graph(confounding=0).directed
    assert len(graph(density=0).directed) < len(graph(density=0.5).directed) < len(graph(density=1).directed)


@pytest.mark.parametrize(("name", "shape"), KINDS[1:])
def test_intent_is_worth_more_as_confounding_grows(name, shape):
    def edge(confounding):
        optima = [Problem.load(name, seed=seed, confounding=confounding, **shape).optimum for seed in range(8)]
        return sum(optimum.counterfactual - optimum.interventional for optimum in optima)

    assert edge(0) == pytest.approx(0, abs=1e-9)
    assert edge(0.3) < edge(1)


@pytest.mark.parametrize("bad", [{"size": 0}, {"values": 1}, {"density": 2}, {"confounding": -1}, {"shape": "x"}])
def test_bad_parameters_are_named(bad):
    with pytest.raises(WouldaError, match=next(iter(bad))):
        Problem.load("random-bandit", **bad)


@pytest.mark.parametrize("name", ["random-network", "random-factored-mdp"])
@pytest.mark.parametrize("seed", range(4))
def test_a_missing_edge_changes_the_briefing_alone(name, seed):
    whole, cut = (Problem.load(name, confounders=2, missing=missing, seed=seed) for missing in (0, 1))
    assert (cut.scm.equations, cut.scm.constants) == (whole.scm.equations, whole.scm.constants)
    assert cut.graph.directed <= whole.graph.directed and cut.graph.bidirected <= whole.graph.bidirected
    edges = [len(each.graph.directed) + len(each.graph.bidirected) for each in (whole, cut)]
    assert edges[0] - edges[1] == 1
    assert whole.graph.spouses("Y") and not Problem.load(name, confounders=0, seed=seed).graph.spouses("Y")


def test_the_default_network_and_factored_mdp_never_change():
    network, mdp = Problem.load("random-network"), Problem.load("random-factored-mdp")
    assert (len(network.graph.nodes), len(network.arms), mdp.observations.count) == (9, 51, 128)
    assert [network.optimum.interventional, mdp.optimum.counterfactual] == pytest.approx([0.5664383, 4.8252063])


def test_any_network_becomes_a_bandit(tmp_path):
    parents = {"A": "", "B": "A", "C": "A", "D": "B, C", "E": "D"}
    blocks = [f"variable {name} {{ type discrete [ 2 ] {{ off, on }}; }}" for name in parents]
    blocks += [f"probability ( {name} | {causes} ) {{ default 0.3, 0.7; }}" for name, causes in parents.items()]
    (tmp_path / "net.bif").write_text("\n".join(blocks))

    def load(**parameters):
        return Problem.load("random-network", file=str(tmp_path / "net.bif"), **parameters)

    chosen = load(levers=2, confounders=1, reward="D == 'on'")
    assert (chosen.roles.intervene, chosen.graph.spouses("B")) == (("B", "C"), ("C",))
    rewards = {load(levers=4, seed=seed).scm.equations["reward"] for seed in range(6)}
    assert rewards == {"E == 'on'", "E == 'off'"}
    for bad, said in ({}, "5 levers"), ({"reward": "B == 'on'"}, "1 causes"), ({"reward": "F == 'on'"}, "reads 'F'"):
        with pytest.raises(WouldaError, match=said):
            load(**bad)


@pytest.mark.parametrize("name", ["alarm", "hepar2"])
def test_auto_plays_a_public_network(name, public_data):
    problem = Problem.load("random-network", file=str(public_data / "networks" / f"{name}.bif"), levers=8)
    results = run(problem, ["auto", "random"], runs=2, steps=300)
    assert results.mean("auto") < results.mean("random")
