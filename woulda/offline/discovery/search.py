"""The discovery methods behind one function, with undetermined edges kept undetermined."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS
from woulda._base.tables import TableLike
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, import_extra, listing, suggest, whole
from woulda.offline.discovery.fci import Fci
from woulda.offline.discovery.ges import Ges
from woulda.offline.discovery.learned import CIRCLE, HEAD, TAIL, LearnedGraph, edges_of
from woulda.offline.discovery.sample import ContingencyTables, Correlations, Sample

_METHODS = ("pc", "fci", "ges", "lingam", "anm")
_TESTS = {
    "chisq": "Columns are treated as categories.",
    "fisherz": "Dependence is taken to be linear; test='kci' looks for any kind.",
    "kci": "Kernel tests look for any kind of dependence.",
}
_OPERATIONS_A_TEST = 1000
_KERNEL_ROWS = 500  # Kernel methods take time cubic in the rows.
_KERNEL_COLUMNS = 12  # With so few rows, they cannot tell more apart.
_NO_CONFOUNDERS = "Assumes that no hidden variable affects two columns; fci does not."


def discover(
    data: Log | TableLike,
    method: str = "pc",
    *,
    columns: Sequence[str] | None = None,
    alpha: float = 0.01,
    test: str | None = None,
    depth: int = 4,
    seed: int = 0,
) -> LearnedGraph:
    """Learn a causal graph from a table of observations. It needs the `discover` extra.

    Args:
        data: A path, a pandas or polars table, a dict of columns, or a `Log`.
        method: "pc" or "fci" (Spirtes, Glymour and Scheines, 2000), "ges" (Chickering, 2002), "lingam" (Shimizu et
            al., 2011) or "anm" (Hoyer et al., 2009).
        columns: The columns to use. By default all, but for those that a log has for itself, such as `episode`.
        alpha: The level of the independence tests.
        test: "chisq", "fisherz" or "kci". By default it is chosen from the columns.
        depth: The most columns that a test holds fixed.
        seed: Picks the rows for kernel tests.

    Returns:
        The graph, with the directions that the data cannot settle left open: a CPDAG from "pc" and "ges", and a PAG
        from "fci".

    Examples:
        >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 1000))
        >>> discover({"A": a, "B": b, "C": a + b + noise})
        A -> C; B -> C
    """
    if method not in _METHODS:
        raise WouldaError(f"There is no discovery method {method!r}. {suggest(method, _METHODS)}")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise WouldaError(f"alpha is the level of a test, so it must lie between 0 and 1, unlike {alpha!r:.60}.")
    depth = whole("depth", depth, least=0)
    seed = whole("seed", seed, least=0)
    sample = Sample.read(data, columns)
    if method in ("lingam", "anm") and sample.discrete:
        raise WouldaError(f"{method} needs continuous columns, and these have few values. Use pc, fci or ges.")
    test = _chosen_test(test, method, sample)
    rows = sample.codes() if test == "chisq" else sample.standardised()
    search = _Discovery(sample.names, rows, test, float(alpha), depth, seed)
    with warnings.catch_warnings(action="ignore"):
        marks = _without_cycles(getattr(search, method)(), CIRCLE if method == "fci" else TAIL)
    return LearnedGraph(sample.names, edges_of(sample.names, marks), tuple(dict.fromkeys(search.notes)))


def _chosen_test(test: str | None, method: str, sample: Sample) -> str:
    if not test and sample.discrete:
        return "chisq"
    if not test:
        return "kci" if method == "anm" else "fisherz"
    allowed = {"ges": ["chisq", "fisherz"], "lingam": ["fisherz"], "anm": ["kci", "fisherz"]}.get(method, list(_TESTS))
    if test not in allowed:
        raise WouldaError(f"{method} cannot use the test {test!r}. {suggest(test, allowed)}")
    return test


@dataclass
class _Discovery:
    """The methods, on one table. Each returns a matrix of marks, and adds its assumptions to the `notes`."""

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
        marks = found.G.graph
        if (marks != 0).sum(axis=1).max() > self.depth + 1:
            self._note_depth()
        clashes = (marks == HEAD) & (marks.T == HEAD)
        if clashes.any():
            self.notes.append("Some tests contradict each other, which hints at a hidden cause or too few rows.")
        return np.where(clashes, TAIL, marks)

    def fci(self) -> Array:
        self.notes += ["Allows hidden causes. An arrow may stand for an indirect effect.", _TESTS[self.test]]
        p_value = _library("utils.cit").CIT(self._tested_rows(), self._test())
        search = Fci(len(self.names), lambda x, y, given: p_value(x, y, given) > self.alpha, self.depth)
        marks = search.run()
        if search.cut_short:
            self._note_depth()
        return marks

    def ges(self) -> Array:
        """causal-learn's search takes only its own scores, and its BDeu is slow, and undefined on two columns."""
        if self.test == "chisq":
            self.notes += [_NO_CONFOUNDERS, _TESTS["chisq"]]
            return Ges(len(self.names), ContingencyTables(self.rows).bdeu).run()
        self.notes += [_NO_CONFOUNDERS, "Equations are taken to be linear."]
        return np.asarray(_library("search.ScoreBased.GES").ges(self.rows, "local_score_BIC")["G"].graph)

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
        return np.asarray(HEAD * (weights != 0) + TAIL * (weights.T != 0))

    def anm(self) -> Array:
        """PC, and then a direction for each open edge whose residuals are independent of the cause one way only."""
        marks = self.pc()
        rows = self._kernel_rows()
        self.notes.append("Noise is taken to be added to a non-linear function of the cause.")
        model = _library("search.FCMBased.ANM.ANM").ANM()
        for i, j in np.argwhere(np.triu((marks == TAIL) & (marks.T == TAIL))):
            forward, backward = (p > self.alpha for p in model.cause_or_effect(rows[:, [i]], rows[:, [j]]))
            if forward and not backward:
                marks[j, i] = HEAD
            elif backward and not forward:
                marks[i, j] = HEAD
        return marks

    def _test(self) -> str:
        """The name under which causal-learn finds the test."""
        if self.test == "kci":
            return "kci"
        tests = _library("utils.cit")
        name = f"woulda-{self.test}"
        kind = ContingencyTables if self.test == "chisq" else Correlations
        limit = MAX_OPERATIONS // _OPERATIONS_A_TEST

        class Test(tests.CIT_Base):  # type: ignore[name-defined,misc]
            def __init__(self, rows: Array) -> None:
                self.method = name
                self.p_value = cache(kind(rows).p_value)

            def __call__(self, x: int, y: int, given: Iterable[int] = ()) -> float:
                if self.p_value.cache_info().misses > limit:
                    raise WouldaError(
                        f"The search needs over {limit:,} tests, as so many columns stay linked. Lower the depth, "
                        "or name fewer columns."
                    )
                return self.p_value(min(x, y), max(x, y), tuple(sorted(set(given))))

        tests.register_ci_test(name, Test)
        return name

    def _note_depth(self) -> None:
        self.notes.append(f"Tests held at most {self.depth} columns fixed; a greater depth might remove more edges.")

    def _tested_rows(self) -> Array:
        if self.test != "kci":
            return self.rows
        if len(self.names) > _KERNEL_COLUMNS:
            raise WouldaError(
                f"Kernel tests take at most {_KERNEL_COLUMNS} columns. Name fewer, or use test='fisherz'."
            )
        return self._kernel_rows()

    def _kernel_rows(self) -> Array:
        if len(self.rows) <= _KERNEL_ROWS:
            return self.rows
        self.notes.append(
            f"Kernel tests used {_KERNEL_ROWS} of the {len(self.rows):,} rows, drawn with seed {self.seed}."
        )
        return np.random.default_rng(self.seed).choice(self.rows, _KERNEL_ROWS, replace=False)


def _library(module: str) -> Any:
    return import_extra(f"causallearn.{module}", "discover", "Learning a graph from data")


def _without_cycles(marks: Array, unknown: int) -> Array:
    """Mistaken tests can direct edges in a circle. At least one is wrong, so all get the `unknown` mark."""
    from scipy.sparse.csgraph import connected_components

    arrows = (marks != HEAD) & (marks.T == HEAD)
    _, part = connected_components(arrows, connection="strong")
    looped = arrows & (part[:, None] == part)
    return np.where(looped | looped.T, unknown, marks)
