"""CEVAE: a variational autoencoder whose latent variable stands for a confounder of which the context is a proxy.

Louizos and others (2017), "Causal Effect Inference with Deep Latent-Variable Models". The networks and their laws are
Pyro's. Its `fit` and `ite` are not called, since they write to a global store of parameters and to the log, show no
progress, and give only the difference of the two actions.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from woulda._base.arrays import Array
from woulda.errors import WouldaError, import_extra
from woulda.offline.learners import Learner
from woulda.offline.neural import Predicted
from woulda.offline.neural.training import BLOCK_ROWS, in_units_of, tensors, training

if TYPE_CHECKING:
    from pyro.contrib.cevae import CEVAE

_SIZES = {"latent_dim": 5, "hidden_dim": 32, "num_layers": 2}
_RATE = 0.005  # which falls to a tenth of that
_BATCH_ROWS = 100
_EPOCHS = 20
_STEPS = (400, 2000)  # the least and the most
_DRAWS = 100  # of each row's latent variable


def predict(learner: Learner, action: Array, reward: Array) -> Predicted:
    """Each row's prediction from its context alone. A reward of two values is Bernoulli, and any other is normal."""
    least, most = reward.min(), reward.max()
    is_binary = bool(np.isin(reward, [least, most]).all())
    steps = int(np.clip(_EPOCHS * len(action) // _BATCH_ROWS, *_STEPS))
    blocks = -(-len(learner.fold) // BLOCK_ROWS)
    with _unvalidated(), training(learner, "Training CEVAE", steps + _DRAWS * blocks) as bar:
        x, t, y = tensors(learner, action, reward)
        y = torch.tensor(reward > least).float() if is_binary else y
        network = built(x.shape[1], is_binary)
        optimiser = torch.optim.Adam(network.parameters(), _RATE, weight_decay=1e-4, fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.1 ** (1 / steps))
        for rows in torch.randint(len(action), (steps, _BATCH_ROWS)):
            optimiser.zero_grad()
            torch.autograd.backward(loss(network, x[rows], t[rows], y[rows]))
            torch.nn.utils.clip_grad_norm_(network.parameters(), 10.0, foreach=True)
            optimiser.step()
            schedule.step()
            bar.advance(1)
        parts = []
        for block in torch.split(x, BLOCK_ROWS):
            parts.append(expected(network, block, _DRAWS))
            bar.advance(_DRAWS)
        means = torch.cat(parts).numpy().astype(float)
    if not np.isfinite(means).all():
        raise WouldaError("cevae's training diverged. Transform any column with extreme values, or leave it out.")
    return Predicted(least + (most - least) * means if is_binary else in_units_of(reward, means))


def built(features: int, is_binary: bool) -> "CEVAE":
    """An untrained one."""
    from pyro.contrib.cevae import CEVAE

    return CEVAE(features, "bernoulli" if is_binary else "normal", **_SIZES)


def loss(network: "CEVAE", x: Tensor, t: Tensor, y: Tensor) -> Tensor:
    """The rows' mean of -(ELBO + log q(t | x) + log q(y | t, x)), from one draw of the latent variable."""
    model, guide = network.model, network.guide
    posterior = guide.z_dist(y, t, x)
    z = posterior.rsample()
    joint = model.z_dist().log_prob(z) + model.x_dist(z).log_prob(x)
    joint = joint + model.t_dist(z).log_prob(t) + model.y_dist(t, z).log_prob(y)
    auxiliary = guide.t_dist(x).log_prob(t) + guide.y_dist(t, x).log_prob(y)
    return torch.mean(posterior.log_prob(z) - joint - auxiliary)


@torch.no_grad()
def expected(network: "CEVAE", x: Tensor, draws: int) -> Tensor:
    """Each action's mean reward as `[row, action]`, over the latent variable given the context."""
    model, guide = network.model, network.guide
    total = torch.zeros(len(x), 2)
    natural = guide.t_dist(x)
    for _ in range(draws):
        t = natural.sample()
        z = guide.z_dist(guide.y_dist(t, x).sample(), t, x).sample()
        total += model.y_dist(torch.tensor([[0], [1]]), z).mean.T
    return total / draws


@contextlib.contextmanager
def _unvalidated() -> Iterator[None]:
    """Skip the slow checks of the laws' arguments. The user's choice comes back, which importing Pyro overwrites."""
    before = Distribution._validate_args
    try:
        import_extra("pyro", "cevae", "The estimator cevae")
        Distribution.set_default_validate_args(False)
        yield
    finally:
        Distribution.set_default_validate_args(before)
