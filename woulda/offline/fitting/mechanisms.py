"""One variable's equation, fitted to its parents and written in the expression language, so that it can be saved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing
from woulda.offline.fitting.gaps import Gap
from woulda.offline.fitting.network import neural
from woulda.offline.fitting.regression import MAX_LOGIT_OUTCOMES, Terms, gaussian, independent, logits
from woulda.offline.fitting.variables import Variable, quoted
from woulda.offline.offpolicy.estimate import divide
from woulda.offline.offpolicy.estimators.features import MAX_FEATURES
from woulda.offline.offpolicy.tabulation import MAX_TABLE_ENTRIES
from woulda.scm_core.finite.network import MAX_CELLS


@dataclass
class Fitter:
    """Fits equations, and gathers their `constants` and their tables' `gaps`. `taken` holds the names in use."""

    kind: str
    coupling: str
    action: str | None
    seed: int
    taken: set[str]
    constants: dict[str, Any] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)

    def fresh(self, name: str) -> str:
        """A name that nothing else in the model has."""
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def equation(self, child: Variable, parents: Sequence[Variable]) -> str:
        """A table where the parents are finite and the rows can fill it, and otherwise a regression."""
        if not len(child.data):
            raise WouldaError(f"No row shows {child.name!r} together with its parents {_names(parents)}. Add some.")
        if child.size == 1:
            return child.literal(0)
        cells = math.prod(parent.size for parent in parents)
        fits = 0 < cells * max(child.size, 1) <= MAX_CELLS
        if self.kind == "tables" and not fits:
            raise WouldaError(
                f"{child.name!r} cannot be a table: its parents {_names(parents)} are continuous, or have too many "
                "values. Round them, or use the kind 'auto'."
            )
        filled = cells <= max(64, len(child.data) / 5) or child.size > MAX_LOGIT_OUTCOMES
        if fits and (self.kind == "tables" or not parents or (self.kind != "linear" and filled)):
            return self._table(child, parents)
        terms = self._terms(child, parents)
        if child.size:
            return logits(child, terms)
        return neural(child.data, terms, self.seed) if self.kind == "neural" else gaussian(child, terms)

    def _constant(self, name: str, table: Array, parents: Sequence[Variable]) -> str:
        rounded = np.reshape([float(f"{number:.9g}") for number in table.ravel().tolist()], table.shape)
        if not parents:
            return repr(rounded[0].tolist())
        name = self.fresh(name)
        self.constants[name] = rounded.reshape(*(parent.size for parent in parents), *table.shape[1:]).tolist()
        return quoted(name) + "".join(f"[{parent.index}]" for parent in parents)

    def _table(self, child: Variable, parents: Sequence[Variable]) -> str:
        """Frequencies, or a mean and a spread, for each combination. One that no row shows gets those of all rows."""
        shape = [parent.size for parent in parents]
        cell = np.ravel_multi_index([p.data for p in parents], shape) if parents else np.zeros(len(child.data), int)
        counts = np.bincount(cell, minlength=math.prod(shape))
        if not counts.all():
            self.gaps.append(Gap(child.name, parents, counts.reshape(shape) == 0))
        if child.size:
            joint = np.bincount(cell * child.size + child.data, minlength=len(counts) * child.size).reshape(
                len(counts), -1
            )
            table = divide(joint, counts[:, None], joint.sum(axis=0) / len(cell))
            unordered = child.labelled and child.size > 2  # their order is only that of the alphabet, or of a table
            coupling = self.coupling if self.coupling != "auto" else "gumbel_max" if unordered else "categorical"
            return f"{coupling}({self._constant(f'{child.name}_table', table, parents)})"
        means = divide(np.bincount(cell, child.data, len(counts)), counts, child.data.mean())
        squares = np.bincount(cell, (child.data - means[cell]) ** 2, len(counts))
        pooled = squares.sum() / max(len(cell) - np.count_nonzero(counts), 1)
        spreads = np.sqrt(divide(squares, counts - 1, pooled))
        mean, sd = (
            self._constant(f"{child.name}_{part}", table, parents) for part, table in (("mean", means), ("sd", spreads))
        )
        return f"normal({mean}, {sd})"

    def _terms(self, child: Variable, parents: Sequence[Variable]) -> Terms:
        """Numbers enter as they are, and labels as indicators. With 'auto', the action multiplies every other term,
        so that the best action can depend on the context.
        """
        acting = [parent for parent in parents if parent.name == self.action]
        interacts = self.kind == "auto" and len(acting) > 0
        width = sum(parent.size if parent.categorical else 1 for parent in parents) * (
            acting[0].size or 2 if interacts else 1
        )
        if width > MAX_FEATURES or width * len(child.data) > MAX_TABLE_ENTRIES:
            raise WouldaError(f"{child.name!r} would need {width:,} coefficients. Merge labels of {_names(parents)}.")
        others = {text: value for p in parents if p.name != self.action for text, value in _plain(p).items()}
        if not acting:
            return others
        own = _indicators(acting[0]) if interacts and acting[0].size else _plain(acting[0])
        if independent(others | own) < independent(others) + len(own):
            raise WouldaError(
                f"The other parents of {child.name!r} fix the action in these data, so its effect cannot be told from "
                "theirs. Log other actions, or get bounds from `woulda evaluate`."
            )
        products = {f"{a} * {b}": own[a] * others[b] for a in own for b in others} if interacts else {}
        return others | own | products


def _names(variables: Sequence[Variable]) -> str:
    return listing(variable.name for variable in variables)


def _indicators(variable: Variable) -> Terms:
    places = range(1, variable.size)
    return {f"({variable.text} == {variable.literal(place)})": (variable.data == place) * 1.0 for place in places}


def _plain(variable: Variable) -> Terms:
    return _indicators(variable) if variable.categorical else {variable.text: variable.numbers}
