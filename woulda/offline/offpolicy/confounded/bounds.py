"""Bounds on a policy's value that hold however strong the confounding is."""

import dataclasses
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.bounds import bellman_bounds, manski_bounds, outcome_range
from woulda.offline.offpolicy.estimate import CONFIDENCE, Estimate, Scored
from woulda.offline.offpolicy.estimators.fitted_q import Chain
from woulda.offline.offpolicy.trial import Trial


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
        sides = [Scored.mean(agreement * (data.steps.reward - end) + end) for end in trial.reward_range]
        return trial.compare.bounds("manski", sides[0], sides[1], None, assumption)
    limit = data.horizon or (np.inf if discount < 1 else int(data.episodes.lengths.max()))
    left = limit - data.steps.t - 1
    later = trial.discounts * (left if discount == 1 else discount * (1 - discount**left) / (1 - discount))
    followed = data.running_product(agreement)
    leaves = np.where(data.steps.t == 0, 1.0, np.roll(followed, 1)) - followed
    unknown = leaves.copy()
    unknown[data.episodes.cut_off] += followed[data.episodes.cut_off]
    sides = [
        Scored.mean(
            data.by_episode(trial.discounts * (followed * data.steps.reward + leaves * end) + unknown * later * onward)
        )
        for end, onward in zip(trial.reward_range, _onward(trial), strict=True)
    ]
    assumption += f"; episodes have at most {limit} steps" if limit < np.inf else ""
    row = trial.compare.bounds("manski", sides[0], sides[1], None, assumption)
    comparable = limit < np.inf or not len(
        data.episodes.cut_off
    )  # else the logged returns stop short, and these do not
    return row if comparable else dataclasses.replace(row, difference_low=None, difference_high=None)


def _onward(trial: Trial) -> tuple[float, float]:
    """What a later step can pay, given that the episode may be over by then."""
    return min(trial.reward_range[0], 0), max(trial.reward_range[1], 0)


def bellman(trial: Trial) -> Estimate:
    """Causal Bellman bounds: tighter than Manski's over many steps, as a policy that strays lands in some state."""
    data = trial.data
    assumption = f"{range_assumed(trial)}; the log shows every state, and confounders last one step"
    if not data.tabular or (not data.horizon and trial.discount == 1):
        reason = "a horizon or a discount below 1" if data.tabular else "states that repeat"
        return Estimate("bellman", assumption=assumption, note=f"These bounds need {reason}.")
    chain = Chain(trial)
    # One more action stands for all that were never logged.
    counts, totals = (np.pad(table, ((0, 0), (0, 1))) for table in (chain.counts, chain.totals(chain.rewards)))
    policy = np.column_stack([trial.asked.chances, trial.asked.lost])
    moves = chain.moves(1.0, chain.cell * counts.shape[1] + chain.action, counts.size)
    solve = _finite if data.horizon else _discounted
    exact, wide = (
        [Scored.mean(values[chain.first]) for values in solve(trial, counts, totals, moves, policy, confidence)]
        for confidence in (None, CONFIDENCE)
    )
    row = chain.compare.bounds("bellman", wide[0], wide[1], None, assumption)
    return dataclasses.replace(row, bound_low=exact[0].value, bound_high=exact[1].value)


def _discounted(
    trial: Trial, counts: Array, totals: Array, moves: Any, policy: Array, confidence: float | None
) -> Array:
    settings: Any = {"discount": trial.discount, "policy": policy, "can_end": trial.data.steps.terminated.any()}
    sides = bellman_bounds(counts, totals, moves, trial.reward_range, confidence=confidence, **settings)
    return np.asarray((np.array(sides) * policy).sum(axis=2))


def _finite(trial: Trial, counts: Array, totals: Array, moves: Any, policy: Array, confidence: float | None) -> Array:
    """The step is part of the state, so a step that strays can only land among the next step's states."""
    step = np.empty(len(counts), dtype=int)
    step[trial.data.cell] = trial.data.steps.t
    stages = np.split(np.argsort(step, kind="stable"), np.cumsum(np.bincount(step))[:-1])
    can_end, level = (
        bool(trial.data.episodes.lengths.min() < len(stages)),
        confidence and 1 - (1 - confidence) / len(step),
    )
    values, ahead = np.zeros((2, len(step))), np.zeros((2, 1))
    for states in reversed(stages):
        onward = moves[(states[:, None] * counts.shape[1] + np.arange(counts.shape[1])).ravel()]
        for side in (0, 1):
            outcomes = totals[states] + trial.discount * (onward @ values[side]).reshape(len(states), -1)
            reach = outcome_range(ahead[side], trial.reward_range, trial.discount, can_end)
            q = manski_bounds(counts[states], outcomes, reach, level)[side]
            values[side, states] = (q * policy[states]).sum(axis=1)
        ahead = values[:, states]
    return values
