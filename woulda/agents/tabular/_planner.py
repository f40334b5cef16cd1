"""An agent that acts greedily on a plan, and the ways of making one from experience."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse

from woulda.agents.bounds import bellman_bounds
from woulda.agents.protocol import Dice
from woulda.agents.tabular._experience import Experience
from woulda.agents.tabular.stages import count_stages, planning_depth
from woulda.arrays import Array
from woulda.envs.briefing import Briefing, Records
from woulda.envs.step import Step
from woulda.envs.truth.dynamic import MDP, Adjust, plan

_LEAST_WAIT = 5  # steps between plans, where there is no horizon


class Planner:
    """Follows `explore(experience)`, a table Q[stage, run and context, arm], and recommends by `expected_values`.

    It plans again whenever its steps have grown by the share `patience`, in whole horizons. That is the same moment
    in every run, and the plans grow only with the logarithm of the steps. With no `patience`, it never learns.
    A plan can stand for long, so a hope in it is followed only until the action's plays have doubled, which is when
    Jaksch, Ortner and Auer (2010) would plan again. From then on, the best expected action takes its place.
    """

    def __init__(
        self,
        briefing: Briefing,
        dice: Dice,
        explore: Callable[[Experience], Array],
        patience: float | None,
        trusted: list[Records],
    ) -> None:
        self.stages = count_stages(briefing)
        self.briefing, self.dice, self.explore, self.patience = briefing, dice, explore, patience
        self.experience, self.clock, self.due = Experience(briefing), 0, 0
        for records in trusted:
            self.experience.add(records)
        self._recent: list[Step] = []
        self._guess: Array | None = None

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The best action of the plan, with ties broken at random."""
        if self.clock >= self.due:
            self._plan()
        stage, row = self._place(obs, intent, t)
        luck = self.dice.uniform(len(self.briefing.arms))
        hoped, expected = (
            np.where(q >= q.max(axis=1, keepdims=True), luck, -1).argmax(axis=1)
            for q in (self._hoped[stage, row], self._expected[stage, row])
        )
        self._allowance[row, hoped] -= 1
        return np.asarray(np.where(self._allowance[row, hoped] >= 0, hoped, expected))

    def update(self, step: Step) -> None:
        """Keep the step for the next plan."""
        if self.patience is not None:
            self._recent.append(step)
            self.clock, self._guess = self.clock + 1, None

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The best action in the estimated model."""
        return self.dice.best(self._estimate()[self._place(obs, intent, t)])

    def _plan(self) -> None:
        episode = self.briefing.horizon or _LEAST_WAIT
        self._expected = self._estimate()
        self._hoped, self._allowance = self.explore(self.experience), np.maximum(self.experience.plays, episode)
        self.due = self.clock + episode * max(1, int(self.clock * (self.patience or 0)) // episode)

    def _estimate(self) -> Array:
        """`expected_values`, after counting the recent steps."""
        if self._recent:
            self.experience.add_steps(self._recent)
            self._recent = []
        if self._guess is None:
            self._guess = expected_values(self.experience)
        return self._guess

    def _place(self, obs: Array, intent: Array | None, t: Array) -> tuple[Array, Array]:
        context = self.briefing.context(obs, intent)
        return np.minimum(t, self.stages - 1), np.arange(self.briefing.runs) * self.briefing.contexts + context


def expected_values(experience: Experience) -> Array:
    """Q in the estimated model, where an action that was never tried is as bad as can be."""
    floor = _extreme(experience.briefing, -experience.reward_range()[0])
    return _plan(experience, experience.model(), lambda t, q, _: np.where(experience.evidence(t) > 0, q, -floor(t)))


def optimistic_values(experience: Experience, c: float, bound: Array | None = None) -> Array:
    """Q in the estimated model plus a Bernstein bonus, cut off at what is possible and at `bound`."""
    briefing, mdp, (low, high) = experience.briefing, experience.model(doubt=1.0), experience.reward_range()
    ceiling, last = _extreme(briefing, high), count_stages(briefing) - 1
    steps = experience.plays.reshape(briefing.runs, -1).sum(axis=1).repeat(briefing.contexts)[:, None]
    weight, noise = c * np.log(2 + steps), experience.squares / np.maximum(experience.plays, 1) - mdp.reward**2

    def adjust(t: int, q: Array, values: Array) -> Array:
        later = mdp.discount**2 * (mdp.moves @ values**2).reshape(q.shape) - (q - mdp.reward) ** 2
        evidence = experience.evidence(t)
        rate = weight / np.maximum(evidence, 1)
        hope = q + np.sqrt(np.maximum(noise + later, 0) * rate) + (high - low) * rate
        most = ceiling(t) if bound is None else np.minimum(ceiling(t), bound[min(t, last)])
        return np.where(evidence > 0, np.minimum(hope, most), most)

    return _plan(experience, mdp, adjust)


def sampled_values(experience: Experience, generators: list[np.random.Generator]) -> Array:
    """Q in a model drawn from each run's posterior."""
    briefing, moves, (low, high) = experience.briefing, experience.moves, experience.reward_range()
    cells, states = experience.plays.size // briefing.runs, briefing.observations.count
    ended = np.maximum(experience.followed.ravel() - moves.sum(axis=1), 0)
    weights, (luck, ending, novelty, place) = moves.copy(), np.empty((4, len(ended)))
    for run, generator in enumerate(generators):
        own, entries = slice(run * cells, (run + 1) * cells), slice(*moves.indptr[[run * cells, (run + 1) * cells]])
        weights.data[entries], ending[own] = map(generator.standard_gamma, (moves.data[entries], ended[own]))
        luck[own], novelty[own] = generator.standard_normal(cells), generator.standard_exponential(cells)
        place[own] = run * states + generator.integers(states, size=cells)
    weights = weights + sparse.csr_array((novelty, place.astype(np.int64), np.arange(len(place) + 1)), moves.shape)
    weights.data /= (weights.sum(axis=1) + ending).repeat(np.diff(weights.indptr))
    count = experience.plays + 1
    mean = (experience.totals + (low + high) / 2) / count
    spread = np.sqrt(np.maximum(experience.squares + (low**2 + high**2) / 2 - count * mean**2, 0))
    reward = mean + luck.reshape(count.shape) * spread / count
    return _plan(experience, experience.model(doubt=1.0)._replace(reward=reward, moves=weights))


def causal_ceiling(briefing: Briefing, natural: Records, confidence: float | None) -> Array:
    """The upper causal Bellman bound that each run's natural logs put on Q[stage, run and observation, arm]."""
    logged, states, stages = Experience(briefing), briefing.observations.count, count_stages(briefing)
    # A horizon's last step has no next state, which the bound would take for an ending.
    usable = natural.steps.t + 1 != briefing.horizon if stages > 1 else 1
    logged.add(Records(natural.runs, natural.run, natural.weight * usable, natural.steps))
    ceiling, arms = np.empty((stages, *logged.plays.shape)), len(briefing.arms)
    bounds = functools.partial(
        bellman_bounds,
        reward_range=briefing.reward_range,
        discount=briefing.discount,
        horizon=planning_depth(briefing),
        can_end=briefing.can_end,
        confidence=confidence,
    )
    for first in range(0, len(logged.plays), states):
        own = slice(first, first + states)
        moves = logged.moves[own.start * arms : own.stop * arms, own]
        ceiling[:, own] = bounds(logged.plays[own], logged.totals[own], moves)[1][:stages]
    return ceiling


def _plan(experience: Experience, mdp: MDP, adjust: Adjust | None = None) -> Array:
    """A fixed number of sweeps, not a test of convergence, so that a run does not depend on its batch."""
    return plan(mdp, planning_depth(experience.briefing), count_stages(experience.briefing), adjust=adjust)


def _extreme(briefing: Briefing, reward: Array) -> Callable[[int], Array]:
    """The most that can be earned from step t on, if no step pays over `reward` and an episode may end at any."""
    depth, discount, gain = planning_depth(briefing), briefing.discount, np.maximum(reward, 0)

    def most(t: int) -> Array:
        later = depth - t - 1
        return np.asarray(
            reward + gain * (later if discount == 1 else discount * (1 - discount**later) / (1 - discount))
        )

    return most
