"""The roles of a log of several decisions, as those of one ordinary log for each."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from woulda._base import columns
from woulda._base.tables import column_names
from woulda.errors import WouldaError, suggest

ByDecision: TypeAlias = str | Mapping[str, str] | None
"""A role's column. With several decisions, it is a column for each of those that have one."""

OWN_ROLES = ("propensity", "intent", "imposed")  # of which each decision has its own


def own_column(role: str, decision: str) -> str:
    """The usual name of the column that has this role for one decision."""
    return f"{role}_{decision}"


def roles_by_decision(
    decisions: Mapping[str, Sequence[str]], own: Mapping[str, ByDecision], reward: str, names: Sequence[str]
) -> list[dict[str, Any]]:
    """Each decision's action, context and `own` roles. `names` are the table's columns."""
    if not isinstance(decisions, Mapping) or not all(isinstance(name, str) for name in decisions):
        raise WouldaError('Give decisions as a dict of what each saw, in order: {"X1": ["S1"], "X2": ["X1", "S2"]}.')
    order = list(decisions)
    stages = []
    spelled = list(order)  # A column keeps the letter case in which it is first named.
    for turn, name in enumerate(order):
        sees = [columns.find(spelled, seen) or seen for seen in column_names(decisions[name], names)]
        spelled += [seen for seen in sees if seen not in spelled]
        for seen in sees:
            if seen in order[turn:] or seen == reward:
                what = "itself" if seen == name else f"{seen}, which comes after it"
                raise WouldaError(f"The decision {name} cannot see {what}. Take {seen} off its list.")
        stages.append({"action": name, "context": tuple(dict.fromkeys(sees))})
    for role, given in own.items():
        named = by_decision(role, given, order)
        for stage, name in zip(stages, order, strict=True):
            stage[role] = named.get(name)  # type: ignore[assignment]
    return stages


def by_decision(role: str, given: ByDecision, order: Sequence[str]) -> dict[str, str]:
    """What a role gives for each decision that has it."""
    if isinstance(given, str) and (role == "imposed" or len(order) == 1):
        return dict.fromkeys(order, given)
    if given and not isinstance(given, Mapping) and role == "allowed":
        raise WouldaError(f'Say whose condition it is, as in allowed={{"{order[-1]}": "{order[-1]} < 2"}}.')
    if given and not isinstance(given, Mapping):
        example = ", ".join(f'"{name}": "{own_column(role, name)}"' for name in order[:2])
        raise WouldaError(f"Each decision has its own {role}. Name their columns, as in {role}={{{example}}}.")
    found = {}
    for name, column in dict(given or {}).items():
        decision = columns.find(order, str(name))
        if decision is None:
            raise WouldaError(f"The {role} is given for {name!r}, which is no decision. {suggest(name, order)}")
        found[decision] = column
    return found
