"""One run of a Stable-Baselines3 algorithm."""

import copy
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HumanOutputFormat, Logger

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.generators import borrowed_generators
from woulda._base.saving import write_whole
from woulda._base.threads import one_torch_thread
from woulda.agents.base import BaseAgent, Environment, allowed_arms
from woulda.agents.deep._inputs import PolicyInput
from woulda.agents.deep._vec_env import MatchVecEnv
from woulda.agents.protocol import BatchRng
from woulda.agents.state import (
    Node,
    Unsavable,
    capture,
    capture_attributes,
    capture_data,
    capture_generators,
    expect,
    expect_fitting_moments,
    restorable,
    restore,
    restore_attributes,
    restore_data,
    restore_generators,
)
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError, suggest

_OURS = ("env", "seed", "_init_setup_model")
_STATEFUL = ("use_sde", "action_noise", "replay_buffer_class")  # options that bring a state of their own


@restorable(skipped="model _env _generators _seed _folder _file")
class DeepLearner(BaseAgent):
    """An agent for one run, around `model`, the algorithm itself. It drives the loop, as the library expects to."""

    def __init__(
        self,
        algorithm: str,
        kind: Callable[..., BaseAlgorithm],
        briefing: Briefing,
        rng: BatchRng,
        copies: int,
        settings: dict[str, Any],
        load: str | os.PathLike[str] | None,
        save: str | None,
        learn: bool,
    ) -> None:
        known = [name for name in inspect.signature(kind).parameters if name not in _OURS]
        for name in settings:
            if name not in known:
                raise WouldaError(
                    f"It has no option {name!r}. {suggest(name, [*known, 'n_envs', 'load', 'save', 'learn'])}"
                )
        super().__init__(briefing)
        self.copies = copies
        self._learns = learn
        self._folder = save
        self._file = f"{algorithm}-run{rng.runs[0]}"
        self._test_input = PolicyInput(briefing, copies)
        self.remembers = self._test_input.remembers
        self._env = MatchVecEnv(briefing, copies)
        self._is_scheduled = algorithm == "dqn" or any(map(callable, settings.values()))
        self._stateful = [name for name in _STATEFUL if settings.get(name)]
        self._generators: Node = None  # the global ones, as of the checkpoint from which it goes on
        self._losses: dict[str, float] = {}  # of the last update
        self._seed = int(rng.generator(0).integers(2**31))
        with _own_randomness():
            try:
                self.model = kind(
                    **{"policy": self._test_input.policy, "device": "cpu", **settings}, env=self._env, seed=self._seed
                )
            except (AssertionError, MemoryError, TypeError, ValueError) as error:
                raise WouldaError(f"Stable-Baselines3 refuses its options: {error}") from error
        if not settings.get("tensorboard_log"):  # The library's own logger would leave a folder behind, even if silent.
            self.model.set_logger(Logger(None, [HumanOutputFormat(sys.stdout)] if self.model.verbose else []))
        if load:
            self._load(os.fspath(load))

    def drive(self, env: Environment) -> None:
        """Hand the loop to the library. Any steps that it leaves are played by the policy as it stands."""
        if self._learns:
            self._learn(env)
        super().drive(env)
        if self._folder:
            weights = fingerprint([tensor.numpy(force=True) for tensor in self.model.policy.state_dict().values()])
            self.save(Path(self._folder, f"{self._file}-{weights[:8]}.zip"))

    def recommend(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        """The policy's most likely actions."""
        if self.briefing.intent and intent is None:
            raise WouldaError("This agent was trained with its intent, and was asked without it. Give the intent.")
        allowed = allowed_arms(self.briefing, obs, mask)
        masks: dict[str, Any] = {} if allowed is None else {"action_masks": allowed}
        actions, _ = self.model.predict(self._test_input(obs, intent, t), deterministic=True, **masks)
        self._test_input.last_action = actions
        return np.asarray(actions)

    act = recommend  # with `learn = false`

    def update(self, step: Step) -> None:
        """All learning happens in `drive`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the library's own file, which the option `load` and `PPO.load` both read."""
        file = Path(path)
        archive = io.BytesIO()
        self.model.save(archive)
        write_whole(file if file.suffix else file.with_suffix(".zip"), archive.getvalue())

    def snapshot(self, of_the_run: bool) -> Node:
        """For a checkpoint, between two rollouts. The global generators are then the run's own."""
        if self._stateful:
            raise Unsavable(f"Stable-Baselines3 keeps the state of its option {self._stateful[0]} to itself.")
        model = self.model
        return {
            "own": super().snapshot(of_the_run),
            "input": capture(self._env.input, "input"),
            "parameters": capture_data(model.get_parameters(), "its parameters"),
            "model": capture_attributes(model, leaving=torch.nn.Module),
            "replay": capture_attributes(getattr(model, "replay_buffer", None)),
            "sampler": capture_data(model.action_space.np_random, "its sampler"),
            "generators": capture_generators(),
        }

    def restore(self, state: Node, of_the_run: bool) -> None:
        model = self.model
        super().restore(state["own"], of_the_run)
        restore(self._env.input, state["input"], "input", self.briefing)
        model.set_parameters(restore_data(state["parameters"], "its parameters"))
        restore_attributes(model, state["model"])
        restore_attributes(getattr(model, "replay_buffer", None), state["replay"])
        restore_data(state["sampler"], "its sampler", model.action_space.np_random)
        self._generators = state["generators"]

    def metrics(self) -> Mapping[str, Any]:
        return self._losses

    def stand_in(self) -> "DeepLearner":
        """The model is shared, since its likeliest actions draw nothing."""
        other = copy.copy(self)
        other._test_input = PolicyInput(self.briefing, self.copies)
        return other

    def _learn(self, env: Environment) -> None:
        model = self.model
        is_new = self._generators is None
        steps = (self.briefing if self._is_scheduled else self.origin.briefing).steps  # Only a schedule plans by them.
        self._env.connect(env)
        with _own_randomness():
            if is_new:
                model.set_random_seed(self._seed)
            else:
                restore_generators(self._generators)
            left = steps if is_new else steps - model.num_timesteps
            model.learn(left, callback=_Watch(env, self._losses), reset_num_timesteps=is_new)
        self._env.disconnect()

    def _load(self, path: str) -> None:
        """Only tensors are read, so unlike the library's `load`, this runs no code from the file."""
        optimisers = [
            each
            for name in self.model.get_parameters()
            if isinstance(each := attrgetter(name)(self.model), torch.optim.Optimizer)
        ]
        try:
            self.model.set_parameters(path, device="cpu")
            for optimiser in optimisers:
                expect(optimiser.defaults.keys() <= optimiser.param_groups[0].keys(), "Its optimiser is another.")
                expect_fitting_moments(optimiser)
        except Exception as error:
            raise WouldaError(
                f"It cannot load {path}: {error!s:.300} Give a file saved by the same agent, with the same intent and "
                "policy_kwargs, on a problem with the same spaces."
            ) from error


class _Watch(BaseCallback):
    """Notes the `losses` and lets the run rest between rollouts, and ends the library's loop with it."""

    def __init__(self, env: Environment, losses: dict[str, float]) -> None:
        super().__init__()
        self._env = env
        self._losses = losses
        self._calls_at_the_end = 0

    def _on_rollout_start(self) -> None:
        if self.n_calls:
            self._note_losses()
            self._env.rest()

    def _on_training_end(self) -> None:
        self._note_losses()

    def _note_losses(self) -> None:
        logged = self.logger.name_to_value
        self._losses.update({name.removeprefix("train/"): float(logged[name]) for name in logged if "loss" in name})

    def _on_step(self) -> bool:
        """Stopping only at the second call lets the last whole rollout be learned."""
        self._calls_at_the_end += self._env.finished
        return self._calls_at_the_end < 2


@contextmanager
def _own_randomness() -> Iterator[None]:
    """The library seeds and uses the global generators."""
    with borrowed_generators(), one_torch_thread():
        yield
