"""Which variables are worth setting. Lee and Bareinboim (2018), "Structural Causal Bandits: Where to Intervene?"

Sets of nodes are integers here, one bit a node in causal order, so the reward is the highest bit.
"""

from collections.abc import Callable, Iterator

from woulda.errors import WouldaError
from woulda.scm_core.graphs.admg import ADMG, Nodes

_VISITS_PER_SET = 150  # bounds the time before a refusal on graphs of thousands of nodes


def minimal_intervention_sets(graph: ADMG, reward: str, manipulable: Nodes, limit: int) -> set[Nodes]:
    """Walk back from the reward; each node met is either set, or left free so that its parents are met.

    Every leaf of this binary tree is a different minimal set, so the time is proportional to the output.
    """
    graph = _relevant(graph, reward, manipulable)
    parents = _masks(graph, graph.parents)
    found: list[int] = []
    stack = [(0, parents[-1])]
    while stack:
        chosen, met = stack.pop()
        while met:
            node = met.bit_length() - 1
            met ^= 1 << node
            stack.append((chosen | 1 << node, met))
            met |= parents[node]
        found.append(chosen)
        if len(found) + len(stack) > limit:
            raise _too_many(f"has more than {limit:,} minimal intervention sets", reward)
    return {frozenset(_names(graph.nodes, chosen)) for chosen in found}


def pomis(graph: ADMG, reward: str, manipulable: Nodes, limit: int) -> set[Nodes]:
    """Each POMIS is the border of one territory. Shrink the largest, never dropping what an earlier branch dropped."""
    graph = _relevant(graph, reward, manipulable)
    parents = _masks(graph, graph.parents)
    if 2 ** len({*graph.parents(reward)} & {*graph.spouses(reward)}) > limit:  # each of these may be set or left free
        raise _too_many(f"has more than {limit:,} POMISs", reward)
    spread = _masks(graph, lambda node: graph.children(node) + graph.spouses(node))
    top = 1 << (len(graph.nodes) - 1)
    territory, border = _territory(2 * top - 1, top, parents, spread)
    found = [border]
    stack = [(territory, top)]
    visits = 0
    while stack:
        territory, kept = stack.pop()
        if territory == kept:
            continue
        dropped = 1 << ((territory ^ kept).bit_length() - 1)
        stack.append((territory, kept | dropped))
        smaller, border = _territory(territory ^ dropped, top, parents, spread)
        if smaller & kept == kept:
            found.append(border)
            stack.append((smaller, kept))
        visits += smaller.bit_count()
        if len(found) > limit:
            raise _too_many(f"has more than {limit:,} POMISs", reward)
        if visits > _VISITS_PER_SET * limit:
            raise _too_many(f"has too many large POMISs to list within limit={limit:,}", reward)
    return {frozenset(_names(graph.nodes, border)) for border in found}


def _territory(free: int, top: int, parents: list[int], spread: list[int]) -> tuple[int, int]:
    """The reward's confounded territory and its interventional border, when all but `free` is set."""
    ancestors = 0
    todo = top
    while todo:
        node = todo.bit_length() - 1
        ancestors |= 1 << node
        todo = (todo | parents[node]) & (free ^ ancestors)
    territory = causes = 0
    todo = top
    while todo:
        node = todo.bit_length() - 1
        territory |= 1 << node
        causes |= parents[node]
        todo = (todo | spread[node]) & (ancestors ^ territory)
    return territory, causes & ~territory


def _relevant(graph: ADMG, reward: str, manipulable: Nodes) -> ADMG:
    """What cannot be set is projected out (Lee and Bareinboim, 2019); filtering the sets afterwards would lose some."""
    ancestors = graph.ancestors(reward)
    return graph.subgraph(ancestors).project(ancestors & manipulable | {reward})


def _masks(graph: ADMG, neighbours: Callable[[str], tuple[str, ...]]) -> list[int]:
    places = {node: place for place, node in enumerate(graph.nodes)}
    return [sum({1 << places[other] for other in neighbours(node)}) for node in graph.nodes]


def _names(nodes: tuple[str, ...], mask: int) -> Iterator[str]:
    while mask:
        place = mask.bit_length() - 1
        yield nodes[place]
        mask ^= 1 << place


def _too_many(cause: str, reward: str) -> WouldaError:
    return WouldaError(
        f"The reward {reward!r} {cause}. Let fewer variables be set (manipulable=[...]), or raise limit."
    )
