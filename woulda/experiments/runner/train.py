"""One trained agent, to look at or to keep."""

import os
from collections.abc import Mapping
from typing import Any

from woulda.agents.registry import AgentSpec
from woulda.agents.single_run import OnePerRun
from woulda.envs.briefing import LogSizes
from woulda.envs.problem import Problem
from woulda.experiments.play.loop import check
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Setting
from woulda.files import validate
from woulda.scm_core.noise import resolve_seed


def train(
    problem: Problem | str | os.PathLike[str],
    agent: Any,
    steps: int,
    *,
    seed: int = 0,
    run: int = 0,
    logs: Mapping[str, Any] | None = None,
) -> Any:
    """The agent as it stands at the end of one run of `woulda.run`, which takes the same arguments.

    Count-based agents show their `means` and `plays`, and deep ones have their `model` and `save(path)`.

    >>> train("inevitable-regret", "causal-thompson", steps=100).means[0].tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    sizes = validate(LogSizes, logs or {}, "logs")
    setting = Setting(Problem.load(problem), AgentSpec.parse(agent), steps, resolve_seed(seed), sizes)
    check(setting)
    match = Match(setting, range(run, run + 1))
    match.finish()
    trained = match.player.agent
    return trained.agents[0] if isinstance(trained, OnePerRun) else trained
