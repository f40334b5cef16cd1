"""Whole episodes under a fixed policy: logs, evaluation and replay."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_STORED_NUMBERS
from woulda.envs.episodes import Episodes, join_by_run, join_steps, take_steps
from woulda.envs.interface import BaseProblem
from woulda.envs.masks import ruled_out
from woulda.envs.policies import Policy, PolicyLike, Regime, policy_for
from woulda.envs.simulator import Options, Simulator
from woulda.envs.step import Step
from woulda.envs.task import TaskSpec
from woulda.errors import WouldaError

STEP_NUMBERS = 10  # that one kept step counts as
_ENDLESS = 2**31
_FIRST_BUDGET = 2**26  # bytes kept plus lanes stepped, before episodes that go on are looked into
_STEP_BYTES = 2**14  # what a step costs however few its rows
_SCOUTS = 64


class _LiveStep(NamedTuple):
    """One step of the lanes whose episodes had not ended. A lane is a place in the batch."""

    lanes: Array
    step: Step
    propensity: Array
    recorded: dict[str, Array]


class _Unfinished(NamedTuple):
    """The lanes whose episodes go on after step `t`, and how many steps all lanes had played by then."""

    lanes: Array
    t: int
    steps: int


def rollout(
    problem: BaseProblem,
    policy: PolicyLike | Policy,
    runs: Sequence[int] | Array,
    seed: int,
    options: Options | None = None,
    *,
    cut_at: Array | None = None,
    most_steps: int = MAX_STORED_NUMBERS // STEP_NUMBERS,
) -> Episodes:
    """One episode for each of `runs`, whose numbers may repeat if `options.episode` tells their episodes apart.

    The policy is asked about all rows at every step, ended ones included, so it can keep a memory for each, which it
    starts afresh at t = 0. `cut_at` limits each episode's length.

    Episodes that do not end, or that hold over `most_steps` together, are refused before they fill the memory: where
    they grow long, a few are played to their end unrecorded, and then all start again.

    >>> from woulda import Problem
    >>> rollout(Problem.load("inevitable-regret"), "natural", range(3), seed=0).returns(1).tolist()
    [0.0, 0.0, 0.0]
    """
    options = options or Options()
    policy = policy_for(policy, problem.arms, problem.observations, intent=options.intent)
    if problem.largest_batch and len(runs) > problem.largest_batch:
        parts = []
        for lanes in np.array_split(np.arange(len(runs)), math.ceil(len(runs) / problem.largest_batch)):
            own = policy.for_rows(lanes), np.asarray(runs)[lanes], seed, _of_lanes(options, lanes)
            parts.append(
                rollout(problem, *own, cut_at=None if cut_at is None else cut_at[lanes], most_steps=most_steps)
            )
            _require_room(problem, parts[-1].rows, most_steps)
            most_steps -= parts[-1].rows
        return join_by_run(parts)
    limit = min(filter(None, [problem.horizon, problem.time_limit, options.time_limit]), default=_ENDLESS)
    longest = np.full(len(runs), limit) if cut_at is None else np.minimum(cut_at, limit)
    endless = bool((longest == _ENDLESS).any())
    steps = int(longest.sum())
    if not problem.can_end:
        if endless:
            raise WouldaError(f"The episodes of {problem.name!r} never end. Give it a time_limit.")
        _require_room(problem, steps, most_steps)
    budget = _FIRST_BUDGET if endless or steps > most_steps else math.inf
    while True:
        found = _record(problem.simulate(runs, seed, options), policy, cut_at, budget)
        if isinstance(found, Episodes):
            return found
        lanes = found.lanes[np.linspace(0, len(found.lanes) - 1, min(len(found.lanes), _SCOUTS)).astype(int)]
        scouts = problem.simulate(
            np.asarray(runs)[lanes], seed, _of_lanes(options, lanes)._replace(feedback=False, record=())
        )
        _scout(scouts, policy.for_rows(lanes), longest[lanes], found, most_steps)
        budget = math.inf if len(lanes) == len(found.lanes) else 8 * budget


def _record(simulator: Simulator, policy: Policy, cut_at: Array | None, budget: float) -> Episodes | _Unfinished:
    """Play all episodes, unless they use up a `budget` of bytes and work. It is doubled if half of them have ended."""
    alive = np.arange(simulator.size)
    alive_at_last_check = simulator.size
    spent = 0
    rounds: list[_LiveStep] = []
    while len(alive):
        if spent > budget:
            if 2 * len(alive) > alive_at_last_check:
                return _Unfinished(alive, len(rounds), sum(len(each.lanes) for each in rounds))
            budget *= 2
            alive_at_last_check = len(alive)
        _require_end(simulator, len(rounds))
        actions, propensity = simulator.ask(policy)
        step = simulator.step(_within_mask(simulator, actions, alive) if simulator.task.masked else actions)
        live = _LiveStep(alive, step, propensity, dict(simulator.recorded))
        rounds.append(live if len(alive) == simulator.size else _only(live, alive))
        if len(rounds) == 1:
            row_bytes = _bytes(live) // simulator.size + simulator.task.observations.width * (step.obs.dtype == object)
        spent += row_bytes * len(alive) + simulator.size + _STEP_BYTES
        alive = alive[~(step.terminated | step.truncated)[alive]]
        if cut_at is not None:
            alive = alive[cut_at[alive] > len(rounds)]
        simulator.keep_only(alive)
    return _by_episode(rounds, policy)


def _within_mask(simulator: Simulator, actions: Array, alive: Array) -> Array:
    """Refuse a policy's ruled-out actions. Lanes whose episodes have ended take any allowed one."""
    arms, mask = simulator.task.arms, simulator.mask
    assert mask is not None
    t = simulator.t
    actions = arms.check(actions, simulator.size)
    allowed = mask[np.arange(simulator.size), arms.table[actions, t] if arms.stages else actions]
    if not allowed[alive].all():
        lane = alive[allowed[alive].argmin()]
        own = arms.stages[t[lane]] if arms.stages else arms
        seen = simulator.task.observations.decode(simulator.obs[lane : lane + 1])
        raise ruled_out(own, min(actions[lane], len(own) - 1), seen, mask[lane], f" at step {t[lane]}")
    return np.where(allowed, actions, mask.argmax(axis=1))


def _only(live: _LiveStep, lanes: Array) -> _LiveStep:
    recorded = {name: values[lanes] for name, values in live.recorded.items()}
    return _LiveStep(lanes, take_steps(live.step, lanes), live.propensity[lanes], recorded)


def _bytes(live: _LiveStep) -> int:
    arrays = [live.lanes, live.propensity, *live.step, *live.step.feedback.values(), *live.recorded.values()]
    return sum(each.nbytes for each in arrays if isinstance(each, np.ndarray))


def _by_episode(rounds: Sequence[_LiveStep], policy: Policy) -> Episodes:
    first = rounds[0]
    natural: Array | bool = policy.natural
    if isinstance(policy, Regime):
        natural = np.tile([rule.natural for rule in policy.rules.values()][: len(rounds)], len(first.lanes))
    if len(rounds) == 1:
        lengths = np.ones(len(first.lanes), int)
        return Episodes.of(first.step, lengths, natural=natural, propensity=first.propensity, recorded=first.recorded)
    lanes = np.concatenate([each.lanes for each in rounds])
    order = np.argsort(lanes, kind="stable")
    return Episodes.of(
        join_steps([each.step for each in rounds], order),
        np.bincount(lanes),
        natural=natural,
        propensity=np.concatenate([each.propensity for each in rounds])[order],
        recorded={name: np.concatenate([each.recorded[name] for each in rounds])[order] for name in first.recorded},
    )


def _scout(simulator: Simulator, policy: Policy, longest: Array, whole: _Unfinished, most_steps: int) -> None:
    """Play a few of the unfinished episodes to their end, and judge the size of all by them."""
    alive = np.ones(simulator.size, bool)
    t = 0
    later_steps = 0
    while alive.any():
        _require_end(simulator, t)
        if t >= whole.t:
            later_steps += int(np.count_nonzero(alive))
            _require_room(simulator.task, whole.steps + later_steps * len(whole.lanes) // simulator.size, most_steps)
        simulator.play(simulator.task.arms.check(simulator.ask(policy).actions, simulator.size))
        t += 1
        alive &= (simulator.ended == 0) & (t < longest)


def _of_lanes(options: Options, lanes: Array) -> Options:
    """The options of some of the lanes."""
    return options._replace(
        episode=np.asarray(options.episode)[lanes] if np.ndim(options.episode) else options.episode,
        scenario=options.scenario and options.scenario.take(lanes),
    )


def _require_end(simulator: Simulator, t: int) -> None:
    task = simulator.task
    if t >= MAX_OBJECTS and not (task.horizon or task.time_limit or simulator.options.time_limit):
        raise WouldaError(f"An episode of {task.name!r} did not end in {t:,} steps. Give it a {task.limit_key}.")


def _require_room(task: TaskSpec, steps: int, most_steps: int) -> None:
    if steps > most_steps:
        raise WouldaError(
            f"The episodes of {task.name!r} are too long for so many of them to be kept, if they end at all. Ask "
            "for fewer, or give it a shorter time_limit."
        )
