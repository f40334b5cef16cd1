"""Likelihood weighting for several equations at once: which draw explains each observed value, and in what order."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Protocol

import numpy as np

from woulda.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr
from woulda.scm_core.noise import Noise
from woulda.scm_core.queries.posterior import invert, routes
from woulda.scm_core.queries.worlds import origin
from woulda.scm_core.system import System, blame

MAX_DEPTH = 60  # of operations and variables, between an observed value and the draw that explains it
_MOST_TRIED_ALONE = 100


class KeptNoise(Noise, Protocol):
    """Noise for `rows` rows that hands out whatever is in `drawn`, and keeps its own draws there."""

    rows: int
    drawn: dict[str, Array]


class Peeling:
    """Matches each variable of `evidence` with a draw that no evidence before it depends on, where there is one.

    `known` names all whose values will be given: the evidence, and any inputs. Those that are `finite` are solved for a
    discrete draw. Sites that are `taken` stay as they are. `solved` lists variables, with their equations written out
    as far as their free sites; those that are only `checked` are met by rejection.
    """

    def __init__(
        self,
        system: System,
        known: Collection[str],
        evidence: Iterable[str],
        finite: Collection[str],
        taken: Collection[str] = (),
    ) -> None:
        self.system, self._known, self._finite, self._taken = system, known, finite, taken
        self.solved: list[tuple[str, Expr, set[str]]] = []
        self.checked: list[str] = []
        self.met_fault = False  # in some row of a variable that `weigh` has computed
        self.unsolved: set[str] = set()  # those of `solved` that `weigh` could only check, in some row
        self._reads = Counter[str]()
        self._peel(list(evidence))

    def weigh(self, values: dict[str, Array], noise: KeptNoise, strict: bool = False) -> tuple[Array, Array]:
        """Solve `noise` for the known `values`. Returns each row's log weight, and how many densities are in it.

        Where all rows have the same evidence, be `strict`: a density that cannot be worked out is then noticed.
        """
        log_weight, densities = np.zeros(noise.rows), np.zeros(noise.rows, int)
        for name, expr, sites in [*self.solved, *((name, self._equation(name), set[str]()) for name in self.checked)]:
            self._compute(expr.names, values, noise)
            with blame(name):
                found = invert(expr, values[name], values, noise, sites)
            if strict and sites and found.unsolved.any():
                if np.isfinite(found.log_weight[found.unsolved]).any():
                    self.unsolved.add(name)
                else:
                    _require_atoms(
                        name, Evaluator(values, noise.rows, noise, lenient=True).result(expr)[found.unsolved]
                    )
            noise.drawn |= found.noise
            log_weight, densities = log_weight + found.log_weight, densities + found.is_density
        return log_weight, densities

    def _peel(self, remaining: list[str]) -> None:
        """Evidence with a draw of its own is solved last. Without it, other evidence may have one."""
        self._count(remaining, 1)
        while remaining:
            stuck = []
            for name in reversed(remaining):
                sites: set[str] = set()
                expr = self._isolate(self._equation(name), name in self._finite, sites, MAX_DEPTH)
                if sites:
                    self.solved.append((name, expr, sites))
                    self._count([name], -1)
                else:
                    stuck.append(name)
            if len(stuck) == len(remaining):
                dropped = dict.fromkeys(self._least_solvable(stuck))
                self.checked += dropped
                self._count(dropped, -1)
                stuck = [name for name in stuck if name not in dropped]
            remaining = stuck[::-1]
        self.solved.reverse()

    def _least_solvable(self, stuck: list[str]) -> list[str]:
        """The evidence to meet by rejection: what is finite, or could not be solved even alone."""
        if finite := [name for name in stuck if name in self._finite]:
            return finite
        reads, hopeless = self._reads, []
        for name in stuck[:_MOST_TRIED_ALONE]:
            self._reads, sites = Counter(), set[str]()
            self._count([name], 1)
            self._isolate(self._equation(name), False, sites, MAX_DEPTH)
            hopeless += [] if sites else [name]
        self._reads = reads
        return hopeless or stuck[: (len(stuck) + 1) // 2]

    def _count(self, names: Iterable[str], change: int) -> None:
        """Count in, or out, what these variables read, back to other observed ones."""
        queue = list(names)
        while queue:
            for read in _occurrences(self.system.equations[queue.pop()]):
                before = self._reads[read]
                self._reads[read] += change
                if not (before and self._reads[read]) and read in self.system.equations and read not in self._known:
                    queue.append(read)

    def _isolate(self, expr: Expr, discrete: bool, sites: set[str], depth: int) -> Expr:
        """Add to `sites` the draws that `expr` can be solved for, and write out the variables on the way to them."""
        if expr.op in DISTRIBUTIONS:
            site = expr.value.name
            if (expr.op in DISCRETE) == discrete and self._reads[site] <= 1 and site not in self._taken:
                sites.add(site)
            return expr
        if depth <= 0 or (expr.op == "name" and (self._reads[expr.value] > 1 or expr.value in self._known)):
            return expr
        inner: set[str] = set()
        if expr.op == "name":
            written = self._isolate(self._equation(expr.value), discrete, inner, depth - 1)
        else:
            args = list(expr.args)
            for place in sorted(routes(expr), key=lambda place: self._has_parents(expr.args[place])):
                spare = inner and expr.op != "if"  # It is needed only in rows where the first has no effect.
                args[place] = self._isolate(args[place], discrete, inner, min(depth - 1, 3) if spare else depth - 1)
            written = expr.over(*args)
        sites |= inner
        return written if inner else expr

    def _has_parents(self, expr: Expr) -> bool:
        return any(name not in self._known and self.system.equations[name].names for name in expr.names)

    def _equation(self, name: str) -> Expr:
        expr, listed = self.system.equations[name], self.system.declared.get(name)
        return expr if listed is None else Expr("listed", (expr,), listed)

    def _compute(self, names: Collection[str], values: dict[str, Array], noise: KeptNoise) -> None:
        """Add `names` to `values`. A fault may lie in a row that the evidence rules out, so none is raised yet."""
        system, queue = self.system, list(names)
        evaluator = Evaluator(values, noise.rows, noise, lenient=True)
        while queue:
            name = queue.pop()
            if name in values:
                continue
            if missing := [parent for parent in system.equations[name].names if parent not in values]:
                queue += [name, *missing]
            else:
                values[name] = evaluator.result(system.equations[name], system.declared.get(name))
        self.met_fault |= bool(evaluator.faults)


def _occurrences(expr: Expr) -> list[str]:
    """Each variable and site, as often as it is read. Only one branch of a condition is read in any row."""
    if expr.op == "if":
        test, then, otherwise = map(_occurrences, expr.args)
        return [*test, *(Counter(then) | Counter(otherwise)).elements()]
    found = [expr.value] if expr.op == "name" else [expr.value.name] if expr.op in DISTRIBUTIONS else []
    for arg in expr.args:
        found += _occurrences(arg)
    return found


def _require_atoms(name: str, values: Array) -> None:
    """Rows that could not be solved may be dropped only if they had no density at the observed value either."""
    _, counts = np.unique(values, return_counts=True)
    if values.dtype.kind == "f" and (counts == 1).sum() > max(3, len(values) // 20):
        raise not_invertible([name])


def not_invertible(names: Iterable[str]) -> WouldaError:
    """The error for an exact value of a continuous variable that cannot be traced back to noise."""
    shown = ", ".join(dict.fromkeys(origin(name) for name in list(names)[:8]))
    return WouldaError(
        f"The evidence on {shown} has probability zero, or its equation cannot be solved for a draw of its own. Give a "
        "range instead, as in 1.9 < Y < 2.1, or give a Python equation an `abduct` attribute."
    )
