"""Counterfactual evaluation and policy search on po-sokoban, with a wrong model (Buesing et al., 2018)

The granted model knows the rules, but most of its levels cannot be solved. `search` races the three searches under both
weightings, beside an oracle that is shown each true level, and PPO on the same input (`cfgps-ppo` runs it for longer).
`evaluation` values one trained policy from random logs. `inventory` repeats the race with a wrong belief about demand.
"""

from typing import Any

import numpy as np
import polars as pl

from woulda._base import style
from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.agents.registry import AgentSpec
from woulda.envs.problem import Problem
from woulda.envs.replay.history import History
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.experiments.api import Results, run
from woulda.experiments.play import Setting
from woulda.experiments.play.match import Match
from woulda.experiments.studies import Findings
from woulda.experiments.studies.cfgps_models import changed
from woulda.experiments.studies.cfgps_ppo import tuned_ppo
from woulda.offline.replay import replay

SEARCHES = ("mb-ps", "gps-like", "cf-gps")
WEIGHTS = ("scenario", "batch")
OBSERVATIONS = (0, 1, 5, 10, 21)


def study(runs: int = 5, steps: int = 200_000, seed: int = 0, jobs: int | None = None) -> Findings:
    """`runs` of each search, each of `steps` real steps. The evaluation logs one episode for every 20 of those."""
    agents = [{"name": name, "weights": each, "label": f"{name}, {each}"} for each in WEIGHTS for name in SEARCHES]
    oracles = [{"name": "cf-gps", "weights": each, "label": f"true-level oracle, {each}"} for each in WEIGHTS]
    races = [
        run("po-sokoban", [*agents, tuned_ppo(steps)], runs, steps, seed, jobs),
        run({"name": "po-sokoban", "reveal": True}, oracles, runs, steps, seed, jobs),
    ]
    errors = _evaluation(Problem.load("po-sokoban"), steps, seed)
    return {
        "search": _table(races, "success_rate"),
        "evaluation": errors,
        "inventory": _table([wrong_demand(runs, max(steps // 40, 100), seed)], "final_return"),
        "learning": _curves(races),
        "error": _errors(errors),
    }


def wrong_demand(runs: int, steps: int, seed: int) -> Results:
    """The searches on five steps of `inventory`, in a model that puts the probability of demand at 0.3, not 0.9."""
    problem = Problem.load("inventory", horizon=5)
    model = changed(problem, {"noise": {"demand": "bernoulli(0.3)"}})
    planning = {"name": "model-planning", "intent": False, "label": "model-planning"}
    return run(problem, [*SEARCHES, planning], runs, steps, seed, model=model, progress=False)


def _table(races: list[Results], metric: str) -> pl.DataFrame:
    summary = pl.concat([race.summary() for race in races])
    modelled = summary.filter(metric="model_steps").select("agent", model_steps=pl.col("mean").cast(int))
    table = summary.filter(metric=metric).select("agent", pl.col("mean").alias(metric), "stderr", real_steps="steps")
    return table.join(modelled, "agent", "left", maintain_order="left")


def _evaluation(problem: Problem, steps: int, seed: int) -> pl.DataFrame:
    """The solve rate of a trained policy, and its estimates. Only a solved level has a positive return."""
    match = Match(Setting(problem, AgentSpec.parse("cf-gps"), steps, seed), range(1))
    match.finish()
    target = match.player.agent.recommend
    episodes = range(max(steps // 20, 10))
    advice = []

    def at_random(obs: Array, intent: Array | None, t: Array) -> Array:
        advice.append(target(obs, None, t))  # Its memory is right for as long as the log takes its advice.
        return np.full((len(t), len(problem.arms)), 1 / len(problem.arms))

    def blind(obs: Array, intent: Array | None, t: Array) -> Any:
        return target(obs, None, t)

    logged = rollout(problem, at_random, episodes, seed, Options("logs"))
    history = History.of(problem, logged)
    ratios = (np.array(advice)[history.t, history.episode] == history.action) / logged.propensity
    solved = {("true", None): rollout(problem, blind, episodes, seed, Options("test")).returns(1) > 0}
    solved["importance sampling", None] = np.multiply.reduceat(ratios, history.starts) * (logged.returns(1) > 0)
    for count in OBSERVATIONS:
        returns = replay(problem.granted_model, history, blind, observations=count, seed=seed).returns[:, 0]
        solved["counterfactual" if count else "model-based", count] = returns > 0  # type: ignore[index]
    rows = [(*key, each.mean(), stderr(each)) for key, each in solved.items()]
    table = pl.DataFrame(rows, ["estimate", "observations", "solve_rate", "stderr"], orient="row")
    return table.with_columns(error=(pl.col("solve_rate") - pl.col("solve_rate").first()).abs())


def _curves(races: list[Results]) -> style.Figure:
    curves = pl.concat([race.curves() for race in races]).filter(metric="episode_return").partition_by("agent")
    figure, panels = style.panels(2, size=(4.2, 3.0))
    for axes, weights in zip(panels, WEIGHTS, strict=True):
        for curve in curves:
            label, _, own = curve["agent"][0].partition(", ")
            if own in (weights, ""):
                mean = curve["mean"]
                error = 2 * curve["stderr"].fill_null(0).fill_nan(0)
                style.band(axes, label, curve["step"], mean, mean - error, mean + error)
        axes.set(title=f"weights by {weights}", xlabel="real steps", ylabel="return of real episodes")
    style.legend(figure)
    return figure


def _errors(table: pl.DataFrame) -> style.Figure:
    figure, (axes,) = style.panels()
    rows = table.drop_nulls("observations")
    weighted = table.filter(estimate="importance sampling")["error"][0]
    error = rows["error"]
    margin = 2 * rows["stderr"]
    style.band(axes, "replay", rows["observations"], error, error - margin, error + margin, marker=True)
    axes.plot(OBSERVATIONS, [weighted] * len(OBSERVATIONS), **style.pen("importance sampling"))
    axes.set(xlabel="observations used (0 is model-based)", ylabel="error in the solve rate", ylim=(0, None))
    axes.set_xticks(OBSERVATIONS)
    style.legend(figure)
    return figure
