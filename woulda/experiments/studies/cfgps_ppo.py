"""How many real steps PPO needs on po-sokoban to match cf-gps, with the same input and network

PPO's options come from a small search over its learning rate and entropy bonus. It has no model and no
expert, and cf-gps has both.
"""

from typing import Any

import polars as pl

from woulda.errors import import_extra
from woulda.experiments.api import run
from woulda.experiments.studies import Findings

SEARCH_SHARES = (0.1, 0.2, 1)  # of `steps`
PPO_MULTIPLES = (1, 2, 5)


def tuned_ppo(steps: int) -> dict[str, Any]:
    """PPO, as it did best at this task."""
    network = {"net_arch": [128], "activation_fn": import_extra("torch", "deep", "This study").nn.ReLU}
    batches = {
        "n_envs": min(max(steps // 512, 1), 256),
        "n_steps": 16,
        "batch_size": min(max(steps // 512, 1), 32) * 16,
    }
    rates = {"learning_rate": 0.005, "ent_coef": 0.02, "gamma": 0.95, "gae_lambda": 0.9, "n_epochs": 4}
    return {"name": "ppo", "label": "ppo", "policy_kwargs": network, **batches, **rates}


def study(runs: int = 3, steps: int = 200_000, seed: int = 0, jobs: int | None = None) -> Findings:
    """The solve rate of cf-gps, with its defaults, after some shares of `steps`, and of PPO after some multiples."""
    races: list[tuple[Any, int]] = [("cf-gps", max(round(steps * share), 1)) for share in SEARCH_SHARES]
    races += [(tuned_ppo(steps * multiple), steps * multiple) for multiple in PPO_MULTIPLES]
    summary = pl.concat([run("po-sokoban", [agent], runs, length, seed, jobs).summary() for agent, length in races])
    return {"summary": summary.filter(metric="success_rate")}
