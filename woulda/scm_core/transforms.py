"""Models that are made from a model: under interventions, given evidence, or unrolled over its steps."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.base import BEFORE_DO, BaseSCM, ObservedValues, read_equation, seen_under, tabulate_step
from woulda.scm_core.fitted import Fitted
from woulda.scm_core.language.expression import Equation, constant, previous
from woulda.scm_core.language.labels import is_text, position
from woulda.scm_core.language.parser import parse, renamed
from woulda.scm_core.system import blame

ModelT = TypeVar("ModelT", bound=BaseSCM)
_DATE_OR_TIME = re.compile(r"""['"]?(\d{4}-\d\d-\d\d|-?(\d+ days?,? )?\d+:\d\d)""")


def intervene(scm: ModelT, interventions: Mapping[str, object]) -> ModelT:
    """The model under `interventions`. The equation of a variable that is shifted lives on as a hidden one."""
    settings = {name: setting(scm, name, to) for name, to in interventions.items()}
    shifted = [name for name, to in settings.items() if _reads_itself(name, to)]
    if scm.evidence:
        for name in shifted:
            if name in scm.interventions:
                raise WouldaError(f"{name} is already set since the evidence. Write both changes as one expression.")
        return dataclasses.replace(scm, interventions={**scm.interventions, **settings})
    equations = {**scm.equations, **settings}
    hidden = [*scm.hidden, *(name for name in scm.noise if name in settings)]
    values = {**scm.values, **{name: scm.choices[name].tolist() for name in settings if name in scm.choices}}
    for name in shifted:
        spellings = (f"{name}{BEFORE_DO}{number or ''}" for number in itertools.count())
        before = next(each for each in spellings if each not in scm.system.equations)
        equations[before] = scm.noise[name] if name in scm.noise else scm.equations[name]
        equations[name] = renamed(settings[name], {name: before})
        hidden.append(before)
        if name in scm.values:
            values[before] = scm.values[name]
    noise = {name: law for name, law in scm.noise.items() if name not in settings}
    return dataclasses.replace(scm, equations=equations, noise=noise, values=values, hidden=hidden)


def setting(scm: BaseSCM, name: str, to: object) -> Equation:
    """The equation that sets a variable. Text is one of its labels, or else an expression."""
    if name not in scm.system.equations:
        raise WouldaError(f"Cannot set {name!r}: no such variable. {suggest(name, scm.system.equations)}")
    if callable(to):
        return to
    if scm.fitted and name in (*scm.fitted.dates, *scm.fitted.times) and _DATE_OR_TIME.match(str(to)):
        to = str(to).strip("'\"")
        return repr(settable(scm, name, to).tolist())
    if isinstance(to, str) and not _is_label(scm, name, to):
        try:
            expr = parse(to)
        except WouldaError:
            return to  # A query's syntax is wider. Whoever reads it next reports any fault.
        if expr.op != "constant":
            return to
        to = expr.value[0].tolist()
    return repr(settable(scm, name, to).tolist())


def settable(scm: BaseSCM, name: str, value: object) -> Array:
    """`value` as the variable holds it, if it can."""
    known = scm.choices.get(name)
    value = scm.fitted.as_held(name, value) if scm.fitted else value
    try:
        if known is not None:
            return cast(Array, known[position(name, known, value)])
        given = constant(value).value[0]
    except WouldaError as error:
        remedy = "" if known is None else " To allow more, list them under [values]."
        if remedy and scm.fitted:
            remedy = " A fit knows only the values in its rows. The kind 'linear' lets a number take others."
        raise WouldaError(f"Cannot set {name}: {error}{remedy}") from None
    example = scm.probe[name][0]
    if given.shape != example.shape or is_text(given) != is_text(example):
        raise WouldaError(f"Cannot set {name} to {value!r:.60}. Its values are like {example.tolist()!r:.60}.")
    return cast(Array, given * 1.0 if example.dtype.kind == "f" else given)


def _is_label(scm: BaseSCM, name: str, text: str) -> bool:
    """Plain words that name nothing in the model are meant as a label, even a mistyped one."""
    known = scm.choices[name] if name in scm.choices else scm.probe[name]
    if not is_text(known):
        return False
    named = text in scm.system.equations or text in scm.constants
    return text in known or (text.replace(" ", "").isalnum() and " if " not in text and not named)


def _reads_itself(name: str, to: Equation) -> bool:
    with blame(name):
        return name in read_equation(to, name, {}).names


def condition(scm: ModelT, evidence: str | Mapping[str, object]) -> ModelT:
    """The model with more evidence, which holds under any interventions that it already has."""
    added: str | ObservedValues
    if isinstance(evidence, Mapping) and evidence:
        values = {str(name): constant(value).value[0].tolist() for name, value in evidence.items()}
        added = ObservedValues(values, dict(scm.interventions))
    elif isinstance(evidence, str) and evidence.strip():
        added = seen_under(scm.interventions, evidence)
    else:
        raise WouldaError(f'Evidence is text such as "X=1, Y > 0", or a dict of values, not {evidence!r:.60}.')
    if any(map(callable, scm.interventions.values())):
        raise WouldaError("Evidence cannot follow an intervention that is a Python function. Call abduct first.")
    return dataclasses.replace(scm, evidence=(*scm.evidence, added))


def unroll(scm: ModelT, steps: int) -> ModelT:
    """The model whose variable `V_k` is V at `t = k`. Those of `initial` end in `_init`, and `require` is evidence."""
    steps = whole("The number of steps", steps, (MAX_OBJECTS - len(scm.initial)) // len(scm.system.equations))
    if scm.evidence:
        raise WouldaError(f"{scm.name!r} holds evidence. Unroll the model first, and then call abduct.")
    listed = _listed_values(scm, steps)
    reads_clock = "t" not in scm.system.equations and "t" not in scm.constants
    names = {name: f"{name}_init" for name in scm.initial}
    equations = {names[name]: renamed(source, names) for name, source in scm.initial.items()}
    noise: dict[str, Equation] = {}
    hidden = [names[name] for name in scm.initial if name not in scm.observed]
    values = {names[name]: listed[name] for name in scm.initial if name in listed}
    renamings: list[tuple[Mapping[str, str], int | None]] = [(names, None)]
    for step in range(steps):
        before = {previous(name): names[name] for name in scm.carried}
        names = {name: f"{name}_{step}" for name in scm.system.equations}
        visible = names | before
        clock = step if reads_clock else None
        noise |= {names[name]: source for name, source in scm.noise.items()}
        equations |= {names[name]: renamed(source, visible, clock) for name, source in scm.equations.items()}
        hidden += [names[name] for name in scm.hidden]
        values |= {names[name]: listed[name] for name in names if name in listed}
        renamings.append((visible, clock))
    return type(scm)(
        name=f"{scm.name} over {steps} steps",
        constants=scm.constants,
        values=values,
        noise=noise,
        equations=equations,
        hidden=hidden,
        evidence=["abs(require_init) > 0"] if "require" in scm.initial else [],
        coupling=scm.coupling,
        fitted=scm.fitted and _unrolled(scm.fitted, renamings),
    )


def _unrolled(fitted: Fitted, renamings: Sequence[tuple[Mapping[str, str], int | None]]) -> Fitted:
    """What is known of a fit, under the names of each step."""
    sums = [
        each.model_copy(update={"terms": [renamed(term, names, step) for term in each.terms]})
        for names, step in renamings
        for each in fitted.sums
    ]
    tables = {
        key: {names[name]: entry for names, _ in renamings for name, entry in table.items() if name in names}
        for key, table in (("unsupported", fitted.unsupported), ("ranges", fitted.ranges))
    }
    supported = {
        names[name]: renamed(condition, names, step)
        for names, step in renamings[1:]
        for name, condition in fitted.supported.items()
        if name in names
    }
    dates = [names[name] for names, _ in renamings for name in fitted.dates if name in names]
    times = [names[name] for names, _ in renamings for name in fitted.times if name in names]
    readings = {"dates": dates, "times": times, "bins": {}, "missing": {}}
    return fitted.model_copy(update={"sums": sums, "supported": supported, **readings, **tables})


def _listed_values(scm: BaseSCM, steps: int) -> dict[str, Sequence[object]]:
    """Each step gets all of a variable's values, so that a query may name one which that step cannot reach.

    Numbers are listed only if they count from 0, since a draw picks among listed values by position.
    """
    found = tabulate_step(scm, scm.system, scm.probe, {}, steps).values
    listed: dict[str, Sequence[object]] = {}
    for name in scm.system.equations:
        if name in found and (name not in scm.carried or previous(name) in found):
            both = [*found[name].tolist(), *found.get(previous(name), found[name]).tolist()]
            if is_text(found[name]):
                listed[name] = list(dict.fromkeys(both))
            elif found[name].dtype.kind == "i" and np.array_equal(np.unique(both), np.arange(len(set(both)))):
                listed[name] = sorted(set(both))
    return listed | dict(scm.values)
