"""Direct planning in a granted model: the baseline for every agent that is handed one."""

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.counterfactual.granted import require_model
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.agents.tabular.stages import count_stages
from woulda.envs.briefing import Briefing


@agent("model-planning", tabular=False, intent=None, model=True)
def model_planning(briefing: Briefing, dice: Dice) -> KernelAgent:
    """Follow the granted model's best policy from the first step, and never learn. It is as wrong as the model."""
    from woulda.envs.truth import dynamic

    stages, model = count_stages(briefing), require_model(briefing)
    tables = model.tables
    situations = tables.aware if briefing.intent else tables.blind
    require(len(np.unique(situations.looks)) == len(situations.looks), "a model with no hidden state. Use 'cf-gps'")
    require(briefing.horizon or "t" not in tables.states, "a horizon, since the model reads t. Give the problem one")
    q = dynamic.plan(situations.mdp, stages, stages, None) if briefing.horizon else dynamic.solve(situations.mdp)[None]
    context = situations.obs * briefing.intents + situations.intent * briefing.intent
    best = np.zeros((stages, briefing.contexts), np.int32)
    for t in range(stages):
        rows = situations.codes["t"] == t if "t" in tables.states else slice(None)
        best[t, context[rows]] = q[min(t, len(q) - 1), rows].argmax(axis=1)
    arms = np.arange(len(briefing.arms))
    return KernelAgent(briefing, dice, (best,), _follow, ignore, lambda at, t: best[t % stages, at, None] == arms)


@inplace_kernel
def _follow(state: tuple[Array], turn: Turn) -> None:
    (best,) = state
    for run in range(len(turn.action)):
        turn.action[run] = best[min(turn.t[run], len(best) - 1), turn.context[run]]
