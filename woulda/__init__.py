"""Causal bandits and causal reinforcement learning on one structural causal model.

Each public name is imported on its first use, so `import woulda` only registers the Gymnasium ids.
"""

import importlib
from typing import TYPE_CHECKING, Any

from woulda.envs.views.registration import register as _register
from woulda.errors import WouldaError

if TYPE_CHECKING:
    from woulda.agents.protocol import Agent as Agent
    from woulda.envs.briefing import Briefing as Briefing
    from woulda.envs.logs.log import Log as Log
    from woulda.envs.problem import Hooks as Hooks
    from woulda.envs.problem import Problem as Problem
    from woulda.envs.step import Step as Step
    from woulda.experiments.discovery.search import discover as discover
    from woulda.experiments.results.results import Results as Results
    from woulda.experiments.results.results import load as load
    from woulda.experiments.runner.api import run as run
    from woulda.scm_core.graphs.graph import Graph as Graph
    from woulda.scm_core.model import SCM as SCM

_HOMES = {
    "Agent": "agents.protocol",
    "Briefing": "envs.briefing",
    "Graph": "scm_core.graphs.graph",
    "Hooks": "envs.problem",
    "Log": "envs.logs.log",
    "Problem": "envs.problem",
    "Results": "experiments.results.results",
    "SCM": "scm_core.model",
    "Step": "envs.step",
    "discover": "experiments.discovery.search",
    "load": "experiments.results.results",
    "run": "experiments.runner.api",
}
__all__ = ["WouldaError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'woulda' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"woulda.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)


_register()
