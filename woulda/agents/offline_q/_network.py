"""A network of action values for each run, fitted to logged steps."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from woulda._base.arrays import Array
from woulda._base.threads import one_torch_thread
from woulda.agents.base import allowed_arms
from woulda.agents.imitation.inputs import CloneInputs, NormalScores
from woulda.agents.networks._batched import BatchedNetwork, minibatches
from woulda.agents.offline_q.merged import MergedSteps
from woulda.agents.protocol import BatchRng
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import STEP
from woulda.envs.step import MASK, NEXT_MASK
from woulda.envs.task import TEST_EPISODE_STEPS

MINIBATCH = 64
_WIDEST_ONE_HOT = 256  # Past it, a finite observation goes in as its index.
_MINIBATCHES_TOGETHER = 16  # whose targets are computed at once, and whose next states show the worst one
_INPUTS_TOGETHER = 2**16  # numbers of one run, in a pass that needs no gradient
_LONGEST_VIEW = 100  # steps, in choosing the unit of values
_MOST_SITUATIONS = 4096  # Up to so many, the logged steps of each are merged.
_WELL_KNOWN = 10  # logged steps, from which all merged targets count alike
_MARGIN = 1e-3  # by which an action that was never logged in a situation stays below those that were
_WIDENING = 0.8  # the share of an action's gap that is taken off its target

_Lesson = tuple[Array, Tensor, Tensor]  # a minibatch's inputs, each arm's target, and how much that counts


@restorable(skipped="_logged _allowed _next_allowed _reward")
class QNetwork:
    """Q for a briefing's observations, and for `t` if it is `timed`.

    If it is `pessimistic`, a natural step also teaches that every other action pays the least reward and leads to the
    worst state. The fixed point is then the lower causal Bellman bound, over the states that the logs reach.

    Action gaps can be far smaller than a network's errors. So on a small finite problem, each logged action keeps its
    exact target and goes before the others, and the network decides where none was logged. On any other, it learns
    wider gaps below the best action, which `values` undoes. That is advantage learning (Bellemare et al., 2016), which
    keeps the best action and its value.
    """

    def __init__(
        self,
        briefing: Briefing,
        logged: Episodes,
        rng: BatchRng,
        hidden: Sequence[int],
        discount: float,
        pessimistic: bool,
        timed: bool,
        device: str,
    ) -> None:
        steps, view = logged.steps, briefing.observations
        self._briefing = briefing
        self._logged = logged
        self._discount = discount
        self._pessimistic = pessimistic
        self._generators = [rng.generator(run) for run in range(briefing.runs)]
        names = list(dict.fromkeys([*view.shapes, *[STEP] * timed]))
        inputs = CloneInputs(view, names, briefing.horizon or briefing.time_limit or TEST_EPISODE_STEPS)
        self._clock = inputs.steps
        self._scores = NormalScores([], np.empty(0))
        self._table: Array | None = None  # Q[run, situation, arm], on a small finite problem
        space: spaces.Space[Any]
        if view.count and sum(map(len, view.values.values())) > _WIDEST_ONE_HOT:
            self._code, space = inputs.cell, spaces.Discrete(inputs.cells * inputs.steps)
            self._real = np.empty(0, int)
        else:
            self._code, space = inputs.flat, inputs.space(steps.obs[:1], steps.t[:1])
            self._real = inputs.real_columns(steps.obs[:1], steps.t[:1])
        self._network = BatchedNetwork(space, len(briefing.arms), self._generators, hidden, device=device)
        self._allowed = allowed_arms(briefing, steps.obs, steps.feedback.get(MASK))
        self._next_allowed = allowed_arms(briefing, steps.next_obs, steps.feedback.get(NEXT_MASK))

        # Only where episodes can end early does the level of rewards matter.
        cuts = np.searchsorted(logged.run, np.arange(briefing.runs))
        least, most = np.minimum.reduceat(steps.reward, cuts), np.maximum.reduceat(steps.reward, cuts)
        if pessimistic and math.isfinite(briefing.reward_range[0]):
            least = np.full(briefing.runs, briefing.reward_range[0])
        origin = np.zeros(briefing.runs) if briefing.can_end else (least + most) / 2
        reach = min(briefing.horizon or math.inf, 1 / max(1 - discount, 1 / _LONGEST_VIEW))
        spread = np.maximum(most - origin, origin - least)
        self._unit = np.where(spread > 0, spread, 1.0) * (1 if briefing.can_end else math.sqrt(reach))
        self._least = torch.tensor((least - origin) / self._unit).float()[:, None]
        self._reward = ((steps.reward - origin[logged.run]) / self._unit[logged.run]).astype(np.float32)

    def train(self, updates: int, period: int, rate: float) -> None:
        """Take so many steps of Adam at a falling `rate`, towards targets that are renewed every `period`."""
        briefing, network = self._briefing, self._network
        is_small = 0 < briefing.observations.count * self._clock <= _MOST_SITUATIONS
        sees_mask = not briefing.masked or briefing.allowed is not None
        optimiser = torch.optim.Adam([network.weights], fused=True)
        with one_torch_thread():
            lessons = (self._merged_lessons if is_small and sees_mask else self._sampled_lessons)(updates, period)
            for update, (inputs, targets, counts) in enumerate(lessons):
                optimiser.param_groups[0]["lr"] = rate * (1 - update / updates)
                optimiser.zero_grad()
                q = network(inputs)
                errors = (q.detach() - targets.to(q.device)) * counts.to(q.device)
                torch.autograd.backward(q, errors / q.shape[1])  # of the squared error
                optimiser.step()

    def values(self, obs: Array, t: Array, allowed: Array | None = None) -> Array:
        """Q `[question, run, arm]`. Unless episodes can end early, it counts rewards from the middle of their range."""
        questions, runs = t.shape
        if self._table is not None:
            situation = obs.astype(int) * self._clock + np.minimum(t, self._clock - 1)
            return np.asarray(self._table[np.arange(runs), situation] * self._unit[:, None])
        coded = self._code(obs.reshape(t.size, *obs.shape[2:]), t.ravel())
        inputs = coded.reshape(questions, runs, *coded.shape[1:]).swapaxes(0, 1).copy()
        self._scores.replace_in(inputs)
        with one_torch_thread():
            outputs = self._outputs(inputs).transpose(0, 1)
        return np.asarray(outputs.lerp(_best(outputs, allowed), _WIDENING).numpy() * self._unit[:, None])

    def _sampled_lessons(self, updates: int, period: int) -> Iterator[_Lesson]:
        """Minibatches of logged steps."""
        logged, network = self._logged, self._network
        steps = logged.steps
        inputs, following = self._code(steps.obs, steps.t), self._code(steps.next_obs, steps.t + 1)
        cuts = np.searchsorted(logged.run, np.arange(1, logged.runs))
        self._scores = NormalScores(np.split(inputs, cuts), self._real)
        for each in inputs, following:
            self._scores.replace_in(np.split(each, cuts))
        network.standardise(np.split(inputs, cuts))
        drawn = minibatches(logged.run, logged.weight, self._generators, MINIBATCH, updates)
        for _ in range(0, updates, period):
            frozen = network.weights.detach().clone()
            of_period = islice(drawn, period)
            while some := list(islice(of_period, _MINIBATCHES_TOGETHER)):
                rows = np.hstack(some)
                now, ahead = (
                    torch.cat([self._outputs(each[part], frozen) for part in some], dim=1)
                    for each in (inputs, following)
                )
                targets, counted = self._targets(rows, ahead)
                gaps = _best(now, None if self._allowed is None else self._allowed[rows]) - now
                targets = targets - _WIDENING * gaps
                parts = (each.chunk(len(some), 1) for each in (targets, counted))
                yield from zip((inputs[part] for part in some), *parts, strict=True)

    def _merged_lessons(self, updates: int, period: int) -> Iterator[_Lesson]:
        """Situations with their mean targets, which have no noise. It leaves the table of Q."""
        briefing = self._briefing
        merged = MergedSteps(briefing, self._logged, self._reward, self._clock, self._pessimistic)
        runs, situations, _ = merged.counts.shape
        obs, t = np.divmod(np.arange(situations), self._clock)
        coded = self._code(obs, t)
        inputs = np.repeat(coded[None], runs, axis=0)
        allowed = allowed_arms(briefing, obs, None)
        counts = torch.tensor(np.minimum(merged.counts / _WELL_KNOWN, 1)).float()
        run, met = np.nonzero(merged.counts.any(axis=2))
        self._network.standardise([coded] * runs)
        drawn = minibatches(run, np.ones(len(run)), self._generators, MINIBATCH, updates)
        is_logged = merged.counts > 0
        exact = np.zeros(merged.counts.shape)

        def table() -> Array:
            lowest = exact.min(axis=2, keepdims=True, where=is_logged, initial=np.inf)
            return np.where(is_logged, exact, np.minimum(self._outputs(inputs).numpy(), lowest - _MARGIN))

        for update in range(updates):
            if update % period == 0:
                worth = self._discount * _best(torch.as_tensor(table()), allowed)[..., 0].numpy()
                exact = merged.backup(worth, self._least.numpy())
                targets = torch.tensor(exact).float()
            rows = next(drawn)
            yield coded[met[rows]], targets[run[rows], met[rows]], counts[run[rows], met[rows]]
        self._table = table()

    def _targets(self, rows: Array, ahead: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's target at some rows `[run, row]`, and whether it counts. `ahead` is Q at their next states."""
        briefing, steps = self._briefing, self._logged.steps
        best = _best(ahead, None if self._next_allowed is None else self._next_allowed[rows])[..., 0]
        later = self._discount * best.masked_fill(torch.as_tensor(steps.terminated[rows]), 0)
        own = (torch.as_tensor(self._reward[rows]) + later)[..., None]
        taken = torch.as_tensor(steps.action[rows][..., None] == np.arange(ahead.shape[2]))
        if not self._pessimistic:
            return own, taken
        stage = torch.as_tensor(steps.t[rows] * bool(briefing.horizon)).long()  # Under a horizon, each has its worst.
        start = torch.full((len(rows), int(stage.max()) + 1), 0.0 if briefing.can_end else math.inf)
        floor = self._least + start.scatter_reduce(1, stage, later, "amin").gather(1, stage)
        return torch.where(taken, own, floor[..., None]), taken | torch.as_tensor(self._logged.natural[rows])[..., None]

    def _outputs(self, inputs: Array, weights: Tensor | None = None) -> Tensor:
        size = max(_INPUTS_TOGETHER // max(math.prod(inputs.shape[2:]), MINIBATCH), MINIBATCH)
        with torch.no_grad():
            parts = [self._network(inputs[:, at : at + size], weights) for at in range(0, inputs.shape[1], size)]
        return torch.cat(parts, dim=1).cpu()


def _best(q: Tensor, allowed: Array | None) -> Tensor:
    """The greatest value among the allowed arms, on an axis of length 1. Where none is allowed, all are."""
    if allowed is not None:
        q = q.masked_fill(torch.as_tensor(~allowed & allowed.any(axis=-1, keepdims=True)), -math.inf)
    return q.amax(dim=-1, keepdim=True)
