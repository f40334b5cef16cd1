"""Feedback on a reader's answer. It is plain HTML, so it reads the same in marimo, in Jupyter and on a static page."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import SupportsFloat

_NUMBER = re.compile(r"(?P<digits>[-+]?(?:\d++[.,]?\d*+|[.,]\d++))\s*+(?P<percent>%?)")
_LOOKS = {True: ("#009E73", "Right."), False: ("#D55E00", "Not yet."), None: ("#8C8C8C", "Your turn.")}


@dataclass(frozen=True)
class Feedback:
    """Whether an answer is `right` (None if there is none yet), what to say of it, and the `solution`."""

    right: bool | None
    message: str
    solution: str

    def _repr_html_(self) -> str:
        colour, verdict = _LOOKS[self.right]
        folded = f'<details><summary style="cursor:pointer">Show the answer</summary>{_marked(self.solution)}</details>'
        return (
            f'<div role="status" style="border-left:4px solid {colour};background:{colour}1A;padding:.5em .9em">'
            f"<strong>{verdict}</strong> {_marked(self.message)}{'' if self.right else folded}</div>"
        )

    def __str__(self) -> str:
        _, verdict = _LOOKS[self.right]
        return f"{verdict} {self.message}"


def check_answer(given: object, right: object, *, hint: str, why: str, within: float = 0.005) -> Feedback:
    """Mark an exercise. In the texts, `backticks` mark code.

    Args:
        given: The reader's answer. None, empty text and an empty list are no answer yet.
        right: The right answer. A float may be typed, as "0.25" or "25%". The order of a set does not matter.
        hint: What follows a wrong answer.
        why: What follows a right one, and stands in the folded solution.
        within: How far an answer may be from a float.

    Returns:
        Feedback that shows itself in a notebook. Its `right` is True, False, or None while there is no answer.

    Examples:
        >>> print(check_answer("25%", 0.25, hint="Count the cases.", why="One case in four."))
        Right. One case in four.
    """
    solution = _solution(right, why)
    if given is None or (isinstance(given, str | list) and not given):
        return Feedback(None, "Answer above, and it is checked here.", solution)
    if isinstance(right, float):
        value = _number(given)
        if math.isnan(value):
            return Feedback(False, "Type a number, such as 0.25 or 25%.", solution)
        agrees = abs(value - right) <= within + 1e-12
    elif isinstance(right, set | frozenset):
        agrees = isinstance(given, Iterable) and set(given) == right
    else:
        agrees = bool(given == right)
    return Feedback(agrees, why if agrees else f"Hint: {hint}", solution)


def _solution(right: object, why: str) -> str:
    if isinstance(right, bool):
        return why
    if isinstance(right, set | frozenset):
        return f"{', '.join(sorted(map(str, right)))}. {why}"
    if isinstance(right, float):
        return f"{right:z.3g}. {why}"
    return f"{right}. {why}"


def _number(given: object) -> float:
    """NaN if it is none."""
    if not isinstance(given, str):
        return float(given) if isinstance(given, SupportsFloat) else math.nan
    found = _NUMBER.fullmatch(given.strip().replace("−", "-"))
    if not found:
        return math.nan
    value = float(found["digits"].replace(",", "."))
    return value / 100 if found["percent"] else value


def _marked(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(" ".join(text.split())))
