"""An agent's state as plain data, and back: the one mechanism behind saved agents and checkpoints.

`capture` walks an object's attributes, and `restore` writes them into one that was built in the same way. So code,
kernels and all that the briefing holds are never stored, and arrays are filled where they lie, which keeps every view
of them. An object with `state_dict` and `load_state_dict` is asked for its own data.

Kernels index without checks. So an array of a built-in agent keeps its shape, and one of whole numbers its values,
unless its class says otherwise with `@restorable`.

A node of the data is a number, a text, None, or a list that starts with its kind. Things that can be shared have a
serial number next, by which a later node of the kind "same" refers to them.
"""

import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from woulda._base.archive import PLAIN_DTYPES
from woulda._base.arrays import Array
from woulda._base.generators import global_states, set_global_states
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing, Logs
from woulda.envs.episodes import EpisodeBuffer, Episodes
from woulda.envs.step import MASK, NEXT_MASK, Coded, Step
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import positions

Node: TypeAlias = Any
Class = TypeVar("Class", bound=type)

_RECORDS = (Step, Episodes, EpisodeBuffer, Logs)  # what agents keep of other rooms, and may change
_SEQUENCES = {kind.__name__: kind for kind in (list, deque, set, frozenset)}
_SINGLE = (bool, int, float, str, type(None))
_ABSENT: Any = object()  # where the object that is restored has nothing yet


class Unfit(WouldaError):
    """Data that does not fit the object that it is restored into."""


class Unsavable(WouldaError):
    """State that plain data cannot hold."""


class Rules(NamedTuple):
    """The fields of a class that are not saved and restored in the usual way.

    Attributes:
        skipped: Scratch space, caches, and what tells one run from another. They stay as they were built.
        of_the_run: Randomness, and the episodes under way. A checkpoint holds them, but a saved agent does not.
        lazy: Cached properties that learn, and so are worked out and saved. Others are skipped.
        changing: Those with whole numbers that learning changes.
        growing: Those whose shapes change too.
    """

    skipped: tuple[str, ...] = ()
    of_the_run: tuple[str, ...] = ()
    lazy: tuple[str, ...] = ()
    changing: tuple[str, ...] = ()
    growing: tuple[str, ...] = ()


_RULES: dict[type, Rules] = {BatchRng: Rules(skipped=("key", "runs"), of_the_run=("_address",), changing=("_address",))}


def restorable(**rules: str) -> Callable[[Class], Class]:
    """Give a class `Rules`, each as the names of some fields with spaces between.

    If it has a method `restored(briefing)`, that is called once its fields are in place. It works out what was
    skipped, and must `expect` all that kernels rely on in the fields that are `changing` or `growing`.
    """

    def register(kind: Class) -> Class:
        _RULES[kind] = Rules(**{rule: tuple(names.split()) for rule, names in rules.items()})
        return kind

    return register


@cache
def _rules_of(kind: type) -> Rules:
    rules = Rules(*(sum(each, ()) for each in zip(*(_RULES.get(base, Rules()) for base in kind.__mro__), strict=True)))
    cached = [name for base in kind.__mro__ for name, each in vars(base).items() if isinstance(each, cached_property)]
    return rules._replace(skipped=(*rules.skipped, *(name for name in cached if name not in rules.lazy)))


def expect(condition: object, fault: str = "a number is out of range") -> None:
    """Refuse the data that is being restored, unless this holds."""
    if not condition:
        raise Unfit(fault)


def expect_below(values: Array, stop: int | Array, start: int = 0) -> None:
    """Refuse it unless these are whole numbers from `start` to below `stop`."""
    expect(values.dtype.kind in "biu" and ((values >= start) & (values < stop)).all())


def has_state_dict(thing: object) -> bool:
    """Whether an object, or the objects of a class, can give and take their state as torch's do."""
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def capture(thing: object, place: str, *, of_the_run: bool = True, learned: bool = True) -> Node:
    """The state of a built-in agent, or of its parts. It shares their arrays, so write it before they play on.

    Unless it is to be `learned`, lazy fields are left out.
    """
    node = _Capture(False, of_the_run, learned).node(thing, place)
    if isinstance(node, list) and node[0] == "built":
        raise Unsavable(f"{type(thing).__name__} needs the methods state_dict and load_state_dict.")
    return node


def capture_data(data: object, place: str) -> Node:
    """The same of a user's or a library's data, which must all be of kinds that can be stored."""
    return _Capture(True, True, True).node(data, place)


def restore(thing: Any, node: Node, place: str, briefing: Briefing, *, of_the_run: bool = True) -> Any:
    """Write what `capture` gave into a thing that has just been built. Returns that, or what takes its place."""
    return _Restore(briefing, of_the_run).checked(thing, node, place, _FIXED)


def restore_data(node: Node, place: str, into: object = _ABSENT) -> Any:
    """What `capture_data` was given. Where it fits `into` something, it is written there."""
    return _Restore(None, True).checked(into, node, place, _FREE)


def plain_attributes(thing: object, leaving: type | tuple[type, ...] = ()) -> dict[str, object]:
    """Those attributes of a user's or a library's object that are plain data, or have a `state_dict`."""
    plain = {}
    for name, value in getattr(thing, "__dict__", {}).items():
        with suppress(Unsavable):
            if not isinstance(value, leaving):
                capture_data(value, name)
                plain[name] = value
    return plain


def capture_attributes(thing: object, leaving: type | tuple[type, ...] = ()) -> Node:
    """The state of those."""
    return capture_data(plain_attributes(thing, leaving), "self")


def restore_attributes(thing: object, node: Node) -> None:
    """Put those back."""
    own = getattr(thing, "__dict__", {})
    own.update(restore_data(node, "self", dict(own)))


def capture_generators() -> Node:
    """The states of the generators that `random`, `np.random` and torch draw from."""
    return capture_data(global_states(), "the generators")


def restore_generators(node: Node) -> None:
    """Put those back."""
    set_global_states(restore_data(node, "the generators"))


def without_built(node: Node, built: Node) -> Node:
    """A captured agent, less the numbers in which it equals another that has just been `built`.

    Those come from options, the briefing and the length of the run, and so are left to whatever builds it again.
    """
    if not isinstance(node, list):
        return ["built"] if type(node) is type(built) and node == built else node
    if not isinstance(built, list) or node[0] != built[0]:
        return node
    match node:
        case ["array", serial, array]:
            return ["built", serial] if _equal(array, built[2]) else node
        case ["number", number]:
            return ["built"] if _equal(number, built[1]) else node
        case ["object", serial, name, fields] if name == built[2]:
            learns = _rules_of(_class_named(name))
            compared = fields.keys() & built[3].keys() - {*learns.changing, *learns.growing}
            pruned = {field: without_built(fields[field], built[3][field]) for field in compared}
            return ["object", serial, name, fields | pruned]
        case ["list" | "tuple" | "partial" as kind, serial, items] if len(items) == len(built[2]):
            return [kind, serial, list(map(without_built, items, built[2]))]
    return node


def _equal(one: Array, other: Array) -> bool:
    is_alike = one.dtype == other.dtype and one.shape == other.shape
    return is_alike and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _is_walked(kind: type) -> bool:
    is_own = kind.__module__.startswith("woulda.agents.") and not issubclass(kind, Briefing | dict | Exception)
    return is_own or kind in _RECORDS


def _is_tensor(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Tensor)


def _fields_of(thing: Any, of_the_run: bool) -> dict[str, Any]:
    kind: type = type(thing)
    rules = _rules_of(kind)
    left_out = rules.skipped if of_the_run else (*rules.skipped, *rules.of_the_run)
    fields = thing._asdict() if issubclass(kind, tuple) else vars(thing)
    return {name: value for name, value in fields.items() if name not in left_out}


def _class_named(name: str) -> Any:
    """One of woulda's own classes, from a module that building the agent has loaded."""
    module, _, own = name.partition(":")
    kind = vars(sys.modules[module]).get(own) if module.startswith("woulda.") and module in sys.modules else None
    expect(isinstance(kind, type) and _is_walked(kind), f"it names the class {name:.80}, which the agent does not use")
    return kind


class _Capture:
    def __init__(self, is_foreign: bool, of_the_run: bool, learned: bool) -> None:
        self._is_foreign = is_foreign
        self._of_the_run = of_the_run
        self._learned = learned
        self._met: dict[int, tuple[int, object]] = {}  # The things are held, so that their ids stay their own.

    def node(self, thing: Any, place: str) -> Node:
        kind = type(thing)
        if kind in _SINGLE:
            return thing
        if isinstance(thing, np.generic) and thing.dtype.kind in PLAIN_DTYPES:
            return ["number", np.asarray(thing)]
        if kind is bytes:
            return ["bytes", np.frombuffer(thing, np.uint8)]
        if id(thing) in self._met and not isinstance(thing, tuple):
            return ["same", self._met[id(thing)][0]]
        serial = len(self._met) if not isinstance(thing, tuple) else -1
        if serial >= 0:
            self._met[id(thing)] = serial, thing
        found = self._contents(thing, place)
        if found is not None:
            return [found[0], serial, *found[1:]]
        if self._is_foreign:
            raise Unsavable(
                f"{place} is a {kind.__name__}, which a file of plain data cannot hold. Give numbers, texts, arrays, "
                "tensors, and lists, tuples, deques, sets and dicts of those."
            )
        if serial >= 0:
            del self._met[id(thing)]
        return ["built"]

    def _contents(self, thing: Any, place: str) -> list[Any] | None:
        kind: type = type(thing)
        if kind is np.ndarray and thing.dtype.kind in PLAIN_DTYPES:
            return ["array", thing]
        if kind is np.ndarray and thing.dtype == object:
            return ["objects", thing.shape, self._items(thing.ravel(), place)]
        if kind is tuple or kind in _SEQUENCES.values():
            items = sorted(thing, key=repr) if isinstance(thing, set | frozenset) else thing
            return [kind.__name__, self._items(items, place), *([thing.maxlen] if kind is deque else [])]
        if kind in (dict, OrderedDict, Coded) or (isinstance(thing, dict) and not self._is_foreign):
            return ["dict", [[self.node(key, place), self.node(thing[key], f"{place}[{key!r:.40}]")] for key in thing]]
        if kind is np.random.Generator:
            return ["generator", capture_data(thing.bit_generator.state, place)] if self._of_the_run else None
        if _is_tensor(thing) and not thing.is_sparse:
            raw = thing.detach().cpu().reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
            return ["tensor", raw, str(thing.dtype).removeprefix("torch."), list(thing.shape), not thing.is_cpu]
        if has_state_dict(thing) and not isinstance(thing, type):
            return ["state_dict", capture_data(thing.state_dict(), f"{place}.state_dict()")]
        if kind is partial and not self._is_foreign:  # A problem's features keep their memory in one.
            return ["partial", self._items(thing.args, place)]
        if kind is Step or (_is_walked(kind) and not self._is_foreign):
            for name in _rules_of(kind).lazy if self._learned else ():
                getattr(thing, name)
            fields = _fields_of(thing, self._of_the_run).items()
            nodes = {name: self.node(value, f"{place}.{name}") for name, value in fields}
            return ["object", f"{kind.__module__}:{kind.__name__}", nodes]
        return None

    def _items(self, items: Any, place: str) -> list[Node]:
        return [self.node(item, f"an item of {place}") for item in items]


_FIXED, _CHANGING, _FREE = range(3)  # what may differ in an array: real numbers; whole ones too; and its shape too


class _Restore:
    def __init__(self, briefing: Briefing | None, of_the_run: bool) -> None:
        self._briefing = briefing
        self._of_the_run = of_the_run
        self._restored: dict[int, Any] = {}  # by serial number
        self._filled: dict[int, object] = {}  # by id. Two fields may start as one thing, and then part.
        self._device: Any = None  # of the last tensor that was met

    def checked(self, live: Any, node: Node, place: str, freedom: int) -> Any:
        """`value`, with a node of the wrong form refused like any other that does not fit."""
        try:
            return self.value(live, node, place, freedom)
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, WouldaError):
                raise
            raise Unfit(f"{place} cannot take its data: {error!s:.300}") from error

    def value(self, live: Any, node: Node, place: str, freedom: int) -> Any:
        """What a node stands for, written into `live` where that fits."""
        match node:
            case ["built", *serial]:
                expect(live is not _ABSENT, f"it lacks {place}")
                self._restored.update(dict.fromkeys(serial, live))
                return live
            case ["same", serial]:
                return self._replacing(live, self._restored[serial], place, freedom)
            case ["number", number]:
                return self._replacing(live, number[()], place, freedom)
            case ["bytes", raw]:
                return self._replacing(live, raw.tobytes(), place, freedom)
            case [kind, serial, *contents]:
                built = self._shared(live, kind, serial, contents, place, freedom)
                self._restored[serial] = built
                return built
        expect(type(node) in _SINGLE, f"{place} has no known form")
        return self._replacing(live, node, place, freedom)

    def _replacing(self, live: Any, new: Any, place: str, freedom: int) -> Any:
        """The new value, if it may take the place of the live one in a built-in agent."""
        if self._briefing is None or live is _ABSENT or live is None or new is live:
            return new
        if isinstance(live, np.ndarray):
            expect(isinstance(new, np.ndarray), f"{place} is no array")
            if freedom != _FREE:
                expect(new.shape == live.shape, f"{place} has the shape {new.shape}, and not {live.shape}")
                expect(new.dtype == live.dtype, f"{place} holds {new.dtype}, and not {live.dtype}")
            if freedom == _FIXED and live.dtype.kind in "iu":
                expect(_equal(new, live), f"{place} differs")
        elif np.isscalar(live):
            expect(np.isscalar(new) and isinstance(new, str) == isinstance(live, str), f"{place} is of another kind")
        else:
            is_cleared = new is None and type(live) is tuple
            is_alike = type(new) is type(live) or (isinstance(live, Mapping) and isinstance(new, dict))
            expect(is_alike or is_cleared, f"{place} is of another kind")
        return new

    def _claim(self, live: Any, kind: Any) -> bool:
        """Whether this live thing can be filled in."""
        if not isinstance(live, kind) or id(live) in self._filled:
            return False
        self._filled[id(live)] = live
        return True

    def _shared(self, live: Any, kind: str, serial: int, contents: list[Any], place: str, freedom: int) -> Any:
        match kind, contents:
            case "array", [array]:
                self._replacing(live, array, place, freedom)
                if not self._claim(live, np.ndarray) or (live.shape, live.dtype) != (array.shape, array.dtype):
                    return array.copy("K")
                differs = live != array  # Pages of a large table that were never used stay untouched.
                if live.dtype.kind == "f":
                    differs |= np.signbit(live) != np.signbit(array)
                if not live.flags.writeable:
                    return array.copy("K") if differs.any() else live
                np.copyto(live, array, where=differs)
                return live
            case "object", [name, fields]:
                return self._object(live, _class_named(name), serial, fields, place)
            case "tensor", [raw, dtype, shape, on_device]:
                return self._tensor(live, raw, dtype, shape, on_device, place)
            case "state_dict", [data]:
                expect(has_state_dict(live), f"{place} has no load_state_dict")
                live.load_state_dict(restore_data(data, place))
                if self._briefing is not None:
                    expect_fitting_moments(live)
                return live
            case "partial", [items]:
                for own, item in zip(live.args, items, strict=True):
                    self.value(own, item, place, _CHANGING)
                return live
            case "generator", [data]:
                generator = live if self._claim(live, np.random.Generator) else np.random.default_rng(0)
                if self._of_the_run:
                    generator.bit_generator.state = restore_data(data, place)
                return generator
        new = self._container(live, kind, contents, place, freedom)
        self._replacing(live, new, place, freedom)
        if not (isinstance(new, list | deque | set | dict) and self._claim(live, type(new))):
            return new
        live.clear()
        (live.extend if isinstance(live, list | deque) else live.update)(new)
        return live

    def _container(self, live: Any, kind: str, contents: list[Any], place: str, freedom: int) -> Any:
        if kind == "dict":
            own = live if isinstance(live, dict) else {}
            items = {}
            for key_node, item in contents[0]:
                key = self.value(_ABSENT, key_node, place, _FREE)
                items[key] = self.value(own.get(key, _ABSENT), item, f"{place}[{key!r:.40}]", freedom)
            return items
        if kind == "objects":
            shape, nodes = contents
            points = (self.value(_ABSENT, node, place, _FREE) for node in nodes)
            return np.fromiter(points, object, len(nodes)).reshape(shape)
        nodes, *most = contents
        lives = itertools.chain(live if isinstance(live, list | tuple) else (), itertools.repeat(_ABSENT))
        values = [
            self.value(own, node, f"an item of {place}", freedom) for own, node in zip(lives, nodes, strict=False)
        ]
        return tuple(values) if kind == "tuple" else _SEQUENCES[kind](values, *most)

    def _object(self, live: Any, kind: Any, serial: int, nodes: dict[str, Node], place: str) -> Any:
        rules = _rules_of(kind)
        is_tuple = issubclass(kind, tuple)
        exists = type(live) is kind and (is_tuple or self._claim(live, kind))
        if self._briefing is None:
            expect(kind is Step, f"{place} is no plain data")
        else:
            expect(type(live) is kind or live is None or live is _ABSENT, f"{place} is of another kind")
        thing = (
            live if exists else tuple.__new__(kind, [None] * len(kind._fields)) if is_tuple else object.__new__(kind)
        )
        self._restored[serial] = thing
        own = _fields_of(thing, self._of_the_run) if exists else {}
        if exists:
            for name in nodes.keys() ^ own.keys():
                expect(name in rules.lazy, f"{place}.{name:.40} is missing from the file or from the agent")
        fields = {}
        for name, node in nodes.items():
            is_free = name in rules.growing or kind in _RECORDS
            freedom = _FREE if is_free else _CHANGING if name in rules.changing else _FIXED
            fields[name] = self.value(own.get(name, _ABSENT), node, f"{place}.{name}", freedom)
            if is_tuple and exists and np.isscalar(own[name]):  # Kernels take these for sizes.
                expect(_equal(np.asarray(fields[name]), np.asarray(own[name])), f"{place}.{name} differs")
        if is_tuple:
            thing = thing._replace(**fields)
        else:
            vars(thing).update(fields)
        if self._briefing is not None:
            try:
                _check(thing, self._briefing)
            except Unfit as error:
                raise Unfit(f"in {place}, {error}") from None
        return thing

    def _tensor(self, live: Any, raw: Array, dtype: str, shape: list[int], on_device: bool, place: str) -> Any:
        import torch

        kind = vars(torch)[dtype]
        expect(isinstance(kind, torch.dtype), f"{place} has no known form")
        new = torch.from_numpy(raw.copy()).view(kind).reshape(shape) if len(raw) else torch.empty(0, dtype=kind)
        new = new.reshape(shape)
        self._replacing(live, new, place, _FREE)
        if _is_tensor(live):
            self._device = live.device
            fits = (live.shape, live.dtype) == (new.shape, new.dtype)
            expect(fits or self._briefing is None, f"{place} has the shape {(*shape,)}, and not {(*live.shape,)}")
            if fits and self._claim(live, torch.Tensor):
                live.detach().copy_(new)
                return live
        return new.to(self._device) if on_device and self._device else new


def expect_fitting_moments(optimiser: Any) -> None:
    """torch does not check the state that an optimiser loads, and its fused kernels trust it."""
    for weights, moments in getattr(optimiser, "state", {}).items():
        for name, moment in moments.items():
            fits = not _is_tensor(moment) or moment.shape == (() if name == "step" else weights.shape)
            expect(fits, "the optimiser's state is for other weights")


def _check(thing: Any, briefing: Briefing) -> None:
    if isinstance(thing, Step):
        _check_steps(thing, briefing)
    elif isinstance(thing, Episodes):
        rows = len(thing.steps.t)
        columns = [thing.weight, thing.natural, thing.domain, thing.run]
        expect(thing.lengths.sum() == rows and {each.shape for each in columns} == {(rows,)}, "some rows are missing")
        expect_below(thing.lengths, rows + 1)
        expect_below(thing.run, briefing.runs)
        expect(thing.runs in (1, briefing.runs))
    elif hasattr(thing, "restored"):
        thing.restored(briefing)


def _check_steps(steps: Step, briefing: Briefing) -> None:
    """Refuse steps that the problem could not have given."""
    rows, seen, arms = len(steps.t), briefing.observations, briefing.arms
    columns = [each for each in (*steps, *steps.feedback.values()) if not isinstance(each, Mapping | None)]
    expect(all(len(each) == rows for each in columns), "some rows are missing")
    expect_below(steps.t, briefing.horizon or 2**31)
    for obs in (steps.obs, steps.next_obs):
        if seen.count:
            expect(obs.ndim == 1)
            expect_below(obs, seen.count)
        elif seen.structure is None:
            expect(obs.shape == (rows, seen.width))
    for action in (steps.action, steps.intent, steps.next_intent):
        if action is not None and rows:
            try:
                arms.check(action, rows)
            except WouldaError:
                raise Unfit("an action is out of range") from None
    for name, values in briefing.finite_feedback.items():
        expect(name not in steps.feedback or (positions(values, steps.feedback[name]) >= 0).all())
    for name in {MASK, NEXT_MASK} & steps.feedback.keys() if briefing.masked else ():
        expect(steps.feedback[name].shape == (rows, len(arms)))
