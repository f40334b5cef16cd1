"""What happens to estimates and to regret as confounding grows."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from woulda._base import style
from woulda._base.statistics import critical_value
from woulda.envs.logs.collect import collect
from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.experiments.api import run
from woulda.experiments.runner.arguments import AgentsLike
from woulda.offline.offpolicy.api import evaluate
from woulda.teaching.ladder import effect_of

STRENGTH = "strength"
_LOGGED_STEPS = 50_000  # at each strength, where the estimates are not exact


def plot_confounding(
    problem: Problem | str | os.PathLike[str],
    agents: AgentsLike | None = None,
    *,
    parameter: str = STRENGTH,
    values: Sequence[float] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    runs: int = 50,
    steps: int = 1000,
    seed: int = 0,
) -> style.Figure:
    """Plot what natural logs suggest beside the truth, and agents' regret, as confounding grows.

    A problem with no `strength` is given one: the probability that the natural action follows its equation, and is not
    random (Bareinboim, Forney and Pearl, 2015).

    Args:
        problem: A problem with a finite `action`, its name in the catalogue, or its file.
        agents: As for `run`. By default, a standard learner with and without its intent.
        parameter: The constant that is varied.
        values: Its values.
        runs: Runs of each agent at each value.
        steps: Steps of each run.
        seed: The seed of all runs and logs.

    Returns:
        A matplotlib figure with two panels.

    Examples:
        >>> figure = plot_confounding("greedy-casino", ["random"], values=[0, 1], runs=2, steps=10)
        >>> figure.axes[0].lines[1].get_ydata().round(2).tolist()
        [0.3, 0.15]
    """
    problem = Problem.load(problem)
    if problem.roles.decisions or problem.masked:
        raise WouldaError(
            f"The picture compares the values of one action, each of which can always be taken. Give {problem.name!r} "
            "one `action`, and no `allowed`."
        )
    if problem.roles.action is None or not len(problem.arms):
        raise WouldaError(f"{problem.name!r} has no finite natural action to confound. Give a problem with `action`.")
    if parameter == STRENGTH and STRENGTH not in problem.scm.constants:
        problem = _diluted(problem, problem.roles.action)
    values = sorted(np.asarray(values).tolist())
    swept = f"problem.{parameter}"
    if agents is None:
        agents = _standard_learners(problem)
    results = run(problem, agents, runs, steps, seed, sweep={swept: values}, progress=False)
    figure, (estimates, regret) = style.panels(2, size=(3.7, 2.8))
    problems = [problem.with_parameters(**{parameter: value}) for value in values]
    if problem.sequential:
        _draw_policy(estimates, values, problems, seed)
    else:
        _draw_arms(estimates, values, problems)
    metric = results.headline()
    for (label,), rows in results.summary().filter(metric=metric).group_by("agent", maintain_order=True):
        mean = rows["mean"].to_numpy()
        half = critical_value(runs) * rows["stderr"].to_numpy()
        style.band(regret, str(label), rows[swept].to_numpy(), mean, mean - half, mean + half, marker=True)
    estimates.set_title("What the logs suggest", fontsize=10)
    regret.set_title(f"Learning for {steps:,} steps", fontsize=10)
    estimates.set_xlabel(style.plain(parameter))
    regret.set(xlabel=style.plain(parameter), ylabel=metric.replace("_", " "))
    style.legend(figure)
    return figure


def _standard_learners(problem: Problem) -> AgentsLike:
    name = "q-learning" if problem.sequential else "thompson"
    if not problem.reveals_intent:
        return [name]
    return [name, {"name": name, "intent": True, "label": f"{name} with intent"}]


def _diluted(problem: Problem, action: str) -> Problem:
    """The problem whose natural action follows its equation only with the probability `strength`."""
    scm = problem.scm
    listed = problem.arms.values[action].tolist()
    own = f"{action} as written"
    equation = f"`{own}` if bernoulli({STRENGTH}) else {listed!r}[categorical({[1 / len(listed)] * len(listed)})]"
    diluted = dataclasses.replace(
        scm,
        constants={**scm.constants, STRENGTH: 1.0},
        equations={**scm.equations, own: scm.equations[action], action: equation},
        values={**scm.values, own: listed, action: listed},
        hidden=(*scm.hidden, own),
    )
    return Problem(diluted, hooks=problem.hooks, **problem.roles.model_dump(exclude_defaults=True))


def _draw_arms(axes: Axes, values: list[float], problems: list[Problem]) -> None:
    """Each arm's true mean, and its mean in an endless log."""
    effects = [effect_of(problem, None, None) for problem in problems]
    for place, value in enumerate(effects[0].values):
        truth = [effect.mean(done=value) for effect in effects]
        seen = [effect.mean(seen=value) for effect in effects]
        _draw_pair(axes, values, f"{effects[0].action} = {value}", truth, seen, place)
    axes.set_ylabel(style.plain(effects[0].title, 32))


def _draw_policy(axes: Axes, values: list[float], problems: list[Problem], seed: int) -> None:
    """The true return of acting at random, and its estimate by fitted Q on a natural log."""
    seen = []
    for problem in problems:
        episodes = max(_LOGGED_STEPS // (problem.horizon or problem.time_limit or 20), 500)
        log = collect(problem, "natural", episodes, seed=seed)
        seen.append(evaluate(log, "uniform", discount=problem.discount, estimators=["fitted-q"])["fitted-q"].value)
    _draw_pair(axes, values, "random play", [problem.random_value for problem in problems], seen, 0)
    axes.set_ylabel("return")


def _draw_pair(
    axes: Axes, x: list[float], name: str, truth: list[float], seen: Sequence[float | None], place: int
) -> None:
    """Colours are taken from the end of the palette, away from those of the agents beside them."""
    colour = style.COLOURS[-2 - place % (len(style.COLOURS) - 1)]
    axes.plot(x, np.array(truth, float), color=colour, linewidth=1.6, label=style.plain(f"{name}, in truth"))
    label = style.plain(f"{name}, from logs")
    axes.plot(
        x, np.array(seen, float), color=colour, linestyle="dashed", marker="ox+"[place % 3], markersize=4, label=label
    )
