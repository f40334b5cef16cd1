"""A network of action values for each run, fitted to logged steps."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from woulda._base.arrays import Array
from woulda.agents.base import allowed_arms
from woulda.agents.imitation.inputs import CloneInputs
from woulda.agents.networks._batched import BatchedNetwork, minibatches, one_thread
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import STEP
from woulda.envs.step import NEXT_MASK
from woulda.envs.task import TEST_EPISODE_STEPS

MINIBATCH = 64
_WIDEST_ONE_HOT = 256  # Past it, a finite observation goes in as its index.
_MINIBATCHES_TOGETHER = 16  # whose targets are computed at once, and whose next states show the worst one
_INPUTS_TOGETHER = 2**16  # numbers of one run, in a pass that needs no gradient
_LONGEST_VIEW = 100  # steps, in choosing the unit of values


class QNetwork:
    """Q for a briefing's observations, and for `t` if it is `timed`.

    If it is `pessimistic`, a natural step also teaches that every other action pays the least reward and leads to the
    worst state. The fixed point is then the lower causal Bellman bound, over the states that the logs reach.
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
        if view.count and sum(map(len, view.values.values())) > _WIDEST_ONE_HOT:
            self._code, space = inputs.cell, spaces.Discrete(inputs.cells * inputs.steps)
            self._network = BatchedNetwork(space, len(briefing.arms), self._generators, hidden, device=device)
        else:
            self._code, parts = inputs.flat, inputs.space(steps.obs[:1], steps.t[:1])
            self._network = BatchedNetwork(parts, len(briefing.arms), self._generators, hidden, device=device)
        self._next_allowed = allowed_arms(briefing, steps.next_obs, steps.feedback.get(NEXT_MASK))

        # Only where episodes can end early does the level of rewards matter.
        cuts = np.searchsorted(logged.run, np.arange(briefing.runs))
        least, most = np.minimum.reduceat(steps.reward, cuts), np.maximum.reduceat(steps.reward, cuts)
        if pessimistic and math.isfinite(briefing.reward_range[0]):
            least = np.full(briefing.runs, briefing.reward_range[0])
        origin = np.zeros(briefing.runs) if briefing.can_end else (least + most) / 2
        reach = min(briefing.horizon or math.inf, 1 / max(1 - discount, 1 / _LONGEST_VIEW))
        spread = np.maximum(most - origin, origin - least)
        self._unit = np.where(spread > 0, spread, 1.0) * math.sqrt(reach)
        self._least = torch.tensor((least - origin) / self._unit).float()[:, None]
        self._reward = ((steps.reward - origin[logged.run]) / self._unit[logged.run]).astype(np.float32)

    def train(self, updates: int, period: int, rate: float) -> None:
        """Take so many steps of Adam at a falling `rate`, towards targets that are renewed every `period`."""
        logged, network = self._logged, self._network
        steps = logged.steps
        inputs, following = self._code(steps.obs, steps.t), self._code(steps.next_obs, steps.t + 1)
        network.standardise(np.split(inputs, np.searchsorted(logged.run, np.arange(1, logged.runs))))
        drawn = minibatches(logged.run, logged.weight, self._generators, MINIBATCH, updates)
        optimiser = torch.optim.Adam([network.weights], fused=True)
        update = 0
        with one_thread():
            while update < updates:
                if update % period == 0:
                    frozen = network.weights.detach().clone()
                some = list(islice(drawn, min(period - update % period, _MINIBATCHES_TOGETHER)))
                ahead = torch.cat([self._outputs(following[rows], frozen) for rows in some], dim=1)
                taught = self._targets(np.hstack(some), ahead)
                targets, counted = (each.to(frozen.device).chunk(len(some), 1) for each in taught)
                for rows, target, counts in zip(some, targets, counted, strict=True):
                    optimiser.param_groups[0]["lr"] = rate * (1 - update / updates)
                    optimiser.zero_grad()
                    q = network(inputs[rows])
                    torch.autograd.backward(q, (q.detach() - target) * counts / MINIBATCH)  # of the squared error
                    optimiser.step()
                    update += 1

    def values(self, obs: Array, t: Array) -> Array:
        """Q `[question, run, arm]`. Unless episodes can end early, it counts rewards from the middle of their range."""
        questions, runs = t.shape
        coded = self._code(obs.reshape(t.size, *obs.shape[2:]), t.ravel())
        with one_thread():
            outputs = self._outputs(coded.reshape(questions, runs, *coded.shape[1:]).swapaxes(0, 1).copy())
        return np.asarray(outputs.numpy().swapaxes(0, 1) * self._unit[:, None])

    def _targets(self, rows: Array, ahead: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's target at some rows `[run, row]`, and whether it counts. `ahead` is Q at their next states."""
        briefing, steps = self._briefing, self._logged.steps
        if self._next_allowed is not None:
            ahead = ahead.masked_fill(torch.as_tensor(~self._next_allowed[rows]), -math.inf)
        later = self._discount * ahead.amax(dim=2).masked_fill(torch.as_tensor(steps.terminated[rows]), 0)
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
