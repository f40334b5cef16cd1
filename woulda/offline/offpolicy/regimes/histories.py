"""What is adjusted for at each decision: the whole history before it, or the set that a graph licenses."""

from collections.abc import Mapping, Sequence

from woulda.envs.logs.log import Log
from woulda.envs.policies import Policy
from woulda.offline.offpolicy.regimes.rules import columns_read
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.regimes import Adjustment, sequential_backdoor


def histories(
    log: Log, rules: Mapping[str, Policy], graph: Graph | None, baseline: Sequence[str]
) -> dict[str, Adjustment]:
    """That of each decision which has a rule. The rows were picked by the `baseline` columns."""
    reads = {stage.action: columns_read(rules[stage.action], stage) for stage in log.stages if stage.action in rules}
    if graph is not None:
        intents = [name for read in reads.values() for name in read]
        return sequential_backdoor(_as_logged(graph, log, intents), reads, log.reward, baseline)
    found = {}
    history: list[str] = []
    for stage in log.stages:
        history += [*stage.context, *reads.get(stage.action, ())]
        if stage.intent and not stage.natural.any():
            history.append(stage.intent)
        if stage.action in rules:
            found[stage.action] = Adjustment(tuple(dict.fromkeys(history)), "")
        history.append(stage.action)
    return found


def _as_logged(graph: Graph, log: Log, read: Sequence[str]) -> Graph:
    """The graph of the columns. A decision of a trial has only its list as causes, and its intent has its old ones."""
    for stage in log.stages:
        name = stage.action
        directed = list(graph.directed)
        bidirected = [tuple(edge) for edge in graph.bidirected]
        if stage.is_trial:
            directed = [edge for edge in directed if edge[1] != name]
            bidirected = [edge for edge in bidirected if name not in edge]
        if not stage.natural.all():
            directed += [(seen, name) for seen in stage.context]
        if stage.intent and stage.intent not in graph.nodes and (stage.intent in read or not stage.natural.any()):
            directed += [*((parent, stage.intent) for parent in graph.parents(name)), (stage.intent, name)]
            bidirected += [(spouse, stage.intent) for spouse in graph.spouses(name)]
        graph = Graph(graph.nodes, directed, bidirected)
    return graph.project(name for name in graph.nodes if name in log.table)
