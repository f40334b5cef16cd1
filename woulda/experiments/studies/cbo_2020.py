"""Causal Bayesian optimisation: what the graph saves in the cost of experiments (Aglietti et al., 2020)

Each of 40 trials holds one intervention, and costs 1 for each variable that it sets. The paper's
trials are all but free of noise; these are means of 100 draws. `cost_to_reach` is the median cost after which a run's
recommendation stays within 0.05 of the optimum, and infinite if most runs end further off.
"""

from typing import Any

import numpy as np
import polars as pl

from woulda._base import style
from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.envs.problem import Problem
from woulda.experiments.play import Setting
from woulda.experiments.play.match import Match
from woulda.experiments.studies import Findings

MINIMA = {"cbo-toy": -2.1718, "cbo-synthetic": -3.483, "cbo-healthcare": 5.1553}  # by algebra and quadrature
AGENTS: list[Any] = [
    "cbo",
    {"name": "cbo", "prior": False, "label": "cbo without its prior"},
    {"name": "cbo", "sets": "all-at-once", "label": "bo with the causal prior"},  # the baseline, given the same logs
    "bo",
]
TRIALS = 40
SHORTEST_TRIAL = 40  # steps
CLOSE = 0.05


def study(runs: int = 20, steps: int = 4000, seed: int = 0) -> Findings:
    """The outcome of each agent's final recommendation, and what it cost to get near the optimum."""
    trials = min(TRIALS, max(1, steps // SHORTEST_TRIAL))
    figure, panels = style.panels(len(MINIMA))
    rows = []
    for axes, (name, minimum) in zip(panels, MINIMA.items(), strict=True):
        problem = Problem.load(name)
        for agent in (AgentSpec.parse(form).with_options(trials=trials) for form in AGENTS):
            setting = Setting(problem, agent, steps // trials * trials, seed, LogSizes(observational=100))
            costs, regrets = _by_trial(setting, runs, trials)
            found = regrets[-1] - problem.optimum.interventional
            rows.append(
                {
                    "problem": name,
                    "agent": agent.label,
                    "minimum": minimum,
                    "found": found.mean(),
                    "stderr": stderr(found),
                    "within_0.05": (regrets[-1] <= CLOSE).mean(),
                    "cost_to_reach": np.median(_cost_to_reach(costs, regrets)),
                }
            )
            low, middle, high = np.quantile(np.maximum(regrets, 1e-3), [0.25, 0.5, 0.75], axis=1)
            style.band(axes, agent.label, costs.mean(axis=1), middle, low, high)
        axes.set(title=name, xlabel="cost", ylabel="simple regret (quartiles)", yscale="log")
    style.legend(figure)
    return {"summary": pl.DataFrame(rows), "regret": figure}


def _by_trial(setting: Setting, runs: int, trials: int) -> tuple[Array, Array]:
    """The cost so far and the simple regret, as `[trial, run]`."""
    match, problem = Match(setting, range(runs)), setting.problem
    agent, judge, costs, regrets = match.player.agent, problem.truth.judge, [], []
    assert judge
    for _ in range(trials):
        for _ in range(setting.steps // trials):
            actions = np.asarray(agent.act(*match.seen()))
            agent.update(match.simulator.step(actions))
        costs.append(problem.arms.cost(actions, problem.costs))
        regrets.append(judge(match.player.recommend, runs, setting.steps)["simple_regret"])
    return np.cumsum(costs, axis=0), np.array(regrets)


def _cost_to_reach(costs: Array, regrets: Array) -> Array:
    stays = np.logical_and.accumulate(regrets[::-1] <= CLOSE)[::-1]
    return np.asarray(np.where(stays, costs, np.inf).min(axis=0))
