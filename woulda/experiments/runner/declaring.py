"""Writing what an experiment declared as a file would, whether it came from one or from Python."""

import functools
import hashlib
import inspect
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tomli_w

from woulda._base.user_code import is_installed
from woulda.agents.registry import AgentSpec
from woulda.envs import catalogue_index
from woulda.envs.external import ExternalProblem
from woulda.envs.interface import BaseProblem
from woulda.envs.offline_data import DATA_KEYS, LogKeys, is_size
from woulda.envs.problem import Hooks, Problem, file_contents
from woulda.errors import WouldaError
from woulda.experiments.play import Setting
from woulda.experiments.results import paths
from woulda.experiments.results.manifest import Declaration, Declared, Written
from woulda.experiments.runner.experiment import MISSING, NONE, ExperimentPart, axes
from woulda.experiments.runner.grid import Grid, SpreadPart, seeding, shown
from woulda.experiments.runner.logs import is_keys
from woulda.experiments.runner.problems import as_table, has_function
from woulda.scm_core import textbook

_LONGEST_MODEL = 50_000  # characters
_SCRIPT = "my_code"  # the module that the file names in place of a script
_ELSEWHERE = {
    "problem",
    "problems",
    "agents",
    "runs",
    "sweep",
    "description",
    "source",
    "published",
    "parts",
    "tensorboard",
}
_BESIDE = "beside the experiment file"


def declare(grid: Grid) -> Declared:
    """Each part that has any cells."""
    models: dict[str, str] = {}
    parts = [_declaration(part, grid.root, models) for part in grid.parts if part.cells]
    return Declared(parts=parts, models=models)


def _declaration(spread: SpreadPart, folder: Path, models: dict[str, str]) -> Declaration:
    """The model files that it needs are added to `models`."""
    part, first = spread.part, spread.cells[0]
    writer = _Writer(folder, models)
    loaded = {cell.problem: cell.live_setting.problem for cell in reversed(spread.cells)}
    values = {key: value for key, value in part if key not in _ELSEWHERE} | {"metric": first.metric}
    defaults = dict(ExperimentPart(agents=[None])) | {"steps": None, "seed": None}
    keys = {
        key: writer.written(writer.key(key, value, first.live_setting))
        for key, value in values.items()
        if type(value) is not type(defaults[key]) or value != defaults[key]
    }
    lists = axes({key: value for key, value in part.tune.items() if key != "budget"}, "tune")
    return Declaration(
        cells=[cell.titles for cell in spread.cells],
        keys=keys,
        problems={
            label: writer.written(writer.target(*spread.forms[label], label, one)) for label, one in loaded.items()
        },
        agents={label: writer.written(writer.agent(agent, label)) for label, agent in spread.agents.items()},
        sweep={
            paths.scrubbed(key, folder): {
                repr(shown(value, folder)): writer.written(writer.value(value, f"a value of {key}")) for value in values
            }
            for key, values in axes(part.sweep, "sweep").items()
        },
        tune={
            paths.scrubbed(key, folder): writer.written([writer.value(one, f"a value of {key}") for one in values])
            for key, values in lists.items()
        },
    )


class _Writer:
    """Turns forms into what TOML can hold, and notes all that is lost by it until the next call of `written`."""

    def __init__(self, folder: Path, models: dict[str, str]) -> None:
        self._folder = folder
        self._models = models
        self._missing: list[str] = []
        self._used: list[str] = []

    def written(self, form: Any) -> Written:
        """A finished form, with what it needs."""
        missing = [paths.scrubbed(sentence, self._folder) for sentence in self._missing]
        written = Written(form=json.dumps(form, ensure_ascii=False), missing=missing, models=self._used)
        self._missing, self._used = [], []
        return written

    def key(self, key: str, value: Any, setting: Setting) -> Any:
        """The value of one of a part's keys. The `setting` has the problems that it loaded."""
        if key == "model" and setting.model and value is not True:
            return self._problem(value, setting.model)
        if key == "curriculum":
            tasks = zip(value, setting.curriculum, strict=True)
            return [
                {"problem": self._problem(entry["problem"], task.problem), "steps": int(entry["steps"])}
                for entry, task in tasks
            ]
        if key == "logs":
            return self._logs(value, [domain.problem for domain in setting.logs.sources])
        if key == "metrics":
            return {name: self._function(function, f"the metric {name!r}") for name, function in value.items()}
        if key == "tune":
            return {name: budget for name, budget in value.items() if name == "budget"}
        return self.value(value, key)

    def target(self, form: Any, name: str, label: str, problem: BaseProblem) -> Any:
        """A problem that is raced on, with its label and its noise pinned, since both depend on how it is written."""
        written = self._problem(form, problem)
        table = written if isinstance(written, dict) else {"name": written}
        if len(table) > 1 or label != name or "name" not in table:
            table["label"] = label
        original, now = seeding(form, name), seeding(table, name)
        if json.dumps(original, sort_keys=True) != json.dumps(now, sort_keys=True):
            pinned = paths.in_texts(original, lambda text: paths.short(text, self._folder))
            if pinned != original:
                self._missing.append(f"The noise of {label!r} came from a full path. The file draws other noise.")
            table["seeded_as"] = self.value(pinned, "a parameter")
        return table if list(table) != ["name"] else table["name"]

    def agent(self, agent: AgentSpec, label: str) -> Any:
        """An agent with its options."""
        name = agent.name if agent.is_built_in else self._reference(agent.entry.factory, agent.name)
        options = {
            key: self.value(value, f"the option {key} of {label!r}", is_checked=agent.is_built_in)
            for key, value in agent.options.items()
        }
        return {"name": name, **options, "label": label} if options or label != name.rpartition(":")[2] else name

    def value(self, value: Any, what: str, is_checked: bool = True) -> Any:
        """Any value. woulda's own code `is_checked`, and takes a list for a tuple or an array. A user's may not."""
        if value is None:
            return NONE
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in (bool, int, float):
            return value
        if isinstance(value, str | os.PathLike):
            return self._text(os.fspath(value))
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: self.value(item, what, is_checked) for key, item in value.items()}
        if isinstance(value, list | tuple | range | np.ndarray):
            if not is_checked and not isinstance(value, list):
                self._missing.append(f"The file has a list for {what}, which was of the type {type(value).__name__}.")
            items = value.tolist() if isinstance(value, np.ndarray) else list(value)
            return [self.value(item, what, is_checked) for item in items] if isinstance(items, list) else items
        return self._python_only(what, f"a Python {type(value).__name__}")

    def _python_only(self, what: str, kind: str) -> str:
        self._missing.append(f"The file lacks {what}, which was {kind}. Give it and the other keys to woulda.run.")
        return MISSING + kind

    def _text(self, text: str, is_file: bool = False) -> str:
        """It may be a path, which built-in agents also try with .zip."""
        places = [start / f"{text}{end}" for start in (self._folder, Path()) for end in ("", ".zip")]
        file = next(filter(os.path.isfile, places), None)
        if ".." in Path(text).parts:
            text = os.path.abspath(file or text)  # noqa: PTH100
        name = paths.short(text, self._folder)
        if is_file or file:
            self._missing.append(f"The file {name} is not included. Put it {_BESIDE}.")
        elif name != text:
            self._missing.append(f"{name} stands for a full path. Nothing that was there is included.")
        return name

    def _function(self, form: Any, what: str) -> str:
        if isinstance(form, str):
            return self._reference(None, form)
        if inspect.isfunction(form) and form.__name__.isidentifier() and not form.__closure__:
            return self._reference(form, form.__name__)
        return self._python_only(what, "a lambda, a closure or an object")

    def _reference(self, code: Any, given: str) -> str:
        """The `module:name` of a user's class or function, which was `given` so or else by its name."""
        module, _, name = given.rpartition(":")
        module = module.removesuffix(".py") or code.__module__
        if ":" not in given and (module == "__main__" or code.__qualname__ != name):
            place = "in a script or a notebook" if module == "__main__" else f"inside a function or a class of {module}"
            self._missing.append(f"{name} was defined {place}. Copy it into {_SCRIPT}.py, {_BESIDE}.")
            return f"{_SCRIPT}:{name}"
        if is_installed(module):
            self._missing.append(f"{name} comes from the package {module.partition('.')[0]}. Install it.")
        else:
            self._missing.append(f"The code of {name} is not included. Put the module {module} {_BESIDE}.")
        return f"{module}:{name}"

    def _problem(self, form: Any, loaded: BaseProblem) -> Any:
        table = {key: value for key, value in as_table(form, {}).items() if key not in ("label", "seeded_as")}
        if has_function(table):
            code = table.pop("instances")
            if isinstance(code, functools.partial) and not code.args:
                table = code.keywords | table
                code = code.func
            function = self._function(code, "the function that draws instances")
            rest = {key: self.value(item, f"the parameter {key} of {function}", False) for key, item in table.items()}
            return {"instances": function, **rest}
        source = table.pop("gym" if "gym" in table else "name", None)
        is_model = isinstance(loaded, Problem)
        rest = {
            key: self.value(item, f"the parameter {key} of {loaded.name!r}", is_model) for key, item in table.items()
        }
        if source is None:
            return rest
        if isinstance(loaded, ExternalProblem) and isinstance(source, str):
            if not _is_always_registered(source):
                self._missing.append(
                    f"The environment {source} is not included. Install the module that registers it, or put that "
                    f'{_BESIDE}, and write its id as "module:{source.rpartition(":")[2]}".'
                )
            return {"gym": source, **rest}
        if not isinstance(loaded, Problem):
            key = "gym" if isinstance(loaded, ExternalProblem) else "name"
            return {key: self._python_only(f"the problem {loaded.name!r}", "made by Python code"), **rest}
        if isinstance(source, str) and source in catalogue_index.files() | textbook.files():
            return {"name": source, **rest} if rest else source
        if isinstance(source, Problem) and (parameters := _catalogue_parameters(source)) is not None:
            return self._problem({"name": source.name, **parameters, **table}, loaded)
        name = self._model_file(source if isinstance(source, Problem) else loaded)
        return {"name": name, **rest} if rest else name

    def _model_file(self, problem: Problem) -> str:
        """The name of a file with the model. It has a hash, since two models may share a name."""
        if problem.foreign_parts or problem.hooks != Hooks() or type(problem) is not Problem:
            return self._python_only(f"the problem {problem.name!r}", "a model with Python equations or hooks")
        try:
            text = paths.without_home(tomli_w.dumps(file_contents(problem)), self._folder)
        except WouldaError:
            return self._python_only(f"the problem {problem.name!r}", "a model that no file can hold")
        stem = re.sub(r"[^\w-]+", "-", paths.scrubbed(problem.name))[:40]
        name = f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:6]}.toml"
        if len(text) > _LONGEST_MODEL:
            self._missing.append(f"The model {problem.name!r} is too large to include. Save it as {name}, {_BESIDE}.")
        else:
            self._models[name] = text
            self._used.append(name)
        return name

    def _logs(self, logs: Any, problems: list[BaseProblem]) -> Any:
        """The keys of one domain, and the `problems` that its sources loaded."""
        if not is_keys(logs):
            return self._rows(logs)
        keys = {key: getattr(logs, key) for key in sorted(logs.model_fields_set)} if isinstance(logs, LogKeys) else logs
        written = {}
        for key, value in keys.items():
            if value is None:
                continue
            if key == "sources":
                written[key] = [self._logs(source, [one]) for source, one in zip(value, problems, strict=True)]
            elif key == "problem":
                written[key] = self._problem(value, problems[0])
            else:
                written[key] = self._rows(value) if key in DATA_KEYS else self.value(value, f"logs.{key}")
        return written

    def _rows(self, rows: Any) -> Any:
        if is_size(rows):
            return int(rows)
        if isinstance(rows, str | os.PathLike):
            return self._text(os.fspath(rows), is_file=True)
        self._missing.append(
            f"The logs were a {type(rows).__name__} in Python, whose rows are not included. Save them {_BESIDE}, "
            "and put that file's name in place of MISSING.csv."
        )
        return "MISSING.csv"


def _catalogue_parameters(problem: Problem) -> Mapping[str, object] | None:
    """The parameters with which the catalogue loads just this problem, if it does."""
    if problem.name not in catalogue_index.files():
        return None
    parameters = problem.built_with
    try:
        if not parameters:
            usual, now = (_settings(one) for one in (Problem.load(problem.name), problem))
            parameters = {key: value for key, value in now.items() if repr(value) != repr(usual.get(key))}
        return parameters if Problem.load(problem.name, **parameters).fingerprint == problem.fingerprint else None
    except WouldaError:
        return None


def _settings(problem: Problem) -> dict[str, object]:
    return {**problem.roles.model_dump(exclude_defaults=True), **problem.scm.constants}


def _is_always_registered(name: str) -> bool:
    """Whether Gymnasium or woulda registers an id. Others are known only once some module has been imported."""
    return name.startswith("woulda/") or f'"{name}"' in inspect.getsource(gymnasium.envs)
