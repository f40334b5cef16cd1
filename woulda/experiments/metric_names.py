"""The names of the built-in metrics, and of what users' own cannot be called."""

from collections.abc import Collection, Sequence

METRICS = (
    "reward",
    "counterfactual_regret",
    "interventional_regret",
    "optimal_actions",
    "episode_regret",
    "simple_regret",
    "episode_return",
    "final_return",
    "success_rate",
    "cost",
    "model_steps",
)
RESERVED = (*METRICS, "problem", "agent", "given", "published")  # Metrics become columns beside these.
MOST_OWN_METRICS = 100  # functions of a step, and likewise numbers that an agent reports


def lacking_in_some(groups: Sequence[Collection[str]]) -> dict[str, str]:
    """The metrics that only some groups of runs have, each with that reason for leaving it out."""
    names = dict.fromkeys(name for group in groups for name in group)
    return {name: "Only some runs have it." for name in names if not all(name in group for group in groups)}
