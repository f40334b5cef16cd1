import pytest

from woulda import Problem, WouldaError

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
