"""Feedback on a reader's answer. It is plain HTML, so it reads the same in marimo, in Jupyter and on a static page."""

import math
import re
from dataclasses import dataclass
from html import escape
from typing import Any

_NUMBER = re.compile(r"([-+]?(?:\d++[.,]?\d*+|[.,]\d++))\s*+(%?)")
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
        return f"{_LOOKS[self.right][1]} {self.message}"


def check_answer(given: Any, right: Any, *, hint: str, why: str, within: float = 0.005) -> Feedback:
    """Mark an exercise: `why` follows a right answer and `hint` a wrong one. None and empty text are no answer yet.

    If `right` is a float, the answer may be `within` that of it, and may be typed, as "0.25" or "25%". If it is a set,
    the order does not matter. In the texts, `backticks` mark code.

    >>> print(check_answer("25%", 0.25, hint="Count the cases.", why="One case in four."))
    Right. One case in four.
    """
    if isinstance(right, set | frozenset):
        solution = f"{', '.join(sorted(map(str, right)))}. {why}"
    elif isinstance(right, float):
        solution = f"{right:z.3g}. {why}"
    else:
        solution = why if isinstance(right, bool) else f"{right}. {why}"
    if given is None or (isinstance(given, str | list) and not given):
        return Feedback(None, "Answer above, and it is checked here.", solution)
    if isinstance(right, float):
        if math.isnan(value := _number(given)):
            return Feedback(False, "Type a number, such as 0.25 or 25%.", solution)
        agrees = abs(value - right) <= within + 1e-12
    else:
        agrees = bool((set(given) if isinstance(right, set | frozenset) else given) == right)
    return Feedback(agrees, why if agrees else f"Hint: {hint}", solution)


def _number(given: Any) -> float:
    if not isinstance(given, str):
        return float(given)
    found = _NUMBER.fullmatch(given.strip().replace("−", "-"))
    return float(found[1].replace(",", ".")) / (100 if found[2] else 1) if found else math.nan


def _marked(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(" ".join(text.split())))
