"""A policy network, in torch."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional

from woulda._base.arrays import Array
from woulda.agents.counterfactual.policies import Reader
from woulda.envs.briefing import Briefing
from woulda.envs.views.common import Encoding

_MOMENTUM, _SMOOTHING = 0.9, 0.999
_MINIBATCH = 512  # steps


class Network:
    """One hidden layer, on the problem's features if it has any. A fit is one pass of Adam, at a falling rate."""

    def __init__(self, briefing: Briefing, rate: float, hidden: int, rng: np.random.Generator) -> None:
        self.briefing, self.rate, self.hidden, self.rng, self.fits = briefing, rate, hidden, rng, 0
        self.layers: list[torch.Tensor] = []

    def reader(self, rows: int) -> Reader:
        briefing, encode = self.briefing, Encoding(self.briefing.observations, self.briefing.arms, self.briefing.intent)
        if briefing.features is None:
            return lambda obs, intent, action, t: self._vectors(encode(obs, intent))
        features, one_hot = briefing.features(rows), np.eye(briefing.intents, dtype=np.float32)

        def read(obs: Array, intent: Array | None, action: Array, t: Array) -> Array:
            remembered = features(obs, action, t)
            return remembered if intent is None else np.hstack([remembered, one_hot[intent]])

        return read

    def chances(self, inputs: Array) -> Array:
        with _one_thread(), torch.no_grad():
            return np.asarray(self._scores(inputs).softmax(dim=1).numpy(), float)

    def fit(self, inputs: Array, actions: Array, weights: Array, progress: float) -> None:
        for rows in np.array_split(self.rng.permutation(len(inputs)), 1 + len(inputs) // _MINIBATCH):
            self._descend(inputs[rows], actions[rows], weights[rows], self.rate * (1 - progress))

    def _descend(self, inputs: Array, actions: Array, weights: Array, rate: float) -> None:
        self.fits += 1
        rate *= np.sqrt(1 - _SMOOTHING**self.fits) / (1 - _MOMENTUM**self.fits)
        with _one_thread():
            losses = functional.cross_entropy(self._scores(inputs), torch.from_numpy(actions), reduction="none")
            slopes = torch.autograd.grad(losses @ torch.from_numpy(weights).float(), self.layers)
            with torch.no_grad():  # torch.optim takes longer to import than a search takes to fit.
                for layer, slope, (mean, square) in zip(self.layers, slopes, self._moments, strict=True):
                    mean.lerp_(slope, 1 - _MOMENTUM)
                    square.lerp_(slope * slope, 1 - _SMOOTHING)
                    layer.addcdiv_(mean, square.sqrt() + 1e-8, value=-rate)

    def _vectors(self, encoded: Array) -> Array:
        return encoded if encoded.ndim > 1 else np.float32(1) * (encoded[:, None] == np.arange(self.briefing.contexts))

    def _scores(self, inputs: Array) -> torch.Tensor:
        if not self.layers:
            for fan_in, fan_out in itertools.pairwise([inputs.shape[1], self.hidden, len(self.briefing.arms)]):
                drawn = (self.rng.uniform(-1, 1, shape) / np.sqrt(fan_in) for shape in ((fan_in, fan_out), fan_out))
                self.layers += [torch.tensor(each, dtype=torch.float32, requires_grad=True) for each in drawn]
            self._moments = [torch.zeros(2, *layer.shape) for layer in self.layers]
        first, first_bias, second, second_bias = self.layers
        return torch.addmm(second_bias, torch.addmm(first_bias, torch.from_numpy(inputs), first).relu_(), second)


@contextmanager
def _one_thread() -> Iterator[None]:
    """One thread keeps the sums repeatable, and is faster at this size."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
