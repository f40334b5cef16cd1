"""Reading the forms of a problem: one for all runs, or a fresh instance for each."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from woulda._base.importing import function_name, import_named
from woulda.envs import catalogue_index
from woulda.envs.external import any_problem, is_gymnasium_id
from woulda.envs.interface import BaseProblem
from woulda.envs.problem import Problem, require_model
from woulda.errors import WouldaError
from woulda.experiments.play.instances import Instances

FRESH = "fresh"  # the `seed` of a problem that is drawn anew for each run
_SEEDS = 2**31
_CHECKED_INSTANCES = 3
_ENVIRONMENTS = 'A function that makes a Gymnasium environment goes in as {"gym": function}.'

_log = logging.getLogger("woulda")


def load_problem(
    form: Any, changes: Mapping[str, Any], folder: Path | None
) -> tuple[BaseProblem, dict[str, Any] | None]:
    """A problem in any of its forms, and the table that would load it again (None for an object)."""
    table = as_table(form, changes)
    table.pop("label", None)
    if is_drawn(table):
        raise WouldaError(
            "Only an experiment's own problem can have a fresh instance in each run. Give one problem here, with a "
            "number for any seed."
        )
    if "gym" in table:
        return any_problem(table, folder), table
    name = table.pop("name", None)
    if isinstance(name, BaseProblem):
        return require_model(name, "whose parameters could be set").with_parameters(**table) if table else name, None
    if is_gymnasium_id(name, folder) or isinstance(name, gymnasium.Env):
        return load_problem({"gym": name, **table}, {}, folder)
    if not isinstance(name, str | os.PathLike):
        raise WouldaError(
            f'{form!r:.80} is not a problem. Give a path, a catalogue name, or {{ name = "parallel", m = 10 }}.'
        )
    path = (folder or Path()) / name
    source = (
        str(path.resolve()) if name not in catalogue_index.files() and (path.suffix or path.is_file()) else str(name)
    )
    return Problem.load(source, **table), {"name": source, **table}


def is_variant(form: Any) -> bool:
    """Whether it is a table with no name, which stands for the experiment's own problem with other parameters."""
    return isinstance(form, Mapping) and not form.keys() & {"name", "gym", "instances"}


def load_variant(form: Any, own: Any, folder: Path | None) -> tuple[BaseProblem, dict[str, Any] | None]:
    """`load_problem`, where a variant changes the parameters of one's `own` problem."""
    return load_problem(own, form, folder) if is_variant(form) else load_problem(form, {}, folder)


def as_table(form: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new table for any form, with some parameters changed."""
    table = {**form, **changes} if isinstance(form, Mapping) else {"name": form, **changes}
    if callable(table.get("name")):
        table["instances"] = table.pop("name")
    return table


def is_drawn(table: Mapping[str, Any]) -> bool:
    """Whether a table asks for a fresh instance in each run."""
    return has_function(table) or (isinstance(table.get("seed"), str) and table["seed"] == FRESH)


def has_function(table: Mapping[str, Any]) -> bool:
    """Whether its key `instances` names a function, and is no parameter of a problem that it names."""
    return "instances" in table and table.keys().isdisjoint({"name", "gym"})


def load_instances(table: Mapping[str, Any], folder: Path | None) -> Instances:
    """Those of a table that `is_drawn`."""
    parameters = {key: value for key, value in table.items() if key != "label"}
    load = partial(_load_instance, folder=folder and folder.resolve())
    if not has_function(table):
        del parameters["seed"]
        return Instances(_with_fresh_seed, parameters, load)
    function = parameters.pop("instances")
    if isinstance(function, str):
        function = import_named(function, folder, "function of instances", "function")
    if not callable(function):
        raise WouldaError(f"instances is {function!r:.60}. Give a function of a generator, or 'module:function'.")
    _require_takes_generator(function, parameters)
    return Instances(function, parameters, load)


def first_instance(instances: Instances, seed: int) -> BaseProblem:
    """That of run 0. A function that does not repeat is refused, since agents would not meet the same instances."""
    if instances.function is not _with_fresh_seed:
        name = function_name(instances.function)
        drawn = [instances.get(seed, run).fingerprint for run in range(_CHECKED_INSTANCES)]
        if drawn != [instances.draw(seed, run).fingerprint for run in range(_CHECKED_INSTANCES)]:
            raise WouldaError(
                f"{name} gives two different problems for the same generator, so agents could not be paired. Draw "
                "all that is random from its first argument."
            )
        if len(set(drawn)) == 1 and not instances.draws(seed):
            _log.warning(
                f"{name} draws nothing from its generator, so every run meets the same problem. Draw from its first "
                "argument, and pass that on in place of any seed."
            )
    return instances.get(seed, 0)


def _with_fresh_seed(rng: np.random.Generator, /, **table: object) -> dict[str, object]:
    return {**table, "seed": int(rng.integers(_SEEDS))}


def _load_instance(form: object, folder: Path | None) -> BaseProblem:
    if isinstance(form, gymnasium.Env):
        raise WouldaError(f'Return a table such as {{"gym": "FrozenLake-v1", "desc": ...}}. {_ENVIRONMENTS}')
    return load_problem(form, {}, folder)[0]


def _require_takes_generator(function: Callable[..., object], parameters: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(None, **parameters)
    except TypeError as error:
        call = ", ".join(["rng", *(f"{name}=..." for name in parameters)])
        raise WouldaError(
            f"Each run's instance would be {function_name(function)}({call}), which fails: {error}. Let it take a "
            f"NumPy generator first. {_ENVIRONMENTS}"
        ) from None
