"""A sequential model written out step by step, as an ordinary one."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from woulda.errors import WouldaError
from woulda.scm_core.binding import MAX_VARIABLES, Equation
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM
from woulda.scm_core.queries.text import NAME, STRING, quoted

FIRST = "init"

_READ = re.compile(
    rf"{STRING}|\d[\w.]*+|prev\s*\(\s*(?P<prev>{NAME})\s*\)|(?P<name>{NAME})(?P<other>\s*(?:\(|=(?!=)))?"
)


def unroll(scm: SCM, steps: int) -> SCM:
    """The model whose variable `V_k` is V at `t = k`. Those of `initial` end in `_init`, and `require` is evidence."""
    most = (MAX_VARIABLES - len(scm.initial)) // len(scm.system.equations)
    if not isinstance(steps, numbers.Integral) or not 0 < steps <= most:
        raise WouldaError(f"The number of steps must be a whole number from 1 to {most:,}, not {steps!r}.")
    if scm.evidence:
        raise WouldaError(f"{scm.name!r} holds evidence. Unroll the model first, and then call abduct.")
    names = {name: f"{name}_{FIRST}" for name in scm.initial}
    equations = {names[name]: _renamed(source, names, None) for name, source in scm.initial.items()}
    noise, listed = {}, _listed_values(scm, steps)
    hidden = [names[name] for name in scm.initial if name not in scm.observed]
    values = {names[name]: listed[name] for name in scm.initial if name in listed}
    for step in range(steps):
        before = {previous(name): names[name] for name in scm.carried}
        names = {name: f"{name}_{step}" for name in scm.system.equations}
        now = None if "t" in names or "t" in scm.constants else step
        noise |= {names[name]: source for name, source in scm.noise.items()}
        equations |= {names[name]: _renamed(source, names | before, now) for name, source in scm.equations.items()}
        hidden += [names[name] for name in scm.hidden]
        values |= {names[name]: listed[name] for name in names if name in listed}
    return SCM(
        name=f"{scm.name} over {steps} steps",
        constants=scm.constants,
        values=values,
        noise=noise,
        equations=equations,
        hidden=hidden,
        evidence=[f"abs(require_{FIRST}) > 0"] if "require" in scm.initial else [],
        coupling=scm.coupling,
    )


def _listed_values(scm: SCM, steps: int) -> dict[str, Any]:
    """Each step gets all of a variable's values, so that a query may name one which that step cannot reach.

    Numbers are listed only if they count from 0, since a draw picks among listed values by position.
    """
    found = scm.tabulate(scm.system, scm.probe, {}, steps).values
    listed = {}
    for name in scm.system.equations:
        if name in found and (name not in scm.carried or previous(name) in found):
            both = [*found[name].tolist(), *found.get(previous(name), found[name]).tolist()]
            if is_text(found[name]):
                listed[name] = list(dict.fromkeys(both))
            elif found[name].dtype.kind == "i" and np.array_equal(np.unique(both), np.arange(len(set(both)))):
                listed[name] = sorted(set(both))
    return listed | dict(scm.values)


def _renamed(source: Equation, names: Mapping[str, str], step: int | None) -> Equation:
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

    def renamed(*first: Any, **given: Any) -> Any:
        parents = {old: given[name] for old, name in new.items() if name in given}
        rows = next((len(parents[old]) for old in parents if new[old] != old), 1)
        result = code(*first, **parents, **({"t": np.full(rows, step)} if timed else {}))
        return result[0] if timed and rows == 1 and not first and np.ndim(result) == 1 else result

    shown = [*parameters[:kept], *(each.replace(name=new[each.name]) for each in parameters[kept:] if each.name in new)]
    renamed.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    if hasattr(code, "abduct"):
        renamed.abduct = _renamed_function(code.abduct, names, step, kept=1)  # type: ignore[attr-defined]
    return renamed
