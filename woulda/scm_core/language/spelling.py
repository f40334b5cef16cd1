"""Names as users write them in an equation or a query, and rewriting an equation under other names."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from woulda.scm_core.language.expression import Equation, previous

STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
NAME = r"`[^`]++`|[^\W\d]\w*+"

_READ = re.compile(
    rf"{STRING}|#.*|\d[\w.]*+|prev\s*\(\s*(?P<prev>{NAME})\s*\)|(?P<name>{NAME})(?P<other>\s*(?:\(|=(?!=)))?"
)


def quoted(name: str) -> str:
    """A variable's name as an expression spells it."""
    return name if name.isidentifier() and name.isascii() and not keyword.iskeyword(name) else f"`{name}`"


def shown(source: Equation) -> str:
    """An equation as text for people to read."""
    if callable(source):
        return f"Python function of ({', '.join(inspect.signature(source).parameters)})"
    return str(source)


def renamed(source: Equation, names: Mapping[str, str], step: int | None = None) -> Equation:
    """An equation that reads other `names`, and where a `step` is given, that number for `t`."""

    def rename(match: re.Match[str]) -> str:
        name = previous(match["prev"].strip("`")) if match["prev"] else (match["name"] or "").strip("`")
        if name == "t" and step is not None and not match["other"]:
            return f"({step})"
        return quoted(names[name]) if name in names and not match["other"] else match[0]

    if callable(source):
        return cast(Equation, _renamed_function(source, names, step))
    return _READ.sub(rename, source) if isinstance(source, str) else source


def _renamed_function(code: Callable[..., Any], names: Mapping[str, str], step: int | None, kept: int = 0) -> Any:
    """`code` under a signature that names one step's variables. Its first `kept` parameters stay as they are."""
    parameters = list(inspect.signature(code).parameters.values())
    timed = step is not None and any(each.name == "t" and each.default is each.empty for each in parameters[kept:])
    new = {
        each.name: names.get(previous(each.name[5:]) if each.name.startswith("prev_") else each.name, each.name)
        if each.default is each.empty
        else each.name
        for each in parameters[kept:]
        if not (timed and each.name == "t")
    }

    def wrapper(*first: Any, **given: Any) -> Any:
        parents = {old: given[name] for old, name in new.items() if name in given}
        rows = next((len(parents[old]) for old in parents if new[old] != old), 1)
        result = code(*first, **parents, **({"t": np.full(rows, step)} if timed else {}))
        return result[0] if timed and rows == 1 and not first and np.ndim(result) == 1 else result

    listed = [
        *parameters[:kept],
        *(each.replace(name=new[each.name]) for each in parameters[kept:] if each.name in new),
    ]
    wrapper.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    if hasattr(code, "abduct"):
        wrapper.abduct = _renamed_function(code.abduct, names, step, kept=1)  # type: ignore[attr-defined]
    return wrapper
