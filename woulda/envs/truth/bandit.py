"""The truth of a bandit with finite observations and arms: the mean reward of each arm, by observation and intent."""

import functools
import math

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import ARM, PHASE
from woulda.envs.problem import Problem
from woulda.envs.truth.base import Optimum, Recommend, Truth
from woulda.envs.truth.means import mean_network
from woulda.scm_core.finite.elimination import MAX_FACTOR_CELLS, TooWideError, joint
from woulda.scm_core.graphs.walks import reach

_ESTIMATE_BUDGET = 20_000_000  # simulated steps, over all arms
_ESTIMATE_ROWS = (2_000, 400_000)  # for each arm
_ROWS_IN_EACH = 200  # situation, on average
_JUDGED_CELLS = 2**20  # situations times runs, at once


def bandit_truth(problem: Problem) -> Truth | None:
    """Exact by elimination where the model allows it, or else from paired simulations, if situations are few.

    With few rows in each, the best arm's mean would only be the luckiest.
    """
    played, arms = problem.played, len(problem.arms)
    seen = (*[PHASE] * (played.phases > 1), *problem.roles.observe, *filter(None, [played.intent]))
    situation = seen[:-1] if played.intent and not _is_confounded(problem, played.intent) else seen
    intents = arms if played.intent else 1
    shape = played.phases, problem.observations.count, intents if situation == seen else 1, arms
    if math.prod(shape) > MAX_FACTOR_CELLS:
        return None
    exact = _eliminate(problem, seen, situation)
    rows = int(np.clip(_ESTIMATE_BUDGET // arms // played.phases, *_ESTIMATE_ROWS))
    if not exact and rows < _ROWS_IN_EACH * shape[1] * shape[2]:
        return None
    chance, payoff, stderr = (*exact, 0.0) if exact else _estimate(problem, seen, intents, shape, rows)
    chance = chance.reshape(*shape[:2], intents)  # P(obs, intent | phase)
    payoff = payoff.reshape(shape)  # P(situation | phase) E[Y | situation, do(arm)]

    share = chance.reshape(*shape[:3], -1).sum(axis=3, keepdims=True)
    means = payoff / np.where(share > 0, share, 1)
    gaps, spread = means.max(axis=3, keepdims=True) - means, (*chance.shape, arms)
    natural = np.einsum("poi,poii->p", chance, np.broadcast_to(means, spread)[..., :intents])
    blind, aware = payoff.sum(axis=2).max(axis=2).sum(axis=1), payoff.max(axis=3).sum(axis=(1, 2))
    kind, note = ("exact", "") if exact else ("estimate", "Simulated: tables do not cover it.")
    return Truth(
        Optimum(float(natural.mean()), float(blind.mean()), float(aware.mean()), kind, stderr, note),
        float(payoff.mean(axis=(0, 3)).sum()),
        situation,
        gaps.reshape(-1, arms),
        np.repeat(aware - blind, shape[1] * shape[2]),
        judge=functools.partial(_simple_regret, chance, np.broadcast_to(gaps, spread), played.period),
    )


def _is_confounded(problem: Problem, intent: str) -> bool:
    """Whether the intent may tell of the reward what the observations do not. If not, its axis would only repeat."""
    system, shown = problem.played.system, {*problem.roles.observe, PHASE}
    causes = reach([intent], lambda name: set(system.equations[name].names) - shown)
    return not causes.isdisjoint(system.ancestors([problem.roles.reward, *shown]))


def _eliminate(problem: Problem, seen: tuple[str, ...], situation: tuple[str, ...]) -> tuple[Array, Array] | None:
    network, mean = mean_network(problem.played, problem.roles.reward)
    if not network.covers([*seen, mean]):
        return None
    try:
        return joint(network, seen), joint(network, [*situation, ARM], [((mean,), network.values[mean])])
    except TooWideError:
        return None


def _estimate(
    problem: Problem, seen: tuple[str, ...], intents: int, shape: tuple[int, ...], rows: int
) -> tuple[Array, Array, float]:
    from woulda.envs.simulator import simulate

    played, (phases, observations, told, arms) = problem.played, shape
    runs, episode = np.tile(np.arange(rows), phases), np.repeat(np.arange(phases) * played.period, rows)
    simulator = simulate(problem, runs, 0, stream="truth", episode=episode, feedback=False, situation=seen)
    chance = np.bincount(simulator.situation, minlength=phases * observations * intents) / rows
    where, payoff, spread = simulator.situation // (intents // told), np.empty((math.prod(shape[:3]), arms)), 0.0
    for arm in range(arms):
        reward = simulator.step(np.full(len(runs), arm)).reward
        payoff[:, arm], spread = np.bincount(where, reward, len(payoff)) / rows, max(spread, float(reward.std()))
        simulator.restart(True, skip=-1)
    return chance, payoff, spread / math.sqrt(len(runs))


def _simple_regret(
    chance: Array, gaps: Array, period: int, recommend: Recommend, runs: int, steps: int
) -> dict[str, Array]:
    """The mean gap of what each run recommends, over observations and intents, in the phase of its last step."""
    phase = (steps - 1) // period % len(chance)
    obs, intent = np.argwhere(chance[phase] > 0).astype(np.int32).T[..., None]
    regret, size = np.zeros(runs), max(1, _JUDGED_CELLS // runs)
    for seen, meant in ((obs[at : at + size], intent[at : at + size]) for at in range(0, len(obs), size)):
        lost = chance[phase, seen, meant] * gaps[phase, seen, meant, recommend(seen, meant, 0 * seen)]
        lost[0] += regret
        regret = lost.cumsum(axis=0)[-1]  # It adds up each run in the same order, in any batch.
    return {"simple_regret": regret}
