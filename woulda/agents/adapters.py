"""Classes that follow `woulda.Agent`, or that play one run, as a `BaseAgent`."""

import copy
import functools
import inspect
import io
import itertools
import pickle
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.agents.base import BaseAgent, Environment, allowed_arms, with_mask
from woulda.agents.inspection import MemoryWatch, generators_in, global_generators, snapshot
from woulda.agents.left_out import digest_left_out, expect_left_out
from woulda.agents.protocol import BatchRng
from woulda.agents.state import (
    Node,
    Unfit,
    Unsavable,
    capture,
    capture_attributes,
    capture_data,
    expect,
    has_state_dict,
    restore,
    restore_attributes,
    restore_data,
)
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.step import Step
from woulda.errors import WouldaError

_COPIED_BYTES = 2**20  # A larger array is shared, read-only.


def takes_mask(method: Callable[..., Any] | None) -> bool:
    """Whether a user's `act` or `recommend` asks which arms are allowed."""
    return method is not None and "mask" in inspect.signature(method).parameters


class Adapter(BaseAgent):
    """Objects that woulda cannot vouch for: they may lack optional methods, or remember without saying so."""

    def __init__(self, briefing: Briefing, instances: Sequence[Any], rngs: Sequence[Any], rows_of_first: slice) -> None:
        super().__init__(briefing)
        first = instances[0]
        self.instances = instances
        self._rngs = rngs  # that each was given
        self.remembers = getattr(first, "remembers", False)
        self._want_mask = {name for name in ("act", "recommend") if takes_mask(getattr(first, name, None))}
        self._watch: MemoryWatch | None = None
        may_remember = briefing.horizon != 1 and getattr(first, "remembers", True)
        if may_remember and hasattr(first, "update") and hasattr(first, "recommend"):
            self._watch = MemoryWatch(first, rows_of_first, self.reads_t)

    @property
    def unwrapped(self) -> Any:
        return self.instances[0]

    def update(self, step: Step) -> None:
        if self._watch:
            self._watch.observe(self._pass_on, step)
        else:
            self._pass_on(step)

    def stand_in(self) -> BaseAgent:
        """What cannot be copied, such as an open file or a tensor in a graph, is shared."""
        copies: dict[int, Any] = {id(each): each for each in (self.briefing, self.origin, self.pending)}
        for instance in self.instances:
            for attribute in getattr(instance, "__dict__", {}).values():
                known = len(copies)
                try:
                    copy.deepcopy(attribute, copies)
                except Exception:
                    while len(copies) > known:  # They may be half made.
                        copies.popitem()
                    copies[id(attribute)] = attribute
        return copy.deepcopy(self, copies)

    def kept_randomness(self) -> Callable[[], None]:
        """A closure is not copied, so in a stand-in it still draws from the generator that the instance was given."""
        own = copy.deepcopy(capture([self._rngs], "agent"))
        return lambda: restore([self._rngs], own, "agent", self.briefing)

    def why_not_judged(self) -> str:
        if not hasattr(self.unwrapped, "recommend"):
            return "The agent has no method recommend."
        memory = self._watch.memory() if self._watch else None
        if memory is None:
            return ""
        return (
            f"Its recommend reads self.{memory}, in which update seems to keep a memory of the episode, but test "
            "episodes never call update. Give recommend a parameter t, and keep that memory in recommend itself. If "
            "it is something learned, set remembers = False."
        )

    def tabulate(
        self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None
    ) -> tuple[Array, Array | bool]:
        """One that remembers or draws answers otherwise, or moves some state, when asked in the opposite order.

        A draw can go unseen, so the answers that count are fresh ones. Those that agreed would lean to the likeliest.
        """
        kind = type(self.unwrapped)
        own_state = snapshot if getattr(self.unwrapped, "remembers", True) else generators_in

        def states() -> tuple[list[bytes | None], list[bytes | None]]:
            shared = [global_generators(), generators_in(*kind.__mro__, sys.modules.get(kind.__module__))]
            return [own_state(each) for each in self.instances], shared

        answers = self.recommend_each(obs, intent, t, mask)
        before, shared_before = states()
        intents, masks = (None if each is None else each[::-1] for each in (intent, mask))
        again = self.recommend_each(obs[::-1], intents, t[::-1], masks)[::-1]
        after, shared_after = states()
        steady = [old is not None and old == new for old, new in zip(before, after, strict=True)]
        is_table = (again == answers).all(axis=0) & steady & (shared_before == shared_after)
        return self.recommend_each(obs, intent, t, mask) if is_table.any() else answers, is_table

    def snapshot(self, of_the_run: bool) -> Node:
        """Each instance's `state_dict`. A checkpoint also holds what that might leave out, where it is plain data."""
        self.require_state_dict()
        name = type(self.unwrapped).__name__
        state = {"instances": [capture_data(each.state_dict(), f"{name}.state_dict()") for each in self.instances]}
        if not of_the_run:
            return state
        if hasattr(self.unwrapped, "drive"):
            raise Unsavable(f"{name} has its own drive, which cannot be entered midway.")
        attributes = [capture_attributes(each) for each in self.instances]
        state |= {"left_out": [digest_left_out(each) for each in self.instances]}
        return state | {"attributes": attributes, "run": capture([self._rngs, self.pending, self._watch], "agent")}

    def restore(self, state: Node, of_the_run: bool) -> None:
        """An agent that is loaded keeps its own randomness, even if its `state_dict` holds the generator's."""
        self.require_state_dict()
        expect(isinstance(state, dict) and isinstance(state.get("instances"), list), "it holds no state_dict")
        nodes = state["instances"] * (1 if of_the_run else len(self.instances))
        expect(len(nodes) == len(self.instances), "it holds several runs")
        restore_randomness = self.kept_randomness()
        for instance, node in zip(self.instances, nodes, strict=True):
            data = restore_data(node, "its state_dict")
            try:
                instance.load_state_dict(data)
            except Exception as error:
                raise Unfit(f"its load_state_dict raised {error!r:.400}") from error
        if not of_the_run:
            restore_randomness()
            return
        for instance, attributes in zip(self.instances, state["attributes"], strict=True):
            restore_attributes(instance, attributes)
        restore([self._rngs, self.pending, self._watch], state["run"], "agent", self.briefing)
        for instance, digests in zip(self.instances, state["left_out"], strict=True):
            expect_left_out(instance, digests)

    def require_state_dict(self) -> None:
        """Refuse a class that cannot be saved."""
        if not has_state_dict(self.unwrapped):
            raise Unsavable(f"{type(self.unwrapped).__name__} needs the methods state_dict and load_state_dict.")

    def _mask_for(self, method: str, obs: Array, mask: Array | None) -> Array | None:
        """What a method with a parameter `mask` gets. It allows every arm where the problem does."""
        if method not in self._want_mask or not len(self.briefing.arms):
            return None
        allowed = allowed_arms(self.briefing, obs, mask)
        return np.ones((len(obs), len(self.briefing.arms)), bool) if allowed is None else allowed

    @abstractmethod
    def _pass_on(self, step: Step) -> None:
        """Call each instance's `update`, if it has one."""


class OneForAllRuns(Adapter):
    """An object that follows `woulda.Agent`."""

    def __init__(self, briefing: Briefing, instance: Any, rng: BatchRng) -> None:
        super().__init__(briefing, [instance], [rng], slice(None))
        self._instance = instance
        self.copies = getattr(instance, "copies", 1)

    @property
    def model_steps(self) -> Array | int | None:
        return getattr(self._instance, "model_steps", None)

    @property
    def reads_t(self) -> bool:
        return True

    def metrics(self) -> Mapping[str, Any]:
        return _reported(self._instance)

    def act(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> ArrayLike:
        actions: ArrayLike = self._instance.act(obs, intent, t, **with_mask(self._mask_for("act", obs, mask)))
        return actions

    def recommend(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> ArrayLike:
        mask = self._mask_for("recommend", obs, mask)
        actions: ArrayLike = self._instance.recommend(obs, intent, t, **with_mask(mask))
        return actions

    def drive(self, env: Environment) -> None:
        if hasattr(self._instance, "drive"):
            self._instance.drive(env.seen, env.step, lambda: env.finished)
        super().drive(env)

    def _pass_on(self, step: Step) -> None:
        if hasattr(self._instance, "update"):
            self._instance.update(step)


class OnePerRun(Adapter):
    """One instance of `kind(briefing, rng, **parameters)` for each run, called with plain Python values.

    Each has a briefing of its own. An `act` or `recommend` that has a parameter `t` gets the step within the episode,
    and one with a parameter `mask` gets which arms are allowed.
    """

    def __init__(
        self,
        kind: Callable[..., Any],
        briefing: Briefing,
        rng: BatchRng,
        parameters: Mapping[str, Any],
        watch: Callable[[Briefing], Briefing],
    ) -> None:
        copied = copier(briefing)
        rngs = [rng.generator(row) for row in range(briefing.runs)]
        instances = [
            kind(watch(_briefing_of(copied(), row)), own, **copy.deepcopy(parameters)) for row, own in enumerate(rngs)
        ]
        self._act = _Methods(instances, "act")
        self._recommend = _Methods(instances, "recommend")
        self._updates = [each.update for each in instances if hasattr(each, "update")]
        super().__init__(briefing, instances, rngs, slice(1))

    @property
    def reads_t(self) -> bool:
        return self._recommend.take_t

    def metrics(self) -> Mapping[str, Any]:
        reports = [_reported(each) for each in self.instances if hasattr(each, "metrics")]
        names = dict.fromkeys(name for report in reports for name in report)
        return {name: [report.get(name) for report in reports] for name in names}

    def act(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> ArrayLike:
        return self._act(obs, intent, t, self._mask_for("act", obs, mask))

    def recommend(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> ArrayLike:
        return self._recommend(obs, intent, t, self._mask_for("recommend", obs, mask))

    def _pass_on(self, step: Step) -> None:
        for update, own in zip(self._updates, single_steps(step), strict=False):
            update(own)


def single_steps(step: Step) -> Iterator[Step]:
    """The step of each row, in plain Python values."""
    columns = (_feedback_rows(column) if column is step.feedback else _rows(column) for column in step)
    # `Step._make` would add a call in Python to every step.
    return map(tuple.__new__, itertools.repeat(Step), zip(*columns, strict=False))


def _reported(instance: Any) -> Mapping[str, Any]:
    """What a user's method `metrics` returns, with tensors and arrays as numbers or lists."""
    method = getattr(instance, "metrics", None)
    reported = (method() if callable(method) else None) or {}
    if not isinstance(reported, Mapping):
        raise WouldaError(
            f"{type(instance).__name__}.metrics returns {reported!r:.60}. Return a dict of numbers, such as "
            '{"loss": 0.1}, or rename the method.'
        )
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in reported.items()}


class _Methods:
    """The `act` or the `recommend` of every instance, as one batched function."""

    def __init__(self, instances: Sequence[Any], name: str) -> None:
        self._methods = [getattr(each, name) for each in instances if hasattr(each, name)]
        self.take_t = bool(self._methods) and "t" in list(inspect.signature(self._methods[0]).parameters)[2:]

    def __call__(self, obs: Array, intent: Array | None, t: Array, mask: Array | None) -> list[Any]:
        methods = self._methods
        if mask is not None:
            methods = [functools.partial(method, mask=row) for method, row in zip(methods, _rows(mask), strict=True)]
        if self.take_t:
            timed = zip(methods, _rows(obs), _rows(intent), t.tolist(), strict=False)
            return [method(seen, intended, t=step) for method, seen, intended, step in timed]
        rows = zip(methods, _rows(obs), _rows(intent), strict=False)
        return [method(seen, intended) for method, seen, intended in rows]


def _rows(column: Any) -> Iterable[Any]:
    if column is None:
        return itertools.repeat(None)
    rows: list[Any] = column.tolist() if column.ndim == 1 else [row.copy() for row in column]
    return rows


def _feedback_rows(feedback: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
    if not feedback:
        return iter(dict, None)  # a new empty one for each run
    names = list(feedback)
    return (dict(zip(names, row, strict=True)) for row in zip(*map(_rows, feedback.values()), strict=True))


def _briefing_of(briefing: Briefing, row: int) -> Briefing:
    def own(part: Episodes) -> Episodes:
        first, end = np.searchsorted(part.run, [row, row + 1])
        return replace(part.at(np.arange(first, end)), run=np.zeros(end - first, int), runs=1)

    return replace(briefing, runs=1, logs=briefing.logs and briefing.logs.map(own))


def copier(briefing: Briefing) -> Callable[[], Briefing]:
    """A function that gives a new copy of a briefing, but for its logs, which are drawn afresh for each batch.

    Nothing that an agent writes to its copy can reach the world, its rivals or its other runs. Pickling copies
    far faster than `copy.deepcopy`. Functions and classes stay as they are, so any model can be copied.
    """
    shared: list[Any] = []
    views: dict[int, int] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            large = isinstance(item, np.ndarray) and item.nbytes > _COPIED_BYTES
            if not (large or callable(item)):
                return None
            if id(item) not in views:
                views[id(item)] = len(shared)
                shared.append(item)
            return views[id(item)]

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            item = shared[place]
            return np.broadcast_to(item, item.shape) if isinstance(item, np.ndarray) else item

    file = io.BytesIO()
    Writer(file, protocol=4).dump(replace(briefing, logs=None))
    written = file.getvalue()
    return lambda: replace(Reader(io.BytesIO(written)).load(), logs=briefing.logs)
