"""Setting a model's variables: to a value, to a new equation, or to a function of their own value."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, cast

from woulda._base.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.scm_core.binding import BEFORE_DO, read_equation
from woulda.scm_core.language.expression import Equation, constant
from woulda.scm_core.language.labels import is_text, position
from woulda.scm_core.language.parser import parse
from woulda.scm_core.language.spelling import renamed
from woulda.scm_core.model import SCM
from woulda.scm_core.system import blame


def intervene(scm: SCM, interventions: Mapping[str, Any]) -> SCM:
    """The model under `interventions`. The equation of a variable that is shifted lives on as a hidden one."""
    settings = {name: setting(scm, name, to) for name, to in interventions.items()}
    shifted = [name for name, to in settings.items() if _reads_itself(name, to)]
    if scm.evidence:
        if again := next((name for name in shifted if name in scm.interventions), None):
            raise WouldaError(f"{again} is already set since the evidence. Write both changes as one expression.")
        return dataclasses.replace(scm, interventions={**scm.interventions, **settings})
    equations, hidden = {**scm.equations, **settings}, [*scm.hidden, *(name for name in scm.noise if name in settings)]
    values = {**scm.values, **{name: scm.choices[name].tolist() for name in settings if name in scm.choices}}
    for name in shifted:
        spellings = (f"{name}{BEFORE_DO}{number or ''}" for number in itertools.count())
        before = next(each for each in spellings if each not in scm.system.equations)
        equations[before] = {**scm.noise, **scm.equations}[name]
        equations[name] = renamed(settings[name], {name: before})
        values |= {before: scm.values[name]} if name in scm.values else {}
        hidden.append(before)
    noise = {name: law for name, law in scm.noise.items() if name not in settings}
    return dataclasses.replace(scm, equations=equations, noise=noise, values=values, hidden=hidden)


def setting(scm: SCM, name: str, to: Any) -> Equation:
    """The equation that sets a variable. Text is one of its labels, or else an expression."""
    if name not in scm.system.equations:
        raise WouldaError(f"Cannot set {name!r}: no such variable. {suggest(name, scm.system.equations)}")
    if callable(to):
        return cast(Equation, to)
    if isinstance(to, str) and not _is_label(scm, name, to):
        try:
            expr = parse(to)
        except WouldaError:
            return to  # A query's syntax is wider. Whoever reads it next reports any fault.
        if expr.op != "constant":
            return to
        to = expr.value[0].tolist()
    return repr(settable(scm, name, to).tolist())


def settable(scm: SCM, name: str, value: Any) -> Array:
    """`value` as the variable holds it, if it can."""
    known = scm.choices.get(name)
    try:
        if known is not None:
            return cast(Array, known[position(name, known, value)])
        given, example = constant(value).value[0], scm.probe[name][0]
    except WouldaError as error:
        remedy = " To allow more, list them under [values]." * (known is not None)
        raise WouldaError(f"Cannot set {name}: {error}{remedy}") from None
    if given.shape != example.shape or is_text(given) != is_text(example):
        raise WouldaError(f"Cannot set {name} to {value!r:.60}. Its values are like {example.tolist()!r:.60}.")
    return cast(Array, given * 1.0 if example.dtype.kind == "f" else given)


def _is_label(scm: SCM, name: str, text: str) -> bool:
    """Plain words that name nothing in the model are meant as a label, even a mistyped one."""
    known = scm.choices[name] if name in scm.choices else scm.probe[name]
    if not is_text(known):
        return False
    named = text in scm.system.equations or text in scm.constants
    return text in known or (text.replace(" ", "").isalnum() and " if " not in text and not named)


def _reads_itself(name: str, to: Equation) -> bool:
    with blame(name):
        return name in read_equation(to, name, {}).names
