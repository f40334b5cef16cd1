"""What every agent that works in a granted model asks of it."""

from woulda.agents.protocol import require
from woulda.envs.briefing import Briefing
from woulda.envs.problem import Problem


def require_model(briefing: Briefing) -> Problem:
    """The granted model, if the agent's actions, observations and episodes are the model's too."""
    model = briefing.model
    require(model, "a model. Leave its option `model` alone")
    assert model is not None
    same = len(briefing.arms) == len(model.arms) and briefing.observations.shapes == model.observations.shapes
    require(same, "the arms and observations of its model. Leave its options `arms` and `observe` alone")
    ends = model.horizon == briefing.horizon and model.time_limit == briefing.time_limit
    require(ends, "a model with the problem's horizon or time limit. Set the same in both")
    return model
