"""Independent rows of a model, drawn a column at a time. A longer sample starts with a shorter one."""

import contextlib
import math
import numbers
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.columns import GROUP, fill_finite, fill_linear, fill_normal, fill_uniform
from woulda.scm_core.finite.network import Node
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.labels import is_text, positions
from woulda.scm_core.language.spelling import quoted
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import Law, noise_key, resolve_seed
from woulda.scm_core.queries.gaussian import Form, NotLinearError, linear_form
from woulda.scm_core.queries.sampled import posterior_rows
from woulda.scm_core.queries.text import Question
from woulda.scm_core.queries.twin import Twin
from woulda.scm_core.system import fault_in

MAX_SAMPLED_CELLS = 2_000_000_000
_BLOCK_ROWS, _BLOCK_CELLS = 2**17, 2**24
_MOST_CUTS = 16  # Past this, bisecting beats comparing with each.

_plans: "weakref.WeakKeyDictionary[SCM, dict[tuple[str, ...], _Plan]]" = weakref.WeakKeyDictionary()


def sample(scm: SCM, n: int, seed: int | None, names: Sequence[str]) -> pl.DataFrame:
    """A table of `n` rows. Labelled variables are `Enum` columns."""
    scm.require_one_step("Sample")
    plans = _plans.setdefault(scm, {})
    plan = plans.get(tuple(names)) or plans.setdefault(tuple(names), _Plan(scm, names))
    most = MAX_SAMPLED_CELLS // plan.width
    if not isinstance(n, numbers.Integral) or not 0 < n <= most:
        raise WouldaError(f"The number of rows must be a whole number from 1 to {most:,}, not {n!r}.")
    n, seed = int(n), resolve_seed(seed)
    if scm.evidence:
        twin = Twin(scm, Question("rows", [quoted(name) for name in names], [], []))
        drawn = zip(names, posterior_rows(twin, n, seed), strict=True)
        return pl.DataFrame([column(name, rows, scm.network.values.get(name)) for name, rows in drawn])
    step = GROUP * max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // plan.width) // GROUP)
    blocks = [plan.draw(scm, RowNoise(seed, first, min(step, n - first))) for first in range(0, n, step)]
    return pl.concat(blocks, how="vertical_relaxed", rechunk=False) if blocks[1:] else blocks[0]


def column(name: str, rows: Array, values: Array | None) -> pl.Series:
    """A variable's rows as a column, given its values where it is finite."""
    if values is None or not is_text(values):
        return pl.Series(name, rows)
    return _labels(name, values)[positions(values, rows)]


@dataclass(frozen=True)
class RowNoise:
    """The noise of `rows` consecutive rows of a sample. `first` is a multiple of `GROUP`."""

    seed: int
    first: int
    rows: int

    @property
    def padded(self) -> int:
        """`rows`, rounded up to whole groups."""
        return -(-self.rows // GROUP) * GROUP

    def key(self, site: str) -> np.int64:
        """The generator's key for one site."""
        return noise_key(self.seed, "sample", site)

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        draws, padded = np.empty((math.prod(shape), self.rows)), np.empty(self.padded)
        key, scratch = self.key(site), np.empty((2, GROUP), np.uint32)
        for element, out in enumerate(draws):
            if law == "normal":
                fill_normal(key, self.first, element, padded)
            else:
                fill_uniform(key, self.first, element, scratch, padded)
            out[:] = padded[: self.rows]
        return (-np.log(-np.log(draws)) if law == "gumbel" else draws).T.reshape(self.rows, *shape)


class _Plan:
    """How each variable behind `names` is drawn: from tables, as a linear form, or else by the evaluator."""

    def __init__(self, scm: SCM, names: Sequence[str]) -> None:
        self.names, nodes, finite = names, scm.network.nodes, scm.network.tabulated()
        self.rest = [] if all(name in finite for name in names) else scm.system.ancestors(names)
        needed = scm.network.ancestors(name for name in self.rest or names if name in finite)
        self.rest = [name for name in self.rest if name not in finite]
        self.slots = {name: slot for slot, name in enumerate(needed)}
        self.links = [
            np.array([(self.slots[p], len(nodes[p].values)) for p in nodes[name].parents], np.int64).reshape(-1, 2)
            for name in needed
        ]
        self.cuts = [_high_words(nodes[name]) for name in needed]
        listed = {name: nodes[name].values for name in names if name in nodes}
        self.labels = {name: _labels(name, values) for name, values in listed.items() if is_text(values)}
        self.forms = dict(_linear_forms(scm, self.rest))
        read = [parent for name in self.rest for parent in scm.system.equations[name].names]
        self.decoded = [
            name for name in dict.fromkeys([*read, *(n for n in names if n not in self.labels)]) if name in finite
        ]
        terms = [term for form in self.forms.values() for term in form if term and "#" not in term]
        self.reals = {name: slot for slot, name in enumerate(dict.fromkeys([*self.forms, *terms]))}
        self.width = max(1, len(needed) + sum(scm.probe[name][0].size for name in self.rest))

    def draw(self, scm: SCM, noise: RowNoise) -> pl.DataFrame:
        """One block of rows. Columns share a few large arrays, which are mapped faster than many small ones."""
        rows, states = noise.rows, self._draw_finite(scm, noise)
        values, whole = {}, np.empty((len(self.decoded), rows), np.int64)
        for name, out in zip(self.decoded, whole, strict=True):
            listed, at = scm.network.values[name], states[self.slots[name], :rows]
            values[name] = listed.take(at, out=out if listed.dtype == out.dtype else None, mode="clip")
        self._draw_rest(scm, noise, values)
        return pl.DataFrame(
            [
                self.labels[name][states[self.slots[name], :rows]]
                if name in self.labels and name in self.slots
                else column(name, values[name], scm.network.values.get(name))
                for name in self.names
            ]
        )

    def _draw_finite(self, scm: SCM, noise: RowNoise) -> Array:
        states, scratch = np.empty((len(self.slots), noise.padded), np.uint32), np.empty((3, GROUP), np.uint32)
        for name, links, cuts, out in zip(self.slots, self.links, self.cuts, states, strict=True):
            node = scm.network.nodes[name]
            if cuts is None or not fill_finite(noise.key(node.site), noise.first, states, links, cuts, scratch, out):
                cells = np.zeros(noise.rows, np.uint32)
                for slot, size in links.tolist():
                    cells = cells * size + states[slot, : noise.rows]
                out[: noise.rows], out[noise.rows :] = _look_up(name, node, cells, noise), 0
            elif node.kind == "bernoulli":
                out ^= 1
        return states

    def _draw_rest(self, scm: SCM, noise: RowNoise, values: dict[str, Array]) -> None:
        reals, stored = np.empty((len(self.reals), noise.padded)), set[str]()
        reals[:, noise.rows :] = 0
        for name in self.rest:
            if name in self.forms:
                form, out = dict(self.forms[name]), reals[self.reals[name]]
                intercept, sd = form.pop("", 0.0), 0.0
                if not any("#" in term for term in form):
                    out[:] = 0
                for term in list(form):
                    if "#" in term:
                        sd = form.pop(term)
                        fill_normal(noise.key(term), noise.first, 0, out)
                    elif term not in stored:
                        reals[self.reals[term], : noise.rows] = values[term]
                stored.update([*form, name])
                terms, weights = np.array([self.reals[term] for term in form], np.int64), np.array([*form.values()])
                if fill_linear(reals, terms, weights, intercept, sd, out):
                    values[name] = out[: noise.rows]
                    continue
                stored.remove(name)
            scm.system.run(values, noise.rows, noise, [name])


def _labels(name: str, values: Array) -> pl.Series:
    return pl.Series(name, values.tolist(), dtype=pl.Enum(values.tolist()))


def _cuts(node: Node) -> Array:
    """`[row of the table, cut]`. A `bernoulli` is 1 below its cut."""
    table = node.table.reshape(-1, len(node.values))
    return table[:, 1:] if node.kind == "bernoulli" else cut_points(table)


def _high_words(node: Node) -> Array | None:
    """A draw's cuts as `fill_finite` takes them, if it suits that kernel."""
    if node.kind not in ("bernoulli", "categorical") or len(node.values) > _MOST_CUTS + 1:
        return None
    return np.ascontiguousarray(np.minimum(_cuts(node).T * 2**32, 2**32 - 1), np.uint32)


def _look_up(name: str, node: Node, cells: Array, noise: RowNoise) -> Array:
    """Any node's positions, from the row of its table that each row of the sample reads."""
    width = len(node.values)
    if node.kind == "table":
        found = node.table.take(cells)
        if node.faults and found.min() < 0:
            raise fault_in(name, node.faults[-1 - found.min()])
        return found
    if node.kind == "gumbel_max":
        with np.errstate(divide="ignore"):
            logits = np.log(node.table.reshape(-1, width))
        return np.asarray((logits.take(cells, axis=0) + noise(node.site, "gumbel", (width,))).argmax(axis=1))
    cuts, draws, passed = _cuts(node), noise(node.site, "uniform", ()), np.zeros(len(cells), np.int64)
    for bit in reversed(range((width - 1).bit_length())):
        tried = passed + 2**bit
        passed = np.where((tried < width) & (draws >= cuts[cells, np.minimum(tried, width - 1) - 1]), tried, passed)
    return 1 - passed if node.kind == "bernoulli" else passed


def _linear_forms(scm: SCM, names: Iterable[str]) -> Iterable[tuple[str, Form]]:
    """The variables that are linear in single numbers and in at most one normal draw."""
    for name in names:
        expr = scm.system.equations[name]
        numeric = all(scm.probe[each].ndim == 1 and not is_text(scm.probe[each]) for each in (name, *expr.names))
        if numeric and scm.probe[name].dtype.kind == "f" and name not in scm.system.declared:
            with contextlib.suppress(NotLinearError):
                form = linear_form(expr, {})
                if sum("#" in term for term in form) <= 1:
                    yield name, form
