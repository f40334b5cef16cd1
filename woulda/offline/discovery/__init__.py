"""Learning a graph from a table, and saying how far it is from the true one."""

from woulda.offline.discovery.learned import LearnedGraph
from woulda.offline.discovery.search import discover

__all__ = ["LearnedGraph", "discover"]
