"""Learning a graph from a table, and saying how far it is from the true one."""

from woulda.experiments.discovery.learned import LearnedGraph
from woulda.experiments.discovery.search import discover

__all__ = ["LearnedGraph", "discover"]
