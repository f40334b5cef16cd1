"""What a step takes from earlier ones, and what is hidden in it. Both are read from the names in each equation."""

from collections import defaultdict

from woulda.envs.intervened import ARM, PHASE, IntervenedModel
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.walks import reach

HIDDEN = "prev(?)"  # stands for every hidden variable that lasts


def state_variables(model: IntervenedModel) -> tuple[str, ...]:
    """What an agent would have to observe for its observation to be a Markov state.

    That is `t` and each `prev(V)` that can reach a reward, an ending, an observation or the intent, under the name of
    any observed variable that shows it. An unobserved one that moves by a fixed rule is a clock, and counts as `t`.
    """
    if not model.scm.sequential:
        return ()
    roles, equations = model.roles, model.system.equations
    parents = {name: expr.names for name, expr in equations.items()}
    parents |= {previous(name): (name,) for name in model.scm.carried}
    outcomes = [name for name in (roles.reward, roles.terminal, model.intent, *roles.observe) if name]
    needed = reach(outcomes, lambda name: parents.get(name, ()))
    children: dict[str, list[str]] = defaultdict(list)
    for name in needed:
        for parent in parents.get(name, ()):
            children[parent].append(name)
    draws = [name for name in needed if name in equations and equations[name].sites]
    uncertain = reach([ARM, PHASE, *draws], children.__getitem__)

    state = set()
    for name in needed - {ARM, PHASE, *equations}:
        if shown := _shown_as(model, name, children[name]):
            state.add(shown)
        elif name == "t":
            state.add("t")
        else:
            if name not in uncertain and _can_change(model, name):
                state.add("t")
            if name in uncertain or _starts_at_random(model, current(name), parents):
                state.add(name if current(name) in model.scm.observed else HIDDEN)
    return tuple(sorted(state))


def hidden_causes(model: IntervenedModel) -> list[str]:
    """The single values that an agent never sees and cannot affect, with the causes of its intent first."""
    scm, roles = model.scm, model.roles
    intent = [model.intent] if model.intent else []
    told = {*roles.observe, *model.feedback, *roles.targets, *model.after, "t"}
    own = {*scm.system.inputs, *scm.noise, *scm.equations}
    causes = model.system.ancestors([roles.reward, *model.after, *intent])
    names = [name for name in causes if name in own and name not in told and model.probe[name].ndim == 1]
    of_intent = set(model.system.ancestors(intent))
    return sorted(names, key=lambda name: name not in of_intent)


def _shown_as(model: IntervenedModel, name: str, readers: list[str]) -> str | None:
    """The observed variable that is this input, or a copy of it, or its next value where nothing else reads it."""
    observed, equations = model.roles.observe, model.system.equations
    if name in observed:
        return name
    if readers == [current(name)] and current(name) in observed:
        return current(name)
    return next((each for each in observed if each in readers and equations[each].op == "name"), None)


def _can_change(model: IntervenedModel, name: str) -> bool:
    """Whether `prev(V)` has several values, and V is more than a copy of it."""
    equation, values = model.system.equations[current(name)], model.network.values.get(name)
    return not (equation.op == "name" and equation.value == name) and (values is None or len(values) > 1)


def _starts_at_random(model: IntervenedModel, variable: str, parents: dict[str, tuple[str, ...]]) -> bool:
    """Whether a draw under `[initial]` can reach the variable, at any step."""
    start = model.scm.start
    carried = [current(name) for name in reach([variable], lambda name: parents.get(name, ())) if name != current(name)]
    return any(start.equations[name].sites for name in start.ancestors([variable, *carried]))
