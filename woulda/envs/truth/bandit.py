"""The truth of a bandit with finite observations and arms: the mean reward of each arm, by observation and intent."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.intervened import ARM, PHASE, IntervenedModel
from woulda.envs.truth.base import Optimum, Recommend, Regret, Truth, cross_fit
from woulda.envs.truth.means import mean_network
from woulda.scm_core.finite.elimination import MAX_FACTOR_CELLS, TooWideError, joint
from woulda.scm_core.walks import reach

_ESTIMATE_BUDGET = 20_000_000  # simulated steps, over all arms
_LEAST_ROWS, _BLOCK_ROWS = 2_000, 100_000  # for each arm
_ROWS_IN_EACH = 200  # situation, on average
_PRECISION = 0.005  # the standard error that is enough, as a share of what the best policy gains over chance
_JUDGED_CELLS = 2**20  # situations times runs, at once


class _Means(NamedTuple):
    """Sums over a bandit's situations, which are `[phase, obs, intent]`, or estimates of them.

    The intent's axis has length 1 where it tells nothing of the reward, except in `chance`.
    """

    chance: Array  # P(obs, intent | phase)
    payoff: Array  # P(situation | phase) E[Y | situation, do(arm)]
    aware: Array  # the same for the best arm
    blind: Array  # that of the best arm for each `[phase, obs]`
    stderr: float = 0.0  # of the optima
    error: Array | None = None  # of each arm's regret
    rows: int = 0  # from which `chance` was estimated


def bandit_truth(model: IntervenedModel) -> Truth | None:
    """Exact by elimination where the model allows it, or else from paired simulations, if situations are few."""
    arms = len(model.arms)
    seen = (*[PHASE] * (model.phases > 1), *model.roles.observe, *filter(None, [model.intent]))
    situation = seen[:-1] if model.intent and not _is_confounded(model, model.intent) else seen
    intents = arms if model.intent else 1
    shape = model.phases, model.observations.count, intents if situation == seen else 1, arms
    if math.prod(shape) > MAX_FACTOR_CELLS:
        return None
    found = _eliminate(model, seen, situation, shape) or _estimate(model, seen, intents, shape)
    if found is None:
        return None

    share = _shares(found.chance, shape)
    gaps, spread = (found.aware[..., None] - found.payoff) / share, (*found.chance.shape, arms)
    natural = np.einsum("poi,poii->p", found.chance, np.broadcast_to(found.payoff / share, spread)[..., :intents])
    blind, aware = found.blind.sum(axis=1), found.aware.sum(axis=(1, 2))
    edge = np.repeat(aware - blind, shape[1] * shape[2])[:, None]
    judged = {"simple_regret": np.broadcast_to(gaps, spread)}
    optimum = Optimum(float(natural.mean()), float(blind.mean()), float(aware.mean()), "exact")
    table = Regret(gaps.reshape(-1, arms), edge)
    if found.error is not None:
        optimum = replace(optimum, kind="estimate", stderr=found.stderr, note="Simulated: tables do not cover it.")
        table = table._replace(error=found.error.reshape(-1, arms))
        judged["error"] = np.broadcast_to(found.error, spread)
        judged["variance"] = np.broadcast_to(gaps**2 / found.rows, spread)  # from how often each situation was drawn
    judge = functools.partial(_simple_regret, found.chance, judged, model.period)
    random_value, edge_error = float(found.payoff.mean(axis=(0, 3)).sum()), found.stderr if shape[2] > 1 else 0.0
    return Truth(optimum, random_value, situation, table, edge_error=edge_error, judge=judge)


def _shares(chance: Array, shape: tuple[int, ...]) -> Array:
    """Each situation's probability, or 1 where it has none, to divide by."""
    share = chance.reshape(*shape[:3], -1).sum(axis=3, keepdims=True)
    return np.where(share > 0, share, 1)


def _is_confounded(model: IntervenedModel, intent: str) -> bool:
    """Whether the intent may tell of the reward what the observations do not. If not, its axis would only repeat."""
    system, shown = model.system, {*model.roles.observe, PHASE}
    causes = reach([intent], lambda name: set(system.equations[name].names) - shown)
    return not causes.isdisjoint(system.ancestors([model.roles.reward, *shown]))


def _eliminate(
    model: IntervenedModel, seen: tuple[str, ...], situation: tuple[str, ...], shape: tuple[int, ...]
) -> _Means | None:
    network, mean = mean_network(model)
    if not network.covers([*seen, mean]):
        return None
    try:
        chance = joint(network, seen).reshape(*shape[:2], -1)
        payoff = joint(network, [*situation, ARM], [((mean,), network.values[mean])]).reshape(shape)
    except TooWideError:
        return None
    return _Means(chance, payoff, payoff.max(axis=3), payoff.sum(axis=2).max(axis=2))


def _estimate(model: IntervenedModel, seen: tuple[str, ...], intents: int, shape: tuple[int, ...]) -> _Means | None:
    """Every arm is played on the same noise, in two halves, until the optima are precise or the budget is spent."""
    from woulda.envs.simulator import Options
    from woulda.envs.simulator.compiled import CompiledSimulator

    phases, observations, told, arms = shape
    most = max(_ESTIMATE_BUDGET // arms // phases, _LEAST_ROWS)
    if most < _ROWS_IN_EACH * observations * told:
        return None
    size = min(_BLOCK_ROWS, most // 2)
    episode = np.repeat(np.arange(phases) * model.period, size)
    counts, halves, squares = np.zeros(phases * observations * intents), np.zeros((2, *shape)), np.zeros(shape)
    offset = math.nan  # Rewards are summed about it, so that a large mean does not swamp their variance.
    for rows in range(2 * size, most + 1, 2 * size):
        for half, first in zip(halves, (rows - 2 * size, rows - size), strict=True):
            runs = np.tile(np.arange(first, first + size), phases)
            simulator = CompiledSimulator(model, runs, 0, Options("truth", episode, feedback=False, situation=seen))
            counts += np.bincount(simulator.situation, minlength=len(counts))
            where = simulator.situation // (intents // told)
            for arm in range(arms):
                reward = simulator.step(np.full(len(runs), arm)).reward
                offset = float(reward.mean()) if math.isnan(offset) else offset
                half[..., arm] += np.bincount(where, reward - offset, math.prod(shape[:3])).reshape(shape[:3])
                squares[..., arm] += np.bincount(where, (reward - offset) ** 2, math.prod(shape[:3])).reshape(shape[:3])
                simulator.restart(True, skip=-1)
        found = _of_sums(counts.reshape(phases, observations, intents), halves, squares, offset, rows)
        gain = (found.aware.sum() - found.payoff.sum() / arms) / phases
        if found.stderr < _PRECISION * gain:
            break
    return found


def _of_sums(counts: Array, halves: Array, squares: Array, offset: float, rows: int) -> _Means:
    """The estimates from `rows` steps of each arm in each phase: their sums less `offset`, and the sum of squares."""
    phases, shape, chance = len(counts), squares.shape, counts / rows
    share = chance.reshape(*shape[:3], -1).sum(axis=3, keepdims=True)
    first, second = halves / (rows / 2)
    payoff, squares = (first + second) / 2, squares / rows
    aware, aware_bias = cross_fit(first, second)
    blind, blind_bias = cross_fit(first.sum(axis=2), second.sum(axis=2))

    def stderr(policy: Array) -> float:
        """That of the mean reward of a policy, given as the probability of each arm in each situation."""
        mean, mean_square = ((policy * each).sum(axis=(1, 2, 3)) for each in (payoff, squares))
        return math.sqrt(max((mean_square - mean**2).mean(), 0) / rows / phases)

    arms, divisor = np.arange(shape[3]), _shares(chance, shape)
    is_best = arms == payoff.argmax(axis=3)[..., None]
    is_best_blind = arms == payoff.sum(axis=2, keepdims=True).argmax(axis=3)[..., None]
    natural = np.eye(*shape[2:]) if shape[2] == chance.shape[2] else chance[:, :, None] / divisor
    optima = (
        stderr(natural),
        stderr(is_best_blind) + blind_bias.sum() / phases,
        stderr(is_best) + aware_bias.sum() / phases,
    )

    # Errors in different situations are independent, so each counts as that of a mean over all the rows.
    variance = np.maximum(squares / divisor - (payoff / divisor) ** 2, 0)
    noise = np.sqrt((variance + (variance * is_best).sum(axis=3, keepdims=True)) / rows)
    error = np.where(is_best, 0, noise) + aware_bias[..., None] / divisor
    shift = offset * share
    return _Means(
        chance, payoff + shift, aware + shift[..., 0], blind + shift.sum(axis=(2, 3)), max(optima), error, rows
    )


def _simple_regret(
    chance: Array, tables: Mapping[str, Array], period: int, recommend: Recommend, runs: int, steps: int
) -> dict[str, Array]:
    """Each table's mean at what each run recommends, over observations and intents, in the phase of its last step."""
    phase = (steps - 1) // period % len(chance)
    obs, intent = np.argwhere(chance[phase] > 0).astype(np.int32).T[..., None]
    totals, size = {name: np.zeros(runs) for name in tables}, max(1, _JUDGED_CELLS // runs)
    for seen, meant in ((obs[at : at + size], intent[at : at + size]) for at in range(0, len(obs), size)):
        actions = recommend(seen, meant, 0 * seen)
        for name, table in tables.items():
            parts = chance[phase, seen, meant] * table[phase, seen, meant, actions]
            parts[0] += totals[name]
            totals[name] = parts.cumsum(axis=0)[-1]  # It adds up each run in the same order, in any batch.
    if "error" in totals:
        totals["simple_regret_error"] = np.hypot(totals.pop("error"), np.sqrt(totals.pop("variance")))
    return totals
