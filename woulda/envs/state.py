"""What one step of a problem takes from the steps before it. This is read from which names each equation holds."""

from collections import defaultdict

from woulda.envs.played import ARM, PHASE
from woulda.envs.problem import Problem
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.walks import reach

HIDDEN = "prev(?)"  # stands for every hidden variable that lasts


def state_variables(problem: Problem) -> tuple[str, ...]:
    """What an agent would have to observe for its observation to be a Markov state.

    That is `t` and each `prev(V)` that can reach a reward, an ending, an observation or the intent, under the name of
    any observed variable that shows it. An unobserved one that moves by a fixed rule is a clock, and counts as `t`.

    >>> state_variables(Problem.load("treatment-regime"))
    ('prev(?)', 'prev(S)', 'prev(S1)', 'prev(X)', 't')
    """
    if not problem.scm.sequential:
        return ()
    roles, played, equations = problem.roles, problem.played, problem.played.system.equations
    parents = {name: expr.names for name, expr in equations.items()}
    parents |= {previous(name): (name,) for name in problem.scm.carried}
    outcomes = [name for name in (roles.reward, roles.terminal, played.intent, *roles.observe) if name]
    needed = reach(outcomes, lambda name: parents.get(name, ()))
    children: dict[str, list[str]] = defaultdict(list)
    for name in needed:
        for parent in parents.get(name, ()):
            children[parent].append(name)
    draws = [name for name in needed if name in equations and equations[name].sites]
    uncertain = reach([ARM, PHASE, *draws], children.__getitem__)

    state = set()
    for name in needed - {ARM, PHASE, *equations}:
        if shown := _shown_as(problem, name, children[name]):
            state.add(shown)
        elif name == "t":
            state.add("t")
        else:
            if name not in uncertain and _can_change(problem, name):
                state.add("t")
            if name in uncertain or _starts_at_random(problem, current(name), parents):
                state.add(name if current(name) in problem.scm.observed else HIDDEN)
    return tuple(sorted(state))


def _shown_as(problem: Problem, name: str, readers: list[str]) -> str | None:
    """The observed variable that is this input, or a copy of it, or its next value where nothing else reads it."""
    observed, equations = problem.roles.observe, problem.played.system.equations
    if name in observed:
        return name
    if readers == [current(name)] and current(name) in observed:
        return current(name)
    return next((each for each in observed if each in readers and equations[each].op == "name"), None)


def _can_change(problem: Problem, name: str) -> bool:
    """Whether `prev(V)` has several values, and V is more than a copy of it."""
    equation, values = problem.played.system.equations[current(name)], problem.played.network.values.get(name)
    return not (equation.op == "name" and equation.value == name) and (values is None or len(values) > 1)


def _starts_at_random(problem: Problem, variable: str, parents: dict[str, tuple[str, ...]]) -> bool:
    """Whether a draw under `[initial]` can reach the variable, at any step."""
    start = problem.scm.start
    carried = [current(name) for name in reach([variable], lambda name: parents.get(name, ())) if name != current(name)]
    return any(start.equations[name].sites for name in start.ancestors([variable, *carried]))
