"""Exact means of continuous rewards: noise that only adds to a reward is replaced by its mean."""

from woulda.envs.played import PlayedModel
from woulda.scm_core.finite.network import MEAN, Network
from woulda.scm_core.language.expression import Expr, constant, variable
from woulda.scm_core.system import System


def mean_network(played: PlayedModel, reward: str) -> tuple[Network, str]:
    """A network, and the name of a variable that has the reward's mean given any of the variables with tables.

    The network covers that variable if the reward is linear in all that is continuous.
    """
    network = played.network
    if network.covers([reward]):
        return network, reward
    system = mean_system(played.system, reward, set(network.values))
    inputs = {name: node.values for name, node in network.nodes.items() if node.kind == "input"}
    return Network(system, inputs, system.probe(played.probe, lenient=True)), reward + MEAN


def mean_system(system: System, reward: str, known: set[str]) -> System:
    """`system`, plus `REWARD@mean`: the reward with its linear noise averaged out, given the `known` variables."""
    unknown = [name for name in system.ancestors([reward]) if name not in known or name == reward]
    averaged = set(unknown) - known

    def is_known(expr: Expr) -> bool:
        return not any(part.op in ("normal", "uniform") for part in expr.walk()) and averaged.isdisjoint(expr.names)

    def mean(expr: Expr) -> Expr:
        args = expr.args
        if expr.op == "name":
            return variable(expr.value + MEAN) if expr.value in averaged else expr
        if expr.op in ("normal", "uniform") and expr.value.shape:
            return expr
        if expr.op == "normal":
            return mean(args[0])
        if expr.op == "uniform":
            return Expr("/", (Expr("+", (mean(args[0]), mean(args[1]))), constant(2)))
        if expr.op in ("+", "neg", "list") or (expr.op == "*" and sum(not is_known(arg) for arg in args) <= 1):
            return expr.over(*map(mean, args))
        if expr.op in ("/", "index") and all(map(is_known, args[1:])):
            return expr.over(mean(args[0]), *args[1:])
        if expr.op == "if" and is_known(args[0]):
            return expr.over(args[0], mean(args[1]), mean(args[2]))
        return expr

    means = {name + MEAN: mean(system.equations[name]) for name in unknown}
    return System(system.equations | means, system.declared)
