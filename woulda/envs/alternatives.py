"""The alternatives that `intervene` lists for a target: plain values, and mechanisms for soft interventions."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import Alternative
from woulda.envs.roles import Roles
from woulda.errors import WouldaError, suggest
from woulda.scm_core.base import BEFORE_DO, bind_equation, by_position
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.over_time import step_graph
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr, constant, current, lookup, variable
from woulda.scm_core.language.labels import is_text, position, positions
from woulda.scm_core.model import SCM
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise
from woulda.scm_core.walks import causal_order

_MOST_MECHANISMS = 50  # for a target, whose equation nests one level for each


class ReadAlternative(NamedTuple):
    """An alternative as a user wrote it, and its `equation`, in which the target stands for its natural value."""

    written: Alternative
    equation: Expr


def read_alternatives(
    scm: SCM, roles: Roles, natural: System, schedule: Mapping[str, Expr], probe: Mapping[str, Array]
) -> dict[str, list[ReadAlternative]]:
    """Those of each target that lists any. `natural` is the model's step, with the `schedule` of any drift."""
    found: dict[str, list[ReadAlternative]] = {name: [] for name in roles.alternatives}
    readers = {name: set(expr.names) for name, expr in natural.equations.items()}
    for name, listed in roles.alternatives.items():
        for number, given in enumerate(listed, 1):
            try:
                equation = _equation(scm, name, given, schedule, probe)
                reads = _reads(scm, name, equation, readers)
            except WouldaError as error:
                cause = str(error).removeprefix(f"In the equation of {name}: ")
                raise WouldaError(f"in alternative {number} of {name}, {given!r:.60}: {cause}") from None
            setting = equation.value.item() if equation.op == "constant" else given
            same = [text for text, each in zip(listed, found[name], strict=False) if setting == each.written.setting]
            if given in same or (same and scm.constants.keys().isdisjoint(re.findall(r"\w+", f"{given} {same[0]}"))):
                raise WouldaError(f"intervene lists {given!r:.60} twice for {name}. Remove one.")
            is_mechanism = equation.op != "constant" or bool(same)  # A constant may meet another value in a sweep.
            found[name].append(ReadAlternative(Alternative(setting, reads, is_mechanism), equation))
            readers[name] |= set(equation.names) - {name}
        if len(listed) > _MOST_MECHANISMS and any(each.written.is_mechanism for each in found[name]):
            raise WouldaError(f"{name} has over {_MOST_MECHANISMS} alternatives, with mechanisms. List fewer.")
    if found:
        causal_order(readers, "with all their alternatives, the equations form")
    return found


def graph_with(scm: SCM, alternatives: Mapping[str, Sequence[ReadAlternative]]) -> Graph:
    """The graph that has the edges of every arm."""
    if not alternatives:
        return scm.graph
    equations = scm.system.equations
    variables = {*equations, *scm.system.inputs, *scm.probe} - ({"t"} - equations.keys())
    step = {}
    for name, expr in equations.items():
        read = [*expr.names, *(parent for each in alternatives.get(name, ()) for parent in each.equation.names)]
        step[name] = [parent for parent in dict.fromkeys(read) if parent in variables and parent != name]
    return step_graph(step, {name: expr.names for name, expr in scm.start.equations.items()}, set(scm.observed))


def switched(name: str, equations: Sequence[Expr], choice: Expr, probe: Mapping[str, Array]) -> dict[str, Expr]:
    """A target's equation, which follows the one with the number `choice`. The first is its own.

    If any is a shift, which reads the target, the others make the variable `V@unshifted`, for the shifts to read.
    """
    is_shift = np.array([name in each.names for each in equations])
    if not is_shift.any():
        return {name: _joined(equations, choice, probe)}
    before = variable(f"{name}@unshifted")
    plain = [each for each in equations if name not in each.names]
    shifts = [before, *(each.substitute({name: before}) for each in equations if name in each.names)]
    return {
        before.value: _joined(plain, lookup((np.cumsum(~is_shift) - 1) * ~is_shift, choice), probe),
        name: _joined(shifts, lookup(np.cumsum(is_shift) * is_shift, choice), {**probe, before.value: probe[name]}),
    }


def _joined(equations: Sequence[Expr], choice: Expr, probe: Mapping[str, Array]) -> Expr:
    """One expression that follows the equation with the number `choice`.

    Draws of one law at one site become one draw, whose parameters follow the choice. So each arm meets the noise that
    it would under `SCM.do`. A draw of another law than the site's first gets a site of its own.
    """
    evaluator = Evaluator(probe, PROBE_ROWS, probe_noise, lenient=True)

    def kind(draw: Expr) -> tuple[object, ...]:
        return draw.value, draw.op, *(evaluator.unchecked(arg).shape[1:] for arg in draw.args)

    alike: dict[tuple[object, ...], dict[int, Expr]] = {}
    for number, equation in enumerate(equations):
        for part in equation.walk():
            if part.op in DISTRIBUTIONS:
                alike.setdefault(kind(part), {})[number] = part
    owners: dict[str, tuple[object, ...]] = {}
    for key, draws in alike.items():
        owners.setdefault(draws[min(draws)].value.name, key)
    joined: dict[tuple[object, ...], Expr] = {}

    def shared(expr: Expr) -> Expr:
        if expr.op not in DISTRIBUTIONS:
            return expr.over(*map(shared, expr.args)) if expr.sites else expr
        key = kind(expr)
        if key not in joined:
            draws = alike[key]
            site = expr.value
            if owners[site.name] != key:
                site = site._replace(name=f"{site.name}@{min(draws)}")
            places = range(len(expr.args))
            args = (_chosen({n: shared(draw.args[at]) for n, draw in draws.items()}, choice) for at in places)
            joined[key] = Expr(expr.op, tuple(args), site)
        return joined[key]

    return _chosen(dict(enumerate(map(shared, equations))), choice)


def _chosen(cases: Mapping[int, Expr], choice: Expr) -> Expr:
    """The case with the number `choice`, or else any.

    A draw that cases add, or compare with a threshold, is written once. Closed forms and replay can then still find it.
    """
    first, *others = cases.values()
    if all(_is_same(first, other) for other in others):
        return first
    if first.op in ("<", "<=", ">", ">=") and all(other.op == first.op for other in others):
        return first.over(*(_chosen({n: case.args[at] for n, case in cases.items()}, choice) for at in range(2)))
    for term in first.args if first.op == "+" else ():
        if term.sites and all(other.op == "+" and other.args.count(term) == 1 for other in cases.values()):
            return Expr("+", (_chosen({n: _without(term, case) for n, case in cases.items()}, choice), term))
    odd = min(reversed(list(cases)), key=lambda number: (bool(cases[number].sites), bool(cases[number].names)))
    rest = _chosen({number: case for number, case in cases.items() if number != odd}, choice)
    return Expr("if", (Expr("==", (choice, constant(odd))), cases[odd], rest))


def _is_same(one: Expr, other: Expr) -> bool:
    is_leaf = one.op == other.op and one.op in ("constant", "name")
    return one is other or (is_leaf and np.array_equal(one.value, other.value))


def _without(term: Expr, total: Expr) -> Expr:
    rest = [each for each in total.args if each is not term]
    return total.over(*rest) if len(rest) > 1 else rest[0]


def _equation(
    scm: SCM, name: str, given: str | float, schedule: Mapping[str, Expr], probe: Mapping[str, Array]
) -> Expr:
    """An alternative, read as `SCM.do` reads it. It may give values that the variable's own equation does not."""
    known = scm.choices.get(name)
    is_label = isinstance(given, str) and known is not None and given in known.tolist()
    equation = constant(given) if is_label else bind_equation(scm, name, given, schedule)
    if name in equation.names:
        equation = equation.rewrite(_moving_sites(name))
    if "t" in equation.names and not scm.sequential and "t" not in scm.system.equations:
        raise WouldaError("it reads t, which the model does not. Add an equation such as step = 't', and read that.")
    if known is not None:
        equation = by_position(equation, known)
    example = Evaluator(probe, PROBE_ROWS, probe_noise, lenient=True).result(equation)
    if example.ndim > 1 or is_text(example) != is_text(probe[name]):
        own = probe[name][0].tolist()
        raise WouldaError(f"it gives {example[0].tolist()!r:.40}, but {name} has single values like {own!r:.40}.")
    if equation.op == "constant" and name in scm.values and known is not None:
        value = equation.value.item()
        if positions(known, value) < 0:
            raise WouldaError(f"{name} cannot have that value. {suggest(value, known.tolist())} Add it to [values].")
        return constant(known[position(name, known, value)])
    return equation


def _moving_sites(name: str) -> Callable[[Expr], Expr]:
    """A shift leaves the target's own equation its noise, and gets new noise."""

    def moved(part: Expr) -> Expr:
        if part.op not in DISTRIBUTIONS:
            return part
        return Expr(part.op, part.args, part.value._replace(name=name + BEFORE_DO + part.value.name[len(name) :]))

    return moved


def _reads(scm: SCM, name: str, equation: Expr, readers: Mapping[str, set[str]]) -> tuple[str, ...]:
    """What an agent is told that an equation reads. `readers` has the parents of each variable, under any arm."""
    own = scm.system.equations[name].names
    reads = []
    for parent in equation.names:
        is_noise = parent in scm.noise and parent not in scm.carried
        if is_noise and not any(parent in parents for each, parents in readers.items() if each != name):
            continue  # Nothing else reads it.
        if current(parent) not in scm.noise and current(parent) not in scm.hidden:
            reads.append(parent)
        elif parent in own:
            reads.append(name)
        else:
            raise WouldaError(
                f"it reads {parent}, which is hidden, and which the equation of {name} does not read. That would add "
                f"a confounder. Let the equation of {name} read it too, or use a draw such as normal(0, 1)."
            )
    return tuple(each for each in dict.fromkeys(reads) if "@" not in each)
