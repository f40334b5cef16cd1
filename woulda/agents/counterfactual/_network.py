"""A search's policy as a network, in torch."""

import numpy as np
import torch
from torch.nn import functional

from woulda._base.arrays import Array
from woulda.agents.counterfactual.learners import Reader
from woulda.agents.networks._batched import BatchedNetwork, one_thread
from woulda.envs.briefing import Briefing
from woulda.envs.observations import unbounded_box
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
        self.network = BatchedNetwork(unbounded_box(features), len(briefing.arms), [rng], hidden=[hidden])
        self.optimiser = torch.optim.Adam([self.network.weights])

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
        with one_thread(), torch.no_grad():
            return np.asarray(self.network(inputs[None])[0].softmax(dim=1).numpy(), float)

    def fit(self, inputs: Array, actions: Array, weights: Array, progress: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] = self.rate * (1 - progress)
        with one_thread():
            for rows in np.array_split(self.rng.permutation(len(inputs)), 1 + len(inputs) // _MINIBATCH):
                logits = self.network(inputs[None, rows])[0]
                losses = functional.cross_entropy(logits, torch.from_numpy(actions[rows]), reduction="none")
                self.optimiser.zero_grad()
                torch.autograd.backward(losses @ torch.from_numpy(weights[rows]).float())
                self.optimiser.step()

    def _vectors(self, encoded: Array) -> Array:
        if encoded.ndim > 1:
            return encoded
        return np.asarray(encoded[:, None] == np.arange(self.briefing.contexts), np.float32)
