"""Networks that predict the rewards of two actions. Their modules need torch, so each is imported only when it is used.

Each has `predict(learner, action, reward)`, which learns from as many of the first rows as have a reward.
"""

from typing import NamedTuple

from woulda._base.arrays import Array


class Predicted(NamedTuple):
    """Tables of (rows, actions): the expected rewards, and the propensities of a network that gives them."""

    means: Array
    chances: Array | None = None
