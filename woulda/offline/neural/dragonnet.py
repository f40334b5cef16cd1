"""Dragonnet: one trunk feeds a head for the propensity and a head for each action's reward.

Shi, Blei and Veitch (2019), "Adapting Neural Networks for the Estimation of Treatment Effects". Here it is
cross-fitted: each fold's network learns from three other folds and stops by the fourth. All train as one batch.
"""

import copy
import itertools

import numpy as np
import torch
from torch import Tensor, nn

from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError
from woulda.offline.learners import FOLDS, Learner
from woulda.offline.neural import Predicted
from woulda.offline.neural.training import BLOCK_ROWS, in_units_of, tensors, training

_TRUNK = (32, 32, 32)
_HEAD = (16, 16, 1)
_PENALTY = 0.01 / 64  # on the heads' weights: the paper's, whose loss is a sum over 64 rows where this is a mean
_RATE = 0.003
_BATCH_ROWS = 128
_STOPPING_ROWS = 4096
_STEPS_A_ROUND = 25
_MOST_ROUNDS = 120
_PATIENCE = 4  # rounds in which no network's loss falls by the least gain
_LEAST_GAIN = 0.002


class _Layers(nn.Module):
    """So many separate networks with ELU units, from `[copy, row, input]` to `[copy, row, output]`."""

    def __init__(self, copies: tuple[int, ...], sizes: tuple[int, ...]) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(sizes))
        self.weights = nn.ParameterList(torch.randn(*copies, ins, outs) / ins**0.5 for ins, outs in pairs)
        self.biases = nn.ParameterList(torch.zeros(*copies, 1, outs) for _, outs in pairs)

    def forward(self, values: Tensor) -> Tensor:
        for place, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (nn.functional.elu(values) if place else values) @ weight + bias
        return values


class Dragonnets(nn.Module):
    """A network for each fold. Every parameter and every batch of rows has the fold as its first axis."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.trunk = _Layers((FOLDS,), (features, *_TRUNK))
        self.propensity = _Layers((FOLDS,), (_TRUNK[-1], 1))
        self.heads = _Layers((FOLDS, 2), (_TRUNK[-1], *_HEAD))
        self.epsilon = nn.Parameter(torch.zeros(FOLDS, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The means as `[fold, action, row]`, and the second action's chance, which is kept off 0 and 1."""
        shared = nn.functional.elu(self.trunk(x))
        chance = torch.sigmoid(self.propensity(shared)[..., 0])
        return self.heads(shared[:, None])[..., 0], (chance + 0.01) / 1.02

    def losses(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Each network's mean of the squared error, the cross-entropy and the targeted regularisation."""
        means, chance = self(x)
        error = y - torch.lerp(means[:, 0], means[:, 1], t)
        taken = torch.lerp(1 - chance, chance, t)
        targeted = error - self.epsilon * (2 * t - 1) / taken
        return torch.mean(error**2 - taken.log() + targeted**2, dim=1)


def predict(learner: Learner, action: Array, reward: Array) -> Predicted:
    """Each row's prediction by the network that never saw its fold."""
    fold = learner.fold[: len(action)]
    if not np.bincount(fold, minlength=FOLDS).all():
        raise WouldaError(f"dragonnet needs rows in each of {FOLDS} folds, and the groups are too few. Leave it out.")
    means, chance = np.empty((len(learner.fold), 2)), np.empty(len(learner.fold))
    with training(learner, "Training Dragonnet", _MOST_ROUNDS) as bar:
        x, t, y = tensors(learner, action, reward)
        networks = _trained(x, t, y, fold, np.random.default_rng([learner.seed, 4]), bar)
        for start in range(0, len(x), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            own = learner.fold[block]
            found = [each.detach().numpy() for each in networks(x[block].expand(FOLDS, -1, -1))]
            means[block], chance[block] = (each[own, ..., np.arange(len(own))] for each in found)
    return Predicted(in_units_of(reward, means), np.column_stack([1 - chance, chance]))


def _trained(x: Tensor, t: Tensor, y: Tensor, fold: Array, rng: np.random.Generator, bar: ProgressBar) -> Dragonnets:
    """Each network as it was when it did best on its stopping fold."""
    ahead = [(fold - own) % FOLDS for own in range(FOLDS)]
    learning = [np.flatnonzero(each > 1) for each in ahead]
    stopping = [rng.permutation(np.flatnonzero(each == 1)) for each in ahead]
    size = min(max(map(len, stopping)), _STOPPING_ROWS)
    held = torch.tensor(np.array([np.resize(rows, size) for rows in stopping]))

    networks = Dragonnets(x.shape[1])
    best = copy.deepcopy(networks)
    penalised = list(networks.heads.weights)
    others = [each for name, each in networks.named_parameters() if not name.startswith("heads.weights")]
    optimiser = torch.optim.Adam(others, _RATE, fused=True)
    optimiser.add_param_group({"params": penalised, "weight_decay": 2 * _PENALTY})
    least, waited = torch.full((FOLDS,), torch.inf), 0
    while bar.done < _MOST_ROUNDS and waited < _PATIENCE:
        drawn = np.stack([rng.choice(rows, (_STEPS_A_ROUND, _BATCH_ROWS)) for rows in learning], axis=1)
        for rows in torch.tensor(drawn):
            optimiser.zero_grad()
            torch.autograd.backward(networks.losses(x[rows], t[rows], y[rows]).sum())
            optimiser.step()
        with torch.no_grad():
            losses = networks.losses(x[held], t[held], y[held])
            waited = 0 if (losses < least - _LEAST_GAIN).any() else waited + 1
            better = losses < least
            least[better] = losses[better]
            for kept, current in zip(best.parameters(), networks.parameters(), strict=True):
                kept[better] = current[better]
        bar.advance(1)
    return best
