"""`woulda.make_agent`, and the agent that it returns."""

import inspect
import operator
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from woulda._base.generators import PrivateGenerators
from woulda.agents.registry import AgentSpec
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError, suggest, whole
from woulda.experiments.own_loop.turns import TurnTaker
from woulda.experiments.play.setting import Player, Setting
from woulda.experiments.runner.arguments import AgentLike, LogsLike, ModelLike, ProblemLike
from woulda.experiments.runner.experiment import RUN_LIMIT, Experiment
from woulda.experiments.runner.grid import spread
from woulda.scm_core.noise import resolve_seed

Action: TypeAlias = Any  # Its type depends on the problem, as those of a `Step`'s fields do.


class LoopAgent:
    """An agent for one run, which takes and gives single values in the problem's own terms.

    Those are the terms of the problem's Gymnasium environment. Any other attribute is the agent's own, such as
    `conclusions` or `means`.

    Attributes:
        briefing: What it was told.
    """

    def __init__(self, setting: Setting, runs: range) -> None:
        with setting.seeded(runs):
            self._turns = TurnTaker(setting, Player.of(setting, runs))
            self._call = PrivateGenerators().call if setting.agent.entry.uses_torch else operator.call
        self._title = f"{setting.agent.label!r} for {setting.problem.name!r}"
        self.briefing: Briefing = self._turns.agent.briefing

    def __repr__(self) -> str:
        return f"<Agent {self._title}>"

    def act(self, obs: object = None, intent: object = None, t: int | None = None, mask: object = None) -> Action:
        """Choose the next action.

        Args:
            obs: The observation, if the problem has one.
            intent: The action that would have come naturally. A blind agent ignores it.
            t: The step within the episode. By default, the one after that of the last `update`.
            mask: Which actions are allowed now, besides what the problem rules out by itself.

        Returns:
            An `int` where actions are numbered, and otherwise an array or a point of the environment's action space.
        """
        return self._call(self._turns.act, obs, intent, t, mask)

    def update(
        self,
        *unnamed: object,
        obs: object = None,
        intent: object = None,
        action: object = None,
        reward: float | None = None,
        feedback: Mapping[str, object] | None = None,
        next_obs: object = None,
        next_intent: object = None,
        terminated: bool | None = None,
        truncated: bool | None = None,
        t: int | None = None,
        **unknown: object,
    ) -> None:
        """Learn from one step, whose fields are those of a `Step`. A step that is refused changes nothing.

        Args:
            *unnamed: Are refused.
            obs: What was seen before acting, if the problem shows anything.
            intent: The action that would have come naturally. A blind agent ignores it.
            action: What was done.
            reward: What it earned.
            feedback: The variables that were revealed after the action, by name, for an agent that reads them.
            next_obs: What was seen next. A bandit does without it.
            next_intent: The intent that goes with that.
            terminated: Whether the episode ended for good. It is needed only where episodes can end early.
            truncated: Whether it was cut off. By default, that happens at the problem's time limit.
            t: The step within the episode. By default, steps come in order.
            **unknown: Are refused.
        """
        if unnamed:
            raise WouldaError("update takes keywords: update(obs=..., action=..., reward=...), or **step._asdict().")
        for name in unknown:
            raise WouldaError(f"update has no keyword {name!r}. {suggest(name, Step._fields)}")
        self._call(
            self._turns.update, obs, intent, action, reward, feedback, next_obs, next_intent, terminated, truncated, t
        )

    def recommend(self, obs: object = None, intent: object = None, t: int | None = None, mask: object = None) -> Action:
        """Give its best guess, without exploring or learning.

        Args:
            obs: The observation, if the problem has one.
            intent: The action that would have come naturally. A blind agent ignores it.
            t: The step within the episode, wherever the best action may depend on it.
            mask: Which actions are allowed now, besides what the problem rules out by itself.

        Returns:
            An action, as from `act`.
        """
        return self._call(self._turns.recommend, obs, intent, t, mask)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what it has learned, for the option `load` (docs/long-runs.md).

        Args:
            path: The file. A class of your own needs `state_dict` and `load_state_dict`.
        """
        self._turns.agent.save(path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._turns.agent.unwrapped, name)


def make_agent(
    agent: AgentLike,
    problem: ProblemLike,
    steps: int = 1000,
    *,
    seed: int = 0,
    run: int = 0,
    logs: "LogsLike | None" = None,
    model: "ModelLike | None" = None,
    delay: int = 0,
    batch: int = 1,
) -> LoopAgent:
    """Build an agent for a loop of your own (docs/own-loop.md). It is briefed as in `woulda.run`.

    Args:
        agent: A name, a class, `"module:Class"`, or a dict of `name` and options.
        problem: What the loop plays: a `Problem`, a name from the catalogue, a file, a Gymnasium id, or a table.
        steps: How many steps it plans for. With 0, it learns only from `logs`.
        seed: Decides the agent's noise, and that of any logs that are drawn.
        run: The number of the run, among those of `woulda.run` with the same other arguments.
        logs: The offline data that it is granted: a `Log`, a table, a file, or keys such as `{"observational": 200}`.
        model: A model for an agent that asks for one: a problem in any form, or True for the problem's own.
        delay: How many further steps you expect to play before a step reaches `update`. Some agents plan for that.
        batch: How many steps you expect to hand to `update` in a row.

    Returns:
        An agent with `act`, `update` and `recommend`.

    Examples:
        >>> agent = make_agent("causal-thompson", "inevitable-regret", steps=50)
        >>> for intent in [0, 1] * 25:
        ...     action = agent.act(intent=intent)
        ...     agent.update(intent=intent, action=action, reward=action != intent)
        >>> agent.recommend(intent=0)
        1
    """
    run = whole("woulda.make_agent: run", run, RUN_LIMIT - 1, least=0)
    spec = AgentSpec.parse(agent)
    if spec.is_built_in and "n_envs" in inspect.signature(spec.entry.factory).parameters:
        spec = spec.with_options(n_envs=spec.options.get("n_envs", 1))
    table = {"problems": [problem], "agents": [spec], "steps": steps, "seed": resolve_seed(seed)}
    table |= {"logs": logs, "model": model, "delay": delay, "batch": batch}
    (cell,) = spread(replace(Experiment.parse(table, place="woulda.make_agent"), is_race=False)).cells
    return LoopAgent(cell.live_setting.of_run(run), range(run, run + 1))
