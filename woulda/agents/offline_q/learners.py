"""Deep Q-learning from logs alone: as if they were experiments, or on the lower causal Bellman bound."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.base import allowed_arms
from woulda.agents.imitation.cloning import Imitator, Layers, Rate, Updates, demonstrations, imitator
from woulda.agents.networks.options import Device
from woulda.agents.protocol import BatchRng, require, require_numbered
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes, join_by_run
from woulda.envs.observations import STEP
from woulda.errors import import_extra

if TYPE_CHECKING:
    from woulda.agents.offline_q._network import QNetwork

Discount = Annotated[float, Field(gt=0, le=1)] | None

_USUAL_DISCOUNT = 0.99  # where the problem has neither one nor a horizon


@imitator("offline-dqn", masks=True, reads_rewards=True)
def offline_dqn(
    briefing: Briefing,
    rng: BatchRng,
    hidden: Layers = (64, 64),
    updates: Updates = 1500,
    period: Updates = 15,
    rate: Rate = 0.005,
    discount: Discount = None,
    device: Device = "cpu",
) -> "OfflineQ":
    """Deep Q-learning (Mnih et al., 2015) on logs alone, as if they were experiments. Confounded ones fool it.

    Its network has `hidden` layers, and takes so many `updates` from the step size `rate` down. Targets are renewed
    every `period` updates, so it looks `updates / period` steps ahead. `discount` is by default the problem's, or 0.99
    if that has neither one nor a horizon. It needs the deep extra, and trains on torch's `device`.
    """
    return OfflineQ(briefing, rng, False, hidden, updates, period, rate, discount, device)


@imitator("causal-dqn", masks=True, reads_rewards=True, beside={"name": "cloning", "sample": False})
def causal_dqn(
    briefing: Briefing,
    rng: BatchRng,
    hidden: Layers = (64, 64),
    updates: Updates = 1500,
    period: Updates = 15,
    rate: Rate = 0.005,
    discount: Discount = None,
    device: Device = "cpu",
) -> "OfflineQ":
    """`offline-dqn` with causal pessimism (Li, Zhang and Bareinboim, 2025), which is nearly a clone.

    Each action that the logger did not take is supposed to have paid the least reward, and led to the worst state. That
    mostly leaves the logger's commonest action on top, so a race that has no `cloning` gets one beside it.
    On experiments alone it is `offline-dqn`.
    """
    is_confounded = bool(briefing.logs and briefing.logs.observational.rows)
    if is_confounded:
        demonstrations(briefing)
    return OfflineQ(briefing, rng, is_confounded, hidden, updates, period, rate, discount, device)


@restorable(lazy="network")
class OfflineQ(Imitator):
    """Plays the best allowed arm of a network, which is trained when it is first asked."""

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        pessimistic: bool,
        hidden: Layers,
        updates: int,
        period: int,
        rate: float,
        discount: float | None,
        device: str,
    ) -> None:
        import_extra("torch", "deep", "Offline deep Q-learning")
        from woulda.agents.offline_q._network import QNetwork

        super().__init__(briefing)
        require_numbered(briefing, "List the action's values, or use 'cloning'")
        require(len(briefing.decisions) == 1, "one decision a step. Use 'naive-planning' or 'cloning'")
        require(not briefing.intent, "to be blind, since logs never show an action against the intent. Use 'ucbvi'")
        is_bounded = briefing.discount < 1 or briefing.horizon
        discount = discount or (briefing.discount if is_bounded else _USUAL_DISCOUNT)
        self._rng = rng
        self._guesses_range = pessimistic and math.isinf(briefing.reward_range[0])
        self._training = updates, period, rate
        self._untrained = QNetwork(
            briefing, _own_steps(briefing), rng, hidden, discount, pessimistic, self.reads_t, device
        )

    @cached_property
    def network(self) -> "QNetwork":
        """The trained network."""
        self._untrained.train(*self._training)
        return self._untrained

    @property
    def reads_t(self) -> bool:
        return STEP in self.briefing.state or (self.briefing.horizon or 1) > 1

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        allowed = allowed_arms(self.briefing, obs, mask)
        return self._rng.best(self.network.values(obs, t, allowed), allowed)

    def conclude(self) -> Mapping[str, Array]:
        guessed = "The reward has no known lower limit, so the least logged reward stood in for one."
        return {guessed: np.full(self.briefing.runs, self._guesses_range)}

    def stand_in(self) -> "OfflineQ":
        """Its answers draw and remember nothing."""
        return self


def _own_steps(briefing: Briefing) -> Episodes:
    """The logged steps of the problem's own domain, of which every run must have some."""
    parts = [part for part in briefing.own_logs if part.rows]
    require(parts, "logs to learn from, of its own domain. Grant some, as in logs = { observational = 100 }")
    return join_by_run(parts)
