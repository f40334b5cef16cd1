"""Bounds on a policy's value that hold however strong the confounding is."""

import dataclasses
from collections.abc import Callable

import numpy as np

from woulda.agents.bounds import bellman_bounds, manski_bounds, outcome_range
from woulda.arrays import Array
from woulda.experiments.offpolicy.estimate import CONFIDENCE, Estimate, Scored
from woulda.experiments.offpolicy.estimators.fitted_q import Chain
from woulda.experiments.offpolicy.trial import Trial


def range_assumed(trial: Trial) -> str:
    """The one thing that these bounds need."""
    least, most = trial.reward_range
    return f"rewards lie in [{least:.6g}, {most:.6g}], {'as given' if trial.given_range else 'the range in the log'}"


def manski(trial: Trial) -> Estimate:
    """An episode is known for as long as it follows the policy. From then on it might have paid anything.

    Manski (1990); for several steps, Robins (1989). Confounders may last, and the context need not be the whole state.
    """
    data, discount = trial.data, trial.discount
    agreement = data.at(trial.asked.chances)
    assumption = range_assumed(trial)
    if not data.sequential:
        sides = [Scored.mean(agreement * (data.rewards - end) + end) for end in trial.reward_range]
        return trial.compare.bounds("manski", sides[0], sides[1], None, assumption)
    limit = data.horizon or (np.inf if discount < 1 else int(data.log.lengths.max()))
    left = limit - data.log.steps - 1
    later = trial.discounts * (left if discount == 1 else discount * (1 - discount**left) / (1 - discount))
    followed = data.running_product(agreement)
    leaves = np.where(data.log.steps == 0, 1.0, np.roll(followed, 1)) - followed
    unknown = leaves.copy()
    unknown[data.cut_off] += followed[data.cut_off]
    sides = [
        Scored.mean(
            data.by_episode(trial.discounts * (followed * data.rewards + leaves * end) + unknown * later * onward)
        )
        for end, onward in zip(trial.reward_range, _onward(trial), strict=True)
    ]
    assumption += f"; episodes have at most {limit} steps" if limit < np.inf else ""
    row = trial.compare.bounds("manski", sides[0], sides[1], None, assumption)
    comparable = limit < np.inf or not len(data.cut_off)  # else the logged returns stop short, and these do not
    return row if comparable else dataclasses.replace(row, difference_low=None, difference_high=None)


def _onward(trial: Trial) -> tuple[float, float]:
    """What a later step can pay, given that the episode may be over by then."""
    return min(trial.reward_range[0], 0), max(trial.reward_range[1], 0)


def bellman(trial: Trial) -> Estimate:
    """Causal Bellman bounds: tighter than Manski's over many steps, as a policy that strays lands in some state."""
    data, chain = trial.data, Chain(trial)
    assumption = f"{range_assumed(trial)}; the log shows every state, and confounders last one step"
    if not data.tabular or (not data.horizon and trial.discount == 1):
        reason = "a horizon or a discount below 1" if data.tabular else "states that repeat"
        return Estimate("bellman", assumption=assumption, note=f"These bounds need {reason}.")
    solve = _finite(chain) if data.horizon else _discounted(chain)
    first = data.cell[data.log.starts]
    exact, wide = ([Scored.mean(values[first]) for values in solve(level)] for level in (None, CONFIDENCE))
    row = chain.compare.bounds("bellman", wide[0], wide[1], None, assumption)
    return dataclasses.replace(row, bound_low=exact[0].value, bound_high=exact[1].value)


def _with_unlogged(chain: Chain) -> tuple[Array, Array, Array]:
    """Counts, reward totals and the policy, with one more action that stands for all that were never logged."""
    trial = chain.trial
    totals = trial.data.totals(trial.data.rewards * chain.usable)
    counts, totals = (np.pad(table, ((0, 0), (0, 1))) for table in (chain.counts, totals))
    return counts, totals, np.column_stack([trial.asked.chances, trial.asked.lost])


def _discounted(chain: Chain) -> Callable[[float | None], list[Array]]:
    trial, data = chain.trial, chain.trial.data
    counts, totals, policy = _with_unlogged(chain)
    moves = chain.moves(chain.usable, data.cell * counts.shape[1] + data.action, counts.size)

    def solve(confidence: float | None) -> list[Array]:
        settings = {"discount": trial.discount, "policy": policy, "can_end": data.log.ended.any()}
        sides = bellman_bounds(counts, totals, moves, trial.reward_range, confidence=confidence, **settings)  # type: ignore[arg-type]
        return [(q * policy).sum(axis=1) for q in sides]

    return solve


def _finite(chain: Chain) -> Callable[[float | None], list[Array]]:
    """The step is part of the state, so a step that strays can only land among the next step's states."""
    trial, data = chain.trial, chain.trial.data
    counts, totals, policy = _with_unlogged(chain)
    moves = chain.moves(chain.usable, data.cell * counts.shape[1] + data.action, counts.size)
    step = np.empty(data.shape[0], dtype=int)
    step[data.cell] = data.log.steps
    stages = np.split(np.argsort(step, kind="stable"), np.cumsum(np.bincount(step))[:-1])
    can_end = bool(data.log.lengths.min() < len(stages))

    def solve(confidence: float | None, side: int) -> Array:
        values, ahead = np.zeros(len(step)), np.zeros(1)
        level = confidence and 1 - (1 - confidence) / len(step)
        for states in reversed(stages):
            pairs = (states[:, None] * counts.shape[1] + np.arange(counts.shape[1])).ravel()
            outcomes = totals[states] + trial.discount * (moves[pairs] @ values).reshape(len(states), -1)
            reach = outcome_range(ahead, trial.reward_range, trial.discount, can_end)
            q = manski_bounds(counts[states], outcomes, reach, level)[side]
            values[states] = ahead = (q * policy[states]).sum(axis=1)
        return values

    return lambda confidence: [solve(confidence, side) for side in (0, 1)]
