"""One trained agent, to look at or to keep."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, overload

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.saved import as_path
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.play.match import Match
from woulda.experiments.runner.arguments import AgentLike, CurriculumLike, LogsLike, ModelLike, ProblemLike
from woulda.experiments.runner.experiment import RUN_LIMIT, Experiment
from woulda.experiments.runner.grid import spread
from woulda.scm_core.noise import resolve_seed

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

UsersAgent = TypeVar("UsersAgent")
Values: TypeAlias = float | np.number | Sequence[float] | Sequence[Sequence[float]] | Array


class TrainedAgent(Protocol):
    """A built-in agent at the end of one run. It can go on playing. Not every family has every attribute.

    Attributes:
        briefing: What it was told.
        conclusions: What it has concluded, in sentences, such as that the graph lacks an edge.
        means: Of a count-based agent: each arm's mean reward, as `[run, context, arm]`.
        plays: Of a count-based agent: how often each arm was played, likewise.
        model: Of an agent of Stable-Baselines3: its algorithm.
    """

    briefing: Briefing
    conclusions: list[str]
    means: Array
    plays: Array
    model: "BaseAlgorithm"

    def act(self, obs: Values, intent: Values | None, t: Values | None = None) -> Array:
        """Choose the next action.

        Args:
            obs: The observation.
            intent: The action that it was about to take, or None.
            t: The step within the episode, which a bandit agent can do without.

        Returns:
            An array that holds the one action.
        """

    def update(self, step: Step) -> None:
        """Learn from one step.

        Args:
            step: What happened.
        """

    def recommend(self, obs: Values, intent: Values | None, t: Values | None = None) -> Array:
        """Give its best guess, without exploring or learning.

        Args:
            obs: An observation, or an array of them.
            intent: The intent that goes with each, or None.
            t: The step that goes with each.

        Returns:
            An action for each.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what it has learned, for the option `load` (docs/long-runs.md). Loading runs no code from the file.

        Args:
            path: The file. An agent of Stable-Baselines3 writes that library's own, with `.zip` by default.
        """


@overload
def train(
    problem: ProblemLike,
    agent: type[UsersAgent],
    steps: int,
    *,
    seed: int = 0,
    run: int = 0,
    logs: "LogsLike | None" = None,
    model: "ModelLike | None" = None,
    curriculum: CurriculumLike | None = None,
    delay: int = 0,
    batch: int = 1,
    save: str | os.PathLike[str] | None = None,
) -> UsersAgent: ...
@overload
def train(
    problem: ProblemLike,
    agent: str | Mapping[str, object],
    steps: int,
    *,
    seed: int = 0,
    run: int = 0,
    logs: "LogsLike | None" = None,
    model: "ModelLike | None" = None,
    curriculum: CurriculumLike | None = None,
    delay: int = 0,
    batch: int = 1,
    save: str | os.PathLike[str] | None = None,
) -> TrainedAgent: ...
def train(
    problem: ProblemLike,
    agent: AgentLike,
    steps: int,
    *,
    seed: int = 0,
    run: int = 0,
    logs: "LogsLike | None" = None,
    model: "ModelLike | None" = None,
    curriculum: CurriculumLike | None = None,
    delay: int = 0,
    batch: int = 1,
    save: str | os.PathLike[str] | None = None,
) -> object:
    """Play one run of `woulda.run`, and return the agent as it stands at the end.

    Args:
        problem: A `Problem`, a name from the catalogue, a file, a Gymnasium id, or a table.
        agent: A name, a class, `"module:Class"`, or a dict of `name` and options.
        steps: How many steps of the real environment it plays. With 0, it learns only from `logs`.
        seed: Decides all noise: the world's, the logs' and the agent's.
        run: The number of the run, among those of `woulda.run` with the same other arguments.
        logs: The offline data that it is granted: a `Log`, a table, a file, or keys such as `{"observational": 200}`.
        model: A model for an agent that asks for one: a problem in any form, or True for the problem's own.
        curriculum: Source problems that are played first, in order and unscored, such as
            `[{"problem": "easy.toml", "steps": 5000}]` (docs/transport.md).
        delay: How many further steps are played before a step reaches the agent's `update`.
        batch: How many steps reach `update` together. What is still waiting arrives after the last step.
        save: A file to write the agent to, for the option `load`. A class of your own needs `state_dict` and
            `load_state_dict` for that (docs/long-runs.md).

    Returns:
        The instance of your class, or a built-in agent with `act`, `update`, `recommend` and `save`. Count-based
        agents show their `means` and `plays`, and those of Stable-Baselines3 have their `model`.

    Examples:
        >>> train("inevitable-regret", "causal-thompson", steps=100).means[0].tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    if run not in range(RUN_LIMIT):
        raise WouldaError(f"woulda.train: run is {run!r}. Give a whole number from 0 to {RUN_LIMIT - 1:,}.")
    table = {"problems": [problem], "agents": [agent], "steps": steps, "seed": resolve_seed(seed)}
    table |= {"logs": logs, "model": model, "curriculum": curriculum or (), "delay": delay, "batch": batch}
    (cell,) = spread(replace(Experiment.parse(table, place="woulda.train"), is_race=False)).cells
    setting = cell.live_setting.of_run(int(run))
    runs = range(int(run), int(run) + 1)
    with setting.seeded(runs):
        match = Match(setting, runs)
        trained = match.player.agent
        if save is not None:  # A fault is best met before it trains.
            as_path(save)
            if not setting.agent.is_built_in:
                trained.snapshot(of_the_run=False)
        match.finish()
    if save is not None:
        trained.save(save)
    return trained.unwrapped
