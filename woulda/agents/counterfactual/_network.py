"""The policies that are fitted to whole rollouts, as one batched network, in torch."""

import math

import numpy as np
import torch
from torch.nn import functional

from woulda._base.arrays import Array
from woulda._base.threads import one_torch_thread
from woulda.agents.counterfactual.learners import Examples, Reader, VectorReader, input_width, within
from woulda.agents.networks._batched import BatchedNetwork
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.observations import unbounded_box

_MINIBATCH = 512  # steps


class NetworkLearner:
    """One hidden layer. A fit is one pass of Adam, at a falling rate.

    The pass has as many minibatches as so many `steps` would fill, whatever each run has, so that no run waits for
    another. With `by_advantage`, a weight is an advantage over its action's probability, and a fit climbs the expected
    return. Otherwise it climbs the weighted likelihood.
    """

    def __init__(
        self, briefing: Briefing, rng: BatchRng, rate: float, hidden: int, device: str, steps: int, by_advantage: bool
    ) -> None:
        self.by_advantage = by_advantage
        self.briefing = briefing
        self.rate = rate
        self.generators = [rng.generator(run).spawn(1)[0] for run in range(briefing.runs)]
        space = unbounded_box(input_width(briefing, self.reader(1)))
        self.network = BatchedNetwork(space, len(briefing.arms), self.generators, [hidden], device=device)
        self.optimiser = torch.optim.Adam([self.network.weights], fused=True)
        self._minibatches = math.ceil(steps / _MINIBATCH)
        self._largest = np.zeros(briefing.runs)  # of each run's weights so far

    def reader(self, rows: int) -> Reader:
        return VectorReader(self.briefing, rows)

    def probabilities(self, inputs: Array, run: Array, allowed: Array | None) -> Array:
        rows, is_own = _abreast(self._rows(run))
        with one_torch_thread(), torch.no_grad():
            stacked = inputs.reshape(*rows.shape, -1) if is_own.all() else inputs[rows]
            return within(np.asarray(self.network(stacked).softmax(dim=2).numpy(force=True)[is_own], float), allowed)

    def fit(self, examples: Examples, progress: float) -> Array:
        inputs, run, actions, weights, allowed = examples
        if self.by_advantage:  # A unit for each round would let many small gains outweigh a rare, large loss.
            np.maximum.at(self._largest, run, np.abs(weights))
            weights = weights / np.where(self._largest > 0, self._largest, 1)[run]
        self.optimiser.param_groups[0]["lr"] = self.rate * (1 - progress)
        orders = [rng.permutation(own) for rng, own in zip(self.generators, self._rows(run), strict=True)]
        total = np.zeros(self.briefing.runs)
        with one_torch_thread(), torch.enable_grad():
            for first in range(self._minibatches):
                rows, is_own = _abreast([order[first :: self._minibatches] for order in orders])
                logits = self.network(inputs[rows]).flatten(0, 1)
                taken = torch.as_tensor(actions[rows].ravel(), dtype=torch.int64, device=logits.device)
                if allowed is not None:
                    logits = logits.masked_fill(
                        torch.as_tensor(~allowed[rows.ravel()], device=logits.device), -math.inf
                    )
                losses = functional.cross_entropy(logits, taken, reduction="none")
                if self.by_advantage:
                    losses = -torch.exp(-losses)
                self.optimiser.zero_grad()
                counted = weights[rows] * is_own
                torch.autograd.backward(losses @ logits.new_tensor(counted.ravel()))
                self.optimiser.step()
                total += (losses.numpy(force=True).reshape(rows.shape) * counted).sum(axis=1)
        return np.asarray(total / np.maximum(np.bincount(run, minlength=len(total)), 1))

    def _rows(self, run: Array) -> list[Array]:
        return np.split(np.arange(len(run)), np.searchsorted(run, np.arange(1, self.briefing.runs)))


def _abreast(own: list[Array]) -> tuple[Array, Array]:
    """Each run's row numbers as `[run, place]`, filled up with 0, and which places are its own."""
    counts = np.array([len(rows) for rows in own])
    is_own = np.arange(counts.max()) < counts[:, None]
    rows = np.zeros(is_own.shape, int)
    rows[is_own] = np.concatenate(own)
    return rows, is_own
