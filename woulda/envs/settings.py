"""From a decision's roles to its arms, and to its targets' equations under them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.envs.alternatives import ReadAlternative, switched
from woulda.envs.arms import Arms, labels_of
from woulda.envs.roles import Roles
from woulda.errors import WouldaError
from woulda.scm_core.language.expression import Expr, constant, lookup, variable
from woulda.scm_core.system import PROBE_ROWS, System

Alternatives = Mapping[str, Sequence[ReadAlternative]]


def arms_of(
    targets: tuple[str, ...],
    roles: Roles,
    alternatives: Alternatives,
    values: Mapping[str, Array],
    probe: Mapping[str, Array],
) -> Arms:
    """The arms of the decision that sets these targets. `values` has those of the model's finite variables."""
    optional = bool(roles.intervene)
    for name in targets:
        if probe[name].ndim > 1:
            raise WouldaError(f"{name} is a list, but an agent sets single values. Give each item its own variable.")
        if name not in roles.bounds and name not in values and name not in alternatives:
            raise WouldaError(
                f"the values that an agent may give {name} are unknown. List them under [values], or give it "
                f"bounds = {{ {name} = [low, high] }}."
            )
    written = {name: tuple(each.written for each in listed) for name, listed in alternatives.items()}
    bounds = {name: roles.bounds[name] for name in targets if name in roles.bounds}
    finite = {n: labels_of(written[n]) if n in written else values[n] for n in targets if n not in bounds}
    if not optional and finite and len(finite[targets[0]]) < 2:
        raise WouldaError(f"{targets[0]} has only one value. List all that an agent may choose under [values].")
    is_capped = (roles.max_targets or len(targets)) < len(targets)
    is_many = math.prod(len(listed) + 1 for listed in finite.values()) > MAX_OBJECTS
    if bounds or (written and is_many and not is_capped):
        arms = replace(Arms.vectors(targets, finite, bounds, optional), most=roles.max_targets if is_capped else None)
    else:
        arms = Arms.finite(finite, optional, roles.max_targets)
    return replace(arms, alternatives=written)


def settings(
    arms: Arms, alternatives: Alternatives, natural: System, arm: Expr, probe: Mapping[str, Array]
) -> tuple[dict[str, Expr], dict[str, Array]]:
    """Each target's equation under the action `arm`, and the values of those that list them.

    Where it has mechanisms or arms have no numbers, a finite target V reads `V@choice`: 0, or its alternative's number.
    """
    equations = {}
    declared = {}
    for place, name in enumerate(arms.targets):
        own = natural.equations[name]
        choice = variable(f"{name}@choice")
        entry = Expr("index", (arm, constant(place)))
        values = arms.values.get(name)
        mechanisms = alternatives.get(name, ())
        is_switched = any(each.written.is_mechanism for each in mechanisms)
        if values is not None and (listed := natural.declared.get(name) if mechanisms else values) is not None:
            declared[name] = listed
        if values is None:
            is_set = Expr(">", (entry, constant(0)))
            value = Expr("index", (arm, constant(arms.column(name))))
        elif len(arms) and not is_switched:
            is_set = lookup(arms.table[:, place] >= 0, arm)
            value = lookup(values[arms.table[:, place]], arm)
        else:
            rounded = Expr("min", (Expr("//", (Expr("+", (entry, constant(0.5))), constant(1))), constant(len(values))))
            equations[choice.value] = lookup(arms.table[:, place] + 1, arm) if len(arms) else rounded
            declared[choice.value] = np.arange(len(values) + 1)
            is_set = Expr(">", (choice, constant(0)))
            value = lookup(np.concatenate([values[:1], values]), choice)
        if is_switched:
            found = switched(name, [own, *(each.equation for each in mechanisms)], choice, probe)
            equations |= found
            declared |= dict.fromkeys(found, declared[name]) if name in declared else {}
        elif arms.optional:
            own = Expr("listed", (own,), natural.declared[name]) if name in natural.declared else own
            equations[name] = Expr("if", (is_set, value, own))
        else:
            equations[name] = value
    return equations, declared


def example_actions(arms: Arms) -> Array:
    """A few actions, for a probe."""
    if arms.bounds is None:
        return np.arange(PROBE_ROWS) % len(arms)
    return arms.capped(np.linspace(arms.bounds[0], arms.bounds[1], PROBE_ROWS + 2)[1:-1])
