"""The simulator of a problem with several decisions. It is the compiled one, with another course for an episode."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, address_of
from woulda.envs.arms import joint_actions, own_actions
from woulda.envs.intervened import IntervenedModel
from woulda.envs.observations import rows_by_stage
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.assembly import DecisionsAssembly, intent_vector
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.compiled import LAST, NOW, CompiledSimulator, Shown
from woulda.envs.simulator.turns import ShownVectors, take_turn
from woulda.errors import WouldaError
from woulda.scm_core.kernels import PAID, execute


class DecisionsSimulator(CompiledSimulator):
    """See `Simulator`. The reward, the feedback and the record come with an episode's last step."""

    assembly: DecisionsAssembly

    def __init__(self, model: IntervenedModel, runs: Sequence[int] | Array, seed: int, options: Options | None) -> None:
        if options and options.time_limit and options.time_limit < len(model.stages):
            raise WouldaError(
                f"{model.name!r} has {len(model.stages)} decisions, which a limit of {options.time_limit} steps would "
                "cut off before their reward. Remove the limit."
            )
        observations = model.observations
        self._vectors = np.zeros((2, 0 if observations.count else observations.width, len(runs)))
        self._intents = np.zeros((2, len(runs), 0 if len(model.arms) else len(model.stages)))
        super().__init__(model, runs, seed, options)

    @cached_property
    def world(self) -> tuple[Any, ...]:
        """The arguments of the kernel `take_turn` but the last."""
        program, registers = self._frame.program, self._frame.used_registers
        address = address_of(execute, program, 0, self.state, self.reals, 0, registers)
        vectors = None if self.task.observations.count else ShownVectors(self.assembly.sources(), *self._vectors)
        return program, self.assembly.turns(address), self.reals, self.state, registers, vectors

    @cached_property
    def advance(self) -> BoundKernel:
        return BoundKernel(take_turn, *self.world, True)

    @cached_property
    def shown(self) -> tuple[Shown, Shown]:
        return self._view(NOW, slot.OBS, slot.INTENT), self._view(LAST, slot.LAST_OBS, slot.LAST_INTENT)

    def act(self, actions: Array) -> Array:
        if actions.ndim == 1:
            return super().act(actions)
        self.state[slot.ACTION] = 0
        for number, rows in rows_by_stage(self.t):
            stage = self.model.stages[number]
            own = own_actions(self.task.arms, number, actions[rows])
            written = self.state[slot.ACTION] if len(stage.arms) else self._frame.vectors(stage.arm)
            written[rows] = own
        self._require(self.advance())
        self._show_intents()
        return np.array(self.reals[PAID])

    def _view(self, when: int, obs_slot: int, intent_slot: int) -> Shown:
        obs = self.state[obs_slot] if self.task.observations.count else self._vectors[when].T
        return obs, self.state[intent_slot] if len(self.task.arms) else self._intents[when]

    def _show_intents(self) -> None:
        """Write the natural actions as vectors."""
        self._intents[LAST] = self._intents[NOW]
        for number, rows in rows_by_stage(self.t):
            stage = self.model.stages[number]
            own = self.state[slot.INTENT] if len(stage.arms) else self._frame.vectors(intent_vector(stage.arm))
            self._intents[NOW, rows] = joint_actions(self.task.arms, number, own[rows])
        going_on = self.state[slot.ENDED] == 0
        self._intents[LAST, going_on] = self._intents[NOW, going_on]

    def _prepare(self) -> None:
        self._require(take_turn(*self.world, False))  # type: ignore[call-arg]
        if not len(self.task.arms):
            self._show_intents()
