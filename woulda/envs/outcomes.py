"""The episodes that one step of a model gives: from given values, or all that are possible."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.envs.caching import cached_in_owner
from woulda.envs.episodes import Episodes, join_steps
from woulda.envs.intervened import PHASE, IntervenedModel
from woulda.envs.observations import STEP
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.scm_core.finite.elimination import Factor, TooWideError, joint

_CELLS_OF_AN_OUTCOME = 100  # in the dense table from which a step's outcomes are read


@cached_in_owner
def step_outcomes(model: IntervenedModel, natural: bool) -> Episodes | None:
    """Every possible episode of a small finite model, weighted by its probability under natural or uniform actions."""
    network = model.network
    stages = model.stages
    arms = [stage.arm for stage in stages]
    seen = [name for stage in stages for name in stage.observations.shapes]
    names = list(dict.fromkeys([*arms, *seen, model.reward, *model.feedback]))
    intents = [stage.intent for stage in stages if stage.intent]
    if (model.sequential and not model.roles.decisions) or not network.covers([*names, *intents]):
        return None
    intents_and_arms = len(model.arms) ** 2 if intents else 0
    if max(math.prod(network.sizes(names)), intents_and_arms) > _CELLS_OF_AN_OUTCOME * MAX_OBJECTS:
        return None
    if model.masked and model.allowed is None:
        return None
    try:
        table = joint(network, names, _behaviour(model, natural))
    except TooWideError:
        return None
    cells = np.nonzero(table)
    count = len(cells[0])
    if count * len(stages) > MAX_OBJECTS:
        return None
    codes = dict(zip(names, cells, strict=True))
    values = {name: network.values[name][code] for name, code in codes.items()}
    steps = steps_in_turn(model, values, [codes[arm].astype(np.int32) for arm in arms])
    choices = model.mask(steps.obs).sum(axis=1) if model.has_mask else np.full(len(steps.t), len(model.arms))
    weight = (table[cells] / table.sum()).repeat(len(stages))
    return Episodes.of(steps, weight=weight, natural=natural, propensity=None if natural else 1 / choices)


def steps_in_turn(model: IntervenedModel, values: Mapping[str, Array], actions: Sequence[Array]) -> Step:
    """The steps that the simulator gives where one step of the model has these values, episode after episode."""
    count, turns = len(actions[0]), len(actions)
    listed = model.network.values
    unrevealed = {name: listed[name][0] if name in listed else 0 for name in model.feedback}
    clocks = [np.full(count, turn, np.int32) for turn in range(turns)]
    views = [model.observations.encode({**values, STEP: t} if turns > 1 else values, count) for t in clocks]
    steps = []
    for turn, action in enumerate(actions):
        is_last = turn == turns - 1
        following = views[turn if is_last else turn + 1]
        feedback = {
            name: values[name] if is_last else np.full_like(values[name], blank) for name, blank in unrevealed.items()
        }
        if model.masked:
            feedback |= {MASK: model.mask(views[turn]), NEXT_MASK: model.mask(following)}
        step = Step(
            obs=views[turn],
            intent=None,
            action=action,
            reward=values[model.reward].astype(float) if is_last else np.zeros(count),
            feedback=feedback,
            next_obs=following,
            next_intent=None,
            terminated=np.full(count, is_last),
            truncated=np.zeros(count, bool),
            t=clocks[turn],
        )
        steps.append(step)
    return join_steps(steps, np.arange(count * turns).reshape(turns, count).T.ravel())


def _behaviour(model: IntervenedModel, natural: bool) -> list[Factor]:
    """The factors that choose the arms, and that keep a drifting problem in its first phase."""
    factors: list[Factor] = []
    if PHASE in model.network.nodes:
        factors.append(((PHASE,), np.eye(model.phases)[0]))
    first = 0
    for stage in model.stages:
        arms = len(stage.arms)
        view = stage.observations
        if natural and stage.intent:
            factors.append(((stage.intent, stage.arm), np.eye(arms)))
        elif natural:
            factors.append(((stage.arm,), np.arange(arms) == 0))
        elif model.masked:
            allowed = model.mask(first + np.arange(view.count))[:, :arms]
            shares = allowed / allowed.sum(axis=1, keepdims=True).clip(1)
            scope = (*view.shapes, stage.arm)
            factors.append((scope, shares.reshape(model.network.sizes(scope))))
        else:
            factors.append(((stage.arm,), np.ones(arms)))
        first += view.count
    return factors
