"""Sending a setting to a worker, so that it plays the user's code as this process holds it.

The user's modules are first pickled by reference, and the worker imports them afresh, with whatever an import sets up.
If it cannot, or if what it finds has another fingerprint, they are pickled by value, with their globals.
"""

import functools
import gc
import importlib
import io
import pickle
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from woulda._base.fingerprint import scan
from woulda._base.user_code import loaded_modules, pure_python
from woulda.errors import WouldaError
from woulda.experiments.play import Setting
from woulda.experiments.results.cell import version
from woulda.experiments.runner import foreign

_CACHED_FUNCTION = type(functools.cache(abs))

_originals: "weakref.WeakValueDictionary[str, Setting]" = weakref.WeakValueDictionary()  # for workers that are threads
_matched_fingerprints: set[str] = set()  # Each is checked once, since playing may change the code's globals.
_deserializing = threading.Lock()


class Payload(NamedTuple):
    """A pickled setting, and woulda's `version`. The other fields are empty unless the setting has foreign parts."""

    version: str
    content: bytes
    experiment: str = ""
    original: str = ""  # its key in `_originals`
    fingerprint: str = ""  # of the foreign parts, if the worker is to import them


class CodeMismatch(NamedTuple):
    """A worker's answer when its import does not give the code with this `fingerprint`."""

    fingerprint: str
    reason: str


class _ForeignCode:
    """Where a setting's foreign parts come from."""

    def __init__(self, parts: list[object]) -> None:
        self.parts = parts  # held, so that their ids stay their own
        found = scan(parts, transient=True)
        loaded = loaded_modules()  # after the scan, which may import some
        self.fingerprint = found.fingerprint
        self.imports = loaded.keys() & {*found.defining_modules, *found.held_modules}
        self.picklable = pure_python(loaded)
        self.held_modules = [module for name, module in found.held_modules.items() if name in self.picklable]


class Serializer:
    """Pickles the settings of one experiment."""

    def __init__(self, experiment: str) -> None:
        self._experiment = experiment
        self._codes: dict[tuple[int, ...], _ForeignCode] = {}  # by the ids of its parts
        self._mismatches: dict[str, str] = {}  # the fingerprints that a worker could not import, and why

    def send_by_value(self, mismatch: CodeMismatch) -> None:
        """From here on, put this code itself into the payloads."""
        self._mismatches.setdefault(mismatch.fingerprint, mismatch.reason)

    def serialize(self, setting: Setting) -> Payload:
        """A setting's payload."""
        parts = foreign.of_setting(setting)
        if not parts:
            return Payload(version("woulda"), _pickled(setting, {}, []))
        key = tuple(map(id, parts))
        if key not in self._codes:
            self._codes[key] = _ForeignCode(parts)
        code = self._codes[key]
        original = f"{self._experiment} {id(setting)}"
        _originals[original] = setting
        if code.fingerprint in self._mismatches:
            return Payload(version("woulda"), self._pickled_by_value(setting, code), self._experiment, original)
        fingerprint = code.fingerprint if code.imports else ""
        return Payload(version("woulda"), _pickled(setting, {}, []), self._experiment, original, fingerprint)

    def _pickled_by_value(self, setting: Setting, code: _ForeignCode) -> bytes:
        reason = self._mismatches[code.fingerprint]
        compiled = code.imports - code.picklable.keys()
        if compiled:
            raise WouldaError(
                f"{reason} The package of {min(compiled)!r} has compiled parts, so it cannot be sent. Run it with one "
                "job, or start Python and the workers again."
            )
        try:
            return _pickled(setting, code.picklable, code.held_modules)
        except WouldaError as error:
            raise WouldaError(f"{reason} {error}") from error


def _pickled(setting: Setting, by_value: dict[str, ModuleType], whole: list[ModuleType]) -> bytes:
    """The code of some modules goes `by_value`, and the `whole` ones go even if nothing refers to them."""
    file = io.BytesIO()
    try:
        with _registered_by_value(by_value):
            _ModulePickler(file, by_value, whole).dump((whole, setting))
    except Exception as error:
        raise WouldaError(f"It cannot be sent to a worker ({error}). Run it with one job.") from error
    return file.getvalue()


@contextmanager
def _registered_by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    added = [module for name, module in modules.items() if name == module.__name__ and name not in registered]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


class _ModulePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle cannot do modules that import each other, and would part a module's functions from its globals."""

    def __init__(self, file: io.BytesIO, by_value: dict[str, ModuleType], whole: list[ModuleType]) -> None:
        super().__init__(file)
        self._by_value = by_value
        for module in whole:
            self.globals_ref[id(vars(module))] = _GlobalsOf(module)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and self._by_value.get(value.__name__) is value:
            left_out = ("__builtins__", "__loader__", "__spec__")
            attributes = {name: item for name, item in vars(value).items() if name not in left_out}
            return ModuleType, (value.__name__,), attributes, None, None, _install  # the last sets the state
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ in self._by_value:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:  # It holds a lock before Python 3.12.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


class _GlobalsOf(NamedTuple):
    module: ModuleType

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.module,)


def _install(module: ModuleType, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
    sys.modules[module.__name__] = module


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def deserialize(payload: Payload) -> Setting | CodeMismatch:
    """In a worker: the setting to play."""
    if version("woulda") != payload.version:
        raise WouldaError(f"A worker has woulda {version('woulda')}. Install {payload.version} on every worker.")
    with _deserializing:
        if payload.experiment and payload.original not in _originals:
            _forget_user_code(payload.experiment)
        return _deserialized(payload, threading.get_ident())


@functools.lru_cache(maxsize=1)
def _forget_user_code(experiment: str) -> None:
    """Once for each experiment, unload the user's code as earlier ones had it, with all that it has cached."""
    _deserialized.cache_clear()
    _matched_fingerprints.clear()
    for name in pure_python(loaded_modules()):
        del sys.modules[name]
    importlib.invalidate_caches()
    warnings.filterwarnings("ignore", ".*Overriding environment")  # Gymnasium's, as a module registers it again
    gc.collect()  # cloudpickle would pour a class into its older self, if that were still alive.


@functools.lru_cache(maxsize=8)
def _deserialized(payload: Payload, thread: int) -> Setting | CodeMismatch:
    """Each thread keeps its latest settings, and so whatever their problems have worked out."""
    if payload.original in _originals:
        return _copy(_originals[payload.original])
    try:
        loaded: tuple[list[ModuleType], Setting] = pickle.loads(payload.content)
        _, setting = loaded
        if payload.fingerprint and payload.fingerprint not in _matched_fingerprints:
            if scan(foreign.of_setting(setting), transient=True).fingerprint != payload.fingerprint:
                return CodeMismatch(payload.fingerprint, "A worker's import of it gives other code or values.")
            _matched_fingerprints.add(payload.fingerprint)
    except (Exception, SystemExit) as error:
        if not payload.fingerprint:
            raise
        return CodeMismatch(payload.fingerprint, f"A worker cannot import it ({error}).")
    return setting


def _copy(setting: Setting) -> Setting:
    """A copy that shares its code. Unpickling a class where it came from would cut it off from its globals."""
    shared: list[object] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, type | FunctionType | ModuleType):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return shared[index]

    file = io.BytesIO()
    Pickler(file).dump(setting)
    copy: Setting = Unpickler(io.BytesIO(file.getvalue())).load()
    return copy
