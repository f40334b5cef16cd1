"""A policy and a value function for each run of a batch, and the update that PPO makes to them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from woulda._base.arrays import Array
from woulda.agents.deep._ppo_options import RUNS_TOGETHER, PpoOptions, Schedule
from woulda.agents.networks._batched import BatchedNetwork, quick_tanh
from woulda.agents.protocol import BatchRng
from woulda.agents.state import restorable
from woulda.errors import WouldaError

# The constants of Stable-Baselines3.
_POLICY_GAIN = 0.01
_ADAM_EPSILON = 1e-5
_SPREAD_EPSILON = 1e-8
_NORM_EPSILON = 1e-6


class Rollout(NamedTuple):
    """Steps as `[run, row]`, with what the networks said when they were played."""

    inputs: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor


class _Choices:
    """A softmax for each entry of an action. The entries have so many `sizes`."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.outputs = sum(sizes)
        self.parameters: list[Tensor] = []
        self._sizes = list(sizes)

    def draw(self, outputs: Tensor, rng: BatchRng) -> Tensor:
        uniform = outputs.new_tensor(rng.uniform(len(self._sizes), 1, outputs.shape[1]))
        cuts = [log_shares[:, :-1].exp().cumsum(dim=1) for log_shares in self._log_shares(outputs)]
        return torch.stack([(uniform[:, entry] > own).sum(dim=1) for entry, own in enumerate(cuts)], dim=2)

    def likeliest(self, outputs: Tensor) -> Tensor:
        return torch.stack([logits.argmax(dim=2) for logits in torch.split(outputs, self._sizes, dim=2)], dim=2)

    def log_probs(self, outputs: Tensor, actions: Tensor) -> Tensor:
        taken = [own.gather(1, actions[:, None, :, entry]) for entry, own in enumerate(self._log_shares(outputs))]
        return torch.cat(taken, dim=1).sum(dim=1)

    def entropies(self, outputs: Tensor) -> Tensor:
        log_shares = torch.cat(self._log_shares(outputs), dim=1)
        return -(log_shares.exp() * log_shares).sum(dim=1)

    def _log_shares(self, outputs: Tensor) -> list[Tensor]:
        """Each entry's, as `[run, value, row]`. A softmax along a short last axis would be slow."""
        return [logits.log_softmax(dim=1) for logits in torch.split(outputs.mT, self._sizes, dim=1)]


class _Amounts:
    """Independent normal entries, whose `log_std` `[run, 1, entry]` is learned, and the same at every observation."""

    def __init__(self, log_std: Tensor) -> None:
        self.outputs = log_std.shape[2]
        self.parameters = [log_std]
        self._log_std = log_std

    def draw(self, outputs: Tensor, rng: BatchRng) -> Tensor:
        return outputs + self._log_std.exp() * outputs.new_tensor(rng.normal(*outputs.shape[1:]))

    def likeliest(self, outputs: Tensor) -> Tensor:
        return outputs

    def log_probs(self, outputs: Tensor, actions: Tensor) -> Tensor:
        standard = (actions - outputs) / self._log_std.exp()
        return -(standard.square() / 2 + (self._log_std + math.log(math.tau) / 2)).sum(dim=2)

    def entropies(self, outputs: Tensor) -> Tensor:
        return (self._log_std + math.log(math.tau * math.e) / 2).sum(dim=2)


@restorable(skipped="options")
class ActorCritic:
    """For each of some `generators`, two networks that read the `inputs`. Its `law` makes `actions` of one's outputs.

    An action always has a last axis of entries.
    """

    def __init__(
        self,
        inputs: spaces.Space[Any],
        actions: spaces.Discrete | spaces.MultiDiscrete | spaces.Box,
        generators: Sequence[np.random.Generator],
        options: PpoOptions,
    ) -> None:
        self._generators = generators
        self.options = options
        self.reported: dict[str, Array] = {}  # each run's loss in the last minibatch
        chosen = options.policy_kwargs
        activation = quick_tanh if chosen.activation_fn == "Tanh" else getattr(torch.nn, chosen.activation_fn)()

        def network(outputs: int, hidden: Sequence[int], gain: float) -> BatchedNetwork:
            orthogonal = gain if chosen.ortho_init else None
            return BatchedNetwork(
                inputs, outputs, generators, hidden, activation, options.device, orthogonal, RUNS_TOGETHER
            )

        self.critic = network(1, chosen.net_arch.vf, 1.0)
        self.law: _Choices | _Amounts
        if isinstance(actions, spaces.Box):
            shape = len(generators), 1, actions.shape[0]
            self.law = _Amounts(self.critic.weights.new_full(shape, chosen.log_std_init, requires_grad=True))
        else:
            self.law = _Choices([int(actions.n)] if isinstance(actions, spaces.Discrete) else actions.nvec.tolist())
        self.actor = network(self.law.outputs, chosen.net_arch.pi, _POLICY_GAIN)
        self.parameters = [self.actor.weights, self.critic.weights, *self.law.parameters]
        self._optimiser = torch.optim.Adam(self.parameters, eps=_ADAM_EPSILON, fused=True)
        self._scheduled(1.0)  # A bad schedule is refused at once.

    def __getstate__(self) -> dict[str, Any]:
        """A stored agent learns no more, so numbers take the place of its schedules, which pickle may refuse."""
        rate, clip, value_clip = self._scheduled(1.0)
        options = self.options._replace(learning_rate=rate, clip_range=clip, clip_range_vf=value_clip)
        return vars(self) | {"options": options}

    def values(self, inputs: Array | Tensor) -> Tensor:
        """The critic's, as `[run, row]`."""
        return self.critic(inputs).squeeze(2)

    def learn(self, rollout: Rollout, left: float) -> None:
        """Pass `n_epochs` times over a rollout, in an order of each run's own. The share `left` of the run remains."""
        self._optimiser.param_groups[0]["lr"], clip, value_clip = self._scheduled(left)
        runs, rows = rollout.values.shape
        fields = [field.flatten(0, 1) for field in rollout]
        for _ in range(self.options.n_epochs):
            orders = np.array([run * rows + rng.permutation(rows) for run, rng in enumerate(self._generators)])
            for chosen in torch.split(torch.as_tensor(orders, device=fields[0].device), self.options.batch_size, 1):
                at = chosen.flatten()
                some = Rollout(*(field.index_select(0, at).view(runs, -1, *field.shape[1:]) for field in fields))
                losses = self._losses(some, clip, value_clip)
                self._descend(losses.sum() / chosen.shape[1])
        self.reported = {"loss": losses.detach().mean(dim=1).numpy(force=True)}
        if not all(each.detach().sum().isfinite() for each in self.parameters):
            raise WouldaError(
                "The weights of 'fast-ppo' are no longer finite. Lower its learning_rate, or scale the problem's "
                "rewards and observations down."
            )

    def _losses(self, some: Rollout, clip: float, value_clip: float | None) -> Tensor:
        """Each step's part of the clipped objective."""
        options = self.options
        advantages = some.advantages
        if options.normalize_advantage and advantages.shape[1] > 1:
            spread, mean = torch.std_mean(advantages, dim=1, keepdim=True)
            advantages = (advantages - mean) / (spread + _SPREAD_EPSILON)
        outputs = self.actor(some.inputs)
        ratio = (self.law.log_probs(outputs, some.actions) - some.log_probs).exp()
        gain = torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))
        if options.ent_coef:
            gain = gain + options.ent_coef * self.law.entropies(outputs)
        change = self.values(some.inputs) - some.values
        if value_clip is not None:
            change = change.clamp(-value_clip, value_clip)
        return options.vf_coef * (change - some.advantages).square() - gain

    def _descend(self, loss: Tensor) -> None:
        """One step of Adam on a sum of the runs' losses. Each run's gradient is clipped by its own norm."""
        gradients = torch.autograd.grad(loss, self.parameters)
        norms = torch.stack([torch.linalg.vector_norm(each.flatten(1), dim=1) for each in gradients], dim=1)
        scale = (self.options.max_grad_norm / (torch.linalg.vector_norm(norms, dim=1) + _NORM_EPSILON)).clamp(max=1)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.mul_(scale.view(-1, *[1] * (gradient.ndim - 1)))
        self._optimiser.step()

    def _scheduled(self, left: float) -> tuple[float, float, float | None]:
        options = self.options
        return (
            _value_of("learning_rate", options.learning_rate, left),
            _value_of("clip_range", options.clip_range, left),
            None if options.clip_range_vf is None else _value_of("clip_range_vf", options.clip_range_vf, left),
        )


def _value_of(name: str, schedule: Schedule, left: float) -> float:
    value = schedule(left) if callable(schedule) else schedule
    is_valid = isinstance(value, numbers.Real) and float(value) >= 0
    if not is_valid or (name == "learning_rate" and value == math.inf):  # An infinite range clips nothing.
        raise WouldaError(f"Its {name} is {value!r:.40} when the share {left:g} is left. Give a number from 0 up.")
    return float(value)
