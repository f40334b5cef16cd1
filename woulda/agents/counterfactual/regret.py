"""Counterfactual regret minimisation for one agent, and direct planning to compare it with."""

from dataclasses import replace

import numpy as np

from woulda.agents.counterfactual.diary import Diary
from woulda.agents.counterfactual.granted import require_model
from woulda.agents.protocol import Agent, Dice, require, require_finite
from woulda.agents.registry import agent
from woulda.agents.tabular.stages import count_stages
from woulda.arrays import Array
from woulda.envs.briefing import Briefing
from woulda.envs.replay.history import History
from woulda.envs.replay.scenarios import abduct, again, repeated
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import cut_points

MAX_REPLAYED_STEPS = 100_000  # for one episode


@agent("counterfactual-regret", intent=None, feedback=True, model=None)
def counterfactual_regret(briefing: Briefing, dice: Dice) -> Agent:
    """Play each action in proportion to how much better it would have done so far (Zinkevich et al., 2007).

    Regrets are kept for each step of the horizon, observation and intent. With a granted model, what another action
    would have done comes from replaying the episode. Without one it comes from importance weighting (Lanctot et al.,
    2009), and episode n explores with probability n^(-1/3).
    """
    require_finite(briefing)
    require(briefing.horizon, "episodes of a fixed length. Give the problem a horizon, or use 'q-learning'")
    return _Weighting(briefing, dice) if briefing.model is None else _Replaying(briefing, dice)


def matched(regrets: Array) -> Array:
    """Regret matching (Hart and Mas-Colell, 2000): chances in proportion to the positive regrets, or else equal ones.

    >>> matched(np.array([[3.0, 1.0, -2.0], [0.0, -1.0, -1.0]])).round(2).tolist()
    [[0.75, 0.25, 0.0], [0.33, 0.33, 0.33]]
    """
    positive = np.maximum(regrets, 0)
    positive += ~positive.any(axis=-1, keepdims=True)
    return np.asarray(positive / positive.sum(axis=-1, keepdims=True))


class _Matching:
    """The regrets, as `[run, t, context, action]`. They change only between episodes."""

    def __init__(self, briefing: Briefing, dice: Dice) -> None:
        self.briefing, self.dice, self.diary, self.runs = briefing, dice, Diary(), np.arange(briefing.runs)
        self.regrets = np.zeros((briefing.runs, count_stages(briefing), briefing.contexts, len(briefing.arms)))
        self.episodes = np.zeros(briefing.runs, np.int32)

    def place(self, runs: Array, obs: Array, intent: Array | None, t: Array) -> tuple[Array, Array, Array]:
        return runs, t, obs if intent is None else obs * self.briefing.intents + intent

    def behaviour(self, chances: Array, runs: Array) -> Array:
        return chances

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        chances = self.behaviour(matched(self.regrets[self.place(self.runs, obs, intent, t)]), self.runs)
        return np.asarray((self.dice.uniform(1) >= cut_points(chances)).sum(axis=1))

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.dice.best(self.regrets[self.place(self.runs, obs, intent, t)])

    def update(self, step: Step) -> None:
        self.diary.write(step)
        if self.diary.ended:
            ended = np.array(self.diary.ended)
            self.learn(ended, self.diary.read())
            self.episodes[ended] += 1

    def learn(self, runs: Array, steps: Step) -> None:
        raise NotImplementedError

    def add(self, place: tuple[Array, ...], values: Array) -> None:
        """Count how much better each action's value is than that of the present policy."""
        self.regrets[place] += values - (matched(self.regrets[place]) * values).sum(axis=1, keepdims=True)


class _Weighting(_Matching):
    """Outcome sampling. Each step's value is divided by the chance that the agent's own actions had of reaching it."""

    def behaviour(self, chances: Array, runs: Array) -> Array:
        exploring = (self.episodes[runs, None] + 1.0) ** (-1 / 3)
        return np.asarray((1 - exploring) * chances + exploring / chances.shape[1])

    def learn(self, runs: Array, steps: Step) -> None:
        episode, rows = np.cumsum(steps.t == 0) - 1, np.arange(len(steps.t))
        place = self.place(runs[episode], steps.obs, steps.intent, steps.t)
        chances, at = matched(self.regrets[place]), (episode, steps.t)
        target, played = np.ones((2, len(runs), steps.t.max() + 1))
        ahead = np.zeros_like(target)
        target[at], played[at] = chances[rows, steps.action], self.behaviour(chances, runs[episode])[rows, steps.action]
        ahead[at] = steps.reward
        for t in range(steps.t.max(), 0, -1):
            ahead[:, t - 1] += self.briefing.discount * target[:, t] / played[:, t] * ahead[:, t]
        values = np.zeros(chances.shape)
        values[rows, steps.action] = (ahead / played.cumprod(axis=1))[at]
        self.add(place, values)


class _Replaying(_Matching):
    """One lane for each step and action: it gets there by random actions, takes that one, and then follows the policy.

    Random actions reach every state with a chance that does not depend on the policy, which is what makes a regret
    counterfactual. All lanes of an episode share its luck.
    """

    def __init__(self, briefing: Briefing, dice: Dice) -> None:
        super().__init__(briefing, dice)
        self.model, (_, horizon, _, arms) = require_model(briefing), self.regrets.shape
        require(
            horizon**2 * arms <= MAX_REPLAYED_STEPS,
            f"a squared horizon times arms of at most {MAX_REPLAYED_STEPS:,}. Pass model = false, or use 'cf-gps'",
        )

    def learn(self, runs: Array, steps: Step) -> None:
        _, horizon, _, arms = self.regrets.shape
        numbers, episodes, seed = self.dice.runs[runs], self.episodes[runs], int(self.dice.key)
        history = replace(History.of(self.model, steps), names=episodes)
        luck = repeated(abduct(self.model, history, numbers, seed, episodes), horizon * arms)
        owner, fork, action = np.indices((len(runs), horizon, arms)).reshape(3, -1)

        def policy(obs: Array, intent: Array | None, t: Array) -> Array:
            chances = matched(self.regrets[self.place(runs[owner], obs, intent, t)])
            chances[t < fork] = 1 / arms
            chances[t == fork] = action[t == fork, None] == np.arange(arms)
            return chances

        options = {"episode": episodes[owner], "intent": self.briefing.intent, "feedback": False}
        found = again(self.model, luck, policy, numbers[owner], seed, **options)
        lane, played = found.episode, found.steps
        since = played.t - fork[lane]
        earned = np.where(since >= 0, played.reward * self.briefing.discount ** np.maximum(since, 0), 0)
        values = np.bincount(lane, earned, len(owner)).reshape(-1, arms)
        rows = np.flatnonzero((since == 0) & (action[lane] == 0))
        intent = None if played.intent is None else played.intent[rows]
        self.add(
            self.place(runs[owner[lane[rows]]], played.obs[rows], intent, played.t[rows]), values[lane[rows] // arms]
        )
