"""A policy network, in torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from woulda._base.arrays import Array
from woulda.agents.counterfactual.learners import Reader
from woulda.envs.briefing import Briefing
from woulda.envs.views.common import Encoding

_MINIBATCH = 512  # steps


class NetworkLearner:
    """One hidden layer, on the problem's features if it has any. A fit is one pass of Adam, at a falling rate."""

    def __init__(self, briefing: Briefing, rate: float, hidden: int, rng: np.random.Generator) -> None:
        self.briefing = briefing
        self.rate = rate
        self.rng = rng
        blank = np.zeros(1, np.int32)
        obs = blank if briefing.observations.count else np.zeros((1, briefing.observations.width))
        features = self.reader(1)(obs, blank if briefing.intent else None, blank, blank).shape[1]
        self.network = nn.Sequential(self._layer(features, hidden), nn.ReLU(), self._layer(hidden, len(briefing.arms)))
        self.optimiser = torch.optim.Adam(self.network.parameters())

    def reader(self, rows: int) -> Reader:
        briefing = self.briefing
        encode = Encoding(briefing.observations, briefing.arms, briefing.intent)
        if briefing.features is None:
            return lambda obs, intent, action, t: self._vectors(encode(obs, intent))
        features = briefing.features(rows)
        one_hot = np.eye(briefing.intents, dtype=np.float32)

        def read(obs: Array, intent: Array | None, action: Array, t: Array) -> Array:
            remembered = features(obs, action, t)
            return remembered if intent is None else np.hstack([remembered, one_hot[intent]])

        return read

    def probabilities(self, inputs: Array) -> Array:
        with _one_thread(), torch.no_grad():
            return np.asarray(self.network(torch.from_numpy(inputs)).softmax(dim=1).numpy(), float)

    def fit(self, inputs: Array, actions: Array, weights: Array, progress: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] = self.rate * (1 - progress)
        with _one_thread():
            for rows in np.array_split(self.rng.permutation(len(inputs)), 1 + len(inputs) // _MINIBATCH):
                logits = self.network(torch.from_numpy(inputs[rows]))
                losses = functional.cross_entropy(logits, torch.from_numpy(actions[rows]), reduction="none")
                self.optimiser.zero_grad()
                torch.autograd.backward(losses @ torch.from_numpy(weights[rows]).float())
                self.optimiser.step()

    def _vectors(self, encoded: Array) -> Array:
        if encoded.ndim > 1:
            return encoded
        return np.asarray(encoded[:, None] == np.arange(self.briefing.contexts), np.float32)

    def _layer(self, fan_in: int, fan_out: int) -> nn.Module:
        """It starts as torch's own would, but from the agent's generator and not the global one."""
        layer = nn.Linear(fan_in, fan_out, device="meta")
        weight = self.rng.uniform(-1, 1, (fan_in, fan_out)).T / np.sqrt(fan_in)
        bias = self.rng.uniform(-1, 1, fan_out) / np.sqrt(fan_in)
        layer.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
        layer.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32))
        return layer


@contextmanager
def _one_thread() -> Iterator[None]:
    """One thread keeps the sums repeatable, and is faster at this size."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
