"""Exact means of rewards: noise that only adds to a reward is replaced by its mean."""

from woulda.envs.intervened import IntervenedModel
from woulda.envs.truth.thresholds import thresholds_as_coins
from woulda.scm_core.finite.network import MEAN, Network
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr, constant, variable
from woulda.scm_core.system import System


def mean_network(model: IntervenedModel) -> tuple[Network, str]:
    """A network, and the name of a variable that has the reward's mean given any of the variables with tables.

    The network covers that variable if all continuous noise adds to the reward, or is only compared with a threshold.
    """
    roles = model.roles
    network, reward = model.network, roles.reward
    if network.covers([reward]):
        return network, reward
    named = {reward, *roles.observe, *model.feedback, *filter(None, [model.intent, roles.terminal])}
    system = mean_system(thresholds_as_coins(model.system, named, model.probe), reward, set(network.values))
    inputs = {name: node.values for name, node in network.nodes.items() if node.kind == "input"}
    return Network(system, inputs, system.probe(model.probe, lenient=True)), reward + MEAN


def mean_system(system: System, reward: str, known: set[str]) -> System:
    """`system`, plus `REWARD@mean`: the reward with its linear noise averaged out, given the `known` variables."""
    unknown = [name for name in system.ancestors([reward]) if name not in known or name == reward]
    averaged = set(unknown) - known
    means: dict[str, Expr] = {}  # of the variables in which some noise can be averaged out

    def is_known(expr: Expr) -> bool:
        return not any(part.op in ("normal", "uniform") for part in expr.walk()) and averaged.isdisjoint(expr.names)

    def mean(expr: Expr) -> Expr:
        args = expr.args
        if expr.op == "name":
            return variable(expr.value + MEAN) if expr.value in averaged and expr.value + MEAN in means else expr
        if expr.op in DISTRIBUTIONS and expr.value.shape:
            return expr
        if expr.op in ("normal", "bernoulli"):
            return mean(args[0])
        if expr.op == "uniform":
            return Expr("/", (Expr("+", (mean(args[0]), mean(args[1]))), constant(2)))
        if expr.op in ("+", "neg", "list") or (expr.op == "*" and sum(not is_known(arg) for arg in args) <= 1):
            return _over(expr, *map(mean, args))
        if expr.op in ("/", "index") and all(map(is_known, args[1:])):
            return _over(expr, mean(args[0]), *args[1:])
        if expr.op == "if" and is_known(args[0]):
            return _over(expr, args[0], mean(args[1]), mean(args[2]))
        return expr

    for name in unknown:
        found = mean(system.equations[name])
        if found is not system.equations[name] or name == reward:
            means[name + MEAN] = found
    return System(system.equations | means, system.declared)


def _over(expr: Expr, *args: Expr) -> Expr:
    return expr if args == expr.args else expr.over(*args)
