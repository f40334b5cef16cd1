"""The agent `auto`, which picks its method from the briefing. docs/auto.md describes each."""

from woulda.agents.auto.bandit import finite_bandit
from woulda.agents.auto.contextual import ContextualAgent, needs_lines
from woulda.agents.auto.guard import GuardedModel
from woulda.agents.auto.linear_mechanisms import LinearMechanisms
from woulda.agents.auto.sequential import finite_sequential
from woulda.agents.auto.unknown import UnknownGraphAgent, has_candidates
from woulda.agents.base import BaseAgent
from woulda.agents.briefed import refuse_blank_graph
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing


@agent("auto", intent=None, logs=True, feedback=True, waits=True, masks=True)
def auto(briefing: Briefing, rng: BatchRng) -> BaseAgent:
    """Use the graph, the intent, logs, feedback and the horizon, with nothing to tune.

    It learns each variable's mechanism, so that a step informs every arm that depends on it. It serves cumulative or
    simple regret, as the problem asks. It tests the graph and the logs against its own rewards, and reports what fails.

    >>> import woulda
    >>> woulda.run("pomis-2", ["auto"], runs=20).mean("auto", "counterfactual_regret") < 12
    True
    """
    refuse_blank_graph(briefing)
    if briefing.horizon != 1:
        return finite_sequential(briefing, rng)

    if needs_lines(briefing):
        lines = ContextualAgent(briefing, rng)
        return GuardedModel(lines, lines.residuals, rng)
    if mechanisms := LinearMechanisms.suiting(briefing, rng):
        return GuardedModel(mechanisms, mechanisms.residuals, rng) if len(briefing.arms) else mechanisms
    if has_candidates(briefing):
        return UnknownGraphAgent(briefing, rng)
    return finite_bandit(briefing, rng)
