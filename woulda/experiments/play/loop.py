"""Playing runs, and judging what the agent has learned from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from woulda.arrays import Array
from woulda.envs.granted_logs import logged_rows
from woulda.envs.simulator import simulate
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.compiled import assemble
from woulda.envs.truth.base import MAX_TEST_STEPS
from woulda.errors import WouldaError
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Player, Setting

MAX_STEPS = 2**31 - 1
TEST_EPISODES = 100  # at least, in each run
_TEST_EPISODES_OF_A_COPY = 16
_BATCH_NUMBERS = 10_000_000  # in the tables and logs of one batch
_BATCH_ENVIRONMENTS = 16  # where each run is a Gymnasium environment
_BATCH_LANES = 2048  # runs times arms, so that a step's scratch space stays in the processor's cache


@dataclass(frozen=True)
class Scores:
    """Each metric at the end of each run (`finals`), and for some also at each of the `checkpoints` (`curves`)."""

    checkpoints: Array
    finals: dict[str, Array]
    curves: dict[str, Array]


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
    return Scores(batches[0].checkpoints, _joined([b.finals for b in batches]), _joined([b.curves for b in batches]))


def _play_batch(setting: Setting, runs: range, progress: Callable[[int], None] | None) -> Scores:
    match = Match(setting, runs, progress)
    match.finish()
    curves = match.curves()
    finals = {name: curve[:, -1].copy() for name, curve in curves.items()} | _judge(match)
    if hasattr(match.player.agent, "model_steps"):
        finals["model_steps"] = np.zeros(len(runs)) + match.player.agent.model_steps
    return Scores(match.ends, finals, curves)


def _joined(batches: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([batch[name].T for batch in batches], axis=-1).T for name in batches[0]}


def _batch_size(setting: Setting) -> int:
    problem = setting.problem
    if problem.simulator:
        return min(setting.agent.batch, _BATCH_ENVIRONMENTS)
    arms = max(len(problem.arms), 1)
    numbers = max(problem.observations.count, 1) * arms ** (1 + setting.intent) * 3 * (problem.horizon or 1)
    numbers += logged_rows(problem, setting.logs) if setting.has_logs else 0
    in_cache = max(64, _BATCH_LANES // arms) if assemble(problem, Options(feedback=False)) else setting.agent.batch
    return max(1, min(setting.agent.batch, in_cache, _BATCH_NUMBERS // numbers))


def _judge(match: Match) -> dict[str, Array]:
    """The metrics of the agent's recommendations: from the model where it gives them, and else from fresh episodes."""
    setting, player = match.setting, match.player
    if not hasattr(player.agent, "recommend"):
        return {}
    judge = None if getattr(player.agent, "remembers", False) else match.truth.judge
    scores = judge(player.recommend, match.simulator.size, setting.steps) if judge else {}
    wanted = {"final_return", *["success_rate"] * bool(setting.problem.roles.success)}
    if setting.problem.sequential and not wanted <= set(scores):
        scores = _test(setting, player, match.runs) | scores
    return {name: values.reshape(-1, player.copies).mean(axis=1) for name, values in scores.items()}


def _test(setting: Setting, player: Player, runs: range) -> dict[str, Array]:
    problem, success = setting.problem, setting.problem.roles.success
    simulator = simulate(
        problem,
        seed=setting.seed,
        **player.lanes(runs),
        stream="test",
        intent=setting.intent,
        feedback=False,
        record=(success,) if success else (),
        time_limit=None if problem.horizon or problem.time_limit else MAX_TEST_STEPS,
    )
    wanted = max(math.ceil(TEST_EPISODES / player.copies), _TEST_EPISODES_OF_A_COPY)
    returns, successes, episodes = np.zeros((3, simulator.size))
    while (counting := episodes < wanted).any():
        step = simulator.step_checked(player.recommend(simulator.obs, simulator.intent, simulator.t))
        ended = counting & (step.terminated | step.truncated)
        returns += counting * step.reward * problem.discount**step.t
        successes += ended & (simulator.recorded[success] != 0 if success else False)
        episodes += ended
    return {"final_return": returns / wanted} | ({"success_rate": successes / wanted} if success else {})
