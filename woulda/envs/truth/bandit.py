"""The truth of a bandit with finite observations and arms: the mean reward of each arm, by observation and intent."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.arms import action_values
from woulda.envs.intervened import ARM, PHASE, IntervenedModel
from woulda.envs.situations import INTENT
from woulda.envs.truth.base import BestActions, Optimum, Recommend, Regret, Truth, cross_fit, near_best
from woulda.envs.truth.means import mean_network, reward_moments
from woulda.scm_core.finite.elimination import TooWideError, joint
from woulda.scm_core.walks import reach

_SIMULATED_STEPS = 20_000_000  # simulated steps, over all arms
_LEAST_ROWS = 2_000  # for each arm
_BLOCK_ROWS = 100_000  # of those, at once
_ROWS_IN_EACH = 200  # situation, on average
_PRECISION = 0.005  # the standard error that is enough, as a share of what the best policy gains over the uniform one
_CELL_NUMBERS = 2  # for each situation and arm: its mean reward and its regret
_JUDGED_CELLS = 2**20  # situations times runs, at once


class _Axes(NamedTuple):
    """The axes of a bandit's tables. There is one of `intents` where the intent tells nothing of the reward."""

    phases: int
    observations: int
    intents: int
    arms: int


class _Means(NamedTuple):
    """Sums over a bandit's situations, which are `[phase, obs, intent]`, or estimates of them.

    The intent's axis has length 1 where it tells nothing of the reward, except in `probability`.
    """

    probability: Array  # P(obs, intent | phase)
    payoff: Array  # P(situation | phase) E[Y | situation, do(arm)]
    aware: Array  # the same for the best arm
    blind: Array  # that of the best arm for each `[phase, obs]`
    stderr: float = 0.0  # of the optima
    error: Array | None = None  # of each arm's regret
    rows: int = 0  # from which `probability` was estimated


def bandit_truth(model: IntervenedModel) -> Truth | None:
    """Exact by elimination where the model allows it, or else from paired simulations, if situations are few."""
    arms = len(model.arms)
    shown = (PHASE, *model.roles.observe) if model.phases > 1 else model.roles.observe
    seen = (*shown, model.intent) if model.intent else shown
    is_confounded = model.intent is not None and _is_confounded(model, model.intent)
    situation = seen if is_confounded else shown
    shape = _Axes(model.phases, model.observations.count, arms if is_confounded else 1, arms)
    if math.prod(shape) * _CELL_NUMBERS > MAX_TABLE_NUMBERS:
        return None
    intents = arms if model.intent else 1
    found = _eliminate(model, seen, situation, shape) or _estimate(model, seen, intents, shape)
    if found is None:
        return None

    divisor = _divisor(found.probability, shape)
    by_intent = (*found.probability.shape, arms)
    means = np.broadcast_to(found.payoff / divisor, by_intent)
    natural = np.einsum("poi,poii->p", found.probability, means[..., :intents])
    blind = found.blind.sum(axis=1)
    aware = found.aware.sum(axis=(1, 2))
    optimum = Optimum(float(natural.mean()), float(blind.mean()), float(aware.mean()), "exact")

    gaps = (found.aware[..., None] - found.payoff) / divisor
    value_of_intent = np.repeat(aware - blind, shape.observations * shape.intents)[:, None]
    table = Regret(gaps.reshape(-1, arms), value_of_intent)
    judged = {"simple_regret": np.broadcast_to(gaps, by_intent)}
    if found.error is not None:
        optimum = replace(optimum, kind="estimate", stderr=found.stderr, note="Simulated: tables do not cover it.")
        table = table._replace(error=found.error.reshape(-1, arms))
        judged["error"] = np.broadcast_to(found.error, by_intent)
        judged["variance"] = np.broadcast_to(gaps**2 / found.rows, by_intent)  # from how often situations were drawn
    return Truth(
        optimum,
        random_value=_random_value(model, found.payoff),
        situation=(situation,),
        table=table,
        value_of_intent_error=found.stderr if is_confounded else 0.0,
        judge=functools.partial(_simple_regret, found.probability, judged, model.period),
        best_actions=functools.partial(_best_actions, model, found.probability, found.payoff),
    )


def _best_actions(model: IntervenedModel, probability: Array, payoff: Array, sees_intent: bool) -> list[BestActions]:
    """The best arms in each phase and for each observation, and for each intent if that is seen and tells something."""
    by_intent = sees_intent and payoff.shape[2] > 1
    if not by_intent:
        probability = probability.sum(axis=2, keepdims=True)
        payoff = payoff.sum(axis=2, keepdims=True)
    phase, obs, intent = np.nonzero(probability > 0)
    seen = {"phase": phase} if model.phases > 1 else {}
    seen |= model.observations.decode(obs)
    if by_intent:
        seen[INTENT] = action_values(model.arms, intent)
    means = payoff[phase, obs, intent] / probability[phase, obs, intent, None]
    return [BestActions(seen, np.arange(len(model.arms)), near_best(means) & model.mask(obs))]


def _random_value(model: IntervenedModel, payoff: Array) -> float:
    if not model.masked:
        return float(payoff.mean(axis=(0, 3)).sum())
    allowed = model.mask(np.arange(model.observations.count))
    shares = allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
    return float((payoff.mean(axis=0) * shares[:, None]).sum())


def _situation_probability(probability: Array, shape: _Axes) -> Array:
    """P(situation | phase), with an axis of length 1 for the arms."""
    by_situation = probability.reshape(shape.phases, shape.observations, shape.intents, -1)
    return np.asarray(by_situation.sum(axis=3, keepdims=True))


def _divisor(probability: Array, shape: _Axes) -> Array:
    """The same, but 1 for a situation that never occurs."""
    share = _situation_probability(probability, shape)
    return np.where(share > 0, share, 1)


def _is_confounded(model: IntervenedModel, intent: str) -> bool:
    """Whether the intent may tell of the reward what the observations do not. If not, its axis would only repeat."""
    system = model.system
    shown = {*model.roles.observe, PHASE}
    causes = reach([intent], lambda name: set(system.equations[name].names) - shown)
    return not causes.isdisjoint(system.ancestors([model.roles.reward, *shown]))


def _eliminate(
    model: IntervenedModel, seen: tuple[str, ...], situation: tuple[str, ...], shape: _Axes
) -> _Means | None:
    network, mean = mean_network(model)
    if not network.covers([*seen, mean]):
        return None
    try:
        probability = joint(network, seen).reshape(shape.phases, shape.observations, -1)
        payoff = joint(network, [*situation, ARM], [((mean,), network.values[mean])]).reshape(shape)
    except TooWideError:
        return None
    return _Means(probability, payoff, aware=payoff.max(axis=3), blind=payoff.sum(axis=2).max(axis=2))


def _estimate(model: IntervenedModel, seen: tuple[str, ...], intents: int, shape: _Axes) -> _Means | None:
    """Every arm is played on the same noise, in two halves, until the optima are precise or the budget is spent."""
    from woulda.envs.simulator import Options
    from woulda.envs.simulator.compiled import CompiledSimulator

    phases, observations, informative_intents, arms = shape
    most = max(_SIMULATED_STEPS // arms // phases, _LEAST_ROWS)
    if most < _ROWS_IN_EACH * observations * informative_intents or reward_moments(model) <= 2:
        return None
    size = min(_BLOCK_ROWS, most // 2)
    episode = np.repeat(np.arange(phases) * model.period, size)
    situations = phases * observations * informative_intents
    counts = np.zeros(phases * observations * intents)
    halves = np.zeros((2, situations, arms))
    squares = np.zeros((situations, arms))
    offset = math.nan  # Rewards are summed about it, so that a large mean does not swamp their variance.
    for rows in range(2 * size, most + 1, 2 * size):
        for half, first in zip(halves, (rows - 2 * size, rows - size), strict=True):
            runs = np.tile(np.arange(first, first + size), phases)
            simulator = CompiledSimulator(model, runs, 0, Options("truth", episode, feedback=False, situation=(seen,)))
            counts += np.bincount(simulator.situation, minlength=len(counts))
            where = simulator.situation // (intents // informative_intents)
            for arm in range(arms):
                reward = simulator.step(np.full(len(runs), arm)).reward
                if math.isnan(offset):
                    offset = float(reward.mean())
                half[:, arm] += np.bincount(where, reward - offset, situations)
                squares[:, arm] += np.bincount(where, (reward - offset) ** 2, situations)
                simulator.restart(True, skip=-1)
        probability = counts.reshape(phases, observations, intents) / rows
        found = _of_sums(shape, probability, halves.reshape(2, *shape), squares.reshape(shape), offset, rows)
        gain = (found.aware.sum() - found.payoff.sum() / arms) / phases
        if found.stderr < _PRECISION * gain:
            break
    return found


def _of_sums(shape: _Axes, probability: Array, halves: Array, squares: Array, offset: float, rows: int) -> _Means:
    """The estimates from `rows` steps of each arm in each phase: their sums less `offset`, and the sum of squares."""
    phases = shape.phases
    first, second = halves / (rows / 2)
    payoff = (first + second) / 2
    squares = squares / rows
    aware, aware_bias = cross_fit(first, second)
    blind, blind_bias = cross_fit(first.sum(axis=2), second.sum(axis=2))

    def stderr(policy: Array) -> float:
        """That of the mean reward of a policy, given as the probability of each arm in each situation."""
        mean = (policy * payoff).sum(axis=(1, 2, 3))
        mean_square = (policy * squares).sum(axis=(1, 2, 3))
        return math.sqrt(max((mean_square - mean**2).mean(), 0) / rows / phases)

    arms = np.arange(shape.arms)
    divisor = _divisor(probability, shape)
    is_best = arms == payoff.argmax(axis=3)[..., None]
    is_best_blind = arms == payoff.sum(axis=2, keepdims=True).argmax(axis=3)[..., None]
    if shape.intents == probability.shape[2]:
        natural = np.eye(shape.intents, shape.arms)
    else:
        natural = probability[:, :, None] / divisor
    worst_stderr = max(
        stderr(natural),
        stderr(is_best_blind) + blind_bias.sum() / phases,
        stderr(is_best) + aware_bias.sum() / phases,
    )

    # Errors in different situations are independent, so each counts as that of a mean over all the rows.
    variance = np.maximum(squares / divisor - (payoff / divisor) ** 2, 0)
    noise = np.sqrt((variance + (variance * is_best).sum(axis=3, keepdims=True)) / rows)
    error = np.where(is_best, 0, noise) + aware_bias[..., None] / divisor
    shift = offset * _situation_probability(probability, shape)
    return _Means(
        probability,
        payoff=payoff + shift,
        aware=aware + shift[..., 0],
        blind=blind + shift.sum(axis=(2, 3)),
        stderr=worst_stderr,
        error=error,
        rows=rows,
    )


def _simple_regret(
    probability: Array, tables: Mapping[str, Array], period: int, recommend: Recommend, runs: int, steps: int
) -> dict[str, Array]:
    """Each table's mean at what each run recommends, over observations and intents, in the phase of its last step."""
    phase = (steps - 1) // period % len(probability)
    obs, intent = np.array(np.nonzero(probability[phase] > 0), np.int32)
    totals = {name: np.zeros(runs) for name in tables}
    size = max(1, _JUDGED_CELLS // runs)
    for first in range(0, len(obs), size):
        seen = obs[first : first + size, None]
        intended = intent[first : first + size, None]
        actions = recommend(seen, intended, np.zeros_like(seen))
        for name, table in tables.items():
            parts = probability[phase, seen, intended] * table[phase, seen, intended, actions]
            parts[0] += totals[name]
            totals[name] = parts.cumsum(axis=0)[-1]  # It adds up each run in the same order, in any batch.
    if "error" in totals:
        totals["simple_regret_error"] = np.hypot(totals.pop("error"), np.sqrt(totals.pop("variance")))
    return totals
