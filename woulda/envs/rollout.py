"""Whole episodes under a fixed policy: logs, evaluation and replay."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from woulda.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.roles import MAX_EPISODE_STEPS
from woulda.envs.simulator import Simulator, simulate
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.kernels.program import STEP
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, cut_points
from woulda.scm_core.noise import AddressedNoise

Policy: TypeAlias = Callable[[Array, Array | None, Array], Any]
"""`policy(obs, intent, t)` gives each row's action or, for finite arms, a row of probabilities."""

_MAX_UNLIMITED_STEPS = MAX_EPISODE_STEPS // 10


@dataclass(frozen=True)
class Episodes:
    """Steps as flat arrays, episode after episode. `episode` is each row's place in the batch.

    `propensity` is the chance that the policy had of its action (1 if it gave actions, not probabilities), and
    `recorded` holds the variables asked for.
    """

    episode: Array
    steps: Step
    propensity: Array
    recorded: Mapping[str, Array]

    def returns(self, discount: float) -> Array:
        """The discounted return of each episode."""
        return np.bincount(self.episode, self.steps.reward * discount**self.steps.t)


def rollout(problem: Problem, policy: Policy | str, runs: Sequence[int] | Array, seed: int, **options: Any) -> Episodes:
    """One episode for each of `runs`, under a policy, `"natural"` or `"uniform"`. Keywords are the simulator's.

    A run's number may repeat, with `episode=` telling its episodes apart. The policy is called with all rows at every
    step, ended ones included, so it can keep a memory for each.

    >>> rollout(Problem.load("inevitable-regret"), "natural", range(3), seed=0).returns(1).tolist()
    [0.0, 0.0, 0.0]
    """
    simulator = simulate(problem, runs, seed, **options)
    alive = np.arange(simulator.size)
    parts: list[Episodes] = []
    for _ in range(problem.horizon or problem.time_limit or _MAX_UNLIMITED_STEPS):
        actions, propensity = decide(simulator, policy)
        step = simulator.step(actions)
        recorded = {name: values[alive] for name, values in simulator.recorded.items()}
        parts.append(Episodes(alive, take(step, alive), propensity[alive], recorded))
        alive = alive[~(step.terminated | step.truncated)[alive]]
        if not len(alive):
            return _joined(parts)
    raise WouldaError(f"An episode of {problem.name!r} did not end in {len(parts):,} steps. Give it a time_limit.")


def decide(simulator: Simulator, policy: Policy | str) -> tuple[Array, Array]:
    """Each run's action, and its propensity. The policy's own luck is addressed like any other noise."""
    arms, rows = simulator.problem.arms, simulator.size
    if policy == "natural":
        return simulator.natural, np.ones(rows)
    noise = AddressedNoise(simulator.seed, simulator.options.stream, simulator.state[: STEP + 1])
    if isinstance(policy, str):
        if policy != "uniform":
            raise WouldaError(f"Unknown policy {policy!r}. Use 'natural', 'uniform' or a function.")
        if arms.bounds is None:
            return (noise("@policy", "uniform", ()) * len(arms)).astype(np.int32), np.full(rows, 1 / len(arms))
        low, high = arms.bounds
        return low + (high - low) * noise("@policy", "uniform", low.shape), np.full(rows, 1 / np.prod(high - low))
    chosen = np.asarray(policy(simulator.obs, simulator.intent, simulator.t))
    if chosen.shape != (rows, len(arms)):
        return chosen, np.ones(rows)
    if not (chosen.min() >= 0 and np.abs(chosen.sum(axis=1) - 1).max() <= SUM_TOLERANCE):
        raise WouldaError("The policy's probabilities are negative or do not sum to 1. Normalise each row.")
    actions = (noise("@policy", "uniform", ())[:, None] >= cut_points(chosen)).sum(axis=1)
    return actions, chosen[np.arange(rows), actions]


def take(steps: Step, rows: Any) -> Step:
    """Some rows of a batch of steps."""
    return _combine([steps], lambda arrays: arrays[0][rows])


def _joined(parts: list[Episodes]) -> Episodes:
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([part.episode for part in parts]), kind="stable")

    def join(arrays: list[Array]) -> Array:
        return np.asarray(np.concatenate(arrays)[order])

    return Episodes(
        join([part.episode for part in parts]),
        _combine([part.steps for part in parts], join),
        join([part.propensity for part in parts]),
        {name: join([part.recorded[name] for part in parts]) for name in parts[0].recorded},
    )


def _combine(batches: list[Step], merge: Callable[[list[Array]], Array]) -> Step:
    """Apply `merge` to each field, and each variable of the feedback, across batches."""

    def merged(fields: Sequence[Any]) -> Any:
        if isinstance(fields[0], Mapping):
            return {name: merge([each[name] for each in fields]) for name in fields[0]}
        return None if fields[0] is None else merge(list(fields))

    return Step(*map(merged, zip(*batches, strict=True)))
