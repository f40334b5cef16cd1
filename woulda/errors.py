"""The error that users see, and the phrases that its messages share."""

import difflib
import importlib
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType

_MOST_LISTED = 12


class WouldaError(Exception):
    """Anything that a user can cause and mend. The message names the place, the cause and the remedy.

    >>> import woulda
    >>> try:
    ...     woulda.SCM(equations={"X": "X + 1"})
    ... except woulda.WouldaError as error:
    ...     print(str(error)[:34])
    The equations form a cycle: X -> X
    """


def listing(items: Iterable[object]) -> str:
    """Join items for a message, cutting a long list short.

    >>> listing(["low", 2])
    "'low', 2"
    """
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + rest


def suggest(given: object, known: Iterable[object]) -> str:
    """The remedy for a wrong name: its nearest match, and the valid choices.

    >>> suggest("hgih", ["low", "high"])
    "Did you mean 'high'? Choose from 'low', 'high'."
    """
    choices = list(known)
    if not choices:
        return "There are none to choose from."
    folded = {str(choice).lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(given).lower()[:200], folded, n=1)
    hint = f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""
    return f"{hint}Choose from {listing(choices)}."


def printable(text: object) -> str:
    """A user's text on one line, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in str(text))


def whole(name: str, value: object, most: int | None = None, least: int = 1) -> int:
    """`value`, which a user gave as `name`, if it is a whole number in this range."""
    if isinstance(value, int | Integral) and least <= int(value) and (most is None or int(value) <= most):
        return int(value)
    allowed = f", {least} or more" if most is None else f" from {least} to {most:,}"
    raise WouldaError(f"{name} must be a whole number{allowed}, not {value!r:.60}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that an optional extra brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WouldaError(
            f'{purpose} needs the {extra!r} extra ({error}). In a clone of woulda, run: pip install ".[{extra}]"'
        ) from error
