"""The error that users see, and the phrases that its messages share."""

import difflib
import importlib
from collections.abc import Iterable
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


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that an optional extra brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WouldaError(
            f'{purpose} needs the {extra!r} extra ({error}). In a clone of woulda, run: pip install ".[{extra}]"'
        ) from error
