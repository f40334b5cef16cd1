"""Counterfactual regret minimisation for one agent, with values from replay or from importance weights."""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda._base.limits import MAX_COMBINATIONS
from woulda.agents.base import BaseAgent
from woulda.agents.briefed import count_stages, granted_model
from woulda.agents.kernel_agent import KernelAgent, Turn, draw_uniform
from woulda.agents.protocol import BatchRng, require, require_finite
from woulda.agents.registry import agent
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.policies import NumberedFunction
from woulda.envs.replay.history import History
from woulda.envs.scenarios import abduct_where_possible, again, repeated
from woulda.envs.simulator import Options
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import cut_points

_BATCH_STEPS = 2**20


@agent("counterfactual-regret", intent=None, feedback=True, model=None, waits=True)
def counterfactual_regret(briefing: Briefing, rng: BatchRng) -> BaseAgent:
    """Play each action in proportion to how much better it would have done so far (Zinkevich et al., 2007).

    Regrets are kept for each step of the horizon, observation and intent. With a granted model, what another action
    would have done comes from replaying the episode. Without one it comes from importance weighting (Lanctot et al.,
    2009), and episode n explores with probability n^(-1/3).
    """
    require_finite(briefing)
    require(briefing.horizon, "episodes of a fixed length. Give the problem a horizon, or use 'q-learning'")
    regrets = np.zeros((briefing.runs, count_stages(briefing), briefing.contexts, len(briefing.arms)))
    if briefing.model is None:
        require(not longest_wait(briefing), "a model to learn from late feedback. Pass model = true")
        return _by_outcome_sampling(briefing, rng, regrets)
    return _Replaying(briefing, rng, regrets)


def matched(regrets: Array) -> Array:
    """Regret matching (Hart and Mas-Colell, 2000): play in proportion to the positive regrets, or else uniformly.

    >>> matched(np.array([[3.0, 1.0, -2.0], [0.0, -1.0, -1.0]])).round(2).tolist()
    [[0.75, 0.25, 0.0], [0.33, 0.33, 0.33]]
    """
    positive = np.maximum(regrets, 0)
    positive = np.where(positive.any(axis=-1, keepdims=True), positive, 1.0)
    return np.asarray(positive / positive.sum(axis=-1, keepdims=True))


class _Replaying(BaseAgent):
    """One lane for each step and action: it gets there by random actions, takes that one, and then follows the policy.

    Random actions reach every state with a probability that does not depend on the policy, which is what makes a
    regret counterfactual. All lanes of an episode share its exogenous noise. Regrets are `[run, t, context, arm]`.
    """

    def __init__(self, briefing: Briefing, rng: BatchRng, regrets: Array) -> None:
        super().__init__(briefing)
        self.rng = rng
        self.regrets = regrets
        self.buffer = EpisodeBuffer(briefing.runs)
        self.runs = np.arange(briefing.runs)
        self.episodes = np.zeros(briefing.runs, np.int32)
        self.model = granted_model(briefing)
        _, horizon, _, arms = self.regrets.shape
        self.cost = horizon**2 * arms  # the replayed steps of one episode
        require(
            self.cost <= MAX_COMBINATIONS,
            f"a squared horizon times arms of at most {MAX_COMBINATIONS:,}. Pass model = false, or use 'cf-gps'",
        )

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        probabilities = matched(self.regrets[self.runs, t, self.briefing.context(obs, intent)])
        return np.asarray((self.rng.uniform(1) >= cut_points(probabilities)).sum(axis=1))

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.rng.best(self.regrets[self.runs, t, self.briefing.context(obs, intent)])

    def update(self, step: Step) -> None:
        self.buffer.add(step)
        if len(self.buffer):
            finished = self.buffer.read()
            ended = finished.run[finished.starts]
            history = History.of(self.model, finished)
            for part in np.array_split(np.arange(len(ended)), 1 + len(ended) * self.cost // _BATCH_STEPS):
                self._learn(ended[part], history if len(part) == len(ended) else history.take(part))
            self.episodes[ended] += 1

    def _learn(self, runs: Array, history: History) -> None:
        _, horizon, _, arms = self.regrets.shape
        numbers = self.rng.runs[runs]
        episodes = self.episodes[runs]
        seed = int(self.rng.key)
        scenario = repeated(abduct_where_possible(self.model, history, numbers, seed, episodes), horizon * arms)
        owner, fork, action = np.indices((len(runs), horizon, arms)).reshape(3, -1)

        def policy(obs: Array, intent: Array | None, t: Array) -> Array:
            probabilities = matched(self.regrets[runs[owner], t, self.briefing.context(obs, intent)])
            probabilities[t < fork] = 1 / arms
            probabilities[t == fork] = action[t == fork, None] == np.arange(arms)
            return probabilities

        options = Options(episode=episodes[owner], intent=self.briefing.intent, feedback=False)
        found = again(self.model, scenario, NumberedFunction(policy, options.intent), numbers[owner], seed, options)
        lane = found.episode
        replayed = found.steps
        since = replayed.t - fork[lane]
        earned = np.where(since >= 0, replayed.reward * self.briefing.discount ** np.maximum(since, 0), 0)
        values = np.bincount(lane, earned, len(owner)).reshape(-1, arms)
        rows = np.flatnonzero((since == 0) & (action[lane] == 0))
        place = runs[owner[lane[rows]]], replayed.t[rows], self.briefing.context(replayed.obs, replayed.intent)[rows]
        values = values[lane[rows] // arms]
        self.regrets[place] += values - (matched(self.regrets[place]) * values).sum(axis=1, keepdims=True)


class _OutcomeSampling(NamedTuple):
    """Regret matching without a model (Lanctot et al., 2009). Arrays with no comment are `[run, t]`, of this episode.

    Each step's value is divided by the probability that the agent's own actions had of reaching it. Only its difference
    from earlier episodes' is (Schmid et al., 2019), so the level of the rewards adds no variance.
    """

    regrets: Array  # [run, t, context, action]; they change only between episodes
    episodes: Array  # [run]
    visits: Array  # [run, t]: how many episodes have reached the step
    baselines: Array  # [run, t]: their mean value from there on
    context: Array
    action: Array
    reward: Array
    target: Array  # the action's probability under the policy
    behaviour: Array  # and with exploration
    reach: Array  # the product of those so far
    discount: float


def _by_outcome_sampling(briefing: Briefing, rng: BatchRng, regrets: Array) -> KernelAgent:
    steps = regrets.shape[:2]
    state = _OutcomeSampling(
        regrets=regrets,
        episodes=np.zeros(briefing.runs),
        visits=np.zeros(steps),
        baselines=np.zeros(steps),
        context=np.zeros(steps, np.int32),
        action=np.zeros(steps, np.int32),
        reward=np.zeros(steps),
        target=np.zeros(steps),
        behaviour=np.zeros(steps),
        reach=np.zeros(steps),
        discount=float(briefing.discount),
    )
    runs = np.arange(briefing.runs)
    return KernelAgent(briefing, rng, state, _choose, _learn, lambda context, t: regrets[runs, t, context])


@inplace_kernel
def _choose(state: _OutcomeSampling, turn: Turn) -> None:
    for run in range(len(turn.t)):
        t = turn.t[run]
        regrets = state.regrets[run, t, turn.context[run]]
        exploring = 1 / np.cbrt(state.episodes[run] + 1)
        total = 0.0
        for regret in regrets:
            total += max(regret, 0.0)
        level = draw_uniform(turn, run, 0)
        target = behaviour = 0.0
        for action in range(len(regrets)):
            turn.action[run] = action
            target = max(regrets[action], 0.0) / total if total else 1 / len(regrets)
            behaviour = (1 - exploring) * target + exploring / len(regrets)
            level -= behaviour
            if level < 0:
                break
        state.target[run, t] = target
        state.behaviour[run, t] = behaviour
        state.reach[run, t] = behaviour * (state.reach[run, t - 1] if t else 1.0)


@inplace_kernel
def _learn(state: _OutcomeSampling, turn: Turn) -> None:
    for run in range(len(turn.t)):
        last = turn.t[run]
        state.context[run, last] = turn.context[run]
        state.action[run, last] = turn.action[run]
        state.reward[run, last] = turn.reward[run]
        if not turn.ended[run]:
            continue
        state.episodes[run] += 1
        ahead = 0.0
        for t in range(last, -1, -1):
            value = state.reward[run, t] + ahead
            baseline = state.baselines[run, t] if state.visits[run, t] else value
            advantage = value - baseline
            target = state.target[run, t]
            regrets = state.regrets[run, t, state.context[run, t]]
            for action in range(len(regrets)):
                taken = 1.0 if action == state.action[run, t] else 0.0
                regrets[action] += advantage / state.reach[run, t] * (taken - target)
            ahead = state.discount * (baseline + target / state.behaviour[run, t] * advantage)
            state.visits[run, t] += 1
            state.baselines[run, t] = baseline + advantage / state.visits[run, t]
