"""The effects of an action that outlast its step, and which of them a learned model would lose."""

from woulda.agents.protocol import require
from woulda.envs.briefing import Briefing
from woulda.errors import listing
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.walks import reach


def require_effects_carried(briefing: Briefing) -> None:
    """Refuse a problem in which an action matters later by way of state that the agent does not observe."""
    if briefing.horizon == len(briefing.decisions):
        return
    if briefing.graph.nodes:
        lost, verb, other = _lost(briefing), "reach", ""
    else:
        unseen = set(briefing.state) - {*briefing.observations.shapes, "t", "prev(?)"}
        lost, verb, other = sorted(unseen), "may reach", " give a graph,"
    is_read = set(lost) <= set(briefing.state)  # Otherwise it acts through hidden state, which may last any time.
    remedy = f"Add that to `observe`,{other} or grant a model" if is_read else "Grant a model"
    require(
        not lost,
        f"to observe all that its actions leave behind, to learn a model. They {verb} later steps through "
        f"{listing(lost)}, which the model would lose. {remedy}",
    )


def _lost(briefing: Briefing) -> list[str]:
    """Each unobserved `prev(V)` that actions move, and that bears on what the model predicts.

    One that only causes the observation of its own step is not lost: that is fitted on the step before.
    """
    graph = briefing.graph
    nodes, seen = set(graph.nodes), set(briefing.observations.shapes)
    actions = nodes.intersection(briefing.arms.targets)
    imposed = set() if briefing.arms.optional else actions

    def effects(name: str) -> list[str]:
        return [each for each in graph.children(name) if each not in imposed]

    def later(name: str) -> list[str]:
        return [previous(name)] if name == current(name) and previous(name) in nodes else []

    def unseen_effects(name: str) -> list[str]:
        return [each for each in effects(name) if each not in seen]

    moved = reach(actions, lambda name: [*effects(name), *later(name)])
    predicted = {briefing.reward, *briefing.ending, *(current(name) for name in seen if name != current(name))}

    def is_lost(state: str) -> bool:
        now = reach([state], unseen_effects)
        handed_on = [each for name in now for each in later(name) if each not in seen]
        afterwards = reach(handed_on, lambda name: [] if name in seen else [*effects(name), *later(name)])
        shown = {name for name in seen if name == current(name)}
        return bool(predicted.intersection(now) or (predicted | shown).intersection(afterwards))

    return sorted(name for name in moved if name != current(name) and name not in seen and is_lost(name))
