"""The learning curves of `fast-ppo` beside those of `ppo`, as a table. It takes about six minutes on one core."""

import sys

import numpy as np

from woulda import Problem
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play

RUNS = 32
PARTS = 4
PROBLEMS = [  # the name, the steps, and the options of both agents
    ("medical", 4096, {"intent": True}),
    ("windy-cartpole", 8192, {}),
    ("shaky-hand", 8192, {}),
]


def learned(name, steps, agent, seed):
    """Each run's mean reward in each part of its steps, and the return of its final policy."""
    scores = play(Setting(Problem.load(name), AgentSpec.parse(agent), steps, seed=seed), range(RUNS))
    ends = np.searchsorted(scores.checkpoints, np.arange(1, PARTS + 1) * steps // PARTS)
    clock = scores.checkpoints[ends]
    means = np.diff(scores.curves["reward"][:, ends] * clock, prepend=0) / np.diff(clock, prepend=0)
    return np.column_stack([means, scores.finals["final_return"]])


def main(seed):
    parts = " | ".join(f"Quarter {part}" for part in range(1, PARTS + 1))
    print(f"| Problem | Agent | {parts} | `final_return` |\n|---|---|{'--:|' * (PARTS + 1)}")
    for name, steps, options in PROBLEMS:
        for agent in ("ppo", "fast-ppo"):
            found = learned(name, steps, {"name": agent, **options}, seed)
            errors = found.std(axis=0, ddof=1) / np.sqrt(RUNS)
            cells = " | ".join(
                f"{mean:.4f} ± {error:.4f}" for mean, error in zip(found.mean(axis=0), errors, strict=True)
            )
            print(f"| `{name}` | `{agent}` | {cells} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
