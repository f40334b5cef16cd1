"""The inputs of a causal clone: the π-backdoor, on a graph that stands for the whole of a briefed problem."""

from collections.abc import Collection

import numpy as np

from woulda.agents.briefed import require_graph
from woulda.agents.imitation.inputs import entries_of
from woulda.agents.protocol import require
from woulda.envs.briefing import Briefing
from woulda.envs.intervened import HIDDEN
from woulda.envs.observations import STEP, InformationSets, Observations
from woulda.errors import listing
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.imitation import pi_backdoor
from woulda.scm_core.language.expression import current, previous

_EARLIER = "earlier steps"
_RETURN = "the return"


def views_of(briefing: Briefing) -> tuple[Observations, ...]:
    """What each decision sees."""
    observations = briefing.observations
    return (
        observations.stages if isinstance(observations, InformationSets) else (observations,) * len(briefing.decisions)
    )


def causal_inputs(briefing: Briefing, written: str | None) -> list[tuple[str, ...]]:
    """Each decision's inputs. A graph is `written` for a problem that has none."""
    if written is None:
        require_graph(briefing, "pass the agent its option `graph`")
        graph = briefing.graph
    else:
        require(not briefing.graph.nodes, "no option `graph`, since the problem has a graph. Change that one")
        graph = Graph.parse(written)
    decisions = [each.variables[0] if len(each.variables) == 1 else "action" for each in briefing.decisions]
    for name in (*decisions, briefing.reward):
        require(name in graph.nodes, f"{name} in the graph. Put it there, and do not hide it: no clone reads a reward")
    views = dict(zip(decisions, views_of(briefing), strict=True))
    sees = {
        name: [each for each in graph.nodes if each in {**view.shapes, **entries_of(view)}]
        for name, view in views.items()
    }
    must = dict(zip(decisions, _masks_read(briefing), strict=True))
    unplaced = [name for names in must.values() for name in names if name not in graph.nodes]
    require(not unplaced, f"{', '.join(unplaced)} in the graph, since that decides which actions are allowed")
    if len(decisions) > 1 or briefing.horizon == 1:
        return list(pi_backdoor(graph, sees, briefing.reward, must).values())
    (action,) = decisions
    if written is None:
        return [_over_time(briefing, graph, action, sees[action], must[action])]
    causes = graph.cut(into=action).ancestors(briefing.reward)
    require(
        not views[action].shapes or any(name in causes or graph.spouses(name) for name in sees[action]),
        f"an arrow to {briefing.reward} from what bears on later steps, among {listing(views[action].shapes)}. Add it",
    )
    moving = graph.nodes if STEP in briefing.state else sees[action]
    edges = [*((STEP, name) for name in moving if name != STEP), (STEP, _RETURN), (briefing.reward, _RETURN)]
    timed = Graph(graph.nodes, [*graph.directed, *edges], graph.bidirected)
    return list(pi_backdoor(timed, {action: [*sees[action], STEP]}, _RETURN, must).values())


def _over_time(
    briefing: Briefing, graph: Graph, action: str, sees: Collection[str], must: Collection[str]
) -> tuple[str, ...]:
    """Inputs under which a step keeps the joint law of its reward, its ending, and the state that later steps read.

    By induction on `t`, every step then has the law that it has under the expert.
    """
    require(briefing.ending or not briefing.can_end, "to know what ends an episode. Let `terminal` read nothing hidden")
    lagged = [name for name in graph.nodes if current(name) != name]
    past = [(STEP, _EARLIER), *((_EARLIER, name) for name in lagged)]
    outcomes = {briefing.reward, STEP, *briefing.ending}
    # An observed variable of this step is in the state if it shows `t`, or what lasts, which may itself be hidden.
    shown = [name for name in briefing.state if name in graph.nodes and name == current(name) != STEP]
    if STEP in briefing.state or any(not graph.parents(name) for name in shown):  # No edge says what reads `t`.
        past += [(STEP, name) for name in graph.nodes if name != STEP]
    shows_hidden = any(other in lagged for name in shown for other in graph.spouses(name))
    if HIDDEN in briefing.state or shows_hidden:  # It may act wherever the graph shows a trace of earlier steps.
        past += [(_EARLIER, name) for name in graph.nodes if _feels_the_past(graph, name)]
        outcomes |= {_EARLIER, *map(current, lagged)}
    while True:
        edges = [*graph.directed, *past, *((name, _RETURN) for name in outcomes)]
        whole = Graph(graph.nodes, edges, graph.bidirected)
        (inputs,) = pi_backdoor(whole, {action: [*sees, STEP]}, _RETURN, {action: must}).values()
        read = whole.cut(into=action).ancestors([_RETURN, *inputs])
        carried = {current(name) for name in lagged if name in read}
        if carried <= outcomes:
            return inputs
        outcomes |= carried


def _feels_the_past(graph: Graph, name: str) -> bool:
    is_linked = any(current(other) != other for other in (*graph.parents(name), *graph.spouses(name)))
    return is_linked or (previous(name) in graph.nodes and bool(graph.spouses(previous(name))))


def _masks_read(briefing: Briefing) -> list[list[str]]:
    """For each decision, the variables that may decide which actions are allowed. Its clone cannot but read them."""
    views = views_of(briefing)
    if not briefing.masked or briefing.allowed is None:
        return [list(view.shapes) if briefing.masked else [] for view in views]
    found = []
    for view, allowed in zip(
        views, np.split(briefing.allowed, np.cumsum([view.count for view in views])), strict=False
    ):
        table = allowed.reshape(*(len(view.values[name]) for name in view.shapes), -1)
        found.append([name for axis, name in enumerate(view.shapes) if np.diff(table, axis=axis).any()])
    return found
