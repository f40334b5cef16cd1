"""Counterfactual regrets from a finite model's twin tables, as a kernel.

Where a replay draws the noise and the imagined actions, this sums over them. So it adds the mean of what a replay
would add. Only real states that stay hidden are drawn, by forward filtering and backward sampling.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, pasted_kernel
from woulda._base.limits import MAX_COMBINATIONS
from woulda.agents.counterfactual.twin_tables import Imagined, Real, twin_tables
from woulda.agents.kernel_agent import Turn, draw_uniform, is_allowed
from woulda.agents.state import expect_below, restorable
from woulda.envs.briefing import Briefing
from woulda.envs.intervened import ARM, following
from woulda.envs.observations import digits_of
from woulda.envs.problem import Problem
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import positions
from woulda.scm_core.philox import uniform

_MOST_KEYS = 8 * MAX_COMBINATIONS


class Keys(NamedTuple):
    """How all that was seen of a step makes one number, and the real outcomes that fit each such key."""

    rewards: Array  # the model's, in order
    feedback: Array  # [variable]: how many values it has
    sequel: Array  # [next context]: a number for the part of it that the step hands on
    sequels: int
    endings: int  # 1, or where a step can end the episode 3: it did not, it did, or the horizon hides whether it did
    first: Array  # [key]: where its outcomes start. The last key has none.
    outcomes: Array


@restorable(skipped="start real imagined keys outcome weight value worth gain", changing="key")
class TwinState(NamedTuple):
    """The state of the kernels. The arrays from `outcome` on are scratch space for one episode."""

    regrets: Array  # [run, t, context, arm]
    floor: float  # of a regret
    discount: float
    forgets: bool  # If so, the policy leads up to each step, with ever fewer random actions.
    episodes: Array  # [run]
    playable: Array  # [context, arm]: 1 where the model allows it, and else 0
    share: Array  # [context, arm]: the probabilities of a uniform choice among those
    start: Array
    real: Real
    imagined: Imagined
    keys: Keys
    key: Array  # [run, t], of this episode
    outcome: Array  # [t]
    weight: Array  # [t, state]: the belief about the real state, and later the chance of reaching the imagined one
    value: Array  # [t, state]
    worth: Array  # [arm]
    gain: Array  # [context, arm]

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(self.key, len(self.keys.first) - 1)


def tabulated(briefing: Briefing, model: Problem, regrets: Array, floor: float, forgets: bool) -> TwinState | None:
    """The state of an agent that learns in this model, unless the model has no twin tables."""
    feedback = briefing.finite_feedback
    if model.hooks.posterior or len(feedback) < len(briefing.feedback) or (model.masked and model.allowed is None):
        return None
    tables = twin_tables(model.intervened, briefing.intent, tuple(feedback))
    if tables is None:
        return None
    keys = _keys(briefing, model, tables.context, tables.codes)
    if keys is None:
        return None
    runs, horizon, contexts, arms = regrets.shape
    allowed = np.ones((contexts, arms), bool) if model.allowed is None else model.allowed.repeat(briefing.intents, 0)
    steps = horizon + 1, len(tables.start) + 1
    return TwinState(
        regrets=regrets,
        floor=floor,
        discount=float(briefing.discount),
        forgets=forgets,
        episodes=np.zeros(runs),
        playable=allowed.astype(float),
        share=allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1),
        start=tables.start,
        real=tables.real,
        imagined=tables.imagined,
        keys=keys,
        key=np.zeros((runs, horizon), np.uint32),
        outcome=np.zeros(horizon, np.uint32),
        weight=np.zeros(steps),
        value=np.zeros(steps),
        worth=np.zeros(arms),
        gain=np.zeros((contexts, arms)),
    )


def _keys(briefing: Briefing, model: Problem, context: Array, codes: dict[str, Array]) -> Keys | None:
    """The outcomes, listed under the keys that `_key` gives, unless there would be too many keys."""
    values = model.finite_values
    rewards, reward = np.unique(values[model.reward].astype(float), return_inverse=True)
    digits = [(context, briefing.contexts), (codes[ARM], len(model.arms)), (reward[codes[model.reward]], len(rewards))]
    for name, listed in briefing.finite_feedback.items():
        digits.append((positions(listed, values[name])[codes[name]], len(listed)))
    sequel, sequels = np.zeros(model.observations.count, np.int64), 1
    for name, shown in digits_of(model.observations, np.arange(len(sequel))).items():
        if name != current(name):
            digits.append((codes[following(current(name))], len(values[name])))
            sequel, sequels = sequel * len(values[name]) + shown, sequels * len(values[name])
    terminal = model.roles.terminal
    endings = 3 if terminal else 1
    columns, sizes = zip(*digits, strict=True)
    count = math.prod(sizes) * endings
    if count > _MOST_KEYS:
        return None
    outcomes = np.flatnonzero(np.min(columns, axis=0) >= 0)  # The others have feedback that the problem never gives.
    key = np.ravel_multi_index([column[outcomes] for column in columns], sizes) * endings
    if terminal:
        key = np.append(key + (values[terminal][codes[terminal][outcomes]] != 0), key + 2)
        outcomes = np.tile(outcomes, 2)
    first = np.append(0, np.bincount(key, minlength=count + 1).cumsum())
    return Keys(
        rewards=rewards,
        feedback=np.array([len(listed) for listed in briefing.finite_feedback.values()], np.int64),
        sequel=sequel.repeat(briefing.intents),
        sequels=sequels,
        endings=endings,
        first=first.astype(np.uint32),
        outcomes=outcomes[np.argsort(key, kind="stable")].astype(np.uint32),
    )


@inplace_kernel
def choose(state: TwinState, turn: Turn) -> None:
    """Draw each run's action by regret matching."""
    for run in range(len(turn.t)):
        turn.top[run] = draw_uniform(turn, run, 0)
    for run in range(len(turn.t)):
        regrets = state.regrets[run, np.uint32(turn.t[run]), np.uint32(turn.context[run])]
        total = count = 0.0
        for arm in range(len(regrets)):
            total += max(regrets[arm], 0.0) * is_allowed(turn, arm, run)
            count += is_allowed(turn, arm, run)
        even = 0.0 if total else 1.0
        level = turn.top[run] * (total + even * count)
        action = 0
        total = 0.0
        for arm in range(len(regrets) - 1):
            total += (max(regrets[arm], 0.0) + even) * is_allowed(turn, arm, run)
            action += total <= level
        turn.action[run] = action


@inplace_kernel
def learn(state: TwinState, turn: Turn) -> None:
    """Note what each run saw. Where that ends its episode, add what every action would have gained at every step."""
    for run in range(len(turn.t)):
        state.key[run, np.uint32(turn.t[run])] = _key(state.keys, turn, run, state.key.shape[1])
    for run in range(len(turn.t)):
        if turn.ended[run]:
            state.episodes[run] += 1
            if _infer(state, turn, run):
                for each in range(len(state.start)):
                    state.weight[0, each] = each == state.real.state[state.outcome[0]]
            if state.forgets:
                _reach_by_policy(state, state.regrets[run], 1 / np.cbrt(state.episodes[run]))
            else:
                _reach_at_random(state)
            _add_regrets(state, state.regrets[run])


@inline_kernel
def _key(keys: Keys, turn: Turn, run: int, horizon: int) -> int:
    paid = turn.reward[run]
    slack = 1e-12 + 1e-9 * abs(paid)
    place = 0
    for reward in keys.rewards[:-1]:
        place += reward < paid - slack
    key = (turn.context[run] * len(turn.scores) + turn.action[run]) * len(keys.rewards) + place
    for variable in range(len(keys.feedback)):
        key = key * keys.feedback[variable] + turn.feedback[variable, run]
    key *= keys.sequels
    if keys.sequels > 1:
        key += keys.sequel[np.uint32(turn.next_context[run])]
    if keys.endings > 1:
        key = key * 3 + (2 if turn.t[run] == horizon - 1 else turn.ended[run] != 0)
    return key if abs(keys.rewards[np.uint32(place)] - paid) <= slack else len(keys.first) - 2


@pasted_kernel
def _infer(state: TwinState, turn: Turn, run: int) -> bool:
    """Draw the real `outcome` of each step, and say if there is one. An impossible episode gives no evidence at all."""
    real, keys, belief = state.real, state.keys, state.weight
    steps = turn.t[run] + 1
    for t in range(len(state.outcome)):
        state.outcome[t] = len(real.state)
    for each in range(len(state.start)):
        belief[0, each] = state.start[each]
    for t in range(steps):
        key = state.key[run, t]
        for each in range(belief.shape[1]):
            belief[t + 1, each] = 0.0
        total = 0.0
        for place in range(keys.first[key], keys.first[key + 1]):
            outcome = keys.outcomes[place]
            chance = belief[t, real.state[outcome]] * real.chance[outcome]
            belief[t + 1, real.successor[outcome]] += chance
            total += chance
        if not total:
            return False
        if total < 1e-20:
            for each in range(belief.shape[1]):
                belief[t + 1, each] /= total
    for t in range(steps - 1, -1, -1):
        key = state.key[run, t]
        low, high = keys.first[key], keys.first[key + 1]
        state.outcome[t] = keys.outcomes[low]
        if high - low == 1:
            continue
        total = 0.0
        for place in range(low, high):
            total += _fit(state, t, steps, keys.outcomes[place])
        level = total * uniform(turn.key, turn.run[run], turn.learned[0], t + 1, 0)
        for place in range(low, high):
            chance = _fit(state, t, steps, keys.outcomes[place])
            if chance and level >= 0:
                state.outcome[t] = keys.outcomes[place]
            level -= chance
    return True


@inline_kernel
def _fit(state: TwinState, t: int, steps: int, outcome: int) -> float:
    """The weight of an outcome at a step, given the steps before it and the outcome of the next."""
    real = state.real
    leads_on = t + 1 == steps or real.successor[outcome] == real.state[state.outcome[t + 1]]
    return state.weight[t, real.state[outcome]] * real.chance[outcome] * leads_on  # type: ignore[no-any-return]


@pasted_kernel
def _reach_at_random(state: TwinState) -> None:
    """Set `weight` to the chance that random actions reach each state, from its weights at the first step."""
    reach, moves, states = state.weight, state.imagined.random, len(state.start)
    for t in range(len(state.outcome) - 1):
        outcome = state.outcome[t]
        ahead = reach[t + 1]
        for each in range(states):
            ahead[each] = 0.0
        for each in range(states):
            here = reach[t, each]
            cell = np.uint64(outcome * states + each)
            for move in range(moves.used[outcome] if here else 0):
                ahead[moves.successor[cell, move]] += here * moves.chance[cell, move]


@pasted_kernel
def _reach_by_policy(state: TwinState, regrets: Array, exploring: float) -> None:
    """Likewise for the policy, with each action random with probability `exploring`."""
    reach, steps, arms = state.weight, state.imagined, len(state.worth)
    for t in range(len(state.outcome) - 1):
        first = steps.first[state.outcome[t]]
        ahead = reach[t + 1]
        for each in range(len(state.start)):
            ahead[each] = 0.0
        for each in range(len(state.start)):
            if not reach[t, each]:
                continue
            for row in range(first[each], first[each + 1]):
                context = steps.context[row]
                total = 0.0
                for arm in range(arms):
                    total += max(regrets[t, context, arm], 0.0) * state.playable[context, arm]
                for arm in range(arms):
                    even = state.share[context, arm]
                    positive = max(regrets[t, context, arm], 0.0) * state.playable[context, arm]
                    here = reach[t, each] * ((1 - exploring) * positive / total + exploring * even if total else even)
                    cell = np.uint64(row * arms + arm)
                    for move in range(steps.moves.used[state.outcome[t]]):
                        ahead[steps.moves.successor[cell, move]] += here * steps.moves.chance[cell, move]


@pasted_kernel
def _add_regrets(state: TwinState, regrets: Array) -> None:
    """Work back from the last step, under the policy that held before this episode."""
    steps, worth, gain, value = state.imagined, state.worth, state.gain, state.value
    for t in range(len(state.outcome) - 1, -1, -1):
        first = steps.first[state.outcome[t]]
        moves = steps.moves.used[state.outcome[t]] if t + 1 < len(state.outcome) else 0
        later = value[t + 1]
        for each in range(len(state.start)):
            reach = state.weight[t, each]
            if not reach:
                continue
            expected = 0.0
            for row in range(first[each], first[each + 1]):
                context = steps.context[row]
                total = matched = even = 0.0
                for arm in range(len(worth)):
                    ahead = 0.0
                    cell = np.uint64(row * len(worth) + arm)
                    for move in range(moves):
                        ahead += steps.moves.chance[cell, move] * later[steps.moves.successor[cell, move]]
                    worth[arm] = steps.reward[row, arm] + state.discount * ahead
                    positive = max(regrets[t, context, arm], 0.0) * state.playable[context, arm]
                    total += positive
                    matched += positive * worth[arm]
                    even += state.share[context, arm] * worth[arm]
                mean = matched / total if total else even
                expected += mean
                for arm in range(len(worth)):
                    gain[context, arm] += reach * (worth[arm] - mean) * state.playable[context, arm]
            value[t, each] = expected
        for each in range(len(state.start)):
            if not state.weight[t, each]:
                continue
            for row in range(first[each], first[each + 1]):
                context = steps.context[row]
                for arm in range(len(worth)):
                    regrets[t, context, arm] = max(regrets[t, context, arm] + gain[context, arm], state.floor)
                    gain[context, arm] = 0.0
