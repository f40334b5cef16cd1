"""The parts of a setting that are not woulda's: users' code and objects, and Gymnasium environments."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from woulda._base.fingerprint import scan
from woulda.agents.registry import AgentSpec
from woulda.envs.external import ExternalProblem
from woulda.envs.problem import Problem
from woulda.experiments.play import Setting
from woulda.scm_core.base import TABLES

_DATA = (str, bytes, int, float, np.generic, np.ndarray, range, os.PathLike, type(None))


def of_setting(setting: Setting) -> list[object]:
    """Those of its agent, its problem and its granted model."""
    return [*of_agent(setting.agent), *of_problems(setting)]


def of_agent(agent: AgentSpec) -> list[object]:
    """A user's class, and the options that are more than plain data."""
    return list(_among([agent.entry.factory, agent.options]))


def of_problems(setting: Setting) -> list[object]:
    """Python equations and hooks, or what builds an environment. Each call gives the very same objects."""
    return [part for problem in (setting.problem, setting.model) if problem for part in _of_problem(problem)]


def _of_problem(problem: Problem) -> list[object]:
    if isinstance(problem, ExternalProblem):
        spec = problem.spec
        makers = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
        return [*(part for maker in makers for part in _resolved(maker)), *_among([spec.kwargs])]
    if "foreign" not in problem.derived:
        functions = (item for table in TABLES for item in getattr(problem.scm, table).values() if callable(item))
        problem.derived["foreign"] = list(_among([type(problem), *functions, *vars(problem.hooks).values()]))
    return list(problem.derived["foreign"])


def _resolved(entry_point: Any) -> list[object]:
    """Gymnasium imports `"module:name"` each time that it builds an environment, so a worker needs the module."""
    if not isinstance(entry_point, str):
        return [entry_point]
    module, _, name = entry_point.partition(":")
    return [importlib.import_module(module), sys.intern(name)]


def _among(values: Iterable[Any]) -> Iterator[object]:
    for value in values:
        if type(value) in (list, tuple, dict):
            yield from _among(value.values() if isinstance(value, dict) else value)
        elif not isinstance(value, _DATA) and not _is_wouldas(value):
            yield value


def _is_wouldas(value: object) -> bool:
    """A function of woulda's, or a method of one of its objects, that wraps none of the user's."""
    return (
        callable(value)
        and str(getattr(value, "__module__", "")).startswith("woulda.")
        and not scan(value).defining_modules
    )
