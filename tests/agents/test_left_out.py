import random
from collections import Counter, defaultdict, namedtuple

import numpy as np
import pytest

from woulda import WouldaError
from woulda.agents.left_out import digest_left_out, expect_left_out

Pair = namedtuple("Pair", "action reward")


class Holder:
    def __init__(self, held):
        self.held = held


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: defaultdict(lambda: np.zeros(2)), lambda held: held[0]),
        (Counter, lambda held: held.update("a")),
        (lambda: [Pair(0, 0.5)], lambda held: held.append(Pair(1, 0.5))),
        (lambda: random.Random(0), lambda held: held.random()),
        (lambda: np.random.RandomState(0), lambda held: held.random()),
        (lambda: Holder(np.zeros(2)), lambda held: held.held.fill(1)),
    ],
)
def test_an_attribute_that_a_checkpoint_loses_is_named(make, change):
    played, built = Holder(make()), Holder(make())
    change(played.held)
    digests = digest_left_out(played)
    with pytest.raises(WouldaError, match="attribute held changes"):
        expect_left_out(built, digests)
    change(built.held)
    expect_left_out(built, digests)
