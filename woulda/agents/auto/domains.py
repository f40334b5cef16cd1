"""What the graph lets `auto` take from other domains' logs of a bandit."""

from collections.abc import Iterator

from woulda.agents.auto.structure import Structure
from woulda.agents.briefed import differing
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.scm_core.graphs.graph import Graph

_DOMAIN = "the domain"  # as a variable


def paying_alike(briefing: Briefing, structure: Structure) -> Iterator[Episodes]:
    """The parts of other domains' logs in which an arm pays in each context as it does here, if the graph is right.

    That is so where the context is S-admissible (Pearl and Bareinboim, 2014). A natural action adds its intent to it.
    """
    differs = differing(briefing)
    for part, _ in briefing.logs.foreign if briefing.logs else ():
        if pays_alike(briefing, structure, part, differs[int(part.domain[0])]):
            yield part


def pays_alike(briefing: Briefing, structure: Structure, part: Episodes, differs: frozenset[str]) -> bool:
    """Whether one part would be among those, if just these variables differed in its domain."""
    action = () if briefing.arms.optional else briefing.arms.targets
    intent = action if part.natural.any() and structure.confounded else ()
    if intent and structure.intents == 1:
        return False
    if structure.graph is None:
        return differs.issubset(action) and differs.isdisjoint(intent)
    graph = structure.graph.cut(out_of=action)  # Here the action's node is the intent.
    marks = [(_DOMAIN, name) for name in differs.intersection(graph.nodes)]
    marked = Graph([_DOMAIN, *graph.nodes], [*marks, *graph.directed], graph.bidirected)
    return marked.d_separated(_DOMAIN, briefing.reward, [*structure.context, *intent])
