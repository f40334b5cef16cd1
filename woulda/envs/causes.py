"""The hidden causes of `confound`: a small model that is played beside an environment, and does not read it."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from woulda._base.fingerprint import fingerprint
from woulda.envs.problem import Problem
from woulda.envs.simulator import Options
from woulda.errors import WouldaError
from woulda.scm_core.kernels import STEP
from woulda.scm_core.language.expression import Equation
from woulda.scm_core.language.parser import quoted
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import noise_key

_IDLE = "nothing_to_choose"  # the action of the problem that draws the causes
_NEVER = "never_true"  # its reward, and its ending
_AHEAD = 64  # steps that are drawn together
_problems: "weakref.WeakValueDictionary[str, Problem]" = weakref.WeakValueDictionary()  # which many copies share


class Causes:
    """Draws the causes of each step in turn. Each `stream` has noise of its own.

    Where no equation reads `t` or the last step, several steps are drawn at once, as the lanes of one batch. Noise is
    addressed by the step, so the values are the same.

    >>> causes = Causes({"gust": "breeze + t"}, {"breeze": "10"}, "example")
    >>> causes.start(seed=0)
    >>> causes.draw()["gust"], causes.draw()["gust"]
    (10, 11)
    """

    def __init__(self, each_step: Mapping[str, Equation] | SCM, each_episode: Mapping[str, Equation], stream: str):
        key = fingerprint([each_step, each_episode])
        self._problem = _problems.get(key) or _problems.setdefault(key, _problem_of(each_step, each_episode))
        self.names = self._problem.feedback
        has_memory = "t" in self._problem.state or (isinstance(each_step, SCM) and bool(each_step.initial))
        self._ahead = 1 if has_memory else _AHEAD
        self._simulator = self._problem.simulate([0] * self._ahead, 0, Options(stream=stream))
        self._coming: list[dict[str, Any]] = []  # the next one last
        self._drawn = 0  # steps of this episode

    def start(self, seed: int | None) -> None:
        """Begin the first episode of a seed or, with None, the next one."""
        if seed is None:
            self._simulator.restart(True, skip=1)
        else:
            episode, run = divmod(int(noise_key(seed, "causes")) % 2**62, 2**32)
            self._simulator.reset(np.full(self._ahead, run), episode)
        self._coming, self._drawn = [], 0

    def draw(self) -> dict[str, Any]:
        """The next step's values, with single numbers as plain Python ones."""
        if self._coming:
            return self._coming.pop()
        simulator = self._simulator
        if self._ahead > 1:
            simulator.state[STEP] = np.arange(self._drawn, self._drawn + self._ahead)[::-1]
            simulator.restart(False)
            self._drawn += self._ahead
        if fault := simulator.advance():
            raise simulator.error(fault)
        if self._ahead == 1:
            return simulator.feedback_of_first()
        self._coming = [{} for _ in range(self._ahead)]
        for name, rows in simulator.feedback().items():
            for values, value in zip(self._coming, rows.tolist() if rows.ndim == 1 else rows, strict=True):
                values[name] = value
        return self._coming.pop()


def _problem_of(each_step: Mapping[str, Equation] | SCM, each_episode: Mapping[str, Equation]) -> Problem:
    """A problem with nothing to choose, each of whose steps reveals the causes."""
    scm = each_step if isinstance(each_step, SCM) else None
    if scm and (scm.evidence or scm.interventions):
        raise WouldaError(f"{scm.name!r} holds evidence. Give a model that `abduct` has not changed.")
    drawn = {**each_step.noise, **each_step.equations} if isinstance(each_step, SCM) else dict(each_step)
    for name in each_episode:
        if name in drawn:
            raise WouldaError(f"{name!r} is among both the causes and per_episode. Give one of them another name.")
        drawn[name] = f"prev({quoted(name)})"
    initial = {**(scm.initial if scm else {}), **each_episode}
    build = functools.partial(SCM, name="causes", initial=initial, constants=scm.constants if scm else {})
    values = scm.values if scm else {}
    if drawn:
        build(equations=drawn, values=values)  # Its errors name only the user's variables.
    model = build(equations={**drawn, _IDLE: "0", _NEVER: "0"}, values={**values, _IDLE: [0, 1]})
    return Problem(model, action=_IDLE, reward=_NEVER, terminal=_NEVER, feedback=list(drawn))
