"""Perfect recall: whether what an agent observes is the whole history of its episode, and how it is written there."""

from collections.abc import Mapping
from typing import NamedTuple

from woulda._base.arrays import Array
from woulda.envs.intervened import IntervenedModel
from woulda.envs.observations import STEP
from woulda.scm_core.base import simplify
from woulda.scm_core.language.expression import Expr, constant, current


class Recall(NamedTuple):
    """How each step shows all that the earlier ones saw and did. An *event* is a variable at one step of an episode.

    Attributes:
        shown: For each step, the event that each observed variable shows.
        fixed: For each step, the other observed variables, such as `t`, with the one value that they have then.
        actions: The event that is each step's action.
        return_range: The least and the most that an episode pays, infinite where unknown.
    """

    shown: tuple[Mapping[str, str], ...]
    fixed: tuple[Mapping[str, Array], ...]
    actions: tuple[str, ...]
    return_range: tuple[float, float]


def recall_of(model: IntervenedModel) -> Recall | None:
    """The recall of a problem whose episodes have a fixed length, or None if a step forgets something."""
    if not model.horizon or model.can_end or (model.roles.intervene and model.horizon > 1):
        return None
    shown: list[dict[str, str]] = []
    fixed: list[dict[str, Array]] = []
    actions: list[str] = []
    known: set[str] = set()
    paying = 0.0
    for t in range(model.horizon):
        decision = model.decisions[t % len(model.decisions)]
        step = 0 if model.roles.decisions else t
        sources = {STEP: constant(t).value} if model.roles.decisions else {}
        sources |= {name: _source(model, name, step) for name in decision.sees}
        shown.append({name: source for name, source in sources.items() if isinstance(source, str)})
        fixed.append({name: source for name, source in sources.items() if not isinstance(source, str)})
        if not known <= set(shown[t].values()):
            return None
        actions.append(_event(decision.variables[0], step))
        known |= {*shown[t].values(), actions[t]}
        if t + 1 == model.horizon or not (model.roles.decisions or _pays_nothing(model, t)):
            paying += model.discount**t
    low, high = model.reward_range
    return Recall(tuple(shown), tuple(fixed), tuple(actions), (low * paying, high * paying))


def _event(name: str, t: int) -> str:
    return f"{name} at {t}"


def _source(model: IntervenedModel, name: str, t: int) -> str | Array:
    """The event that a variable is a copy of at a step, or else its constant value. Step -1 is `[initial]`."""
    while True:
        if name != current(name):
            name, t = current(name), t - 1
        expr = (model.system if t >= 0 else model.start).equations.get(name)
        if expr is None:
            expr = constant(t) if name == STEP else Expr("input")
        while expr.op in ("listed", "position"):
            expr = expr.args[0]
        if (t >= 0 and name in model.roles.targets) or expr.op not in ("name", "constant"):
            return _event(name, t)
        if expr.op == "constant":
            return expr.value  # type: ignore[no-any-return]
        name = expr.value


def _pays_nothing(model: IntervenedModel, t: int) -> bool:
    """Whether a switch on `t` makes the reward 0 at this step."""
    equations = model.system.equations
    if STEP in equations or model.reward not in equations:
        return False
    return _is_zero(simplify(equations[model.reward].substitute({STEP: constant(t)}), model.system.declared))


def _is_zero(expr: Expr) -> bool:
    if expr.op in ("and", "*", "listed"):
        return any(map(_is_zero, expr.args))
    if expr.op == "if" and expr.args[0].op == "constant":
        return _is_zero(expr.args[2 if _is_zero(expr.args[0]) else 1])
    return expr.op == "constant" and not expr.value.any()
