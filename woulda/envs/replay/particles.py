"""Resampling, and what a particle filter carries from one step to the next.

Each particle has three weights, and a share of the resampling goes by each. The first is under the model. The second is
under the wider law that the particles are drawn from, and keeps a rare cause alive until the evidence has spoken. The
third also takes the fourth root of the likelihood, and keeps the true state alive after an outlier.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import is_text

MODEL_WEIGHT, _WIDE_WEIGHT = 0, 1  # places among the three weights
_SHARES = np.array([0.7, 0.2, 0.1])
_UNEVEN = 1.25  # particles over their effective number, from which they are resampled
_FORGOTTEN, _LASTING = 0.5, 0.99  # of a variable's variance, the share that lies between families


class Resampled(NamedTuple):
    """The row that each `[link, particle]` came from, and its three `weights`, which sum to 1 in each link.

    `log_mean` is each link's log probability, and `effective` its effective sample size before resampling.
    """

    parents: Array
    weights: Array
    log_mean: Array
    effective: Array


@np.errstate(all="ignore")
def resampled(log_weight: Array, ratio: Array, before: Array | None, offsets: Array) -> Resampled:
    """Systematic resampling. `ratio` weights a particle's new draws back to the prior, and `before` is what it had."""
    links, particles = log_weight.shape
    top = log_weight.max(axis=1, keepdims=True)
    likelihood = np.exp(log_weight - top)
    weights = np.stack([likelihood * ratio, likelihood, np.sqrt(np.sqrt(likelihood))])
    weights *= 1 / particles if before is None else before
    totals = weights.sum(axis=2, keepdims=True)
    alive = (totals > 0).all(axis=(0, 2))
    weights /= totals
    weights[:, ~alive] = 1 / particles
    probabilities = np.einsum("k,kij->ij", _SHARES, weights)
    even = (particles * np.einsum("ij,ij->i", probabilities, probabilities) < _UNEVEN) & probabilities.all(axis=1)
    probabilities[even] = 1 / particles  # Each is then its own child, and no ancestor is lost for nothing.
    sums = probabilities.cumsum(axis=1)
    reached = np.minimum((sums / sums[:, -1:] * particles + offsets).astype(int), particles)
    parents = np.repeat(np.arange(links * particles), np.diff(reached, axis=1, prepend=0).ravel()).reshape(links, -1)
    left = (weights / probabilities).reshape(len(weights), -1).take(parents, axis=1)
    log_mean = np.where(alive, top[:, 0] + np.log(totals[MODEL_WEIGHT, :, 0]), -np.inf)
    effective = np.where(alive, 1 / np.einsum("ij,ij->i", weights[MODEL_WEIGHT], weights[MODEL_WEIGHT]), 1)
    return Resampled(parents, left / left.sum(axis=2, keepdims=True), log_mean, effective)


class Lineage:
    """The particles of some lanes: `state[V][lane, particle]`, and their `weights`."""

    def __init__(self, lanes: int, particles: int) -> None:
        self.particles = particles
        self.state: dict[str, Array] = {}
        self.weights = np.full((len(_SHARES), lanes, particles), 1 / particles)
        self._families = np.tile(np.arange(particles), (lanes, 1))  # each particle's ancestor
        self._parents = self._families.copy()

    def got(self, lanes: Array) -> tuple[dict[str, Array], Array]:
        """`prev(V)` for each particle of some lanes, and their weights."""
        state = {previous(name): values[lanes].reshape(-1, *values.shape[2:]) for name, values in self.state.items()}
        return state, self.weights[:, lanes]

    def descend(self, lanes: Array, drawn: Resampled, handed_on: Mapping[str, Array]) -> None:
        """Put the children in the place of some lanes' particles."""
        self.weights[:, lanes] = drawn.weights
        self._families[lanes] = self._families[lanes].take(drawn.parents)
        self._parents[lanes] = drawn.parents - self.particles * np.arange(len(lanes))[:, None]
        for name, values in handed_on.items():
            self.state[name] = written(self.state.get(name), len(self._families), lanes, values[drawn.parents])

    @np.errstate(all="ignore")
    def ancestors(self, lanes: Array) -> Array:
        """The effective number of ancestors (Chan and Lai, 2013), as far back as the state remembers.

        Where every variable differs within families as much as between them, the parents found new ones.
        """
        weights = self.weights[MODEL_WEIGHT, lanes]
        families = (self._families[lanes] + self.particles * np.arange(len(lanes))[:, None]).ravel()

        def summed(values: Array) -> Array:
            return np.bincount(families, values.ravel(), len(families)).reshape(weights.shape)

        shares = summed(weights)
        memory = np.zeros(len(lanes))
        for column in self.state.values():
            values = column[lanes].reshape(*weights.shape, -1)
            values = values != values[:, :1] if is_text(values) else np.nan_to_num(values - values[:, :1])
            for item in np.moveaxis(values, -1, 0):
                gaps = item - np.einsum("ij,ij->i", weights, item)[:, None]
                between = (summed(weights * gaps) ** 2 / np.maximum(shares, 1e-300)).sum(axis=1)
                memory = np.fmax(memory, between / np.einsum("ij,ij,ij->i", weights, gaps, gaps))
        renewed = lanes[memory < _FORGOTTEN]
        kinship = np.einsum("ij,ij->i", shares, shares)
        self._families[renewed] = self._parents[renewed]
        lasting = memory > _LASTING
        if lasting.any():  # A rare cause that is undercounted shows under the second weight alone.
            wide_kinship = (summed(self.weights[_WIDE_WEIGHT, lanes]) ** 2).sum(axis=1)
            kinship = np.where(lasting, np.maximum(kinship, wide_kinship), kinship)
        return np.asarray(1 / kinship)


def written(column: Array | None, rows: int, at: Array, values: Array) -> Array:
    """A column with these values written in, widened from whole numbers if they need it."""
    column = np.zeros((rows, *values.shape[1:]), values.dtype) if column is None else column
    column = column.astype(np.result_type(column, values), copy=False)
    column[at] = values
    return column
