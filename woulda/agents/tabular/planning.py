"""Agents that estimate a model and plan in it. They pool the steps of an episode, unless the model reads `t`."""

import math
from typing import Annotated

from pydantic import Field

from woulda.agents.protocol import Agent, Dice, require
from woulda.agents.registry import agent
from woulda.agents.tabular.planner import Planner
from woulda.agents.tabular.values import causal_ceiling
from woulda.envs.briefing import Briefing
from woulda.envs.intervened import HIDDEN

Bonus = Annotated[float, Field(ge=0)]
Patience = Annotated[float, Field(ge=0, le=1)]


@agent("ucbvi")
def ucbvi(briefing: Briefing, dice: Dice, c: Bonus = 0.5, patience: Patience = 0.05) -> Agent:
    """Value iteration with a bonus for what was rarely tried (Azar, Osband and Munos, 2017).

    With r = `c` * log(steps) / visits, the bonus is sqrt(r * variance of the outcome) + r * range of rewards. The
    paper's second term also grows with the horizon, which its proof needs and which makes it explore far longer. It
    plans again whenever its steps have grown by the share `patience`; 0 is once every horizon.
    """
    return Planner(briefing, dice, patience, c)


@agent("posterior-sampling")
def posterior_sampling(briefing: Briefing, dice: Dice, patience: Patience = 0.05) -> Agent:
    """Follow the best policy of a model drawn from the posterior (Osband, Russo and Van Roy, 2013).

    Mean rewards are normal, and transitions Dirichlet. The prior is worth one step, which pays the middle of the range
    and leads to a state picked afresh in each draw; that keeps the tables sparse. `patience` is as in `ucbvi`.
    """
    return Planner(briefing, dice, patience)


@agent("naive-planning", logs=True)
def naive_planning(briefing: Briefing, dice: Dice) -> Agent:
    """Plan on logs as if they were experiments, and never learn: what ordinary offline RL does with confounded data."""
    require(briefing.logs, "logs to plan on. Grant some, with logs = { observational = 100 }")
    return Planner(briefing, dice, None)


@agent("causal-ucbvi", logs=True)
def causal_ucbvi(
    briefing: Briefing,
    dice: Dice,
    c: Bonus = 0.5,
    patience: Patience = 0.05,
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.95,
) -> Agent:
    """`ucbvi`, never more hopeful than confounded logs allow (Zhang and Bareinboim, 2019).

    Q is cut off at its upper causal Bellman bound, which holds with probability `confidence` if confounders are drawn
    afresh at each step. With its intent, an agent needs no bound: it can count natural steps as its own.
    """
    if briefing.logs is None or briefing.intent:
        return ucbvi(briefing, dice, c, patience)
    require(math.isfinite(sum(briefing.reward_range)), "rewards with a known range. Use 'ucbvi'")
    unseen = ", ".join(name for name in briefing.state if name != "t" and name not in briefing.observations.shapes)
    unseen = unseen.replace(HIDDEN, "a hidden variable")
    require(
        not unseen,
        f"to observe all that lasts from step to step, or its bounds may be false, but it does not see {unseen:.200}. "
        "Observe that, or use 'ucbvi'",
    )
    ceiling = causal_ceiling(briefing, briefing.logs.observational, confidence)
    return Planner(briefing, dice, patience, c, ceiling, [briefing.logs.experimental])
