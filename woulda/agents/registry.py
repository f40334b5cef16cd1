"""Agents by name. A new built-in agent is one file in this package, with a function marked `@agent`."""

import copy
import functools
import hashlib
import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, create_model

import woulda.agents
from woulda._base.files import Schema, validate
from woulda._base.fingerprint import fingerprint, uses_library
from woulda._base.importing import import_named
from woulda.agents.adapters import OneForAllRuns, OnePerRun, copier, takes_mask
from woulda.agents.base import BaseAgent
from woulda.agents.inspection import refuse_misspelt_methods
from woulda.agents.protocol import BatchRng
from woulda.agents.saved import Origin, SavedAgent, as_path
from woulda.agents.state import Unfit
from woulda.envs.briefing import Briefing
from woulda.errors import WouldaError, listing, suggest

Factory = TypeVar("Factory", bound=Callable[..., Any])
Learns = Literal["never", "if asked", "unless granted"]


class Access(Schema):
    """The options of every agent: what it conditions on, what else it is given, and which arms it considers."""

    observe: bool = True
    intent: bool | None = False  # None: where the problem reveals it
    feedback: bool = False
    logs: bool | Literal["pooled"] = False  # those that the study grants; "pooled" takes all for its own
    # None: the study's, or else the problem's own mistaken one, if there is either. True: failing those, the truth.
    model: bool | Literal["learned"] | None = False
    parents: bool = False  # the law of the reward's parents under each arm
    arms: Literal["all", "mis", "pomis", "all-at-once"] = "all"
    load: str | os.PathLike[str] | None = None  # a saved agent, from which each run starts


@dataclass(frozen=True)
class Entry:
    """How to build an agent, what it is given by default, and the most runs worth playing at once."""

    factory: Callable[..., Any]
    access: Mapping[str, Any]
    batch: int
    batched: bool = True
    tabular: bool = True  # whether each run may keep a table of every context and arm
    waits: bool = False  # whether it is right when other choices come between a step and its `update`
    masks: bool = False  # whether it keeps to a `mask`, and to the briefing's `allowed`
    structured: bool = False  # whether it takes dicts and images as they are, and not as vectors
    beside: Mapping[str, Any] | None = None  # an agent that joins its races, unless one of that name is there
    reads_rewards: bool = True  # those of its logs
    improves: bool = True  # whether it needs steps or logs to be any good
    library_files: bool = False  # whether it is saved in a library's own format, which its factory's `load` reads
    uses_torch: bool = False  # whether it is a user's class that may draw from torch's global generator
    learns: Learns = "never"  # when it fits a model of its own. If it ever does, it takes logs only for that.


_BUILT_IN: dict[str, Entry] = {}
_FILE_OPTIONS = {"policy": ("",), "load": ("", ".zip")}  # of built-in agents, with the suffixes that are tried
# These may differ where an agent is loaded.
_FREE_OPTIONS = ("load", "logs", "model", "intent", "device", "learning_rate", "epsilon", "n_envs")
_USERS_ACCESS = {"intent": None, "feedback": True, "logs": True, "model": None}


def agent(
    name: str,
    batch: int = 512,
    tabular: bool = True,
    waits: bool = False,
    masks: bool = False,
    structured: bool = False,
    beside: Mapping[str, Any] | None = None,
    reads_rewards: bool = True,
    improves: bool = True,
    library_files: bool = False,
    learns: Learns = "never",
    **access: Any,
) -> Callable[[Factory], Factory]:
    """Register `factory(briefing, rng, **parameters)`, with the fields of its `Entry` and its defaults for `Access`.

    Its annotations validate the parameters, and its docstring describes it to users. Every module here is imported to
    look up a name, so import heavy libraries inside functions.
    """

    def register(factory: Factory) -> Factory:
        _BUILT_IN[name] = Entry(
            factory,
            access,
            batch,
            tabular=tabular,
            waits=waits,
            masks=masks,
            structured=structured,
            beside=beside,
            reads_rewards=reads_rewards,
            improves=improves,
            library_files=library_files,
            learns=learns,
        )
        return factory

    return register


@functools.cache
def built_in() -> Mapping[str, Entry]:
    """Every built-in agent. Modules that start with `_` are left for others to import."""
    for module in pkgutil.walk_packages(woulda.agents.__path__, "woulda.agents."):
        if "._" not in module.name:
            importlib.import_module(module.name)
    return dict(sorted(_BUILT_IN.items()))


@dataclass(frozen=True, eq=False)
class AgentSpec:
    """An agent with its options, ready to be built for any problem."""

    name: str
    label: str
    entry: Entry
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _ = self.access  # Bad options are refused at once.

    @classmethod
    def parse(cls, form: Any, folder: Path | None = None) -> "AgentSpec":
        """Read a name, `"module:Class"` (looked for in `folder` and the working folder), a class, or a table of one
        of those as `name`, an optional `label`, and options.
        """
        if isinstance(form, AgentSpec):
            return form
        options = dict(form) if isinstance(form, Mapping) else {"name": form}
        source = options.pop("name", None)
        label = options.pop("label", None)
        if isinstance(source, str) and ":" not in source:
            if source not in built_in():
                raise WouldaError(f"Unknown agent {source!r}. {suggest(source, built_in())}")
            name = source
            entry = built_in()[source]
        else:
            kind = import_named(source, folder, "agent", "class") if isinstance(source, str) else source
            if not isinstance(kind, type) or not hasattr(kind, "act"):
                raise WouldaError(
                    f"{form!r:.80} is not an agent. Give a name, 'module:Class', a class with an `act` method (not an "
                    "instance), or a table with one of those as `name`."
                )
            refuse_misspelt_methods(kind)
            batched = bool(getattr(kind, "batched", False))
            name = source if isinstance(source, str) else kind.__name__
            masks = all(takes_mask(getattr(kind, method)) for method in ("act", "recommend") if hasattr(kind, method))
            uses_torch = uses_library(kind, "torch")
            together = 1 if uses_torch else 64  # Runs that take turns would share torch's generator.
            entry = Entry(
                kind,
                _USERS_ACCESS,
                batch=512 if batched else together,
                uses_torch=uses_torch,
                batched=batched,
                waits=not hasattr(kind, "drive"),
                masks=masks,
                structured=True,
                reads_rewards=bool(getattr(kind, "reads_rewards", True)),
                improves=hasattr(kind, "update") or hasattr(kind, "drive"),
            )
        return cls(name, str(label or _default_label(name, options)), entry, options)

    def with_options(self, /, **changes: Any) -> "AgentSpec":
        """The same agent and label, with other options."""
        return replace(self, options=self.options | changes)

    @property
    def batch(self) -> int:
        """The most runs worth playing at once."""
        return self.entry.batch

    @functools.cached_property
    def access(self) -> Access:
        """The options that every agent has, but for any whose name the agent takes for its own."""
        given = {key: value for key, value in self.options.items() if key not in self.parameters}
        if str(given.get("model")).lower().startswith("learn") and given["model"] != "learned":
            raise WouldaError(f"Agent {self.label!r} cannot take model = {given['model']!r}. Write 'learned'.")
        access = validate(Access, {**self.entry.access, **given}, f"Agent {self.label!r}")
        if access.model == "learned" and self.entry.learns == "never":
            able = [name for name, entry in built_in().items() if entry.learns != "never"]
            raise WouldaError(f"Agent {self.label!r} cannot take model = 'learned'. Use one of {listing(able)}.")
        return access

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """Its own options."""
        if self.name in _BUILT_IN and self.options.keys() <= Access.model_fields.keys():
            return {}
        schema = _schema(self.entry.factory)
        own = schema.model_fields
        shared = Access.model_fields
        given = {key: value for key, value in self.options.items() if key in own or key not in shared}
        for key in given:
            if key not in own and schema.model_config["extra"] == "forbid":
                raise WouldaError(
                    f"Agent {self.label!r} has no option {key!r}. {suggest(key, [*own, *shared, 'label'])}"
                )
        checked = validate(schema, given, f"Agent {self.label!r}")
        return {key: value for key, value in checked if key in given}

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of woulda's agents, and not a user's class."""
        return self.entry.factory.__module__.startswith("woulda.")

    @property
    def may_round_by_batch(self) -> bool:
        """Whether a batch of another size may round a run differently, as in the networks on a `device` of torch's."""
        return "device" in _schema(self.entry.factory).model_fields if self.is_built_in else self.entry.batched

    def file_hashes(self) -> list[str]:
        """A hash of each file that woulda reads for the agent. A user's class may write to those that it is given."""
        hashes = []
        for option, suffixes in _FILE_OPTIONS.items():
            given = self.options.get(option)
            if (self.is_built_in or (option == "load" and self.access.load)) and isinstance(given, str | os.PathLike):
                for path in (Path(os.fspath(given) + suffix) for suffix in suffixes):
                    with suppress(OSError, ValueError):  # It is no path, or the agent says why it cannot read it.
                        if path.is_file():
                            hashes.append(hashlib.sha256(path.read_bytes()).hexdigest())
        return hashes

    @property
    def fingerprint(self) -> str:
        """A hash of its options, and of a built-in agent's files or the code of a user's class."""
        return fingerprint([self.entry.factory, sorted(self.options.items()), *self.file_hashes()])

    def build(self, briefing: Briefing, rng: BatchRng) -> BaseAgent:
        """The agent, for one batch of runs."""
        if self.access.load is None or self.entry.library_files:
            return self._built(briefing, rng)
        path = as_path(self.access.load)
        try:
            return self._loaded(path, briefing, rng)
        except WouldaError as error:
            fault = f"The file does not fit: {error}." if isinstance(error, Unfit) else error
            raise WouldaError(
                f"It cannot load {path}. {fault} Give a file that the same agent saved, with the same options, on a "
                "problem of the same form."
            ) from error

    @property
    def loads_alone(self) -> bool:
        """Whether it starts from a file that holds one run, so that each run is a batch of its own."""
        return self.access.load is not None and self.entry.batched

    def _built(self, briefing: Briefing, rng: BatchRng) -> BaseAgent:
        origin = self._origin(briefing, rng)
        agent: BaseAgent
        if not self.entry.batched:
            agent = OnePerRun(self.entry.factory, briefing, rng, self.parameters, origin.watch)
        else:
            given = origin.watch(briefing if self.is_built_in else copier(briefing)())
            files = {"load": self.access.load} if self.entry.library_files else {}
            built = self.entry.factory(given, rng, **copy.deepcopy(self.parameters), **files)
            agent = built if isinstance(built, BaseAgent) else OneForAllRuns(briefing, built, rng)
        agent.origin = origin
        return agent

    def _loaded(self, path: Path, briefing: Briefing, rng: BatchRng) -> BaseAgent:
        saved = SavedAgent.read(path, self._origin(briefing, rng))
        agent = self._built(saved.briefing_for(briefing) if self.is_built_in else briefing, rng)
        agent.restore(saved.state, of_the_run=False)
        agent.begin_run()
        if self.is_built_in and briefing.logs:
            remark = "It was loaded from a file, so it reads no logs but those that it was saved with."
            agent.remarks = {**agent.remarks, remark: np.ones(briefing.runs, bool)}
        return agent

    def _origin(self, briefing: Briefing, rng: BatchRng) -> Origin:
        if not self.is_built_in:
            return Origin(self.entry.factory.__name__, briefing, rng.key)
        options = _defaults(self.entry.factory) | self.parameters | dict(self.access)
        fixed = {name: value for name, value in options.items() if name not in _FREE_OPTIONS}
        return Origin(self.name, briefing, rng.key, fixed, functools.partial(_rebuilt, self.name, self.parameters))


def _rebuilt(name: str, parameters: Mapping[str, Any], briefing: Briefing, rng: BatchRng) -> object:
    return built_in()[name].factory(briefing, rng, **copy.deepcopy(parameters))


@functools.cache
def _defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _default_label(name: str, options: Mapping[str, object]) -> str:
    _, _, short = name.rpartition(":")
    shown = {
        key: getattr(value, "__name__", value) if inspect.isroutine(value) else value for key, value in options.items()
    }
    described = ", ".join(key if value is True else f"{key}={value}" for key, value in shown.items())
    return f"{short} ({described})" if options else short


@functools.lru_cache(maxsize=256)
def _schema(factory: Callable[..., Any]) -> type[Schema]:
    """The parameters after `briefing` and `rng`. Only a built-in agent's annotations are enforced."""
    trusted = factory.__module__.startswith("woulda.")
    parameters = list(inspect.signature(factory, eval_str=trusted).parameters.values())
    if len(parameters) < 2 and all(each.kind != each.VAR_POSITIONAL for each in parameters):
        raise WouldaError(f"{factory.__name__} must start with `def __init__(self, briefing, rng)`.")
    fields: dict[str, Any] = {
        each.name: (each.annotation if trusted else Any, ... if each.default is each.empty else each.default)
        for each in parameters[2:]
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    open_ended = any(each.kind == each.VAR_KEYWORD for each in parameters)
    config = ConfigDict(extra="allow" if open_ended else "forbid", arbitrary_types_allowed=True, allow_inf_nan=False)
    schema: type[Schema] = create_model("Parameters", __config__=config, **fields)
    return schema
