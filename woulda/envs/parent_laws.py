"""P(the reward's parents | arm): what some causal bandit agents are told, and nothing about the reward itself."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.caching import cached_in_owner
from woulda.envs.interface import BaseProblem
from woulda.envs.intervened import ARM
from woulda.envs.problem import Problem, require_model
from woulda.envs.roles import BLANK_GRAPH
from woulda.errors import WouldaError, listing
from woulda.scm_core.finite.elimination import joint
from woulda.scm_core.finite.network import Network

ONE_TABLE_VALUES = 4096  # of all the parents together, for their law to be one table
_GROUP_VALUES = 32  # of a group of parents, where it is not: few groups to multiply, and tables that stay in cache
_CELL_NUMBERS = 6  # for each probability: the law, its part for some arms, and what an agent works out from that


@dataclass(frozen=True, eq=False)
class ParentLaws:
    """The law of the reward's parents under each arm, as a mixture in which `groups` of them are independent.

    P(parents | arm) is the sum over components of `weights[component, arm]` times the product over groups of
    `factors[component, group, value, arm]`. A group's value is the mixed-radix index of its members, the first most
    significant. Few parents are one group in one component, so their law is one table.

    Attributes:
        groups: The members of each group, with their values.
        weights: The probability of each `[component, arm]`.
        factors: The probability of each `[component, group, value, arm]`.

    >>> laws = parent_laws(Problem.load("benign"))
    >>> list(laws.groups[0]), laws.factors[0, 0, :, 0].tolist()
    (['Z'], [0.9995, 0.0005])
    """

    groups: tuple[Mapping[str, Array], ...]
    weights: Array
    factors: Array


def parent_laws(problem: BaseProblem, menu: Array | None = None) -> ParentLaws:
    """The laws of the parents in the briefed graph, for the arms on the `menu`, or for all."""
    graph = problem.graph
    if problem.has_blank_graph:
        raise WouldaError(f"It needs {BLANK_GRAPH}.")
    if graph is None:
        raise WouldaError(
            "It needs a graph that names the reward's parents, but it is unknown. Give one, or use 'auto'."
        )
    if problem.sequential or not len(problem.arms) or problem.reward not in graph.nodes:
        raise WouldaError("It needs a bandit with finite arms and a reward that is in the graph. Use another agent.")
    if problem.masked:
        raise WouldaError("It needs every arm to be allowed everywhere, for each to have one law. Use 'thompson'.")
    problem = require_model(problem, "to give the law of the reward's parents")
    return _laws(problem, None if menu is None else tuple(menu))


@cached_in_owner
def _laws(problem: Problem, menu: tuple[int, ...] | None) -> ParentLaws:
    if menu is None:
        return _mixture(problem.intervened.network, _parents(problem))
    whole = _laws(problem, None)
    weights = np.ascontiguousarray(whole.weights[..., list(menu)])
    factors = np.ascontiguousarray(whole.factors[..., list(menu)])
    return replace(whole, weights=weights, factors=factors)


def _parents(problem: Problem) -> tuple[str, ...]:
    reward = problem.reward
    network = problem.intervened.network
    assert problem.graph is not None
    parents = problem.graph.parents(reward)
    if not network.covers(parents):
        raise WouldaError(f"It needs the parents of {reward}, and all their causes, to be finite. Use 'thompson'.")
    if reward in problem.arms.targets:
        raise WouldaError(f"It needs arms that leave the equation of {reward} alone. Use 'thompson'.")
    unseen = [name for name in parents if name not in problem.feedback]
    if unseen:
        raise WouldaError(f"It needs to see the parents of {reward}. List {listing(unseen)} under feedback.")
    if reward in problem.intervened.system.ancestors(parents):
        raise WouldaError(f"The briefed graph gives {reward} a parent that {reward} really causes. Correct the graph.")
    return parents


def _mixture(network: Network, parents: tuple[str, ...]) -> ParentLaws:
    """Condition on the causes that groups share. A parent that is itself such a cause is fixed by the component."""
    is_one_table = math.prod(network.sizes(parents)) <= ONE_TABLE_VALUES
    groups = [list(parents)] if is_one_table else _pack(network, parents)
    shared = _shared_causes(network, groups)
    fixed = [[name] for name in parents if name in shared]
    groups = [[name for name in group if name not in shared] for group in groups]
    sizes = network.sizes(shared)
    (arms,) = network.sizes([ARM])
    width = max(math.prod(network.sizes(group)) for group in groups + fixed)
    most = MAX_TABLE_NUMBERS // _CELL_NUMBERS
    if math.prod(sizes) * len(groups + fixed) * width * arms > most:
        raise WouldaError(f"The law of the reward's parents needs over {most:,} numbers. Use 'thompson'.")

    factors = np.zeros((math.prod(sizes), len(groups + fixed), width, arms))
    for place, group in enumerate(groups):
        table = joint(network, [*shared, *group, ARM]).reshape(len(factors), -1, arms)
        total = table.sum(axis=1, keepdims=True)
        factors[:, place, : table.shape[1]] = table / np.where(total > 0, total, 1)
    for place, (name,) in enumerate(fixed, len(groups)):
        factors[np.arange(len(factors)), place, np.indices(sizes)[shared.index(name)].ravel()] = 1
    weights = joint(network, [*shared, ARM]).reshape(-1, arms)
    listed = tuple({name: network.values[name] for name in group} for group in groups + fixed)
    return ParentLaws(listed, np.ascontiguousarray(weights / weights.sum(axis=0)), factors)


def _pack(network: Network, parents: tuple[str, ...]) -> list[list[str]]:
    groups = [[parents[0]]]
    for name in parents[1:]:
        if math.prod(network.sizes([*groups[-1], name])) > _GROUP_VALUES:
            groups.append([])
        groups[-1].append(name)
    return groups


def _shared_causes(network: Network, groups: list[list[str]]) -> list[str]:
    """The last of the nodes that several groups descend from. Given them and the arm, the groups are independent."""
    reached = Counter(name for group in groups for name in network.ancestors(group))
    read = {parent for name, count in reached.items() if count == 1 for parent in network.nodes[name].parents}
    members = {name for group in groups for name in group}
    return [name for name, count in reached.items() if count > 1 and name != ARM and name in read | members]
