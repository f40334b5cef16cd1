"""Playing runs, and judging what the agent has learned from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from woulda.agents.kernel_agent import KernelAgent
from woulda.arrays import Array
from woulda.envs.granted_logs import logged_numbers
from woulda.envs.simulator import simulate
from woulda.envs.simulator.assembly import assemble
from woulda.envs.simulator.base import Options
from woulda.envs.truth.base import MAX_TEST_STEPS
from woulda.errors import WouldaError
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Player, Setting

MAX_STEPS = 2**31 - 1
TEST_EPISODES = 100  # at least, in each run
_TEST_EPISODES_OF_A_COPY = 16
_BATCH_NUMBERS = 10_000_000  # in the tables and logs of one batch
_BATCH_ENVIRONMENTS = 16  # where each run is a Gymnasium environment
_CACHED_LANES = 2048  # runs times arms, so that a step's scratch space stays in the processor's cache
_MOST_LANES = 2**18  # where that would leave under 64 runs
_CACHED_NUMBERS = 2**19  # in the tables of a batch, unless that leaves under 32 runs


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
    tables = max(problem.observations.count, 1) * arms ** (1 + setting.intent) * 3 * (problem.horizon or 1)
    tables = tables if setting.agent.entry.tabular else 1
    logs = logged_numbers(problem, setting.logs) if setting.has_logs else 0
    limits = [setting.agent.batch, _BATCH_NUMBERS // (tables + logs), _MOST_LANES // arms]
    if not assemble(problem, Options(feedback=False)).registers.calls:  # A call to Python is best shared widely.
        limits += [max(64, _CACHED_LANES // arms), max(32, _CACHED_NUMBERS // tables)]
    return max(1, min(limits))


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
    """An agent that answers many questions at once plays all its episodes side by side, and others in turn."""
    problem, success, lanes = setting.problem, setting.problem.roles.success, player.lanes(runs)
    wanted = max(math.ceil(TEST_EPISODES / player.copies), _TEST_EPISODES_OF_A_COPY)
    abreast = wanted if isinstance(player.agent, KernelAgent) and not problem.simulator else 1
    simulator = simulate(
        problem,
        np.tile(lanes["runs"], abreast),
        setting.seed,
        episode=(np.arange(abreast)[:, None] + lanes["episode"]).ravel(),
        stream="test",
        intent=setting.intent,
        feedback=False,
        record=(success,) if success else (),
        time_limit=None if problem.horizon or problem.time_limit else MAX_TEST_STEPS,
    )

    def recommend(obs: Array, intent: Array | None, t: Array) -> Array:
        if abreast == 1:
            return player.recommend(obs, intent, t)
        seen = player.shown(obs), 0 * t if intent is None else intent, t
        return player.recommend(*np.reshape(seen, (3, abreast, -1))).ravel()

    returns, successes, episodes = np.zeros((3, simulator.size))
    while (counting := episodes * abreast < wanted).any():
        step = simulator.step_checked(recommend(simulator.obs, simulator.intent, simulator.t))
        ended = counting & (step.terminated | step.truncated)
        returns += counting * step.reward * problem.discount**step.t
        successes += ended & (simulator.recorded[success] != 0 if success else False)
        episodes += ended
    totals = {"final_return": returns} | ({"success_rate": successes} if success else {})
    return {name: total.reshape(abreast, -1).cumsum(axis=0)[-1] / wanted for name, total in totals.items()}
