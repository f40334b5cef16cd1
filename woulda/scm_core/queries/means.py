"""Answers for models that draw from the families of laws: by their means in closed form, and by tables of counts."""

import contextlib
from dataclasses import replace

from woulda.errors import WouldaError
from woulda.scm_core.finite.means import mean_system
from woulda.scm_core.finite.network import MEAN
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, variable
from woulda.scm_core.language.families import COUNTS
from woulda.scm_core.queries import exact, gaussian, importance
from woulda.scm_core.queries.answer import Answer
from woulda.scm_core.queries.moments import moments
from woulda.scm_core.queries.twin import TwinNetwork
from woulda.scm_core.system import System

_TARGETS = "@targets"
_LEAST_LISTED = 1e-16  # A distribution that has no end lists no less likely outcome.


def answer(twin: TwinNetwork, samples: int, seed: int) -> Answer:
    """Exact where it can be. Otherwise, only the noise that has no such mean is sampled."""
    if twin.system.families:
        if twin.kind == "E" and moments(twin) > 1 and (averaged := _averaged(twin)):
            twin = averaged
            if found := exact.eliminate(twin) or gaussian.closed_form(twin):
                return replace(found, method=f"means in closed form and {found.method}")
        if found := _counted(twin):
            return found
    return importance.estimate(twin, samples, seed)


def _averaged(twin: TwinNetwork) -> TwinNetwork | None:
    """The query about its targets' means, over the noise that the evidence says nothing of."""
    system = twin.system
    behind: dict[str, frozenset[str]] = {}  # each variable's draws, and those of its ancestors
    for name, expr in system.equations.items():
        inherited = frozenset[str]().union(*(behind[parent] for parent in expr.names))
        if inherited & expr.sites:  # It is set by a copy of itself, so its own draw is not fresh.
            return None
        behind[name] = inherited | expr.sites
    known = {*twin.observed, *(name for name in twin.network.tabulated() if name in system.equations)}
    while True:
        known = set(system.ancestors(known))
        sites = frozenset[str]().union(*(behind[name] for name in known))
        sharing = {name for name, expr in system.equations.items() if expr.sites & sites} - known
        if not sharing:
            break
        known |= sharing
    every_target = Expr("list", tuple(map(variable, twin.targets)))
    system = mean_system(
        System({**system.equations, _TARGETS: every_target}, system.declared), _TARGETS, known, twin.probe
    )
    targets = [name + MEAN if name + MEAN in system.equations else name for name in twin.targets]
    return None if targets == twin.targets else twin.rewritten(system, targets)


def _counted(twin: TwinNetwork) -> Answer | None:
    """By elimination, with a table for each count, if no draw is continuous."""
    laws = {part.op for expr in twin.system.equations.values() for part in expr.walk() if part.op in DISTRIBUTIONS}
    if not laws.issubset([*DISCRETE, *COUNTS]):
        return None
    found = None
    with contextlib.suppress(WouldaError):  # Sampling reports a fault, unless it lies too far out to be met.
        found = exact.eliminate(twin.rewritten(twin.system, twin.targets, all_counts=True))
    if found and isinstance(found.value, dict) and any(domain is None for domain in twin.domains):
        return replace(found, value={outcome: p for outcome, p in found.value.items() if p >= _LEAST_LISTED})
    return found
