"""cf-gps on a model that it learns, against a tuned PPO that gets ten times the real steps

The defaults of cf-gps and the options of PPO were chosen on other seeds, and on `random-control` 0 to 2. The lead is
that of cf-gps over PPO.
"""

import numpy as np
import polars as pl

from woulda.envs.problem import Problem
from woulda.experiments.studies import Findings
from woulda.experiments.studies._searches import Trained, tuned_ppo_for

_FIRST_HELD_OUT = 100


def study(runs: int = 8, steps: int = 2000, seed: int = 0) -> Findings:
    """cf-gps gets `steps`, and on the cart-pole also 2.5 times as many. Each run has a random problem of its own."""
    cartpole = Problem.load("windy-cartpole")
    held_out = [Problem.load("random-control", seed=_FIRST_HELD_OUT + run) for run in range(runs)]
    rows = []
    for problem, length in ((cartpole, steps), (cartpole, steps * 5 // 2), (Problem.load("crosswind"), steps)):
        rows += _rows(problem.name, *_race(problem, runs, length, seed))
    races = [_race(problem, 1, steps, seed) for problem in held_out]
    pooled = [
        Trained(np.concatenate([each.returns for each in own]), own[0].real_steps, own[0].model_steps)
        for own in zip(*races, strict=True)
    ]
    each = [
        {"seed": problem.built_with["seed"], "cf-gps": search.returns[0], "ppo": ppo.returns[0]}
        for problem, (search, ppo) in zip(held_out, races, strict=True)
    ]
    return {"summary": pl.DataFrame([*rows, *_rows("random-control", *pooled)]), "random": pl.DataFrame(each)}


def _race(problem: Problem, runs: int, steps: int, seed: int) -> tuple[Trained, Trained]:
    ppo = Trained.of(problem, tuned_ppo_for(problem), runs, 10 * steps, seed)
    return Trained.of(problem, "cf-gps", runs, steps, seed), ppo


def _rows(name: str, search: Trained, ppo: Trained) -> list[dict[str, object]]:
    return [
        {"problem": name, "agent": "cf-gps", "given": "learned model", **search.row(ppo)},
        {"problem": name, "agent": "ppo", "given": "nothing", **ppo.row()},
    ]
