"""Which method gives a model's optima and regret."""

from woulda.envs.intervened import IntervenedModel
from woulda.envs.truth.bandit import bandit_truth
from woulda.envs.truth.base import Truth


def find_truth(model: IntervenedModel) -> Truth:
    """The best references that the model allows."""
    if model.sequential:
        from woulda.envs.truth.sequential import sequential_truth

        return sequential_truth(model)
    if model.observations.count and len(model.arms) and (truth := bandit_truth(model)):
        return truth
    from woulda.envs.truth.continuous import continuous_truth

    return continuous_truth(model)
