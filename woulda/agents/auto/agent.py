"""The agent `auto`, which picks its method from the briefing. docs/auto.md describes each."""

from woulda.agents.auto.bandit import finite_bandit
from woulda.agents.auto.contextual import ContextualAgent, needs_lines
from woulda.agents.auto.guard import GuardedModel
from woulda.agents.auto.linear_mechanisms import LinearMechanisms
from woulda.agents.auto.sequential import finite_sequential
from woulda.agents.auto.spliced import spliced
from woulda.agents.auto.unknown import UnknownGraphAgent, has_candidates
from woulda.agents.auto.unread import noting_unread
from woulda.agents.base import BaseAgent
from woulda.agents.briefed import refuse_blank_graph
from woulda.agents.factored.records import Logged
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

    is_contextual = needs_lines(briefing)
    if not is_contextual and (mechanisms := LinearMechanisms.suiting(briefing, rng)):
        guarded = GuardedModel(mechanisms, mechanisms.residuals, rng) if len(briefing.arms) else mechanisms
        return noting_unread(guarded, briefing, mechanisms.logs_read)
    if not is_contextual and has_candidates(briefing):
        return noting_unread(UnknownGraphAgent(briefing, rng), briefing, [Logged(natural=True), Logged(natural=False)])
    briefing, joined = spliced(briefing)
    if is_contextual:
        lines = ContextualAgent(briefing, rng)
        return noting_unread(GuardedModel(lines, lines.residuals, rng), briefing, lines.logs_read, joined)
    tables = finite_bandit(briefing, rng)
    return noting_unread(tables, briefing, tables.logs_read, joined)
