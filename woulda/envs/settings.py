"""From a decision's roles to its arms, and to its targets' equations under them."""

from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.roles import Roles
from woulda.errors import WouldaError
from woulda.scm_core.language.expression import Expr, constant, lookup
from woulda.scm_core.system import PROBE_ROWS, System


def arms_of(targets: tuple[str, ...], roles: Roles, values: Mapping[str, Array], probe: Mapping[str, Array]) -> Arms:
    """The arms of the decision that sets these targets. `values` has those of the model's finite variables."""
    optional = bool(roles.intervene)
    is_continuous = any(name in roles.bounds for name in targets)
    for name in targets:
        if probe[name].ndim > 1:
            raise WouldaError(f"{name} is a list, but an agent sets single values. Give each item its own variable.")
        if name not in roles.bounds and (is_continuous or name not in values):
            raise WouldaError(
                f"the values that an agent may give {name} are unknown. List every target's under [values], or give "
                f"every target bounds = {{ {name} = [low, high] }}."
            )
    if is_continuous:
        return Arms.continuous({name: roles.bounds[name] for name in targets}, optional)
    if not optional and len(values[targets[0]]) < 2:
        raise WouldaError(f"{targets[0]} has only one value. List all that an agent may choose under [values].")
    return Arms.finite({name: values[name] for name in targets}, optional, roles.max_targets)


def settings(arms: Arms, natural: System, arm: Expr) -> dict[str, Expr]:
    """Each target's equation under the action `arm`."""
    first_amount = len(arms.targets) if arms.optional else 0  # in a continuous action, after any switches
    equations = {}
    for place, name in enumerate(arms.targets):
        if len(arms):
            chosen = arms.table[:, place]
            is_set = lookup(chosen >= 0, arm)
            value = lookup(arms.values[name][chosen], arm)
        else:
            is_set = Expr(">", (Expr("index", (arm, constant(place))), constant(0)))
            value = Expr("index", (arm, constant(first_amount + place)))
        own = natural.equations[name]
        if name in natural.declared and arms.optional:
            own = Expr("listed", (own,), natural.declared[name])
        equations[name] = Expr("if", (is_set, value, own)) if arms.optional else value
    return equations


def example_actions(arms: Arms) -> Array:
    """A few actions, for a probe."""
    if arms.bounds is None:
        return np.arange(PROBE_ROWS) % len(arms)
    return np.linspace(arms.bounds[0], arms.bounds[1], PROBE_ROWS + 2)[1:-1]
