"""Whole episodes under a fixed policy: logs, evaluation and replay."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.roles import MAX_EPISODE_STEPS
from woulda.envs.simulator import Scenario, Simulator, simulate
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.kernels.program import STEP
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, cut_points
from woulda.scm_core.noise import AddressedNoise

Policy: TypeAlias = Callable[[Array, Array | None, Array], Any]
"""`policy(obs, intent, t)` gives each row's action or, for finite arms, a row of probabilities."""

MAX_STEPS = 200_000_000  # of all the episodes that are kept
MAX_UNLIMITED_STEPS = MAX_EPISODE_STEPS // 10  # of one episode, where the problem sets no limit
_ENDLESS = 2**31
_FIRST_BUDGET = 2**26  # bytes kept plus lanes stepped, before episodes that go on are looked into
_STEP_BYTES = 2**14  # what a step costs however few its rows
_SCOUTS = 64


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


class _Unfinished(NamedTuple):
    """The lanes whose episodes go on after step `t`, and how many steps all lanes had played by then."""

    lanes: Array
    t: int
    steps: int


def rollout(
    problem: Problem,
    policy: Policy | str,
    runs: Sequence[int] | Array,
    seed: int,
    *,
    cut_at: Array | None = None,
    most_steps: int = MAX_STEPS,
    policy_of: Callable[[Array], Policy | str] | None = None,
    **options: Any,
) -> Episodes:
    """One episode for each of `runs`, under a policy, `"natural"` or `"uniform"`. Other keywords are the simulator's.

    A run's number may repeat, with `episode=` telling its episodes apart. The policy is called with all rows at every
    step, ended ones included, so it can keep a memory for each, which it starts afresh at t = 0. `cut_at` limits each
    episode's length.

    Episodes that do not end, or that hold over `most_steps` together, are refused before they fill the memory: where
    they grow long, a few are played to their end unrecorded, and then all start again. A policy that is made for
    these very rows gives that of a few through `policy_of`.

    >>> rollout(Problem.load("inevitable-regret"), "natural", range(3), seed=0).returns(1).tolist()
    [0.0, 0.0, 0.0]
    """
    limit = min(filter(None, [problem.horizon, problem.time_limit, options.get("time_limit")]), default=_ENDLESS)
    longest = np.full(len(runs), limit) if cut_at is None else np.minimum(cut_at, limit)
    endless, steps = bool((longest == _ENDLESS).any()), int(longest.sum())
    if not (problem.roles.terminal or problem.simulator):  # No episode ends early.
        if endless:
            raise WouldaError(f"The episodes of {problem.name!r} never end. Give it a time_limit.")
        _require_room(problem, steps, most_steps)
    budget = _FIRST_BUDGET if endless or steps > most_steps else math.inf
    while isinstance(found := _recorded(simulate(problem, runs, seed, **options), policy, cut_at, budget), _Unfinished):
        lanes = found.lanes[np.linspace(0, len(found.lanes) - 1, min(len(found.lanes), _SCOUTS)).astype(int)]
        scouts = simulate(problem, np.asarray(runs)[lanes], seed, **_options_of(options, lanes))
        _scout(scouts, policy_of(lanes) if policy_of else policy, longest[lanes], found, most_steps)
        budget = math.inf if len(lanes) == len(found.lanes) else 8 * budget
    return found


def _recorded(
    simulator: Simulator, policy: Policy | str, cut_at: Array | None, budget: float
) -> Episodes | _Unfinished:
    """Play all episodes, unless they use up a `budget` of bytes and work. It is doubled if half of them have ended."""
    alive, spent, checked = np.arange(simulator.size), 0, simulator.size
    parts: list[Episodes] = []
    while len(alive):
        if spent > budget and 2 * len(alive) > checked:
            return _Unfinished(alive, len(parts), sum(len(part.episode) for part in parts))
        if spent > budget:
            budget, checked = 2 * budget, len(alive)
        _require_end(simulator, len(parts))
        actions, propensity = decide(simulator, policy)
        step = simulator.step(actions)
        recorded = {name: values[alive] for name, values in simulator.recorded.items()}
        parts.append(Episodes(alive, take(step, alive), propensity[alive], recorded))
        if len(parts) == 1:
            arrays = [alive, propensity, *step, *step.feedback.values(), *recorded.values()]
            row_bytes = sum(each.nbytes for each in arrays if isinstance(each, np.ndarray)) // simulator.size
        spent += row_bytes * len(alive) + simulator.size + _STEP_BYTES
        alive = alive[~(step.terminated | step.truncated)[alive]]
        if cut_at is not None:
            alive = alive[cut_at[alive] > len(parts)]
    return _joined(parts)


def _scout(simulator: Simulator, policy: Policy | str, longest: Array, whole: _Unfinished, most_steps: int) -> None:
    """Play a few of the unfinished episodes to their end, and judge the size of all by them."""
    alive, t, later = np.ones(simulator.size, bool), 0, 0
    while count := int(np.count_nonzero(alive)):
        _require_end(simulator, t)
        if t >= whole.t:
            later += count
            _require_room(simulator.problem, whole.steps + later * len(whole.lanes) // simulator.size, most_steps)
        simulator.play(simulator.problem.arms.check(decide(simulator, policy)[0], simulator.size))
        t += 1
        alive &= (simulator.ended == 0) & (t < longest)


def _options_of(options: Mapping[str, Any], lanes: Array) -> dict[str, Any]:
    """The simulator's options for some of its lanes."""
    some = {**options, "feedback": False, "record": ()}
    if np.ndim(options.get("episode", 0)):
        some["episode"] = options["episode"][lanes]
    if scenario := options.get("scenario"):
        noise, start = ({name: each[lanes] for name, each in part.items()} for part in (scenario.noise, scenario.start))
        some["scenario"] = Scenario(noise, start)
    return some


def _require_end(simulator: Simulator, t: int) -> None:
    problem = simulator.problem
    if t >= MAX_UNLIMITED_STEPS and not (problem.horizon or problem.time_limit or simulator.options.time_limit):
        raise WouldaError(f"An episode of {problem.name!r} did not end in {t:,} steps. Give it a time_limit.")


def _require_room(problem: Problem, steps: int, most_steps: int) -> None:
    if steps > most_steps:
        raise WouldaError(
            f"The episodes of {problem.name!r} are too long for so many of them to be kept, if they end at all. Ask "
            "for fewer, or give it a shorter time_limit."
        )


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
