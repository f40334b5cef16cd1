"""The ladder of causation for one action and one outcome."""

import math
import os
from typing import NamedTuple

from woulda._base import style
from woulda.envs.problem import Problem, open_model
from woulda.errors import WouldaError, suggest
from woulda.scm_core.base import require_one_step
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM
from woulda.teaching.charts import bars

_ACTIONS_IN_A_PANEL = 8


class Effect(NamedTuple):
    """The mean of `outcome`, or the probability of its `label`, as the finite `action` is seen, set or imagined."""

    scm: SCM
    action: str
    outcome: str
    label: str | None = None

    @property
    def values(self) -> list[object]:
        """The action's values."""
        return list(self.scm.network.values[self.action].tolist())

    @property
    def title(self) -> str:
        """What is measured."""
        return f"mean of {self.outcome}" if self.label is None else f"P({self.outcome} = {self.label})"

    def mean(self, seen: object = None, done: object = None) -> float:
        """Among those who would naturally take the action `seen`, had it been set to `done`. NaN if none would."""
        condition = "" if seen is None else f"`{self.action}`={seen!r}"
        if condition and not self.scm.query(f"P({condition})").value:
            return math.nan
        world = "" if done is None else f"[`{self.action}`={done!r}]"
        given = f" | {condition}" if condition else ""
        if self.label is None:
            return float(self.scm.query(f"E[`{self.outcome}`{world}{given}]"))
        return float(self.scm.query(f"P(`{self.outcome}`{world}={self.label!r}{given})"))


def plot_ladder(
    model: SCM | Problem | str | os.PathLike[str], action: str | None = None, outcome: str | None = None
) -> style.Figure:
    """See, do and imagine side by side, for each value of an action (Pearl and Mackenzie, 2018, "The Book of Why").

    The panels show E[Y | X=x], E[Y | do(X=x)] and E[Y[X=x] | X=x'].

    Args:
        model: A model or a problem, its name, or its file.
        action: The variable X, which has a few values. A problem brings its own.
        outcome: The variable Y. One that has labels is written with one, as in "lung=yes". A problem brings its reward.

    Returns:
        A matplotlib figure with three panels.

    Examples:
        >>> [round(float(bar.get_height()), 2) for bar in plot_ladder("greedy-casino").axes[2].patches]
        [0.15, 0.45, 0.45, 0.15]
    """
    effect = effect_of(model, action, outcome)
    values = effect.values
    figure, (see, do, imagine) = style.panels(3, size=(2.5, 2.7))
    names = {value: f"{effect.action} = {value}" for value in values}
    bars(see, [""], {names[x]: [effect.mean(seen=x)] for x in values})
    bars(do, [""], {names[x]: [effect.mean(done=x)] for x in values})
    bars(imagine, values, {names[x]: [effect.mean(seen, x) for seen in values] for x in values})
    see.set(xticks=[], xlabel="each among its own choosers")
    do.set(xticks=[], xlabel="each imposed on everyone")
    imagine.set_xlabel("imposed on those who chose")
    lows, highs = zip(*(axes.get_ylim() for axes in figure.axes), strict=True)
    for axes, title in zip(figure.axes, ("1. See", "2. Do", "3. Imagine"), strict=True):
        axes.set_ylim(min(lows), max(highs))
        axes.set_title(title, fontsize=10)
    see.set_ylabel(style.plain(effect.title, 32))
    style.legend(figure)
    return figure


def effect_of(model: SCM | Problem | str | os.PathLike[str], action: str | None, outcome: str | None) -> Effect:
    """The effect that a user names, checked."""
    if not isinstance(model, SCM | Problem):
        scm, problem = open_model(os.fspath(model), {})
        model = problem or scm
    if isinstance(model, Problem):
        action = action or model.roles.action
        outcome = outcome or model.roles.reward
        model = model.scm
    require_one_step(model, "Draw")
    if action is None or outcome is None:
        raise WouldaError(f"Name the action and the outcome in {model.name!r}, as in plot_ladder(model, 'X', 'Y').")
    name = outcome
    label = None
    if outcome not in model.equations and "=" in outcome:
        name, _, label = outcome.partition("=")
        name = name.strip()
        label = label.strip("='\" ")
    for given in (action, name):
        if given not in model.equations:
            raise WouldaError(f"{model.name!r} has no variable {given!r}. {suggest(given, model.equations)}")
    if not 1 <= len(model.network.values.get(action, ())) <= _ACTIONS_IN_A_PANEL:
        raise WouldaError(
            f"{action} must have at most {_ACTIONS_IN_A_PANEL} values to be drawn. List some under [values]."
        )
    if is_text(model.probe[name]) != (label is not None):
        example = f"{name}={model.probe[name][0]}" if label is None else name
        raise WouldaError(f"The outcome is a number, or a variable with one of its labels. Write {example!r}.")
    return Effect(model, action, name, label)
