"""Sending a setting to a worker, so that it plays the user's code as this process holds it.

A parcel first names the user's modules, and the worker imports them afresh, with whatever an import sets up. If it
cannot, or if what it finds has another fingerprint, the code is enclosed in the parcel, with its globals' values.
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

from woulda._base.fingerprint import survey
from woulda._base.user_code import loaded_modules, pure_python
from woulda.errors import WouldaError
from woulda.experiments.play import Setting
from woulda.experiments.results.cell import version
from woulda.experiments.runner import foreign

_CACHED_FUNCTION = type(functools.cache(abs))

_sent: "weakref.WeakValueDictionary[str, Setting]" = weakref.WeakValueDictionary()  # for workers that are threads
_imported_fingerprints: set[str] = set()  # Each is checked once, since playing may change the code's globals.
_unpacking = threading.Lock()


class Parcel(NamedTuple):
    """A pickled setting. The other fields are empty unless it has foreign parts."""

    version: str
    content: bytes
    experiment: str = ""
    original: str = ""  # its key in `_sent`
    expected: str = ""  # the fingerprint of the foreign parts, if the worker is to import them


class OtherCode(NamedTuple):
    """A worker's answer when its import does not give the `expected` code."""

    expected: str
    reason: str


class _Code:
    """Where a setting's foreign parts come from."""

    def __init__(self, parts: list[object]) -> None:
        found, loaded = survey(parts, transient=True), loaded_modules()  # in this order, since a survey may import some
        self.parts, self.fingerprint = parts, found.fingerprint
        self.imports = loaded.keys() & {*found.homes, *found.modules}
        self.enclosable = pure_python(loaded)
        self.whole = [module for name, module in found.modules.items() if name in self.enclosable]


class Packer:
    """Packs the settings of one experiment."""

    def __init__(self, experiment: str) -> None:
        self._experiment = experiment
        self._codes: dict[tuple[int, ...], _Code] = {}  # by the ids of its parts
        self._enclosed: dict[str, str] = {}  # the fingerprints that a worker could not import, and why

    def enclose(self, answer: OtherCode) -> None:
        """From here on, put this code itself into its parcels."""
        self._enclosed.setdefault(answer.expected, answer.reason)

    def pack(self, setting: Setting) -> Parcel:
        """A setting's parcel."""
        parts = foreign.of_setting(setting)
        if not parts:
            return Parcel(version("woulda"), _pickled(setting, {}, []))
        key = tuple(map(id, parts))
        if key not in self._codes:
            self._codes[key] = _Code(parts)
        code = self._codes[key]
        original = f"{self._experiment} {id(setting)}"
        _sent[original] = setting
        if code.fingerprint in self._enclosed:
            return Parcel(version("woulda"), self._with_code(setting, code), self._experiment, original)
        expected = code.fingerprint if code.imports else ""
        return Parcel(version("woulda"), _pickled(setting, {}, []), self._experiment, original, expected)

    def _with_code(self, setting: Setting, code: _Code) -> bytes:
        reason = self._enclosed[code.fingerprint]
        if compiled := code.imports - code.enclosable.keys():
            raise WouldaError(
                f"{reason} The package of {min(compiled)!r} has compiled parts, so it cannot be sent. Run it with one "
                "job, or start Python and the workers again."
            )
        try:
            return _pickled(setting, code.enclosable, code.whole)
        except WouldaError as error:
            raise WouldaError(f"{reason} {error}") from error


def _pickled(setting: Setting, enclosed: dict[str, ModuleType], whole: list[ModuleType]) -> bytes:
    """The code of the `enclosed` modules goes by value, and the `whole` ones go even if nothing refers to them."""
    file = io.BytesIO()
    try:
        with _by_value(enclosed):
            _Pickler(file, enclosed, whole).dump((whole, setting))
    except Exception as error:
        raise WouldaError(f"It cannot be sent to a worker ({error}). Run it with one job.") from error
    return file.getvalue()


@contextmanager
def _by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    added = [module for name, module in modules.items() if name == module.__name__ and name not in registered]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle cannot do modules that import each other, and would part a module's functions from its globals."""

    def __init__(self, file: io.BytesIO, enclosed: dict[str, ModuleType], whole: list[ModuleType]) -> None:
        super().__init__(file)
        self._enclosed = enclosed
        for module in whole:
            self.globals_ref[id(vars(module))] = _GlobalsOf(module)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and self._enclosed.get(value.__name__) is value:
            left_out = ("__builtins__", "__loader__", "__spec__")
            attributes = {name: item for name, item in vars(value).items() if name not in left_out}
            return ModuleType, (value.__name__,), attributes, None, None, _install
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ in self._enclosed:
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


def unpack(parcel: Parcel) -> Setting | OtherCode:
    """In a worker: the setting to play."""
    if version("woulda") != parcel.version:
        raise WouldaError(f"A worker has woulda {version('woulda')}. Install {parcel.version} on every worker.")
    with _unpacking:
        if parcel.experiment and parcel.original not in _sent:
            _begin(parcel.experiment)
        return _unpacked(parcel, threading.get_ident())


@functools.lru_cache(maxsize=1)
def _begin(experiment: str) -> None:
    """Forget the user's code as earlier experiments had it, with all that it has cached."""
    _unpacked.cache_clear()
    _imported_fingerprints.clear()
    for name in pure_python(loaded_modules()):
        del sys.modules[name]
    importlib.invalidate_caches()
    warnings.filterwarnings("ignore", ".*Overriding environment")  # Gymnasium's, as a module registers it again
    gc.collect()  # cloudpickle would pour a class into its older self, if that were still alive.


@functools.lru_cache(maxsize=8)
def _unpacked(parcel: Parcel, thread: int) -> Setting | OtherCode:
    """Each thread keeps its latest settings, and so whatever their problems have worked out."""
    if parcel.original in _sent:
        return _copy(_sent[parcel.original])
    try:
        setting: Setting = pickle.loads(parcel.content)[1]
        if parcel.expected and parcel.expected not in _imported_fingerprints:
            if survey(foreign.of_setting(setting), transient=True).fingerprint != parcel.expected:
                return OtherCode(parcel.expected, "A worker's import of it gives other code or values.")
            _imported_fingerprints.add(parcel.expected)
    except (Exception, SystemExit) as error:
        if not parcel.expected:
            raise
        return OtherCode(parcel.expected, f"A worker cannot import it ({error}).")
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
