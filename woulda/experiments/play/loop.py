"""Playing runs, a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.offline_data import logged_numbers
from woulda.errors import WouldaError
from woulda.experiments.play.judging import judge
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Player, Setting

MAX_STEPS = 2**31 - 1
_BATCH_NUMBERS = 10_000_000  # in the tables and logs of one batch
_CACHED_LANES = 2048  # runs times arms, so that a step's scratch space stays in the processor's cache
_MOST_LANES = 2**18  # where that would leave under 64 runs
_CACHED_NUMBERS = 2**19  # in the tables of a batch, unless that leaves under 32 runs


@dataclass(frozen=True)
class Scores:
    """Each metric at the end of each run (`finals`), and for some also at each of the `checkpoints` (`curves`).

    Where a metric rests on estimated means, `errors` holds the standard error that they leave in it, as
    `[run, checkpoint]`. `absent` says why a metric that such a problem could have is missing.
    """

    checkpoints: Array
    finals: dict[str, Array]
    curves: dict[str, Array]
    errors: dict[str, Array]
    absent: dict[str, str]


def check(setting: Setting) -> None:
    """Raise a `WouldaError` if the agent does not suit the problem."""
    if not 0 < setting.steps <= MAX_STEPS:
        raise WouldaError(f"steps must be from 1 to {MAX_STEPS:,}, not {setting.steps}.")
    Player.of(setting, range(1))


def play(setting: Setting, runs: range, progress: Callable[[int], None] | None = None) -> Scores:
    """Play these runs. Run k comes out the same in any batch. `progress(n)` hears of each n further steps."""
    size = _batch_size(setting)
    batches = [_play_batch(setting, runs[first : first + size], progress) for first in range(0, len(runs), size)]
    if len(batches) == 1:
        return batches[0]
    absent = {name: reason for batch in batches for name, reason in batch.absent.items()}

    def joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
        names = [name for name in parts[0] if name not in absent]
        return {name: np.concatenate([part[name].T for part in parts], axis=-1).T for name in names}

    finals, curves = joined([batch.finals for batch in batches]), joined([batch.curves for batch in batches])
    return Scores(batches[0].checkpoints, finals, curves, joined([batch.errors for batch in batches]), absent)


def _play_batch(setting: Setting, runs: range, progress: Callable[[int], None] | None) -> Scores:
    match = Match(setting, runs, progress)
    match.finish()
    curves, (judged, absent) = match.curves(), judge(match)
    if "episode_return" in curves and np.isnan(curves["episode_return"][:, -1]).any():
        del curves["episode_return"]
        absent["episode_return"] = "Some runs finished no episode. Give them more steps."
    if match.truth.no_regret:
        regrets = ["counterfactual_regret", "interventional_regret"]
        if match.player.briefing.can_end:
            regrets.append("episode_regret")
        absent |= dict.fromkeys(regrets, match.truth.no_regret)
    errors = {name: curves.pop(f"{name}_error") for name in list(curves) if f"{name}_error" in curves}
    if "simple_regret_error" in judged:
        errors["simple_regret"] = judged.pop("simple_regret_error")[:, None].repeat(len(match.ends), axis=1)
    finals = {name: curve[:, -1].copy() for name, curve in curves.items()} | judged
    if hasattr(match.player.agent, "model_steps"):
        finals["model_steps"] = np.zeros(len(runs)) + match.player.agent.model_steps
    return Scores(match.ends, finals, curves, errors, absent)


def _batch_size(setting: Setting) -> int:
    problem = setting.problem
    arms = max(len(problem.arms), 1)
    stages = problem.horizon or (problem.time_limit if "t" in problem.state else None) or 1
    tables = max(problem.observations.count, 1) * arms ** (1 + setting.intent) * 3 * stages
    tables = tables if setting.agent.entry.tabular else 1
    logs = logged_numbers(problem, setting.logs) if setting.has_logs else 0
    limits = [setting.agent.batch, _BATCH_NUMBERS // (tables + logs), _MOST_LANES // arms]
    if problem.largest_batch:
        limits.append(problem.largest_batch)
    if not problem.calls_python:  # A call to Python is best shared widely.
        limits += [max(64, _CACHED_LANES // arms), max(32, _CACHED_NUMBERS // tables)]
    return max(1, min(limits))
