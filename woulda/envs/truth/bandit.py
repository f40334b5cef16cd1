"""The truth of a bandit with finite observations and arms: the mean reward of each arm, by observation and intent."""

import functools
import math
from dataclasses import replace

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import ARM, PHASE
from woulda.envs.problem import Problem
from woulda.envs.truth.base import Optimum, Recommend, Truth
from woulda.envs.truth.means import mean_network
from woulda.scm_core.finite.elimination import MAX_FACTOR_CELLS, TooWideError, joint

_ESTIMATE_BUDGET = 20_000_000  # simulated steps, over all arms
_ESTIMATE_ROWS = (2_000, 400_000)  # for each arm


def bandit_truth(problem: Problem) -> Truth:
    """Exact by elimination where the model allows it, and otherwise estimated from paired simulations."""
    played = problem.played
    situation = (*[PHASE] * (played.phases > 1), *problem.roles.observe, *[played.intent or ""] * bool(played.intent))
    shape = played.phases, problem.observations.count, len(problem.arms) if played.intent else 1, len(problem.arms)
    if math.prod(shape) > MAX_FACTOR_CELLS:
        return Truth(Optimum(note=f"Observations, intents and arms have over {MAX_FACTOR_CELLS:,} combinations."))
    exact = _eliminate(problem, situation)
    chance, payoff, stderr = (*exact, 0.0) if exact else _estimate(problem, situation, math.prod(shape[:3]))
    chance, payoff = chance.reshape(shape[:3]), payoff.reshape(shape)  # P(obs, intent | phase), and times E[Y | ...]

    means = payoff / np.where(chance > 0, chance, 1)[..., None]
    natural = (np.einsum("poii->p", payoff) if played.intent else payoff[..., 0].sum(axis=(1, 2))).mean()
    blind, aware = payoff.sum(axis=2).max(axis=2).sum(axis=1), payoff.max(axis=3).sum(axis=(1, 2))
    gaps = means.max(axis=3, keepdims=True) - means
    optimum = Optimum(float(natural), float(blind.mean()), float(aware.mean()), "exact")
    return Truth(
        optimum
        if exact
        else replace(optimum, kind="estimate", stderr=stderr, note="Simulated: tables do not cover it."),
        float(payoff.mean(axis=(0, 3)).sum()),
        situation,
        gaps.reshape(-1, shape[3]),
        np.repeat(aware - blind, shape[1] * shape[2]),
        judge=functools.partial(_simple_regret, chance, gaps, played.period),
    )


def _eliminate(problem: Problem, situation: tuple[str, ...]) -> tuple[Array, Array] | None:
    network, mean = mean_network(problem.played, problem.roles.reward)
    if not network.covers([*situation, mean]):
        return None
    try:
        return joint(network, situation), joint(network, [*situation, ARM], [((mean,), network.values[mean])])
    except TooWideError:
        return None


def _estimate(problem: Problem, situation: tuple[str, ...], situations: int) -> tuple[Array, Array, float]:
    from woulda.envs.simulator import simulate

    arms, played = len(problem.arms), problem.played
    rows = int(np.clip(_ESTIMATE_BUDGET // arms // played.phases, *_ESTIMATE_ROWS))
    runs, episode = np.tile(np.arange(rows), played.phases), np.repeat(np.arange(played.phases) * played.period, rows)
    simulator = simulate(problem, runs, 0, stream="truth", episode=episode, feedback=False, situation=situation)
    where, payoff, spread = simulator.situation, np.empty((situations, arms)), 0.0
    for arm in range(arms):
        reward = simulator.step(np.full(len(runs), arm)).reward
        payoff[:, arm], spread = np.bincount(where, reward, situations) / rows, max(spread, float(reward.std()))
        simulator.restart(True, skip=-1)
    return np.bincount(where, minlength=situations) / rows, payoff, spread / math.sqrt(len(runs))


def _simple_regret(
    chance: Array, gaps: Array, period: int, recommend: Recommend, runs: int, steps: int
) -> dict[str, Array]:
    """The mean gap of what each run recommends, over observations and intents, in the phase of its last step."""
    phase, regret, zeros = (steps - 1) // period % len(chance), np.zeros(runs), np.zeros(runs, np.int32)
    for obs, intent in np.argwhere(chance[phase] > 0).tolist():
        regret += chance[phase, obs, intent] * gaps[phase, obs, intent, recommend(zeros + obs, zeros + intent, zeros)]
    return {"simple_regret": regret}
