"""One run of a Stable-Baselines3 algorithm."""

import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, Logger

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.generators import borrowed_generators
from woulda._base.saving import write_whole
from woulda.agents.base import BaseAgent, Environment, allowed_arms
from woulda.agents.deep._inputs import PolicyInput
from woulda.agents.deep._vec_env import MatchVecEnv
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError, suggest

_OURS = ("env", "seed", "_init_setup_model")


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
        load: str | None,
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
            self._load(load)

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

    def _learn(self, env: Environment) -> None:
        calls_at_the_end = 0

        def goes_on(*_: object) -> bool:
            """Stopping only at the second call lets the last whole rollout be learned."""
            nonlocal calls_at_the_end
            calls_at_the_end += env.finished
            return calls_at_the_end < 2

        self._env.connect(env)
        with _own_randomness():
            self.model.set_random_seed(self._seed)
            self.model.learn(self.briefing.steps, callback=goes_on)
        self._env.disconnect()

    def _load(self, path: str) -> None:
        """Only tensors are read, so unlike the library's `load`, this runs no code from the file."""
        try:
            self.model.set_parameters(path, device="cpu")
        except Exception as error:
            raise WouldaError(
                f"It cannot load {path}: {error!s:.300} Give a file saved by the same agent, with the same intent and "
                "policy_kwargs, on a problem with the same spaces."
            ) from error


@contextmanager
def _own_randomness() -> Iterator[None]:
    """The library seeds and uses the global generators. One thread of PyTorch's keeps its sums repeatable."""
    with borrowed_generators():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
