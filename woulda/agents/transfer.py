"""A bandit that starts from what UCB learned on a more detailed one, which an `Abstraction` maps onto it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.files import Schema
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.bandits.optimism import Weight, ucb
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import BatchRng, require, require_numbered
from woulda.agents.registry import agent
from woulda.agents.state import expect, expect_below, restorable
from woulda.envs.arms import Arms, do_text
from woulda.envs.briefing import Briefing, Logs
from woulda.envs.episodes import Episodes
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, cut_points

_CONFIDENCE = math.log(200)


class BaseBandit(Schema):
    """A finite bandit and its map, as `Abstraction.transfer` writes them. It holds no law of the abstract one.

    Attributes:
        rewards: The values of its reward.
        mapped: The abstract reward of each.
        chances: For each arm, the probability of each.
        images: For each arm, the abstract arm, as in `do(X=1)`.
        error: The largest Jensen-Shannon distance between an arm's mapped reward and its image's.
    """

    rewards: list[float] = Field(min_length=1)
    mapped: list[float]
    chances: list[list[Annotated[float, Field(ge=0)]]] = Field(min_length=1)
    images: list[str]
    error: float = Field(ge=0)


class BaseRecord(NamedTuple):
    """What UCB did on the base: `actions[step, run]`, and the `plays` and `means` of each `[run, arm]`."""

    actions: Array
    plays: Array
    means: Array


@restorable(changing="script")
class TransferAgent(CheckedAgent):
    """Plays its `script[step, run]`, and then the `learner`'s choice among the arms that are `kept[run, arm]`."""

    answers_at_once = True

    def __init__(self, briefing: Briefing, learner: CheckedAgent, script: Array, kept: Array) -> None:
        super().__init__(briefing)
        self.learner = learner
        self.script = script
        self.kept = kept
        self.acted = 0

    def restored(self, briefing: Briefing) -> None:
        expect_below(self.script, len(briefing.arms))
        expect(self.acted >= 0 and self.kept.any(axis=1).all())

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        self.acted += 1
        if self.acted <= len(self.script):
            return np.array(self.script[self.acted - 1])
        return self.learner.act_checked(obs, intent, t, mask=self.kept)  # type: ignore[call-arg]

    def update_checked(self, step: Step) -> None:
        self.learner.update_checked(step)

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        kept = np.broadcast_to(self.kept, (len(t), *self.kept.shape))
        return self.learner.recommend_each(obs, intent, t, kept)

    def conclude(self) -> Mapping[str, Array]:
        arms = self.briefing.arms
        narrowed = [kept for kept in np.unique(self.kept, axis=0) if not kept.all()]
        texts = [", ".join(do_text(arms, arm) for arm in np.flatnonzero(kept).tolist()) for kept in narrowed]
        return {
            f"It plays only {text}.": (self.kept == kept).all(axis=1)
            for text, kept in zip(texts, narrowed, strict=True)
        }


@agent("transfer", observe=False, waits=True)
def transfer(
    briefing: Briefing,
    rng: BatchRng,
    base: BaseBandit | None = None,
    way: Literal["optimum", "imitation", "expectation"] = "imitation",
    base_steps: Annotated[int, Field(ge=1, le=MAX_OBJECTS)] = 1000,
    c: Weight = 1.0,
) -> TransferAgent:
    """Play `ucb` on a `base` bandit for `base_steps`, and carry that over along an abstraction (Zennaro et al., 2024).

    `Abstraction.transfer` writes its options. The `way` "optimum" always plays the image of the best base arm.
    "imitation" repeats the images of the base actions, and goes on as `ucb` with `c`, from its own rewards.
    "expectation" starts `ucb` from the base's counts and mapped means, without the arms that are clearly worse.
    """
    require(base, "a base bandit. Get the agent from woulda.Abstraction(base, abstract).transfer()")
    assert base is not None
    require_numbered(briefing, "List the action's values")
    is_plain = briefing.horizon == 1 and len(briefing.decisions) == 1 and briefing.contexts == 1
    require(is_plain, "a bandit in which it sees nothing before it acts. Race it on the abstraction's own problem")
    numbers = {do_text(briefing.arms, arm): arm for arm in range(len(briefing.arms))}
    low, high = briefing.reward_range
    suits = numbers.keys() >= set(base.images) and low <= min(base.mapped, default=low - 1) <= max(base.mapped) <= high
    require(suits, "the arms and rewards that its base maps onto. Race it on the abstraction's own problem")
    widths = {len(base.rewards), len(base.mapped), *map(len, base.chances)}
    is_whole = len(widths) == 1 and len(base.images) == len(base.chances)
    is_whole = is_whole and np.allclose(np.sum(base.chances, axis=1), 1, atol=SUM_TOLERANCE)
    require(is_whole, "a law of the rewards and an image for each base arm. Get them from Abstraction.transfer")
    image = np.array([numbers[text] for text in base.images], np.int32)
    record = _play_base(briefing, rng, base, base_steps, c)
    script, kept, logs = image[record.actions[:0]], np.ones((briefing.runs, len(numbers)), bool), None
    if way == "optimum":
        kept = image[np.where(record.plays > 0, record.means, -np.inf).argmax(axis=1), None] == np.arange(len(numbers))
    elif way == "imitation":
        script = image[record.actions]
    else:
        kept, logs = _inherited(base, record, image, len(numbers))
    return TransferAgent(briefing, ucb(replace(briefing, masked=True, logs=logs), rng, c), script, kept)


def _pulls(action: Array, reward: Array) -> Step:
    """Steps of a bandit that shows nothing."""
    nothing = np.zeros(len(action), np.int32)
    return Step(nothing, None, action, reward, {}, nothing, None, nothing == 0, nothing == 1, nothing)


def _play_base(briefing: Briefing, rng: BatchRng, base: BaseBandit, steps: int, c: float) -> BaseRecord:
    rewards, cuts = np.array(base.rewards), cut_points(np.array(base.chances))
    arms = Arms.finite({"arm": np.arange(len(cuts))}, optional=False)
    own = replace(briefing, arms=arms, steps=steps, reward_range=(rewards.min(), rewards.max()), logs=None, feedback={})
    learner = ucb(own, rng, c)
    actions, nothing = np.empty((steps, briefing.runs), np.int32), np.zeros(briefing.runs, np.int32)
    for action in actions:
        action[:] = learner.act_checked(nothing, None, nothing)
        learner.update_checked(_pulls(action, rewards[(rng.uniform(1) >= cuts[action]).sum(axis=1)]))
    return BaseRecord(actions, learner.plays[:, 0], np.nan_to_num(learner.means[:, 0]))


def _inherited(base: BaseBandit, record: BaseRecord, image: Array, arms: int) -> tuple[Array, Logs]:
    """The arms that may be best, and the base's plays as logs, with means mapped by a line through the rewards' map.

    A distance e between two laws allows their means to differ by sqrt(2) e times the range, by Pinsker's inequality.
    """
    rewards, mapped = np.array(base.rewards), np.array(base.mapped)
    centred = rewards - rewards.mean()
    slope = centred @ mapped / (centred @ centred or 1)
    misfit = abs(mapped.mean() + slope * centred - mapped).max()
    plays, totals = np.zeros((2, len(record.plays), arms))
    np.add.at(plays.T, image, record.plays.T)
    np.add.at(totals.T, image, (record.plays * (mapped.mean() + slope * (record.means - rewards.mean()))).T)
    means = np.clip(totals / np.maximum(plays, 1), mapped.min(), mapped.max())
    sampling = abs(slope) * np.ptp(rewards) * np.sqrt(2 * _CONFIDENCE / np.maximum(plays, 1))
    radius = np.where(plays > 0, sampling + math.sqrt(2) * base.error * np.ptp(mapped) + misfit, np.inf)
    run, arm = np.nonzero(plays)
    steps = _pulls(arm.astype(np.int32), means[run, arm])
    logs = Logs((Episodes.of(steps, weight=plays[run, arm], run=run, runs=len(plays)),))
    return means + radius >= (means - radius).max(axis=1, keepdims=True), logs
