"""Direct planning in a granted model: the baseline for every agent that is handed one."""

import numpy as np

from woulda.agents.counterfactual.granted import require_model
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.agents.tabular.stages import count_stages
from woulda.agents.yardsticks import Rule
from woulda.envs.briefing import Briefing


@agent("model-planning", intent=None, model=True)
def model_planning(briefing: Briefing, dice: Dice) -> Rule:
    """Follow the granted model's best policy from the first step, and never learn. It is as wrong as the model."""
    from woulda.envs.truth import dynamic
    from woulda.envs.truth.tables import tables_of

    stages, model = count_stages(briefing), require_model(briefing)
    tables = tables_of(model)
    situations = tables.aware if briefing.intent else tables.blind
    require(len(np.unique(situations.looks)) == len(situations.looks), "a model with no hidden state. Use 'cf-gps'")
    require(briefing.horizon or "t" not in tables.states, "a horizon, since the model reads t. Give the problem one")
    q = dynamic.plan(situations.mdp, stages, stages, None) if briefing.horizon else dynamic.solve(situations.mdp)[None]
    context = situations.obs * briefing.intents + situations.intent * briefing.intent
    best = np.zeros((stages, briefing.contexts), np.int32)
    for t in range(stages):
        rows = situations.codes["t"] == t if "t" in tables.states else slice(None)
        best[t, context[rows]] = q[t, rows].argmax(axis=1)
    return Rule(lambda obs, intent, t: best[t % stages, briefing.context(obs, intent)])
