"""`update` and `recommend` are optional, so a method that was meant as one of them would be ignored in silence."""

import difflib
import inspect
import re
from collections.abc import Iterator
from types import FunctionType

from woulda._base.user_code import is_installed, mentions
from woulda.errors import WouldaError

_LIKENESS = 0.8  # One wrong or swapped letter in "update" leaves 0.83.
_SAYS_UPDATE = re.compile(r"(^|_)(update|learn|observe|feedback|train|fit|tell)($|_)|^(on_|after_)?step$")
_NAMES_FOR_A_STEP = {"step", "transition", "reward"}


def refuse_misspelt_methods(kind: type) -> None:
    """Refuse a class with a public method that none of its code calls, and that looks like one which it lacks."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("woulda.")]  # `Agent.update` does nothing.
    called = {name for base in bases for _, code in _functions(base) for name in mentions(code.__code__).names}
    for wanted, looks_like in (("update", _looks_like_update), ("recommend", _looks_like_recommend)):
        inherited = any(wanted in vars(base) for base in bases)
        for base in bases:
            if wanted in vars(base):
                break
            if is_installed(base.__module__):
                continue
            for name, function in _functions(base):
                if name.startswith("_") or name in called or vars(base)[name] is not function:
                    continue
                if looks_like(name, function) and (_is_near(name, wanted) or not inherited):
                    raise WouldaError(
                        f"Nothing would call {kind.__name__}.{name}. Did you mean {wanted!r}? Rename it, or if it is "
                        f"a helper, call it _{name}."
                    )


def _functions(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """The functions behind a class's own methods and properties."""
    for name, member in vars(kind).items():
        for holder in (member, *(getattr(member, part, None) for part in ("fget", "fset", "func", "__wrapped__"))):
            if isinstance(holder, FunctionType):
                yield name, holder


def _looks_like_update(name: str, method: FunctionType) -> bool:
    arguments = _arguments(method)
    if _is_near(name, "update"):
        return len(arguments) > 0
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    reads_reward = len(arguments) == 1 and "reward" in mentions(code).names
    takes_a_step = reads_reward or not _NAMES_FOR_A_STEP.isdisjoint(arguments)
    return takes_a_step and _SAYS_UPDATE.search(name.lower()) is not None


def _looks_like_recommend(name: str, method: FunctionType) -> bool:
    return len(_arguments(method)) >= 2 and (_is_near(name, "recommend") or name.lower().startswith("recommend"))


def _arguments(method: FunctionType) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _is_near(name: str, wanted: str) -> bool:
    return difflib.SequenceMatcher(None, name.lower(), wanted).ratio() >= _LIKENESS
