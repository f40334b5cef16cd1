"""Replay beside simulating the same episodes forward, and one run of counterfactually-guided policy search."""

from harness import Job

import woulda
from woulda.envs.replay.logged import history_of
from woulda.envs.rollout import rollout

HIDDEN = ["diabetes", "glucose"]
PROBLEMS = {
    "greedy casino": ("greedy-casino", {}, 200_000),
    "medical, 20 steps": ("medical", {"horizon": 20}, 10_000),
    "sepsis, state hidden": ("sepsis", {"hide": HIDDEN}, 10_000),
    "sepsis, state hidden, Gumbel-max": ("sepsis", {"hide": HIDDEN, "coupling": "gumbel_max"}, 10_000),
}


def replay_job(label, name, parameters, episodes, seed):
    """Both sides play the logging policy, so their episodes are equally long. Replay may take five times as long."""
    problem = woulda.Problem.load(name, **parameters)
    history = history_of(problem, woulda.collect(problem, "natural", episodes, seed=seed))
    return Job(
        f"replay {episodes:,} episodes of {label}",
        lambda: woulda.replay(problem, history, "natural", seed=seed),
        {"simulating forward": lambda: rollout(problem, "natural", range(episodes), seed).returns(1)},
        target=1 / 5,
    )


def jobs(seed):
    for label, settings in PROBLEMS.items():
        yield replay_job(label, *settings, seed)

    def search(steps):
        woulda.run("po-sokoban", ["cf-gps"], runs=1, steps=steps, seed=seed, progress=False)

    search(200)  # compiles the kernels, and imports torch
    yield Job("cf-gps on po-sokoban, 200,000 real steps", lambda: search(200_000), limit=10, repeats=0)
