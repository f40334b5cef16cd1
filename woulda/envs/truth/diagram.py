"""A problem with several decisions as an influence diagram: tables of chance, and utilities that add up."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import IntervenedModel, Stage
from woulda.envs.observations import Observations
from woulda.envs.truth.means import thresholds_as_bernoullis
from woulda.envs.truth.tables import NoTablesError
from woulda.scm_core.finite.elimination import Factor, LazyFactor, align, contract, factor_of, require_room
from woulda.scm_core.finite.means import mean_system
from woulda.scm_core.finite.network import MEAN, Network, Node
from woulda.scm_core.graphs.admg import ADMG
from woulda.scm_core.graphs.requisite import Views
from woulda.scm_core.language.expression import Expr, constant, variable, written_out
from woulda.scm_core.system import System, fault_in
from woulda.scm_core.walks import reach

Rules: TypeAlias = Mapping[str, Factor]
"""For some decisions, the probability of each value given what is seen. The decision is its rule's last axis."""

_TINY = 2.0**-450
_NEVER = 1e-18  # the probability of a count too far out to be drawn
_COPIES = 8  # of a sum's result: its two parts, and the rules and values that are made from it
_REST = "@rest"  # the terms of the reward that have no tables


class Payoffs(NamedTuple):
    """The `probability` of each combination of some variables, and its `payoff`: that times the mean utility there."""

    probability: Array
    payoff: Array

    @property
    def mean(self) -> Array:
        """The mean utility, or 0 in a combination that cannot occur."""
        return np.asarray(self.payoff / np.where(self.probability > 0, self.probability, 1))


def add_up(
    chances: Iterable[LazyFactor], utilities: Iterable[Factor], keep: Sequence[str], sizes: Mapping[str, int]
) -> Payoffs:
    """Sum out all but `keep`, with one elimination for any number of utilities.

    A utility u enters as the factor 1 + iεu. Since ε is tiny, a product of those is 1 + iε times the sum of theirs.
    """
    shape = [sizes[name] for name in keep]
    require_room(math.prod(shape) * _COPIES)
    factors = [*chances, *((scope, np.asarray(1 + 1j * _TINY * table)) for scope, table in utilities)]
    total = contract(factors, keep, sizes)
    return Payoffs(np.broadcast_to(total.real, shape), np.broadcast_to(total.imag / _TINY, shape))


class InfluenceDiagram:
    """The influence diagram of a model (Howard and Matheson, 1984). Whatever has no table is refused when it is needed.

    Attributes:
        stages: Each decision's, by its variable.
        intents: The variable that is each one's natural action.
        graph: That of the variables and the utilities, in which decisions have no causes.
        utilities: The tables that add up to the reward's mean, by name.
        terms: Just their names.
        reward: Just the tables.
        allowed: Whether each decision may take each value, given the variables that its condition reads.
        uniform: The rules that take every allowed value alike.
        values: Those of each node.
        sizes: How many they are.
    """

    def __init__(
        self, model: IntervenedModel, graph: ADMG, nodes: Mapping[str, Node], weights: Mapping[str, float]
    ) -> None:
        self._name = model.name
        self._nodes = nodes
        self.stages = {stage.arms.targets[0]: stage for stage in model.stages}
        self.intents = intents_of(model)
        self.graph = graph
        self.utilities = {name: _utility(self._node(name), weight) for name, weight in weights.items()}
        self.terms = frozenset(self.utilities)
        self.reward = list(self.utilities.values())
        self.allowed = {name: allowed_in(stage) for name, stage in self.stages.items()}
        self.uniform = {name: as_uniform(allowed) for name, allowed in self.allowed.items()}
        self.values = {name: node.values for name, node in nodes.items()}
        self.sizes = {name: len(values) for name, values in self.values.items()}

    def shape(self, names: Iterable[str]) -> tuple[int, ...]:
        """That of a table over some variables."""
        return tuple(len(self._node(name).values) for name in names)

    def cells(self, names: Iterable[str]) -> float:
        """The size of a table over some variables, which is infinite if one of them is."""
        return math.prod(self.sizes.get(name, math.inf) for name in names)

    def mask(self, decision: str, axes: Sequence[str]) -> Array:
        """Which of a decision's values are allowed, as `[*axes, value]`."""
        scope = (*axes, decision)
        return np.broadcast_to(align(self.allowed[decision], scope), self.shape(scope))

    def rule(self, decision: str, axes: Sequence[str], chosen: Array) -> Factor:
        """The rule that takes the values at the `chosen` positions, or else the first that is allowed."""
        scope = (*axes, decision)
        allowed = align(self.allowed[decision], scope)
        values = np.arange(self.sizes[decision])
        taken = (chosen[..., None] == values) & allowed
        if not allowed.all():
            taken |= ~taken.any(axis=-1, keepdims=True) & (allowed.argmax(axis=-1)[..., None] == values)
        return scope, taken.astype(float)

    def chances(self, rules: Rules, names: Iterable[str]) -> dict[str, LazyFactor]:
        """The tables of some nodes and of all their causes. A decision that has no rule is uniform."""
        found: dict[str, LazyFactor] = {}
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in found:
                found[name] = rules.get(name) or self.uniform.get(name) or self._chance(name)
                waiting += found[name][0]
        return found

    def sums(self, rules: Rules, keep: Sequence[str], utilities: Sequence[Factor] = (), **sizes: int) -> Payoffs:
        """Sum out all but `keep`, under some rules. `sizes` has those of any axes that the rules add."""
        added = {name: ((name,), np.ones(size)) for name, size in sizes.items()}
        chances = self.chances({**rules, **added}, [*keep, *(name for scope, _ in utilities for name in scope)])
        return add_up(chances.values(), utilities, keep, self.sizes | sizes)

    def possible(self, rules: Rules, names: Sequence[str]) -> tuple[Array, dict[str, Array]]:
        """Which combinations of some variables can occur under some rules, and each variable's position in those."""
        possible = np.asarray(self.sums(rules, names).probability > 0)
        return possible, dict(zip(names, np.nonzero(possible), strict=True)) if names else {}

    def value(self, rules: Rules) -> float:
        """The mean reward under some rules."""
        return float(self.sums(rules, (), self.reward).payoff)

    def action_values(self, decision: str, given: Sequence[str], rules: Rules, utilities: Sequence[Factor]) -> Array:
        """The mean of some utilities, as `[*given, value]`, when the other decisions follow `rules`.

        Tables that `given` cuts off from those utilities are left out, since they would cancel.
        """
        keep = (*given, decision)
        read = [name for scope, _ in utilities for name in scope]
        chances = self.chances({**rules, decision: ((), np.ones(()))}, [*keep, *read])
        holders = defaultdict(list)
        for name, (scope, _) in chances.items():
            for each in set(scope).difference(keep):
                holders[each].append(name)
        linked = reach(read, lambda name: [each for holder in holders[name] for each in chances[holder][0]])
        used = {holder for name in linked for holder in holders[name]}
        return add_up([chances[name] for name in chances if name in used], utilities, keep, self.sizes).mean

    def at_stake(self, graph: ADMG, decision: str) -> list[Factor]:
        """The utilities that a decision can affect, in the graph of a policy."""
        effects = graph.descendants(decision)
        return [table for name, table in self.utilities.items() if name in effects]

    @cached_in_owner
    def _chance(self, name: str) -> LazyFactor:
        return factor_of(name, self._node(name))

    def _node(self, name: str) -> Node:
        node = self._nodes.get(name)
        if node is None or node.kind == "opaque":
            owner = name.split("#")[0]
            causes = self.graph.in_order(self.graph.ancestors(owner))
            cause = next((each for each in causes if each not in self._nodes), owner).split("@")[0]
            raise NoTablesError(
                f"{self._name!r} has no exact tables. {cause} holds continuous noise, an array, or too many values."
            )
        return node


@cached_in_owner
def diagram_of(model: IntervenedModel) -> InfluenceDiagram:
    """The model's diagram, made once."""
    for stage in model.stages:
        if not len(stage.arms):
            raise NoTablesError(
                f"{model.name!r} has no exact tables. The decision {stage.arms.targets[0]} is continuous."
            )
    system, weights, nodes = _tabulated(model)
    diagram = InfluenceDiagram(model, causal_graph(system, model.arms.targets), nodes, weights)
    for name, node in nodes.items():
        if node.faults and node is not model.network.nodes.get(name):  # The model has checked its own tables.
            with contextlib.suppress(NoTablesError):
                reached = node.table[(node.table < 0) & (diagram.sums({}, node.parents).probability > _NEVER)]
                if reached.size:
                    raise fault_in(name, node.faults[-1 - reached[0]])
    return diagram


def causal_graph(system: System, decisions: Sequence[str]) -> ADMG:
    """The graph of all variables, hidden ones too, in which decisions have no causes."""
    natural = {name: expr for name, expr in system.equations.items() if name not in decisions}
    return ADMG(system.equations, [(cause, name) for name, expr in natural.items() for cause in expr.names])


def intents_of(model: IntervenedModel) -> dict[str, str]:
    """The variable that is each decision's natural action."""
    return {stage.arms.targets[0]: stage.intent for stage in model.stages if stage.intent}


def views_of(model: IntervenedModel, sees_intent: bool) -> Views:
    """What each decision sees."""
    return {
        decision: (*stage.observations.shapes, *[intent] * sees_intent)
        for stage, (decision, intent) in zip(model.stages, intents_of(model).items(), strict=True)
    }


def natural_rules(model: IntervenedModel) -> dict[str, Factor]:
    """The rules that follow each intent."""
    values = model.network.values
    return {name: ((intent, name), np.eye(len(values[name]))) for name, intent in intents_of(model).items()}


def as_uniform(allowed: Factor) -> Factor:
    """The rule that takes every allowed value alike."""
    scope, table = allowed
    return scope, table / np.maximum(table.sum(axis=-1, keepdims=True), 1)


def _utility(node: Node, weight: float) -> Factor:
    """A term's table. It is 0 where the term is at fault, which cannot occur."""
    return node.parents, np.where(node.table < 0, 0, weight * node.values[np.maximum(node.table, 0)])


def allowed_in(stage: Stage) -> Factor:
    """Whether a decision may take each value, given the variables that its condition reads."""
    (decision,) = stage.arms.targets
    read = [name for name in stage.conditions.by_target.get(decision, constant(0)).names if name != decision]
    view = Observations(dict.fromkeys(read, ()), stage.observations.values)
    if not view.count:
        raise NoTablesError(f"The condition for {decision} under `allowed` reads too many values for a table.")
    require_room(view.count * len(stage.arms))
    mask = stage.conditions.mask(view, np.arange(view.count))
    return (*read, decision), mask.reshape(*(len(view.values[name]) for name in read), -1)


def _tabulated(model: IntervenedModel) -> tuple[System, dict[str, float], dict[str, Node]]:
    """The equations, with one for each term of the reward's mean; the terms' weights; and the tables of them all."""
    network = model.network
    seen = [name for stage in model.stages for name in (*stage.observations.shapes, stage.intent) if name]
    free = dict.fromkeys(model.arms.targets, constant(0))
    system = System(model.system.equations | free, model.system.declared)
    system = _needed_for(system, [model.reward, *seen, *free])
    opaque = {name.split("#")[0] for name, node in network.nodes.items() if node.kind == "opaque"}
    ready = {name: network.values[name] for name in network.values if name not in opaque or name in free}
    terms = _terms(system, model.reward)
    if not ready.keys() >= system.equations.keys():
        total = Expr("+", (constant(0), *(Expr("*", (constant(weight), term)) for weight, term in terms)))
        system = _needed_for(System(system.equations | {_REST: total}, system.declared), [_REST, *seen, *free])
        system = thresholds_as_bernoullis(system, seen, model.probe)
        system = mean_system(system, _REST, {*network.values, *system.ancestors(seen)}, model.probe)
        terms = _terms(system, _REST + MEAN)
    named = {f"{model.reward}@{number}{MEAN}": term for number, term in enumerate(terms)}
    equations = system.equations | {name: term for name, (_, term) in named.items()}
    system = _needed_for(System(equations, system.declared), [*named, *seen, *free])
    rest = System({name: expr for name, expr in system.equations.items() if name not in ready}, system.declared)
    added = Network(rest, ready, rest.probe(model.probe, lenient=True), all_counts=True).nodes
    nodes = network.nodes | {name: node for name, node in added.items() if node.kind != "input"}
    return system, {name: weight for name, (weight, _) in named.items()}, nodes


def _needed_for(system: System, names: Iterable[str]) -> System:
    return System({name: system.equations[name] for name in system.ancestors(names)}, system.declared)


def _terms(system: System, total: str) -> list[tuple[float, Expr]]:
    """Weighted expressions whose means add up to that of a variable. Payoffs are followed through other variables."""
    weights = defaultdict(float, {total: 1.0})
    terms = []
    for name, expr in reversed(system.equations.items()):
        if not weights[name]:
            continue
        addends = list(_addends(expr, weights[name]))
        if name in system.declared or (addends[0][1] is expr and expr.op != "name"):
            terms.append((weights[name], variable(name)))
            continue
        for weight, addend in addends:
            if addend.op == "name":
                weights[addend.value] += weight
            else:
                terms.append((weight, addend))
    return terms


def _addends(expr: Expr, weight: float) -> Iterator[tuple[float, Expr]]:
    expr = written_out(expr)
    numbers = [float(arg.value.item()) for arg in expr.args if expr.op in ("*", "/") and arg.op == "constant"]
    others = [arg for arg in expr.args if arg.op != "constant"]
    if expr.op in ("+", "neg"):
        for arg in expr.args:
            yield from _addends(arg, weight if expr.op == "+" else -weight)
    elif expr.op in ("bernoulli", "normal"):
        yield from _addends(expr.args[0], weight)
    elif expr.op == "*" and len(others) == 1:
        yield from _addends(others[0], weight * math.prod(numbers))
    elif expr.op == "/" and others == [expr.args[0]] and all(numbers):
        yield from _addends(others[0], weight / math.prod(numbers))
    else:
        yield weight, expr
