"""Causal bandits and causal reinforcement learning on one structural causal model.

Each public name is imported on its first use, so `import woulda` only registers the Gymnasium ids.
"""

import importlib
from typing import TYPE_CHECKING, Any

from woulda.envs.views.registration import register as _register
from woulda.errors import WouldaError

if TYPE_CHECKING:
    from woulda.agents.bounds import bellman_bounds as bellman_bounds
    from woulda.agents.bounds import manski_bounds as manski_bounds
    from woulda.agents.deep.algorithms import sb3_env as sb3_env
    from woulda.agents.protocol import Agent as Agent
    from woulda.envs.briefing import Briefing as Briefing
    from woulda.envs.logs.collect import collect as collect
    from woulda.envs.logs.log import Log as Log
    from woulda.envs.problem import Hooks as Hooks
    from woulda.envs.problem import Problem as Problem
    from woulda.envs.step import Step as Step
    from woulda.experiments.discovery.search import discover as discover
    from woulda.experiments.fitting.api import fit as fit
    from woulda.experiments.offpolicy.api import evaluate as evaluate
    from woulda.experiments.offpolicy.confounded.causation import causation_bounds as causation_bounds
    from woulda.experiments.play.train import train as train
    from woulda.experiments.plots.animation import animate as animate
    from woulda.experiments.plots.charts import chart as chart
    from woulda.experiments.plots.confounding import plot_confounding as plot_confounding
    from woulda.experiments.plots.ladder import plot_ladder as plot_ladder
    from woulda.experiments.replay import replay as replay
    from woulda.experiments.results.results import Results as Results
    from woulda.experiments.results.results import load as load
    from woulda.experiments.runner.api import run as run
    from woulda.experiments.teaching.answers import check_answer as check_answer
    from woulda.experiments.teaching.console import play as play
    from woulda.scm_core.graphs.graph import Graph as Graph
    from woulda.scm_core.model import SCM as SCM
    from woulda.scm_core.queries.answer import Answer as Answer

_HOMES = {
    "Agent": "agents.protocol",
    "Answer": "scm_core.queries.answer",
    "Briefing": "envs.briefing",
    "Graph": "scm_core.graphs.graph",
    "Hooks": "envs.problem",
    "Log": "envs.logs.log",
    "Problem": "envs.problem",
    "Results": "experiments.results.results",
    "SCM": "scm_core.model",
    "Step": "envs.step",
    "animate": "experiments.plots.animation",
    "bellman_bounds": "agents.bounds",
    "causation_bounds": "experiments.offpolicy.confounded.causation",
    "chart": "experiments.plots.charts",
    "check_answer": "experiments.teaching.answers",
    "collect": "envs.logs.collect",
    "discover": "experiments.discovery.search",
    "evaluate": "experiments.offpolicy.api",
    "fit": "experiments.fitting.api",
    "load": "experiments.results.results",
    "manski_bounds": "agents.bounds",
    "play": "experiments.teaching.console",
    "plot_confounding": "experiments.plots.confounding",
    "plot_ladder": "experiments.plots.ladder",
    "replay": "experiments.replay",
    "run": "experiments.runner.api",
    "sb3_env": "agents.deep.algorithms",
    "train": "experiments.play.train",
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
