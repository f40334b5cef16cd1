"""What the networks share: their inputs, their targets, and leaving torch as they found it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda._base.threads import one_torch_thread
from woulda.offline.features import standardised
from woulda.offline.learners import Learner

BLOCK_ROWS = 4096  # that are predicted at once


@contextlib.contextmanager
def training(learner: Learner, title: str, steps: int) -> Iterator[ProgressBar]:
    """Seeded, on one thread, in single precision and with gradients. The user's generator and settings come back."""
    dtype = torch.get_default_dtype()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(one_torch_thread())
        stack.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
        torch.default_generator.manual_seed(learner.seed % 2**63)
        yield stack.enter_context(contextlib.closing(ProgressBar(steps, title, learner.progress)))


def tensors(learner: Learner, action: Array, reward: Array) -> tuple[torch.Tensor, ...]:
    """The features, the actions and the standardised rewards. A column of many labels enters by their mean rewards."""
    features = learner.features
    labels = {name: codes for name, codes in features.levels.items() if name not in features.names}
    encoded = replace(learner, features=replace(features, levels=labels)).level_means(reward, action, every=True)
    values = np.ascontiguousarray(np.column_stack([features.values, *encoded]))
    return tuple(torch.tensor(each, dtype=torch.float32) for each in (values, action, standardised(reward)))


def in_units_of(reward: Array, standard: Array) -> Array:
    """Predictions of the standardised rewards, as rewards."""
    unit = np.ptp(reward) / (float(np.ptp(standardised(reward))) or 1.0)
    return np.asarray(reward.mean() + unit * standard.astype(float))
