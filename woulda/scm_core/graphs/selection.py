"""The selection diagram: a target's causal graph, and how each source of data departs from it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from woulda.errors import WouldaError, suggest
from woulda.scm_core.graphs.admg import Names, Nodes
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.identification import Formula, identify
from woulda.scm_core.graphs.terms import TARGET, Distribution

if TYPE_CHECKING:
    from woulda.scm_core.graphs.drawing import Drawing

_KEYS = ("differs", "do", "measured")


class SelectionDiagram:
    """A causal graph that several domains share, and the data that each has (Pearl and Bareinboim, 2011).

    Args:
        graph: The graph, or its text. It has every edge that the target or any source has.
        sources: A dict for each source, by its name. `differs` lists the variables whose equations or hidden causes
            may be other than the target's, `do` those that were randomised, and `measured` those that were recorded,
            if not all were. The target's observations are the source "target", which takes only `measured`. An
            experiment in the target is a source in which nothing differs.

    >>> diagram = SelectionDiagram("W -> Y <- X; X <-> Y", {"trial": {"differs": "W", "do": "X"}})
    >>> diagram.identify("Y", do="X")
    P*(Y | do(X)) = sum_{W} P_trial(Y | do(X), W) P*(W)
    """

    def __init__(self, graph: Graph | str, sources: Mapping[str, Mapping[str, Names]]) -> None:
        if not isinstance(graph, Graph | str):
            raise WouldaError(f"A selection diagram takes a Graph or its text, not {graph!r:.60}. Try model.graph.")
        if not isinstance(sources, Mapping):
            raise WouldaError('sources must be a dict by name, such as {"trial": {"differs": ["W"], "do": ["X"]}}.')
        self._target = Graph.parse(graph) if isinstance(graph, str) else graph
        self._sources = []
        for name, keys in {TARGET: {}, **sources}.items():
            try:
                self._sources.append(self._source(name, keys))
            except WouldaError as error:
                raise WouldaError(f"Source {name!r}: {error}") from None

    @property
    def graph(self) -> Graph:
        """The graph with a selection node `S_name` for each source that differs, which points at what does."""
        target = self._target
        marks = [(f"S_{source.name}", name) for source in self._sources for name in source.differs]
        for node, _ in marks:
            if node in target.nodes:
                raise WouldaError(f"{node} is a variable, so it cannot be a selection node. Rename the source.")
        return Graph(target.nodes, [*target.directed, *marks], target.bidirected)

    def identify(self, outcome: Names, do: Names, given: Names = ()) -> Formula:
        """Write the target's P*(outcome | do(...), given) in terms of the sources.

        Where there is no formula, the error names the mechanism that is missing, and why each source lacks it. The
        method is complete unless some source measures only some variables. Lee, Correa and Bareinboim (2020), "General
        Transportability".

        Args:
            outcome: The variables whose distribution is wanted.
            do: The variables that are set.
            given: The variables that are conditioned on, after the intervention.

        Returns:
            The formula, which can be printed, or evaluated on a dict of tables or models by source.
        """
        outcome, do, given = self._target._roles(outcome, do, given)
        return identify(self._target, outcome, do, given, self._sources)

    def draw(self, path: str | os.PathLike[str] | None = None, highlight: Names = ()) -> Drawing:
        """Make a picture, in which selection nodes are boxes. It shows itself in a notebook.

        Args:
            path: A .png, .svg or .pdf file to save it in.
            highlight: The variables to colour.

        Returns:
            The picture, whose `plot` draws it with matplotlib.
        """
        from woulda.scm_core.graphs.drawing import Drawing  # It loads SciPy.

        graph = self.graph
        drawing = Drawing(graph, graph.in_order(highlight), selection=set(graph.nodes) - set(self._target.nodes))
        if path is not None:
            drawing.save(path)
        return drawing

    def _repr_svg_(self) -> str | None:
        from woulda.scm_core.graphs.drawing import drawable

        return self.draw().svg() if drawable(self.graph) else None

    _repr_html_ = _repr_svg_

    def __repr__(self) -> str:
        sources = {}
        for source in self._sources:
            keys = {"differs": None if source.name == TARGET else source.differs, "do": source.do or None}
            keys["measured"] = source.measured
            if listed := {key: list(self._target.in_order(names)) for key, names in keys.items() if names is not None}:
                sources[source.name] = listed
        return f"SelectionDiagram({str(self._target)!r}, {sources})"

    def _source(self, name: str, keys: Mapping[str, Names]) -> Distribution:
        if not isinstance(name, str) or not name:
            raise WouldaError("it needs a name, such as 'trial'.")
        if not isinstance(keys, Mapping):
            raise WouldaError(f'it must be a dict, such as {{"differs": ["W"], "do": ["X"]}}, not {keys!r:.60}.')
        if name == TARGET and keys.keys() - {"measured"}:
            raise WouldaError("it takes only `measured`. Give an experiment in the target a name, and differs = [].")
        sets: dict[str, Nodes] = {}
        for key, names in keys.items():
            if key not in _KEYS:
                raise WouldaError(f"it has no key {key!r}. {suggest(key, _KEYS)}")
            if not isinstance(names, Iterable):
                raise WouldaError(f"{key} lists variables, and cannot be {names!r:.60}.")
            sets[key] = frozenset(self._target.in_order(names))
        if name != TARGET and "differs" not in sets:
            raise WouldaError("say what `differs` there. An empty list claims that every mechanism is the target's.")
        do = sets.get("do", frozenset())
        measured = sets["measured"] | do if "measured" in sets else None
        return Distribution(name, sets.get("differs", frozenset()), do, measured)
