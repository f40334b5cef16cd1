"""One run of a Stable-Baselines3 algorithm."""

import inspect
import io
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.logger import HumanOutputFormat, Logger

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.saving import write_whole
from woulda.agents.deep._vec_env import MatchVecEnv
from woulda.agents.protocol import Dice
from woulda.envs.briefing import Briefing
from woulda.envs.observations import unbounded_box
from woulda.envs.step import Step
from woulda.envs.views.common import Encoding
from woulda.errors import WouldaError, suggest

_OURS = ("self", "env", "seed", "_init_setup_model")
_GLOBAL_GENERATORS = threading.RLock()


class DeepLearner:
    """An agent for one run, around `model`, the algorithm itself. It drives the loop, as the library expects to."""

    def __init__(
        self,
        algorithm: str,
        briefing: Briefing,
        dice: Dice,
        copies: int,
        settings: dict[str, Any],
        load: str | None,
        save: str | None,
        learn: bool,
    ) -> None:
        kind = getattr(stable_baselines3, algorithm.upper())
        known = [name for name in inspect.signature(kind.__init__).parameters if name not in _OURS]
        for name in settings:
            if name not in known:
                raise WouldaError(
                    f"It has no option {name!r}. {suggest(name, [*known, 'n_envs', 'load', 'save', 'learn'])}"
                )
        self.copies, self._briefing, self._learns = copies, briefing, learn
        self._folder, self._file = save, f"{algorithm}-run{dice.runs[0]}"
        self._input, self._test_input = _Input(briefing, copies), _Input(briefing, copies)
        self.remembers = self._input.remembers
        self._env = MatchVecEnv(copies, self._input.space, briefing.action_space, self._input)
        self._seed = int(dice.generator(0).integers(2**31))
        with _own_randomness():
            try:
                self.model = kind(
                    **{"policy": "MlpPolicy", "device": "cpu", **settings}, env=self._env, seed=self._seed
                )
            except (AssertionError, MemoryError, TypeError, ValueError) as error:
                raise WouldaError(f"Stable-Baselines3 refuses its options: {error}") from error
        if not settings.get("tensorboard_log"):  # The library's own logger would leave a folder behind, even if silent.
            self.model.set_logger(Logger(None, [HumanOutputFormat(sys.stdout)] if self.model.verbose else []))
        if load:
            self._load(load)

    def drive(self, seen: Callable[[], Any], step: Callable[[Any], Step], finished: Callable[[], bool]) -> None:
        """Learn until the run's steps are spent."""

        def play(actions: Array) -> Step:
            self._input.last_action = actions
            return step(actions)

        if self._learns:
            self._env.connect(seen, play)
            overrun = iter(range(2))  # Stopping at the first call past the end lets the last whole rollout be learned.
            with _own_randomness():
                self.model.set_random_seed(self._seed)
                self.model.learn(self._briefing.steps, callback=lambda *_: not finished() or not next(overrun))
        if self._folder:
            weights = fingerprint([tensor.numpy(force=True) for tensor in self.model.policy.state_dict().values()])
            self.save(Path(self._folder, f"{self._file}-{weights[:8]}.zip"))

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The policy's most likely actions."""
        actions, _ = self.model.predict(self._test_input(obs, intent, t), deterministic=True)
        self._test_input.last_action = actions
        return np.asarray(actions)

    act = recommend  # with `learn = false`

    def update(self, step: Step) -> None:
        """All learning happens in `drive`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the library's own file, which the option `load` and `PPO.load` both read."""
        file, archive = Path(path), io.BytesIO()
        self.model.save(archive)
        write_whole(file if file.suffix else file.with_suffix(".zip"), archive.getvalue())

    def _load(self, path: str) -> None:
        """Only tensors are read, so unlike the library's `load`, this runs no code from the file."""
        try:
            self.model.set_parameters(path, device="cpu")
        except Exception as error:
            raise WouldaError(
                f"It cannot load {path}: {error!s:.300} Give a file saved by the same agent, with the same intent and "
                "policy_kwargs, on a problem with the same spaces."
            ) from error


class _Input:
    """What the network sees: the problem's own features if it has any, and else the Gymnasium observation."""

    def __init__(self, briefing: Briefing, rows: int) -> None:
        self._encode = Encoding(briefing.observations, briefing.arms, briefing.intent)
        self._features = None if briefing.intent or briefing.time_limit else briefing.features
        self.remembers, self.space = self._features is not None, self._encode.space()
        self.last_action: Array = np.zeros(rows, np.int32)
        if self._features:
            blank = np.zeros((1, briefing.observations.width)) if not briefing.observations.count else np.zeros(1, int)
            self.space = unbounded_box(self._features(1)(blank, np.zeros(1, int), np.zeros(1, int)).shape[1])
            self._memory = self._features(rows)

    def __call__(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self._memory(obs, self.last_action, t) if self._features else self._encode(obs, intent)


@contextmanager
def _own_randomness() -> Iterator[None]:
    """The library seeds and uses the global generators, so threads take turns with them, and put them back.

    One thread of PyTorch's keeps its sums repeatable.
    """
    with _GLOBAL_GENERATORS:
        states, threads = (random.getstate(), np.random.get_state()), torch.get_num_threads()  # noqa: NPY002
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            torch.set_num_threads(threads)
