"""The discovery methods of causal-learn behind one function, with undetermined edges kept undetermined.

Methods exchange causal-learn's matrix of marks: `marks[i, j]` is the mark at i's end of the edge between i and j.
"""

import contextlib
import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from types import FunctionType
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.errors import WouldaError, import_extra, listing, suggest, whole
from woulda.experiments.discovery.learned import Edge, LearnedGraph
from woulda.experiments.discovery.sample import Sample
from woulda.experiments.discovery.statistics import Correlations, Counts

MAX_TESTS = 2_000_000
_METHODS = ("pc", "fci", "ges", "lingam", "anm")
_TAIL, _HEAD, _CIRCLE = -1, 1, 2
_KINDS = {
    (_TAIL, _HEAD): "->",
    (_TAIL, _TAIL): "--",
    (_HEAD, _HEAD): "<->",
    (_CIRCLE, _HEAD): "o->",
    (_CIRCLE, _CIRCLE): "o-o",
    (_TAIL, _CIRCLE): "o-o",  # arises only from selection, which the search does not model
}
_TESTS = {
    "chisq": "Columns are treated as categories.",
    "fisherz": "Dependence is taken to be linear; test='kci' looks for any kind.",
    "kci": "Kernel tests look for any kind of dependence.",
}
_KERNEL_ROWS, _KERNEL_COLUMNS = 500, 12  # kernel methods take time cubic in the rows
_NO_CONFOUNDERS = "Assumes that no hidden variable affects two columns; fci does not."


def discover(
    data: Any,
    method: str = "pc",
    *,
    columns: Sequence[str] | None = None,
    alpha: float = 0.01,
    test: str | None = None,
    depth: int = 4,
    seed: int = 0,
) -> LearnedGraph:
    """Learn a graph from a table of observations (a path, a pandas or polars table, or a dict of columns).

    `method` is "pc" or "fci" (Spirtes, Glymour and Scheines, 2000), "ges" (Chickering, 2002), "lingam" (Shimizu et al.,
    2011) or "anm" (Hoyer et al., 2009). `test` is "chisq", "fisherz" or "kci", chosen from the columns by default, and
    `alpha` is its level. A test holds at most `depth` columns fixed. `seed` picks the rows for kernel tests.
    Needs the `discover` extra.

    >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 1000))
    >>> discover({"A": a, "B": b, "C": a + b + noise})
    A -> C; B -> C
    """
    if method not in _METHODS:
        raise WouldaError(f"There is no discovery method {method!r}. {suggest(method, _METHODS)}")
    if not 0 < alpha < 1:
        raise WouldaError(f"alpha is the level of a test, so it must lie between 0 and 1, unlike {alpha}.")
    depth, seed = whole("depth", depth, least=0), whole("seed", seed, least=0)
    sample = Sample.read(data, columns)
    if method in ("lingam", "anm") and sample.discrete:
        raise WouldaError(f"{method} needs continuous columns, and these have few values. Use pc, fci or ges.")
    allowed = {"ges": ["chisq", "fisherz"], "lingam": ["fisherz"], "anm": ["kci", "fisherz"]}.get(method, list(_TESTS))
    test = test or ("chisq" if sample.discrete else "kci" if method == "anm" else "fisherz")
    if test not in allowed:
        raise WouldaError(f"{method} cannot use the test {test!r}. {suggest(test, allowed)}")
    rows = sample.codes() if test == "chisq" else sample.standardised()
    search = _Search(sample.names, rows, test, alpha, depth, seed)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):  # FCI prints as it goes
        marks = getattr(search, method)()
    return LearnedGraph(sample.names, _edges(sample.names, _without_cycles(marks)), tuple(dict.fromkeys(search.notes)))


@dataclass
class _Search:
    names: tuple[str, ...]
    rows: Array
    test: str
    alpha: float
    depth: int
    seed: int
    notes: list[str] = field(default_factory=list)

    def pc(self) -> Array:
        """Colliders that contradict each other are left undetermined, not settled by the order of the columns."""
        self.notes += [_NO_CONFOUNDERS, _TESTS[self.test]]
        pc = _library("search.ConstraintBased.PC").pc
        found = pc(self._tested_rows(), self.alpha, self._test(), uc_priority=1, max_k=self.depth, show_progress=False)
        marks = self._noting_depth(found.G.graph)
        clashes = (marks == _HEAD) & (marks.T == _HEAD)
        if clashes.any():
            self.notes.append("Some tests contradict each other, which hints at a hidden cause or too few rows.")
        return np.where(clashes, _TAIL, marks)

    def fci(self) -> Array:
        self.notes += ["Allows hidden causes. An arrow may stand for an indirect effect.", _TESTS[self.test]]
        fci = _library("search.ConstraintBased.FCI").fci
        found, _ = fci(self._tested_rows(), self._test(), self.alpha, self.depth, show_progress=False)
        return self._noting_depth(found.graph)

    def ges(self) -> Array:
        counts = self.test == "chisq"
        self.notes += [_NO_CONFOUNDERS, _TESTS["chisq"] if counts else "Equations are taken to be linear."]
        ges = _library("search.ScoreBased.GES").ges
        if counts:  # it takes scores only by name, and its own BDeu is slow, and undefined on two columns
            bdeu = Counts(self.rows).bdeu
            scores = {"local_score_BDeu": lambda rows, child, parents, _: bdeu(child, parents)}
            ges = FunctionType(ges.__code__, ges.__globals__ | scores, argdefs=ges.__defaults__)
        return np.asarray(ges(self.rows, "local_score_BDeu" if counts else "local_score_BIC")["G"].graph)

    def lingam(self) -> Array:
        """DirectLiNGAM directs every edge, even by chance. That is trusted only if at most one noise looks normal."""
        from scipy.stats import normaltest

        weights = _library("search.FCMBased.lingam").DirectLiNGAM(self.seed).fit(self.rows).adjacency_matrix_
        normal = normaltest(self.rows - self.rows @ weights.T).pvalue > self.alpha
        if normal.sum() > 1:
            self.notes.append(
                f"The noise of {listing(np.array(self.names)[normal].tolist())} looks normal, so LiNGAM cannot tell "
                "causes from effects. This is the result of ges."
            )
            return self.ges()
        self.notes += [_NO_CONFOUNDERS, "Equations are taken to be linear, with noise that is not normal."]
        return np.asarray(_HEAD * (weights != 0) + _TAIL * (weights.T != 0))

    def anm(self) -> Array:
        """PC, and then a direction for each open edge whose residuals are independent of the cause one way only."""
        marks, rows = self.pc(), self._kernel_rows()
        self.notes.append("Noise is taken to be added to a non-linear function of the cause.")
        model = _library("search.FCMBased.ANM.ANM").ANM()
        for i, j in np.argwhere(np.triu((marks == _TAIL) & (marks.T == _TAIL))):
            forward, backward = (p > self.alpha for p in model.cause_or_effect(rows[:, [i]], rows[:, [j]]))
            if forward != backward:
                marks[(j, i) if forward else (i, j)] = _HEAD
        return marks

    def _test(self) -> str:
        """The name under which causal-learn finds the test."""
        if self.test == "kci":
            return "kci"
        tests, name, kind = (
            _library("utils.cit"),
            f"woulda-{self.test}",
            Counts if self.test == "chisq" else Correlations,
        )

        class Test(tests.CIT_Base):  # type: ignore[name-defined,misc]
            def __init__(self, rows: Array) -> None:
                self.method, self.p_value = name, cache(kind(rows).p_value)

            def __call__(self, x: int, y: int, given: Iterable[int] = ()) -> float:
                if self.p_value.cache_info().misses > MAX_TESTS:
                    raise WouldaError(
                        f"The search needs over {MAX_TESTS:,} tests, as so many columns stay linked. Lower the depth, "
                        "or name fewer columns."
                    )
                return self.p_value(min(x, y), max(x, y), tuple(sorted(set(given))))

        tests.register_ci_test(name, Test)
        return name

    def _noting_depth(self, marks: Array) -> Array:
        if (marks != 0).sum(axis=1).max() > self.depth + 1:
            self.notes.append(
                f"Tests held at most {self.depth} columns fixed; a greater depth might remove more edges."
            )
        return marks

    def _tested_rows(self) -> Array:
        if self.test == "kci" and len(self.names) > _KERNEL_COLUMNS:
            raise WouldaError(
                f"Kernel tests take at most {_KERNEL_COLUMNS} columns. Name fewer, or use test='fisherz'."
            )
        return self._kernel_rows() if self.test == "kci" else self.rows

    def _kernel_rows(self) -> Array:
        if len(self.rows) <= _KERNEL_ROWS:
            return self.rows
        self.notes.append(
            f"Kernel tests used {_KERNEL_ROWS} of the {len(self.rows):,} rows, drawn with seed {self.seed}."
        )
        return np.random.default_rng(self.seed).choice(self.rows, _KERNEL_ROWS, replace=False)


def _library(module: str) -> Any:
    return import_extra(f"causallearn.{module}", "discover", "Learning a graph from data")


def _without_cycles(marks: Array) -> Array:
    """Mistaken tests can direct edges in a circle. At least one is wrong, so none of them is trusted."""
    from scipy.sparse.csgraph import connected_components

    arrows = (marks != _HEAD) & (marks.T == _HEAD)
    part = connected_components(arrows, connection="strong")[1]
    looped = arrows & (part[:, None] == part)
    return np.where(looped | looped.T, _CIRCLE if (marks == _CIRCLE).any() else _TAIL, marks)


def _edges(names: tuple[str, ...], marks: Array) -> tuple[Edge, ...]:
    edges = []
    for i, j in combinations(range(len(names)), 2):
        if marks[i, j]:
            left, right = (i, j) if (marks[i, j], marks[j, i]) in _KINDS else (j, i)
            edges.append(Edge(names[left], _KINDS[marks[left, right], marks[right, left]], names[right]))
    return tuple(sorted(edges))
