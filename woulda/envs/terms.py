"""The refusal of a source whose numbers stand for other things than those of its target."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from woulda.envs.interface import BaseProblem
from woulda.errors import WouldaError

Kind = TypeVar("Kind", bound=BaseProblem)


def require_same_terms(source: Kind, target: Kind, terms: Callable[[Kind], Mapping[str, object]]) -> None:
    """Each of the `terms` is a list that describes some values, or else the setting of that name."""
    ours, theirs = terms(target), terms(source)
    spaces = {
        "actions": (source.arms.space(), target.arms.space()),
        "observations": (source.observations.space(), target.observations.space()),
    }
    for what in ours:
        if ours[what] == theirs[what]:
            continue
        start = f"it differs from the target {target.name!r} in its {what}"
        if not isinstance(ours[what], list):
            raise WouldaError(
                f"{start}, which is {theirs[what] or 'unset'} and not {ours[what] or 'unset'}. Give both the same."
            )
        if what in spaces and spaces[what][0] != spaces[what][1]:
            start += f", which are {spaces[what][0]!s:.100} and not {spaces[what][1]!s:.100}"
        if source.scm and target.scm:
            raise WouldaError(f"{start}. Give both the same roles, and list the same values under [values].")
        raise WouldaError(f"{start}. Choose options that keep the spaces as they are, or wrap one to match.")
