"""What a curriculum may edit in a problem's model, read from the graph of a whole episode."""

from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.roles import Roles
from woulda.errors import WouldaError
from woulda.scm_core.graphs import requisite
from woulda.scm_core.graphs.admg import ADMG
from woulda.scm_core.language.expression import current
from woulda.scm_core.model import SCM

_ALIVE, _INTENT = "@alive", "@intent"  # nodes that no variable is named after
_NUMBERS_A_VISIT = 5  # what a walk's step to one node counts as


def editable(scm: SCM, roles: Roles, intent: bool) -> tuple[str, ...]:
    """The variables that are editable at every step, and as `initial V` the starting values that are."""
    if roles.intervene or roles.allowed or roles.drift:
        raise WouldaError(
            "Editable sets are worked out for problems without intervene, allowed or drift. State the decisions "
            "yourself, in graph.editable(decisions, reward)."
        )
    equations, start = scm.system.equations, scm.start.equations
    steps = (roles.horizon or roles.time_limit or 0) if scm.sequential or roles.terminal else 1
    # A shortest open path spans at most the square of the ways to cross from one step to the next.
    longest = (2 * (len(scm.carried) + bool(roles.terminal)) + 2) ** 2
    steps = min(steps or longest, longest)
    if steps * steps * len(equations) * _NUMBERS_A_VISIT > MAX_TABLE_NUMBERS:
        raise WouldaError(f"{steps:,} steps of this model are too many to search for edits. Give it a shorter horizon.")

    def at(name: str, t: int) -> str:
        if name != current(name):
            return at(current(name), t - 1)
        return f"initial {name}" if t < 0 else f"{name}@{t}"

    def known(names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name != "t" or "t" in equations]

    edges = [(at(parent, -1), at(name, -1)) for name, expr in start.items() for parent in expr.names]
    accepted = [at("require", -1)] if "require" in start else []  # Every episode is conditioned on it.
    views = {}
    for t in range(steps):
        edges += [(at(parent, t), at(name, t)) for name, expr in equations.items() for parent in known(expr.names)]
        edges.append((at(_ALIVE, t), at(roles.reward, t)))
        if t and roles.terminal:
            edges += [(at(name, t - 1), at(_ALIVE, t)) for name in (_ALIVE, roles.terminal)]
        for (action,), sees in roles.in_turn:
            hunch = [_INTENT + action] if intent else []
            edges += [(at(parent, t), at(name, t)) for name in hunch for parent in known(equations[action].names)]
            views[at(action, t)] = (*(at(name, t) for name in [*known(sees), *hunch, _ALIVE]), *accepted)
    nodes = {name: [at(name, t) for t in range(steps)] for name in equations}
    nodes |= {at(name, -1): [at(name, -1)] for name in start}
    graph = ADMG([node for each in [*nodes.values(), *views.values()] for node in each], edges)
    found = requisite.editable(graph, views, frozenset(nodes[roles.reward]), views)
    written = {*scm.noise, *scm.equations, *(at(name, -1) for name in scm.initial)}
    return tuple(name for name, each in nodes.items() if name in written and found.issuperset(each))
