"""Several decisions: solving them beside pyAgrum's influence diagrams, and stepping them beside an MDP."""

from dataclasses import dataclass, field

import gymnasium
import numpy as np
from harness import Growth, Job
from work import batched, single

import woulda

LONG = (
    "Every table is tiny, so the time is Python's: parsing and tabulating the model alone takes most of the peer's "
    "time. woulda also gives the observational and counterfactual values, and tables of regret."
)


@dataclass
class Diagram:
    """An influence diagram as plain tables. Each is `(parents, array)`, with its axes in that order."""

    sizes: dict = field(default_factory=dict)
    chances: dict = field(default_factory=dict)
    decisions: dict = field(default_factory=dict)
    utilities: list = field(default_factory=list)

    def chance(self, name, parents, table):
        self.sizes[name] = np.shape(table)[-1]
        self.chances[name] = parents, np.array(table, float)

    def decision(self, name, size, sees):
        self.sizes[name] = size
        self.decisions[name] = list(sees)


def pig_farm(months, recall):
    farm = Diagram()
    farm.chance("ill0", [], [0.9, 0.1])
    earlier = []
    for month in range(months - 1):
        ill, test, treat = f"ill{month}", f"test{month}", f"treat{month}"
        farm.chance(test, [ill], [[0.9, 0.1], [0.2, 0.8]])
        farm.decision(treat, 2, [*earlier, test])
        farm.chance(f"ill{month + 1}", [ill, treat], [[[0.8, 0.2], [0.9, 0.1]], [[0.1, 0.9], [0.5, 0.5]]])
        farm.utilities.append(([treat], np.array([0.0, -100.0])))
        earlier += [test, treat] if recall else []
    farm.utilities.append(([f"ill{months - 1}"], np.array([1000.0, 300.0])))
    return farm


def random_chain(seed, stages, states, signals, actions):
    """A state that moves with each decision. With `signals` it is hidden, and all signals are remembered."""
    rng = np.random.default_rng(seed)
    chain = Diagram()
    chain.chance("state0", [], rng.dirichlet(np.ones(states)))
    earlier = []
    for k in range(stages):
        state, action = f"state{k}", f"action{k}"
        if signals:
            chain.chance(f"signal{k}", [state], rng.dirichlet(np.ones(signals), states))
            earlier.append(f"signal{k}")
        chain.decision(action, actions, earlier or [state])
        earlier += [action] if signals else []
        chain.chance(f"state{k + 1}", [state, action], rng.dirichlet(np.ones(states), (states, actions)))
        chain.utilities.append(([state, action], rng.random((states, actions))))
    return chain


def as_problem(diagram):
    def looked_up(name, parents):
        return name + "".join(f"[{parent}]" for parent in parents)

    constants = {f"p_{name}": table for name, (_, table) in diagram.chances.items()}
    constants |= {f"u{k}": table for k, (_, table) in enumerate(diagram.utilities)}
    equations = dict.fromkeys(diagram.sizes, "0")
    for name, (parents, _) in diagram.chances.items():
        equations[name] = f"categorical({looked_up(f'p_{name}', parents)})"
    reward = " + ".join(looked_up(f"u{k}", parents) for k, (parents, _) in enumerate(diagram.utilities))
    values = {name: list(range(diagram.sizes[name])) for name in diagram.decisions}
    scm = woulda.SCM(constants=constants, equations=equations | {"reward": reward}, values=values)
    return woulda.Problem(scm, decisions=diagram.decisions, reward="reward")


def ours(diagram):
    return as_problem(diagram).optimum.interventional


def pyagrum(diagram):
    import pyagrum as gum

    built = gum.InfluenceDiagram()
    for name, size in diagram.sizes.items():
        add = built.addDecisionNode if name in diagram.decisions else built.addChanceNode
        add(gum.RangeVariable(name, "", 0, size - 1))
    utilities = {f"u{k}": utility for k, utility in enumerate(diagram.utilities)}
    for name in utilities:
        built.addUtilityNode(gum.RangeVariable(name, "", 0, 0))
    for name, sees in diagram.decisions.items():
        for parent in sees:
            built.addArc(parent, name)
    for name, (parents, table) in (diagram.chances | utilities).items():
        for parent in reversed(parents):  # Its first variable runs fastest.
            built.addArc(parent, name)
        (built.utility if name in utilities else built.cpt)(name).fillWith(table.ravel().tolist())
    inference = gum.ShaferShenoyLIMIDInference(built)
    inference.makeInference()
    return inference.MEU()["mean"]


def solving(name, diagram, why="", is_soluble=True):
    """From the tables to the optimum, with the model built each time. pyAgrum's is exact only if it is soluble."""
    best = ours(diagram)

    def peer():
        found = pyagrum(diagram)
        assert np.isclose(found, best) if is_soluble else found <= best + 1e-9

    return Job(f"optimum of {name}", lambda: ours(diagram), {"pyAgrum": peer}, once=True, why=why)


def as_mdp(diagram, stages):
    """A chain with a state in view, as a sequential model whose tables are looked up by the step."""
    constants = {
        "first": diagram.chances["state0"][1],
        "moves": np.array([diagram.chances[f"state{k + 1}"][1] for k in range(stages)]),
        "pay": np.array([table for _, table in diagram.utilities]),
    }
    scm = woulda.SCM(
        constants=constants,
        values={"action": list(range(diagram.sizes["action0"]))},
        initial={"state": "categorical(first)"},
        equations={
            "action": "0",
            "state": "categorical(moves[t][prev(state)][action])",
            "reward": "pay[t][prev(state)][action]",
        },
    )
    return woulda.Problem(scm, action="action", observe=["prev(state)"], reward="reward", horizon=stages)


def jobs(seed):
    yield solving("the pig farm, 4 months", pig_farm(4, recall=False))
    yield solving("the pig farm, 100 months", pig_farm(100, recall=False), LONG, is_soluble=False)
    for months in (9, 10, 11):
        yield solving(f"the pig farm with recall, {months} months", pig_farm(months, recall=True))
    yield solving("5 decisions with recall, 8 hidden states", random_chain(seed, 5, 8, 4, 3))
    yield solving("3 decisions with recall, 30 hidden states", random_chain(seed, 3, 30, 10, 4))
    yield solving("10 decisions, 100 states in view", random_chain(seed, 10, 100, 0, 10))
    yield solving("100 decisions, 10 states in view", random_chain(seed, 100, 10, 0, 4), LONG)
    yield Growth(
        "optimum of the pig farm, 6 and 60 months",
        lambda times: lambda: ours(pig_farm(6 * times, recall=False)),
        why="Each decision's test of what is requisite walks the whole graph.",
    )

    rng = np.random.default_rng(seed)
    for stages in (3, 20):
        chain = random_chain(seed, stages, 10, 0, 4)
        both = as_problem(chain), as_mdp(chain, stages)
        actions = rng.integers(4, size=20_000).tolist()
        decisions, mdp = (single(gymnasium.make("woulda/Model-v0", path=each), actions) for each in both)
        yield Job(f"gymnasium.make, {stages} decisions, 20,000 steps", decisions, {"the same as an MDP": mdp}, 1)
        rows = rng.integers(4, size=(3000, 1000))
        decisions, mdp = (batched(gymnasium.make_vec("woulda/Model-v0", 1000, path=each), rows) for each in both)
        yield Job(f"make_vec, {stages} decisions, 1,000 x 3,000 steps", decisions, {"the same as an MDP": mdp}, 1)
