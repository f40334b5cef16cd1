"""The causal diagram, as users call it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.graphs import identification, imitation, intervention_sets, policy_scopes, requisite, separation
from woulda.scm_core.graphs.admg import ADMG, Names, Nodes
from woulda.scm_core.graphs.dot import Diagram
from woulda.scm_core.graphs.identification import Experiments, Formula
from woulda.scm_core.graphs.notation import read_graph, written
from woulda.scm_core.graphs.requisite import Views

if TYPE_CHECKING:
    import networkx
    from matplotlib.axes import Axes

    from woulda._base.tables import TableLike
    from woulda.scm_core.base import BaseSCM
    from woulda.scm_core.graphs.bounds.result import QueryBounds
    from woulda.scm_core.graphs.drawing import Drawing


class Graph(ADMG):
    """A causal diagram: `a -> b` is a direct effect, and `a <-> b` a hidden common cause. It never changes.

    It is an acyclic directed mixed graph (ADMG), which Pearl (2009), "Causality", chapter 3, calls semi-Markovian.
    Wherever a method takes variables, it takes one name or several.

    Args:
        nodes: The variables. Those that only an edge names are added.
        directed: The (parent, child) pairs.
        bidirected: The pairs that share a hidden cause.

    >>> graph = Graph.parse("X -> K -> Y; X <-> Y")
    >>> graph.nodes, graph.parents("Y")
    (('X', 'K', 'Y'), ('K',))
    """

    @classmethod
    def parse(cls, text: str) -> Graph:
        """Read a graph from text.

        Args:
            text: Edges (`->`, `<-`, `<->`, or chains of them) and lone names, parted by `;` or new lines. DOT and
                dagitty text is read too.

        Returns:
            The graph, with any latent nodes projected out.

        >>> Graph.parse("X <- Z -> Y; prev(Y) -> X")
        Graph.parse('Z -> Y; Z -> X; prev(Y) -> X')
        >>> Graph.parse("dag { U [latent] U -> {X Y} X -> Y }")
        Graph.parse('X -> Y; X <-> Y')
        """
        return _without_latents(read_graph(text))

    def with_edges(self, edges: Names) -> Graph:
        """Add edges between its nodes.

        Args:
            edges: One text or several, written as for `parse`.

        Returns:
            The graph with those edges too.

        >>> Graph.parse("X -> Y").with_edges("X <-> Y")
        Graph.parse('X -> Y; X <-> Y')
        """
        directed = list(self.directed)
        bidirected = list(self.bidirected)
        for text in [edges] if isinstance(edges, str) else edges:
            diagram = read_graph(text)
            if shown := [name for name in diagram.latent if name in self._place]:
                raise WouldaError(f"{listing(shown)} cannot be both latent and in the graph. Hide it in the model.")
            added = _without_latents(diagram)
            self._known(added.nodes)
            directed += added.directed
            bidirected += added.bidirected
        return Graph(self.nodes, directed, bidirected)

    def d_separated(self, a: Names, b: Names, given: Names = ()) -> bool:
        """Test d-separation (Pearl, 2009, 1.2.3).

        Args:
            a: The variables on one side.
            b: The variables on the other.
            given: The variables that are conditioned on.

        Returns:
            Whether the graph implies that `a` and `b` are independent, given those.

        >>> collider = Graph.parse("A -> C <- B")
        >>> collider.d_separated("A", "B"), collider.d_separated("A", "B", given="C")
        (True, False)
        """
        a, b, given = self._roles(a, b, given)
        return separation.d_separated(self, a, b, given)

    def backdoor(self, treatment: Names, outcome: Names, among: Names | None = None) -> frozenset[str] | None:
        """Find a minimal set that meets the back-door criterion (Pearl, 2009, 3.3.1).

        Args:
            treatment: The variables that are set.
            outcome: The variables whose response is wanted.
            among: The variables that may be adjusted for. By default, all may.

        Returns:
            The set to adjust for, which may be empty, or None if there is none.

        >>> Graph.parse("X <- Z -> Y; X -> Y").backdoor("X", "Y")
        frozenset({'Z'})
        """
        treatment, outcome = self._roles(treatment, outcome)
        return separation.backdoor(self, treatment, outcome, self._or_all(among))

    def is_backdoor(self, treatment: Names, outcome: Names, adjust: Names) -> bool:
        """Test the back-door criterion (Pearl, 2009, 3.3.1).

        Args:
            treatment: The variables that are set.
            outcome: The variables whose response is wanted.
            adjust: The variables to adjust for.

        Returns:
            Whether they block every back-door path, and none is an effect of the treatment.
        """
        treatment, outcome, adjust = self._roles(treatment, outcome, adjust)
        return separation.is_backdoor(self, treatment, outcome, adjust)

    def frontdoor(self, treatment: Names, outcome: Names, among: Names | None = None) -> frozenset[str] | None:
        """Find a minimal set that meets the front-door criterion (Pearl, 2009, 3.3.2).

        Args:
            treatment: The variables that are set.
            outcome: The variables whose response is wanted.
            among: The variables that may serve as mediators. By default, all may.

        Returns:
            The mediators, or None if no set will do.

        >>> Graph.parse("X -> K -> Y; X <-> Y").frontdoor("X", "Y")
        frozenset({'K'})
        """
        treatment, outcome = self._roles(treatment, outcome)
        return separation.frontdoor(self, treatment, outcome, self._or_all(among))

    def is_frontdoor(self, treatment: Names, outcome: Names, mediators: Names) -> bool:
        """Test the front-door criterion (Pearl, 2009, 3.3.2).

        Args:
            treatment: The variables that are set.
            outcome: The variables whose response is wanted.
            mediators: The variables in between.

        Returns:
            Whether they carry the whole effect, and neither half of the way is confounded.
        """
        treatment, outcome, mediators = self._roles(treatment, outcome, mediators)
        return separation.is_frontdoor(self, treatment, outcome, mediators)

    def identify(self, outcome: Names, do: Names, given: Names = ()) -> Formula:
        """Write P(outcome | do(...), given) in terms of the observed distribution.

        The method is complete, so where it raises an error that names a hedge, no formula exists. Shpitser and Pearl
        (2006), "Identification of Conditional Interventional Distributions".

        Args:
            outcome: The variables whose distribution is wanted.
            do: The variables that are set.
            given: The variables that are conditioned on, after the intervention.

        Returns:
            The formula, which can be printed or evaluated.

        >>> Graph.parse("X -> K -> Y; X <-> Y").identify("Y", do="X")
        P(Y | do(X)) = sum_{K} P(K | X) sum_{X'} P(Y | X', K) P(X')
        """
        outcome, do, given = self._roles(outcome, do, given)
        return identification.identify(self, outcome, do, given)

    def bounds(
        self,
        query: str,
        data: TableLike | BaseSCM | None = None,
        *,
        experiments: Experiments | None = None,
        weight: str | None = None,
        values: Mapping[str, Sequence[object]] | None = None,
        confidence: float = 0.95,
        seconds: float = 20.0,
        neural: bool = False,
        seed: int = 0,
    ) -> QueryBounds:
        """Find the least and the greatest value of a query, over all models with this graph that give the data.

        What `identify` has a formula for is computed by it. The rest is optimised over canonical response types. Balke
        and Pearl (1994), "Counterfactual Probabilities"; Duarte et al. (2024), "An Automated Approach to Causal
        Inference in Discrete Settings". Data that contradict the graph are refused.

        Args:
            query: The probability of an event, a mean or a variance, as for `SCM.query`.
            data: Observations of finite variables: a table of rows or its file, or an `SCM`, of which only the
                observed distribution is used.
            experiments: A table or a model for each variable, or tuple of them, that was set at random or to a fixed
                value. A model is randomised so.
            weight: The name of every table's column of counts, or of probabilities, which have no sampling error.
            values: All values of some variables, where the data do not show each.
            confidence: The level of the interval, for sampled rows.
            seconds: The most time for the solvers. Past it the bounds are valid, but may not be sharp.
            neural: Whether to add the test of identifiability by neural causal models. It needs the extra `deep`.
            seed: Decides the first weights of those models.

        Returns:
            The bounds, which unpack as `low, high`. They say whether they are `sharp`, have an `interval` that adds
            sampling error, and can build the two `models` that attain them.

        >>> rows = {"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "p": [0.3, 0.2, 0.1, 0.4]}
        >>> Graph.parse("X -> Y; X <-> Y").bounds("E[Y[X=1] - Y[X=0]]", rows, weight="p")
        [-0.3, 0.7] (sharp, by linear programming)
        """
        from woulda.scm_core.graphs.bounds.records import GraphRecords  # They load polars and SciPy.
        from woulda.scm_core.graphs.bounds.solving import bounds

        return bounds(
            query, GraphRecords.read(self, data, experiments, weight, values), confidence, seconds, neural, seed
        )

    def minimal_intervention_sets(
        self, reward: str, manipulable: Names | None = None, limit: int = MAX_OBJECTS
    ) -> set[frozenset[str]]:
        """List the minimal intervention sets of Lee and Bareinboim (2018).

        Args:
            reward: The variable to maximise.
            manipulable: The variables that can be set. By default, all can.
            limit: The most sets to list. More are an error.

        Returns:
            The sets in which every variable still affects the reward when all are set.

        >>> sorted(map(sorted, Graph.parse("Z -> X -> Y").minimal_intervention_sets("Y")))
        [[], ['X'], ['Z']]
        """
        return intervention_sets.minimal_intervention_sets(self, reward, self._or_all(manipulable), limit)

    def pomis(self, reward: str, manipulable: Names | None = None, limit: int = MAX_OBJECTS) -> set[frozenset[str]]:
        """List the possibly-optimal minimal intervention sets of Lee and Bareinboim (2018).

        Args:
            reward: The variable to maximise.
            manipulable: The variables that can be set. By default, all can.
            limit: The most sets to list. More are an error.

        Returns:
            The minimal sets that hold the best intervention in some model with this graph.

        >>> sorted(map(sorted, Graph.parse("Z -> X -> Y; X <-> Y").pomis("Y")))
        [['X'], ['Z']]
        """
        return intervention_sets.pomis(self, reward, self._or_all(manipulable), limit)

    def requisite(self, decisions: Mapping[str, Names], reward: Names) -> dict[str, tuple[str, ...]]:
        """Drop the observations that a best policy does not need (Lauritzen and Nilsson, 2001).

        Args:
            decisions: The variables that are set, each with what it sees.
            reward: The variable to maximise, or several whose sum is.

        Returns:
            What each decision still sees. In every model with this graph, that earns as much.

        >>> graph = Graph.parse("age -> risk -> Y; X -> Y")
        >>> graph.requisite({"X": ["age", "risk"]}, "Y"), graph.requisite({"X": "age"}, "Y")
        ({'X': ('risk',)}, {'X': ('age',)})
        """
        return requisite.requisite(self, *self._decision_problem(decisions, reward))

    def editable(self, decisions: Mapping[str, Names], reward: Names, taught: Names | None = None) -> frozenset[str]:
        """Find what the source problems of a curriculum may change (Li, Zhang and Bareinboim, 2024).

        Args:
            decisions: The variables that are set, each with what it sees.
            reward: The variable to maximise, or several whose sum is.
            taught: The decisions whose rules are to carry over. By default, all are.

        Returns:
            The largest set of variables whose equations can change, on the same parents, and leave the best response
            of each taught decision as it is, wherever both problems show it the same inputs.

        >>> graph = Graph.parse("start -> cell -> X -> Y; cell -> Y; lamp <-> Y")
        >>> sorted(graph.editable({"X": ["cell", "lamp"]}, "Y"))
        ['cell', 'start']
        """
        views, rewards = self._decision_problem(decisions, reward)
        if not rewards:
            raise WouldaError("What is editable depends on the reward. Name at least one variable.")
        chosen = self.in_order(decisions if taught is None else taught)
        for name in chosen:
            if name not in decisions:
                raise WouldaError(f"taught names {name!r}, which is no decision. {suggest(name, decisions)}")
        return requisite.editable(self, views, rewards, chosen)

    def pi_backdoor(self, decisions: Mapping[str, Names], reward: str) -> dict[str, tuple[str, ...]]:
        """Choose what a clone of an expert reads (Zhang, Kumor and Bareinboim, 2020; Kumor et al., 2021).

        Where no inputs meet the criterion, it raises an error that names an open path.

        Args:
            decisions: The expert's actions in order, each with what a clone may see.
            reward: The variable whose distribution the clone must match.

        Returns:
            Minimal inputs for each. Drawing each action as the expert does, given those, earns the expert's reward.

        >>> Graph.parse("Z -> X -> Y; Z -> Y; X <-> W <-> Y").pi_backdoor({"X": ["Z", "W"]}, "Y")
        {'X': ('Z',)}
        """
        if not isinstance(reward, str):
            raise WouldaError(f"reward is one name, not {reward!r:.60}. For several, add a variable that they cause.")
        views, _ = self._decision_problem(decisions, reward)
        return imitation.pi_backdoor(self, views, reward)

    def policy_scopes(
        self, reward: str, manipulable: Names | None = None, observable: Names | None = None
    ) -> list[dict[str, tuple[str, ...]]]:
        """List the mixed policy scopes that are worth trying (Lee and Bareinboim, 2020).

        A scope says which variables are set, and what each sees. The others keep their natural equations.

        Args:
            reward: The variable to maximise.
            manipulable: The variables that can be set, at most 8. By default, all can.
            observable: The variables that can be seen. By default, all can. One that was set is always known.

        Returns:
            Scopes without redundant parts, each with its decisions in order. In every model with this graph, one of
            them holds a best policy. No complete test is known, so some may never be the only best.

        >>> Graph.parse("C -> X1 -> X2 -> Y; C -> Y; X2 <-> Y").policy_scopes("Y", manipulable=["X1", "X2"])
        [{'X1': ('C',)}, {'X2': ('C',)}]
        """
        return policy_scopes.policy_scopes(self, reward, self._or_all(manipulable), self._or_all(observable))

    def statements(self) -> list[str]:
        """Write the graph piece by piece.

        Returns:
            Each edge, and each variable that has none, as `parse` reads it.
        """
        arrows = [f"{written(a)} -> {written(b)}" for a in self.nodes for b in self.children(a)]
        pairs = [(a, b) for a in self.nodes for b in self.spouses(a) if self._place[a] < self._place[b]]
        arcs = [f"{written(a)} <-> {written(b)}" for a, b in pairs]
        lone = [written(v) for v in self.nodes if not (self.parents(v) or self.children(v) or self.spouses(v))]
        return arrows + arcs + lone

    def to_networkx(self) -> networkx.DiGraph:
        """Convert to networkx.

        Returns:
            A directed graph in which each `<->` is one more node, with `hidden=True` and two children.
        """
        import networkx

        digraph = networkx.DiGraph()
        digraph.add_nodes_from(self.nodes, hidden=False)
        digraph.add_edges_from(sorted(self.directed))
        for a, b in sorted(map(self.in_order, self.bidirected)):
            cause = f"U({a}, {b})"
            while cause in digraph:
                cause += "'"
            digraph.add_node(cause, hidden=True)
            digraph.add_edges_from([(cause, a), (cause, b)])
        return digraph

    @classmethod
    def from_networkx(cls, digraph: networkx.DiGraph) -> Graph:
        """Convert from networkx.

        Args:
            digraph: A directed acyclic graph. Its nodes are named as `str` writes them.

        Returns:
            The graph, with the nodes that have `hidden=True` projected out.

        >>> Graph.from_networkx(Graph.parse("X -> Y; X <-> Y").to_networkx())
        Graph.parse('X -> Y; X <-> Y')
        """
        if not (hasattr(digraph, "is_directed") and digraph.is_directed()):
            raise WouldaError(
                f"A causal graph needs directed edges. Pass a networkx.DiGraph, not a {type(digraph).__name__}."
            )
        if len(set(map(str, digraph))) < len(digraph):
            raise WouldaError("Two nodes have the same name when written as text, as 1 and '1' do. Rename one.")
        whole = cls(map(str, digraph), [(str(a), str(b)) for a, b in digraph.edges()])
        return whole.project(str(node) for node, hidden in digraph.nodes(data="hidden") if not hidden)

    def plot(self, ax: Axes | None = None, highlight: Names = ()) -> Axes:
        """Draw with matplotlib: causes to the left, and hidden common causes as dashed arcs.

        Args:
            ax: The axes to fill. By default, it makes a figure of the drawing's own size.
            highlight: The variables to colour.

        Returns:
            The axes.
        """
        return self.draw(highlight=highlight).plot(ax)

    def draw(self, path: str | os.PathLike[str] | None = None, highlight: Names = ()) -> Drawing:
        """Make a picture, which shows itself in a notebook.

        Args:
            path: A .png, .svg or .pdf file to save it in.
            highlight: The variables to colour.

        Returns:
            The picture.
        """
        from woulda.scm_core.graphs.drawing import Drawing  # It loads SciPy.

        drawing = Drawing(self, self._known(highlight))
        if path is not None:
            drawing.save(path)
        return drawing

    def _repr_svg_(self) -> str | None:
        from woulda.scm_core.graphs.drawing import drawable

        return self.draw().svg() if drawable(self) else None

    _repr_html_ = _repr_svg_

    def _decision_problem(self, decisions: Mapping[str, Names], reward: Names) -> tuple[Views, Nodes]:
        if not isinstance(decisions, Mapping):
            raise WouldaError(f'decisions is a dict of what each sees, such as {{"X": ["Z"]}}, not {decisions!r:.60}.')
        _, rewards = self._roles(decisions, reward)
        views = {decision: self.in_order(seen) for decision, seen in decisions.items()}
        try:
            requisite.rewired(self, views)
        except WouldaError as error:
            cycle = str(error).partition("a cycle: ")[2].partition(". ")[0]
            raise WouldaError(f"A decision cannot see its own effect, as in {cycle}. Take that off its list.") from None
        return views, rewards

    def _or_all(self, names: Names | None) -> Nodes:
        return frozenset(self.nodes) if names is None else self._known(names)

    def _roles(self, *roles: Names) -> list[Nodes]:
        sets = [self._known(names) for names in roles]
        for first, second in combinations(sets, 2):
            if shared := first & second:
                raise WouldaError(f"{listing(sorted(shared))} cannot have two roles in one question. Name it once.")
        return sets

    def __str__(self) -> str:
        return "; ".join(self.statements())

    def __repr__(self) -> str:
        return f"Graph.parse({str(self)!r})"


def _without_latents(diagram: Diagram) -> Graph:
    whole = Graph(diagram.nodes, diagram.directed, diagram.bidirected)
    return whole.project(set(diagram.nodes).difference(diagram.latent))
