"""One trained agent, to look at or to keep."""

from typing import Any

from woulda.agents.single_run import OnePerRun
from woulda.errors import WouldaError
from woulda.experiments.play.match import Match
from woulda.experiments.runner.experiment import RUN_LIMIT, Experiment
from woulda.experiments.runner.grid import spread
from woulda.scm_core.noise import resolve_seed


def train(
    problem: Any, agent: Any, steps: int, *, seed: int = 0, run: int = 0, logs: Any = None, model: Any = None
) -> Any:
    """The agent as it stands at the end of the run numbered `run`, of `woulda.run` with the same other arguments.

    Count-based agents show their `means` and `plays`, and deep ones have their `model` and `save(path)`.

    >>> train("inevitable-regret", "causal-thompson", steps=100).means[0].tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    if run not in range(RUN_LIMIT):
        raise WouldaError(f"woulda.train: run is {run!r}. Give a whole number from 0 to {RUN_LIMIT - 1:,}.")
    table = {"problems": [problem], "agents": [agent], "steps": steps, "seed": resolve_seed(seed)}
    (cell,) = spread(Experiment.parse(table | {"logs": logs, "model": model}, place="woulda.train")).cells
    assert cell.setting is not None
    match = Match(cell.setting, range(int(run), int(run) + 1))
    match.finish()
    trained = match.player.agent
    return trained.agents[0] if isinstance(trained, OnePerRun) else trained
