"""A clone as a network, fitted by maximum likelihood."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional

from woulda._base.arrays import Array
from woulda._base.threads import one_torch_thread
from woulda.agents.imitation.inputs import CloneInputs, NormalScores
from woulda.agents.imitation.tables import Demonstrations
from woulda.agents.networks._batched import BatchedNetwork, minibatches, standard_of
from woulda.agents.protocol import BatchRng
from woulda.agents.state import restorable
from woulda.scm_core.language.evaluator import cut_points

MINIBATCH = 64
_COMPONENTS = 5  # of the normal mixture of a continuous action
_LEAST_SPREAD = 0.01  # of a component, as a share of that of all logged actions
_HELD_OUT = 0.1  # of the logged steps
_CHECKED_ROWS = 1024  # of those
_CHECKS = 20
_TOLERANCE = 0.01  # in the held-out loss, within which later weights are preferred, since they have settled
_INPUTS_TOGETHER = 2**22  # numbers of one run, when it is asked many questions


@restorable(skipped="_logged", lazy="_fitted")
class CloneNetwork:
    """A softmax over `arms`, or with none a normal mixture, after so many `updates` of Adam at a falling `rate`.

    Each run keeps its last weights that predicted held-out steps well, so that small logs do not make it too sure.
    """

    def __init__(
        self,
        inputs: CloneInputs,
        logged: Demonstrations,
        arms: int,
        rng: BatchRng,
        hidden: Sequence[int],
        updates: int,
        rate: float,
        device: str,
    ) -> None:
        self.code = inputs.flat
        self._real = inputs.real_columns(logged.obs[:1], logged.t[:1])
        self._logged = logged
        self._arms = arms
        self._updates = updates
        self._rate = rate
        self._generators = [rng.generator(run) for run in range(len(rng.runs))]
        self._cuts = np.searchsorted(logged.run, np.arange(1, len(rng.runs)))
        outputs = arms or _COMPONENTS * (1 + 2 * logged.action.shape[1])
        space = inputs.space(logged.obs[:1], logged.t[:1])
        self._network = BatchedNetwork(space, outputs, self._generators, hidden, device=device)
        if not arms:
            standards = [standard_of(own) for own in np.split(logged.action, self._cuts)]
            self._mean, self._scale = np.stack(standards, axis=1)

    @cached_property
    def _fitted(self) -> tuple[NormalScores, Tensor]:
        """The scores of inputs, and the weights. They wait, since an agent is also built just to see if it suits."""
        logged, generators = self._logged, self._generators
        coded = self.code(logged.obs, logged.t)
        by_run = np.split(coded, self._cuts)
        scores = NormalScores(by_run, self._real)
        scores.replace_in(by_run)
        self._network.standardise(by_run)
        if self._arms:
            targets = logged.action.astype(np.int64)
        else:
            targets = ((logged.action - self._mean[logged.run]) / self._scale[logged.run]).astype(np.float32)
        held = np.concatenate(list(map(_held_out, np.split(logged.weight, self._cuts), generators)))
        kept = logged.weight - held
        held = np.where(np.bincount(logged.run, held)[logged.run] > 0, held, kept)
        (checked,) = minibatches(logged.run, held, generators, min(_CHECKED_ROWS, self._together(coded)), 1)

        weights = self._network.weights
        optimiser = torch.optim.Adam([weights], fused=True)
        best, least = weights.detach().clone(), weights.new_full((len(generators),), math.inf)
        with one_torch_thread(), torch.enable_grad():
            for update, rows in enumerate(minibatches(logged.run, kept, generators, MINIBATCH, self._updates)):
                optimiser.param_groups[0]["lr"] = self._rate * (1 - update / self._updates)
                (weights.grad,) = torch.autograd.grad(self._losses(coded[rows], targets[rows]).sum(), weights)
                optimiser.step()
                if (self._updates - 1 - update) % math.ceil(self._updates / _CHECKS) == 0:
                    with torch.no_grad():
                        losses = self._losses(coded[checked], targets[checked])
                        least = torch.fmin(least, losses)
                        best = torch.where((losses < least + _TOLERANCE)[:, None], weights, best)
        return scores, best

    def probabilities(self, inputs: Array) -> Array:
        return np.asarray(self._outputs(inputs).double().softmax(dim=2).numpy())

    def amounts(self, inputs: Array, uniform: Array | None) -> Array:
        log_shares, means, spreads = (part.numpy() for part in _mixture(self._outputs(inputs).double()))
        shares = np.exp(log_shares)
        if uniform is None:
            standard = (shares[..., None] * means).sum(axis=2)
        else:
            component = (uniform[..., :1] >= cut_points(shares)).sum(axis=2)[..., None, None]
            normal = ndtri(uniform[..., None, 1 : 1 + means.shape[3]])
            standard = np.take_along_axis(means + spreads * normal, component, axis=2)[:, :, 0]
        return np.asarray(self._mean[:, None] + self._scale[:, None] * standard)

    def _losses(self, inputs: Array, actions: Array) -> Tensor:
        """Each run's mean negative log-likelihood, less a constant."""
        outputs = self._network(inputs)
        targets = torch.as_tensor(actions, device=outputs.device)
        if self._arms:
            return functional.cross_entropy(outputs.transpose(1, 2), targets, reduction="none").mean(dim=1)
        log_shares, means, spreads = _mixture(outputs)
        densities = -(((targets[:, :, None] - means) / spreads).square() / 2 + spreads.log()).sum(dim=3)
        return -(log_shares + densities).logsumexp(dim=2).mean(dim=1)

    def _outputs(self, inputs: Array) -> Tensor:
        size = min(_CHECKED_ROWS, self._together(inputs))
        scores, weights = self._fitted
        inputs = inputs.copy()
        scores.replace_in(inputs)
        with one_torch_thread(), torch.no_grad():
            parts = [self._network(inputs[:, at : at + size], weights) for at in range(0, inputs.shape[1], size)]
        return torch.cat(parts, dim=1).cpu()

    @staticmethod
    def _together(inputs: Array) -> int:
        return max(_INPUTS_TOGETHER // int(inputs.shape[-1]), MINIBATCH)


def _held_out(weight: Array, rng: np.random.Generator) -> Array:
    """How much of each row's weight is held out. A row may stand for many steps, and a lone one keeps them all."""
    held = rng.binomial(weight.astype(np.int64), _HELD_OUT)
    return held if held.sum() < weight.sum() else np.zeros_like(held)


def _mixture(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The components' log shares `[run, row, component]`, and their means and spreads, with a last axis of entries."""
    components = outputs.reshape(*outputs.shape[:2], _COMPONENTS, -1)
    means, spreads = components[..., 1:].chunk(2, dim=3)
    return components[..., 0].log_softmax(dim=2), means, functional.softplus(spreads) + _LEAST_SPREAD
