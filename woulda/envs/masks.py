"""The role `allowed`: which values a target may be given, as a condition on what is seen."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.arms import Arms, action_values
from woulda.envs.observations import Observations
from woulda.envs.roles import Roles
from woulda.envs.task import Decision
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.base import simplify
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, constant, lookup, variable
from woulda.scm_core.language.labels import check_labels
from woulda.scm_core.language.parser import parse
from woulda.scm_core.model import SCM

_MOST_VALUES = 1000  # of a target that has a condition, which is written out once for each
_WORKING_A_CELL = 32  # numbers, while a table is filled in


@dataclass(frozen=True, eq=False)
class Conditions:
    """One decision's conditions, by target. An arm is allowed where that of each target that it sets holds."""

    arms: Arms
    by_target: Mapping[str, Expr]

    @classmethod
    def read(cls, scm: SCM, roles: Roles, decision: Decision, arms: Arms, values: Mapping[str, Array]) -> "Conditions":
        """Parse those of a decision. `values` has those of the model's finite variables."""
        by_target = {}
        for target, text in roles.conditions.items():
            if target in decision.variables:
                try:
                    by_target[target] = _condition(text, target, scm, roles, decision, arms)
                    check_labels(by_target[target], values)
                except WouldaError as error:
                    raise WouldaError(f"in the condition for {target} under `allowed`: {error}") from None
        return cls(arms, by_target)

    def mask(self, observations: Observations, obs: Array) -> Array:
        """Which arms are allowed at each observation, as `[row, arm]`."""
        allowed = np.ones((len(obs), len(self.arms)), bool)
        seen = observations.decode(obs) if self.by_target else {}
        for target, condition in self.by_target.items():
            values = self.arms.values[target]
            cases = {name: seen[name].repeat(len(values), axis=0) for name in condition.names if name != target}
            cases[target] = np.tile(values, len(obs))
            holds = Evaluator(cases, len(obs) * len(values), lenient=True).result(condition) != 0
            chosen = self.arms.table[:, self.arms.targets.index(target)]
            allowed &= holds.reshape(len(obs), -1)[:, chosen] | (chosen < 0)
        return allowed

    def imposed(self, settings: Mapping[str, Expr]) -> dict[str, Expr]:
        """The targets' `settings`, in which a ruled-out arm does what some allowed one does.

        Nobody may play it. But whatever ranges over all arms then meets only what can happen, and finds the right best.
        """
        equations = dict(settings)
        for target, condition in self.by_target.items():
            values = self.arms.values[target]
            if self.arms.optional:
                is_set, value, own = settings[target].args
                holds = Expr("and", (is_set, condition.substitute({target: value})))
                equations[target] = Expr("if", (holds, value, own))
            else:
                holds = condition.substitute({target: settings[target]})
                equations[target] = Expr("if", (holds, settings[target], lookup(values, variable(_first(target)))))
        return equations

    def checks(self, intent: str | None) -> dict[str, Expr]:
        """The variable that `imposed` reads: the first allowed arm. It is at fault if the `intent` is not allowed."""
        if intent is None or not self.by_target:
            return {}
        ((target, condition),) = self.by_target.items()
        values = self.arms.values[target].tolist()
        none = constant(len(values))
        places = [
            Expr("if", (condition.substitute({target: constant(value)}), constant(place), none))
            for place, value in enumerate(values)
        ]
        least = Expr("min", tuple(places))
        natural_fault = Expr("if", (condition.substitute({target: variable(intent)}), constant(0), constant(2)))
        fault = Expr("if", (Expr("==", (least, none)), constant(1), natural_fault))
        faults = (
            f"`allowed` can rule out every value of {target}. Let its condition hold for at least one, everywhere.",
            "it can give a value that `allowed` rules out. Make this equation, the natural action, obey the condition.",
        )
        return {_first(target): Expr("guard", (Expr("min", (least, constant(len(values) - 1))), fault), faults)}


def ruled_out(arms: Arms, arm: int, seen: Mapping[str, Array], mask: Array, when: str = "") -> WouldaError:
    """The error for a policy that takes an arm outside the `mask`, where it has `seen` one row of values."""
    values = action_values(arms, np.arange(len(arms))).tolist()
    where = ", ".join(f"{name} = {value[0].tolist()!r:.40}" for name, value in seen.items() if name != "t")
    taken = f"{'' if arms.optional else f'{arms.targets[0]} = '}{values[arm]!r}"
    return WouldaError(
        f"The policy takes {taken}{when}, which `allowed` rules out{where and ' where '}{where}. "
        f"Let it take one of {listing(values[each] for each in np.flatnonzero(mask))} there."
    )


def has_table(observations: Observations, arms: Arms) -> bool:
    """Whether the mask at every observation can be worked out at once."""
    return 0 < observations.count * len(arms) * _WORKING_A_CELL <= MAX_TABLE_NUMBERS


def _first(target: str) -> str:
    return f"{target}@first allowed"


def _condition(text: str, target: str, scm: SCM, roles: Roles, decision: Decision, arms: Arms) -> Expr:
    if not len(arms):
        cause = "the alternatives make too many to number. Set max_targets"
        if continuous := [name for name in arms.targets if name not in arms.values]:
            cause = f"{continuous[0]} has bounds, which makes actions vectors. List its values under [values] instead"
        raise WouldaError(f"only finite arms with numbers can be ruled out, but {cause}.")
    if len(arms.values[target]) > _MOST_VALUES:
        raise WouldaError(f"{target} has over {_MOST_VALUES:,} values, the most that a condition takes. List fewer.")
    expr = parse(text, "allowed")
    if expr.sites:
        raise WouldaError("it draws at random. Make that draw a variable, and let the agent see it.")
    known = [target, *decision.sees, *scm.constants]
    for name in expr.names:
        if name in roles.drift:
            raise WouldaError(f"it reads {name}, which drifts. Copy that to a variable, and let the agent see it.")
        if name not in known and name in scm.system.descendants(decision.variables):
            raise WouldaError(f"it reads {name}, which is not known before the action. Read only what the agent sees.")
        if name not in known and name in {*scm.probe, "t"}:
            raise WouldaError(f"it reads {name}, which the mask would give away. Let the agent see {name}.")
        if name not in known:
            raise WouldaError(f"unknown name {name!r}. {suggest(name, known)} A label goes in quotes.")
    if target not in expr.names and not arms.optional:
        raise WouldaError(f"it does not read {target}, so it allows all values or none. Write one like `{target} < 2`.")
    condition = simplify(expr.substitute(scm.constant_expressions), scm.system.declared)
    example = Evaluator(scm.probe, len(scm.probe[target]), lenient=True).result(condition)
    if example.ndim > 1 or example.dtype.kind == "U":
        raise WouldaError(f"it must be true or false for each value of {target}, as `{target} < 2` is.")
    return condition
