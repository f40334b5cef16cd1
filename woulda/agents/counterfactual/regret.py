"""Counterfactual regret minimisation for one agent, with values from a model or from importance weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda._base.limits import MAX_COMBINATIONS
from woulda.agents.base import BaseAgent, allowed_arms
from woulda.agents.briefed import count_stages, granted_model
from woulda.agents.counterfactual.tabulated import choose, learn, tabulated
from woulda.agents.factored.shown import is_markov
from woulda.agents.kernel_agent import KernelAgent, Turn, count_allowed, draw_uniform, is_allowed
from woulda.agents.protocol import BatchRng, require, require_finite, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.saved import varied
from woulda.agents.state import expect_below, restorable
from woulda.agents.tabular.histories import forgotten
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import EpisodeBuffer, Episodes, join_by_run
from woulda.envs.policies import NumberedFunction
from woulda.envs.problem import Problem
from woulda.envs.replay.history import History
from woulda.envs.scenarios import abduct_where_possible, again, repeated
from woulda.envs.simulator import Options, Scenario
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import cut_points

_BATCH_STEPS = 2**20
_FIRST_FIT = 8  # horizons
_ROUNDS = 8  # of regret matching after each fit
_LEAST_SCENARIOS = 64  # in a round
_KEPT = 0.4  # the share of the regrets that outlasts a new fit


@agent(
    "counterfactual-regret",
    intent=None,
    feedback=True,
    logs=True,
    model=None,
    learns="if asked",
    waits=True,
    masks=True,
)
def counterfactual_regret(briefing: Briefing, rng: BatchRng, plus: bool = False) -> BaseAgent:
    """Play each action in proportion to how much better it would have done so far (Zinkevich et al., 2007).

    Regrets are kept for each step of the horizon, observation and intent. With a granted model, what another action
    would have done comes from replaying the episode. With `model = "learned"`, it replays in a model that it fits to
    its own steps and any logs, and episode n explores with probability n^(-1/2). With no model it uses importance
    weighting (Lanctot et al., 2009), and explores with probability n^(-1/3).

    With `plus`, a regret never falls below 0, as in CFR+ (Tammelin, 2014). It then follows a change sooner, but noise
    keeps bringing bad actions back.

    Where a state is hidden, or one of several decisions forgets something that matters, each step is a player of its
    own, who answers the others' present policies. They then find a local optimum.
    """
    require_finite(briefing)
    require_seen_mask(briefing)
    require(briefing.horizon, "episodes of a fixed length. Give the problem a horizon, or use 'q-learning'")
    regrets = np.zeros((briefing.runs, count_stages(briefing), briefing.contexts, len(briefing.arms)))
    floor = 0.0 if plus else -np.inf
    if briefing.learns_model:
        return _Fitting(briefing, rng, regrets, floor)
    if briefing.model is None:
        require(not longest_wait(briefing), "a model to learn from late feedback. Pass model = true or 'learned'")
        return _by_outcome_sampling(briefing, rng, regrets, floor)
    model = granted_model(briefing)
    if state := tabulated(briefing, model, regrets, floor, _forgets(briefing)):
        learner = KernelAgent(briefing, rng, state, choose, learn, _guess(regrets))
        learner.reads_last_obs = state.keys.sequels > 1
        return learner
    return _Replaying(briefing, rng, regrets, floor)


def matched(regrets: Array, allowed: Array | None = None) -> Array:
    """Regret matching (Hart and Mas-Colell, 2000): play in proportion to the positive regrets, or else uniformly.

    >>> matched(np.array([[3.0, 1.0, -2.0], [0.0, -1.0, -1.0]])).round(2).tolist()
    [[0.75, 0.25, 0.0], [0.33, 0.33, 0.33]]
    """
    playable = 1.0 if allowed is None else allowed
    positive = np.maximum(regrets, 0) * playable
    positive = np.where(positive.any(axis=-1, keepdims=True), positive, playable)
    return np.asarray(positive / positive.sum(axis=-1, keepdims=True))


def _forgets(briefing: Briefing) -> bool:
    """Whether what a context means can depend on the policy that led to it, in the problem or in the granted model.

    It cannot where the context shows the state, or else the whole history, of which earlier intents are part.
    """
    if len(briefing.decisions) > 1:
        return bool(forgotten(briefing))
    if briefing.recall is not None and not briefing.intent:
        return False
    return not is_markov(varied(briefing, state=briefing.state + (briefing.model.state if briefing.model else ())))


@restorable(changing="episodes")
class _ByReplay(BaseAgent):
    """One lane for each step and action: it gets there by random actions, takes that one, and then follows the policy.

    Random actions reach every state with a probability that does not depend on the policy, which is what makes a
    regret counterfactual. Where a state is hidden or a decision forgets, how it was reached matters, so the lane gets
    there by the policy, with ever fewer random actions. All lanes of an episode share its exogenous noise. Regrets are
    `[run, stage, context, arm]`, and `allowed` is the mask of replayed steps.
    """

    def __init__(self, briefing: Briefing, rng: BatchRng, regrets: Array, floor: float, allowed: Array | None) -> None:
        super().__init__(briefing)
        self.rng = rng
        self.regrets = regrets
        self.floor = floor
        self.allowed = allowed
        self.buffer = EpisodeBuffer(briefing.runs)
        self.runs = np.arange(briefing.runs)
        self.episodes = np.zeros(briefing.runs, np.int32)
        self.forgets = _forgets(briefing)
        self.horizon = briefing.horizon or 0
        self.cost = self.horizon**2 * len(briefing.arms)  # the replayed steps of one episode
        require(
            self.cost <= MAX_COMBINATIONS,
            f"a squared horizon times arms of at most {MAX_COMBINATIONS:,}. Pass model = false, or use 'cf-gps'",
        )

    def act(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        regrets = self.regrets[self._place(self.runs, obs, intent, t)]
        probabilities = self._behaviour(regrets, allowed_arms(self.briefing, obs, mask))
        return np.asarray((self.rng.uniform(1) >= cut_points(probabilities)).sum(axis=1))

    def recommend(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        regrets = self.regrets[self._place(self.runs, obs, intent, t)]
        return self.rng.best(regrets, allowed_arms(self.briefing, obs, mask))

    def begin_run(self) -> None:
        self.buffer.abandon()

    def _behaviour(self, regrets: Array, allowed: Array | None) -> Array:
        return matched(regrets, allowed)

    def _place(self, runs: Array, obs: Array, intent: Array | None, t: Array) -> tuple[Array, Array, Array]:
        return runs, np.minimum(t, self.regrets.shape[1] - 1), self.briefing.context(obs, intent)

    def _allowed(self, obs: Array) -> Array | None:
        return None if self.allowed is None else self.allowed[obs]

    def _learn(self, model: Problem, runs: Array, episodes: Array, history: History | None, weight: float) -> None:
        """Add the regrets of a scenario for each of `runs`, from its episode in `history`, or else from the prior.

        `episodes` number the scenarios within their runs.
        """
        horizon, arms = self.horizon, len(self.briefing.arms)
        numbers = self.rng.runs[runs]
        seed = int(self.rng.key)
        scenario = Scenario() if history is None else abduct_where_possible(model, history, numbers, seed, episodes)
        scenario = repeated(scenario, horizon * arms)
        owner, fork, action = np.indices((len(runs), horizon, arms)).reshape(3, -1)
        exploring = 1 / np.cbrt(self.episodes[runs[owner], None] + 1) if self.forgets else np.ones((len(owner), 1))

        def policy(obs: Array, intent: Array | None, t: Array) -> Array:
            allowed = self._allowed(obs)
            probabilities = matched(self.regrets[self._place(runs[owner], obs, intent, t)], allowed)
            early = t < fork
            uniform = 1 / arms if allowed is None else matched(np.ones(arms), allowed[early])
            probabilities[early] = (1 - exploring[early]) * probabilities[early] + exploring[early] * uniform
            forks = t == fork if allowed is None else (t == fork) & allowed[np.arange(len(t)), action]
            probabilities[forks] = action[forks, None] == np.arange(arms)
            return probabilities

        options = Options(episode=episodes[owner], intent=self.briefing.intent, feedback=False)
        found = again(model, scenario, NumberedFunction(policy, options.intent), numbers[owner], seed, options)
        lane = found.episode
        replayed = found.steps
        since = replayed.t - fork[lane]
        earned = np.where(since >= 0, replayed.reward * self.briefing.discount ** np.maximum(since, 0), 0)
        values = np.bincount(lane, earned, len(owner)).reshape(-1, arms)
        rows = np.flatnonzero((since == 0) & (action[lane] == 0))
        place = tuple(each[rows] for each in self._place(runs[owner[lane]], replayed.obs, replayed.intent, replayed.t))
        values = values[lane[rows] // arms]
        played = matched(self.regrets[place], self._allowed(replayed.obs[rows]))
        np.add.at(self.regrets, place, weight * (values - (played * values).sum(axis=1, keepdims=True)))
        self.regrets[place] = np.maximum(self.regrets[place], self.floor)


class _Replaying(_ByReplay):
    """It replays each episode in the granted model, once. The tables of a finite model give the mean of this."""

    def __init__(self, briefing: Briefing, rng: BatchRng, regrets: Array, floor: float) -> None:
        self.model = granted_model(briefing)
        super().__init__(briefing, rng, regrets, floor, self.model.allowed)

    def update(self, step: Step) -> None:
        self.buffer.add(step)
        if len(self.buffer):
            finished = self.buffer.read()
            ended = finished.run[finished.starts]
            history = History.of(self.model, finished)
            for part in np.array_split(np.arange(len(ended)), 1 + len(ended) * self.cost // _BATCH_STEPS):
                some = history if len(part) == len(ended) else history.take(part)
                self._learn(self.model, ended[part], self.episodes[ended[part]], some, 1.0)
            self.episodes[ended] += 1


@restorable(skipped="learner models", changing="scenarios")
class _Fitting(_ByReplay):
    """Each run fits a model whenever its steps have grown enough, and then replays all its episodes in that.

    A fit adds its mean regrets, and those of earlier fits fade. Scenarios from the prior stand for the logs.
    `models` has the latest model of each run, which is None until its first fit.
    """

    def __init__(self, briefing: Briefing, rng: BatchRng, regrets: Array, floor: float) -> None:
        from woulda.agents.counterfactual._learned import ModelLearner

        super().__init__(briefing, rng, regrets, floor, briefing.allowed)
        self.learner = ModelLearner(briefing)
        require(
            not self.forgets or self.horizon == 1 or len(briefing.decisions) > 1,
            "to observe the whole state, since a learned model has no hidden one. Grant a model, or pass model = false",
        )
        self.models: list[Problem | None] = [None] * briefing.runs
        self.generators = [rng.generator(run) for run in range(briefing.runs)]
        self.logs = [self.learner.logs(run, own) for run, own in enumerate(self.generators)]
        self.ended: list[Episodes] = []  # as of the last fit
        self.clock = 0
        self.due = _FIRST_FIT * self.horizon  # the step of the next fit
        self.scenarios = np.zeros(briefing.runs, np.int64)
        for run in range(briefing.runs):
            if self.logs[run]:
                self._refit(run, None)

    def _behaviour(self, regrets: Array, allowed: Array | None) -> Array:
        exploring = 1 / np.sqrt(self.episodes[:, None] + 1)
        return np.asarray((1 - exploring) * matched(regrets, allowed) + exploring * matched(0 * regrets, allowed))

    def update(self, step: Step) -> None:
        self.buffer.add(step)
        self.episodes += step.terminated | step.truncated
        self.clock += 1
        if self.clock == self.due:
            played = join_by_run([*self.ended, self.buffer.read()])
            self.ended = [played]
            for run in range(self.briefing.runs):
                self._refit(run, played.take(np.flatnonzero(played.run[played.starts] == run)))
            self.due += self.horizon * math.ceil(self.due * (self.learner.growth - 1) / self.horizon)

    def _refit(self, run: int, own: Episodes | None) -> None:
        generator = self.generators[run]
        parts = [*self.logs[run], *([own] if own else [])]
        model = self.models[run] = self.learner.fit(parts, generator)
        history = own and self.learner.history(model, own)
        episodes = sum(part.count for part in parts)
        size = min(max(math.ceil(episodes / _ROUNDS), _LEAST_SCENARIOS), max(_BATCH_STEPS // self.cost, 1))
        own_rounds = math.ceil(_ROUNDS * self.episodes[run] / episodes)
        chosen = np.resize(generator.permutation(self.episodes[run]), (own_rounds, size))
        self.regrets[run] *= _KEPT
        for turn in range(_ROUNDS):
            some = history.take(chosen[turn]) if history and turn < own_rounds else None
            self._learn(model, np.full(size, run), self.scenarios[run] + np.arange(size), some, 1 / size)
            self.scenarios[run] += size


@restorable(changing="context action")
class _OutcomeSampling(NamedTuple):
    """Regret matching without a model (Lanctot et al., 2009). Arrays with no comment are `[run, t]`, of this episode.

    Each step's value is divided by the probability that the agent's own actions had of reaching it. Only its difference
    from earlier episodes' is (Schmid et al., 2019), so the level of the rewards adds no variance.
    """

    regrets: Array  # [run, stage, context, action]; they change only between episodes
    episodes: Array  # [run]
    visits: Array  # [run, t]: how many episodes have reached the step
    baselines: Array  # [run, t]: their mean value from there on
    context: Array
    action: Array
    reward: Array
    target: Array  # the action's probability under the policy
    behaviour: Array  # and with exploration
    reach: Array  # the product of those so far
    floor: float  # of a regret
    discount: float
    forgets: bool  # If so, a step's value is divided by its own action's probability alone.

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(self.context, self.regrets.shape[2])


def _by_outcome_sampling(briefing: Briefing, rng: BatchRng, regrets: Array, floor: float) -> KernelAgent:
    steps = briefing.runs, briefing.horizon or 0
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
        floor=floor,
        discount=float(briefing.discount),
        forgets=_forgets(briefing),
    )
    return KernelAgent(briefing, rng, state, _choose, _learn, _guess(regrets))


def _guess(regrets: Array) -> Callable[[Array, Array], Array]:
    runs = np.arange(len(regrets))
    return lambda context, t: np.asarray(regrets[runs, np.minimum(t, regrets.shape[1] - 1), context])


@inplace_kernel
def _choose(state: _OutcomeSampling, turn: Turn) -> None:
    for run in range(len(turn.t)):
        t = turn.t[run]
        regrets = state.regrets[run, min(t, state.regrets.shape[1] - 1), turn.context[run]]
        exploring = 1 / np.cbrt(state.episodes[run] + 1)
        total = 0.0
        for action in range(len(regrets)):
            total += max(regrets[action], 0.0) * is_allowed(turn, action, run)
        arms = count_allowed(turn, run)
        level = draw_uniform(turn, run, 0)
        target = behaviour = 0.0
        for action in range(len(regrets)):
            if not is_allowed(turn, action, run):
                continue
            turn.action[run] = action
            target = max(regrets[action], 0.0) / total if total else 1 / arms
            behaviour = (1 - exploring) * target + exploring / arms
            level -= behaviour
            if level < 0:
                break
        state.target[run, t] = target
        state.behaviour[run, t] = behaviour
        state.reach[run, t] = behaviour * (state.reach[run, t - 1] if t and not state.forgets else 1.0)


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
            regrets = state.regrets[run, min(t, state.regrets.shape[1] - 1), state.context[run, t]]
            for action in range(len(regrets)):
                taken = 1.0 if action == state.action[run, t] else 0.0
                regrets[action] = max(regrets[action] + advantage / state.reach[run, t] * (taken - target), state.floor)
            ahead = state.discount * (baseline + target / state.behaviour[run, t] * advantage)
            state.visits[run, t] += 1
            state.baselines[run, t] = baseline + advantage / state.visits[run, t]
