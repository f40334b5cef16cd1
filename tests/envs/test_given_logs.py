"""A user's rows, as agents get them."""

import numpy as np
import pytest

import woulda

PROBLEMS = ["greedy-casino", "pomis-2", "cbo-toy", "medical", "oil-wildcatter", "relapse-regime"]


class Reader:
    masks = True

    def __init__(self, briefing, rng):
        self.logs = briefing.logs
        raise StopIteration(self.logs)

    def act(self, obs, intent, mask=None): ...


def granted(problem, logs):
    """What an agent finds in its briefing."""
    with pytest.raises(StopIteration) as raised:
        woulda.train(problem, Reader, steps=1, logs=logs)
    return raised.value.value


def listed(episodes):
    """Every episode as often as it counts, in an order that does not depend on the one in which they came."""
    steps = episodes.steps
    seen = np.where(steps.terminated.reshape(-1, *[1] * (steps.next_obs.ndim - 1)), 0, steps.next_obs)
    fields = [steps.obs, steps.action, steps.reward, seen, steps.terminated, steps.truncated, steps.t]
    fields += [steps.feedback[name] for name in sorted(steps.feedback)]
    rows = list(zip(*(field.tolist() for field in fields), strict=True))
    whole = [rows[start : end + 1] for start, end in zip(episodes.starts, episodes.ends, strict=True)]
    return sorted(
        each for each, count in zip(whole, episodes.weight[episodes.starts], strict=True) for _ in range(int(count))
    )
