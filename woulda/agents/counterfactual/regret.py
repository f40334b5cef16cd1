"""Counterfactual regret minimisation for one agent, with values from replay or from importance weights."""

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.counterfactual.granted import require_model
from woulda.agents.counterfactual.outcome_sampling import outcome_sampling
from woulda.agents.protocol import Agent, Dice, require, require_finite
from woulda.agents.registry import agent
from woulda.agents.tabular.stages import count_stages
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.policies import NumberedFunction
from woulda.envs.replay.history import History
from woulda.envs.scenarios import abduct_where_possible, again, repeated
from woulda.envs.simulator import Options
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import cut_points

MAX_REPLAYED_STEPS = 100_000  # for one episode
_BATCH_STEPS = 2**20


@agent("counterfactual-regret", intent=None, feedback=True, model=None)
def counterfactual_regret(briefing: Briefing, dice: Dice) -> Agent:
    """Play each action in proportion to how much better it would have done so far (Zinkevich et al., 2007).

    Regrets are kept for each step of the horizon, observation and intent. With a granted model, what another action
    would have done comes from replaying the episode. Without one it comes from importance weighting (Lanctot et al.,
    2009), and episode n explores with probability n^(-1/3).
    """
    require_finite(briefing)
    require(briefing.horizon, "episodes of a fixed length. Give the problem a horizon, or use 'q-learning'")
    regrets = np.zeros((briefing.runs, count_stages(briefing), briefing.contexts, len(briefing.arms)))
    return (outcome_sampling if briefing.model is None else _Replaying)(briefing, dice, regrets)


def matched(regrets: Array) -> Array:
    """Regret matching (Hart and Mas-Colell, 2000): chances in proportion to the positive regrets, or else equal ones.

    >>> matched(np.array([[3.0, 1.0, -2.0], [0.0, -1.0, -1.0]])).round(2).tolist()
    [[0.75, 0.25, 0.0], [0.33, 0.33, 0.33]]
    """
    positive = np.maximum(regrets, 0)
    positive += ~positive.any(axis=-1, keepdims=True)
    return np.asarray(positive / positive.sum(axis=-1, keepdims=True))


class _Replaying:
    """One lane for each step and action: it gets there by random actions, takes that one, and then follows the policy.

    Random actions reach every state with a chance that does not depend on the policy, which is what makes a regret
    counterfactual. All lanes of an episode share its luck. The regrets are `[run, t, context, action]`.
    """

    def __init__(self, briefing: Briefing, dice: Dice, regrets: Array) -> None:
        self.briefing, self.dice, self.regrets = briefing, dice, regrets
        self.buffer = EpisodeBuffer(briefing.runs)
        self.runs, self.episodes = np.arange(briefing.runs), np.zeros(briefing.runs, np.int32)
        self.model, (_, horizon, _, arms) = require_model(briefing), self.regrets.shape
        self.cost = horizon**2 * arms
        require(
            self.cost <= MAX_REPLAYED_STEPS,
            f"a squared horizon times arms of at most {MAX_REPLAYED_STEPS:,}. Pass model = false, or use 'cf-gps'",
        )

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        chances = matched(self.regrets[self.runs, t, self.briefing.context(obs, intent)])
        return np.asarray((self.dice.uniform(1) >= cut_points(chances)).sum(axis=1))

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.dice.best(self.regrets[self.runs, t, self.briefing.context(obs, intent)])

    def update(self, step: Step) -> None:
        self.buffer.add(step)
        if len(self.buffer):
            finished = self.buffer.read()
            ended, history = finished.run[finished.starts], History.of(self.model, finished)
            for part in np.array_split(np.arange(len(ended)), 1 + len(ended) * self.cost // _BATCH_STEPS):
                self._learn(ended[part], history if len(part) == len(ended) else history.take(part))
            self.episodes[ended] += 1

    def _learn(self, runs: Array, history: History) -> None:
        _, horizon, _, arms = self.regrets.shape
        numbers, episodes, seed = self.dice.runs[runs], self.episodes[runs], int(self.dice.key)
        luck = repeated(abduct_where_possible(self.model, history, numbers, seed, episodes), horizon * arms)
        owner, fork, action = np.indices((len(runs), horizon, arms)).reshape(3, -1)

        def policy(obs: Array, intent: Array | None, t: Array) -> Array:
            chances = matched(self.regrets[runs[owner], t, self.briefing.context(obs, intent)])
            chances[t < fork] = 1 / arms
            chances[t == fork] = action[t == fork, None] == np.arange(arms)
            return chances

        options = Options(episode=episodes[owner], intent=self.briefing.intent, feedback=False)
        found = again(self.model, luck, NumberedFunction(policy, options.intent), numbers[owner], seed, options)
        lane, played = found.episode, found.steps
        since = played.t - fork[lane]
        earned = np.where(since >= 0, played.reward * self.briefing.discount ** np.maximum(since, 0), 0)
        values = np.bincount(lane, earned, len(owner)).reshape(-1, arms)
        rows = np.flatnonzero((since == 0) & (action[lane] == 0))
        place = runs[owner[lane[rows]]], played.t[rows], self.briefing.context(played.obs, played.intent)[rows]
        values = values[lane[rows] // arms]
        self.regrets[place] += values - (matched(self.regrets[place]) * values).sum(axis=1, keepdims=True)
