"""One variable's equation, fitted to its parents and written in the expression language, so that it can be saved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing
from woulda.offline.estimation import divide, regression_fits
from woulda.offline.fitting.regression import LOGIT_OUTCOMES, Regressors, gaussian, logits, neural, rank_of
from woulda.offline.fitting.variables import TABLE_CELLS, FittedVariable, quoted

WhichSteps: TypeAlias = Literal["all", "first", "later"]


class TableGap(NamedTuple):
    """Which cells of a variable's table are `empty`, and the `steps` of an episode at which the table applies."""

    child: str
    parents: Sequence[FittedVariable]
    empty: Array
    steps: WhichSteps

    def __str__(self) -> str:
        return (
            f"{self.child}: no row shows {self.empty.sum():,} of the {self.empty.size:,} combinations of its parents. "
            "There it takes its overall distribution."
        )


@dataclass
class Fitter:
    """Fits equations, and gathers their `constants` and their tables' `gaps`. `taken` holds the names in use."""

    kind: str
    coupling: str
    action: str | None
    seed: int
    taken: set[str]
    constants: dict[str, list[object]] = field(default_factory=dict)
    gaps: list[TableGap] = field(default_factory=list)

    def fresh(self, name: str) -> str:
        """A name that nothing else in the model has."""
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def equation(self, child: FittedVariable, parents: Sequence[FittedVariable], steps: WhichSteps = "all") -> str:
        """A table where the parents are finite and the rows can fill it, and otherwise a regression."""
        if not len(child.data):
            raise WouldaError(f"No row shows {child.name!r} together with its parents {_names(parents)}. Add some.")
        if child.size == 1:
            return child.literal(0)
        cells = math.prod(parent.size for parent in parents)
        can_be_table = 0 < cells * max(child.size, 1) <= TABLE_CELLS
        if self.kind == "tables" and not can_be_table:
            raise WouldaError(
                f"{child.name!r} cannot be a table: its parents {_names(parents)} are continuous, or have too many "
                "values. Round them, or use the kind 'auto'."
            )
        suits_a_table = cells <= max(64, len(child.data) / 5) or child.size > LOGIT_OUTCOMES
        if can_be_table and (self.kind == "tables" or not parents or (self.kind != "linear" and suits_a_table)):
            return self._table(child, parents, steps)
        regressors = self._regressors(child, parents)
        if child.size:
            return logits(child, regressors)
        return neural(child, regressors, self.seed) if self.kind == "neural" else gaussian(child, regressors)

    def _table(self, child: FittedVariable, parents: Sequence[FittedVariable], steps: WhichSteps) -> str:
        """Frequencies, or a mean and a spread, for each combination. One that no row shows gets those of all rows."""
        shape = [parent.size for parent in parents]
        cell = np.ravel_multi_index([p.data for p in parents], shape) if parents else np.zeros(len(child.data), int)
        counts = np.bincount(cell, minlength=math.prod(shape))
        if not counts.all():
            self.gaps.append(TableGap(child.name, parents, counts.reshape(shape) == 0, steps))
        if child.size:
            joint = np.bincount(cell * child.size + child.data, minlength=len(counts) * child.size)
            joint = joint.reshape(len(counts), child.size)
            table = divide(joint, counts[:, None], joint.sum(axis=0) / len(cell))
            return f"{self._coupling(child)}({self._constant(f'{child.name}_table', table, parents)})"
        means = divide(np.bincount(cell, child.data, len(counts)), counts, child.data.mean())
        squares = np.bincount(cell, (child.data - means[cell]) ** 2, len(counts))
        pooled = squares.sum() / max(len(cell) - np.count_nonzero(counts), 1)
        mean = self._constant(f"{child.name}_mean", means, parents)
        sd = self._constant(f"{child.name}_sd", np.sqrt(divide(squares, counts - 1, pooled)), parents)
        return f"normal({mean}, {sd})"

    def _coupling(self, child: FittedVariable) -> str:
        if self.coupling != "auto":
            return self.coupling
        is_unordered = child.labelled and child.size > 2  # Their order is only that of the alphabet, or of a table.
        return "gumbel_max" if is_unordered else "categorical"

    def _constant(self, name: str, table: Array, parents: Sequence[FittedVariable]) -> str:
        """An expression that looks up a table by the parents' values."""
        rounded = np.reshape([float(f"{number:.9g}") for number in table.ravel().tolist()], table.shape)
        if not parents:
            return repr(rounded[0].tolist())
        name = self.fresh(name)
        self.constants[name] = rounded.reshape(*(parent.size for parent in parents), *table.shape[1:]).tolist()
        return quoted(name) + "".join(f"[{parent.index}]" for parent in parents)

    def _regressors(self, child: FittedVariable, parents: Sequence[FittedVariable]) -> Regressors:
        """Numbers enter as they are, and labels as indicators. With 'auto', the action multiplies every other term,
        so that the best action can depend on the context.
        """
        rows = len(child.data)
        action = next((parent for parent in parents if parent.name == self.action), None)
        interacts = self.kind == "auto"
        width = sum(parent.size if parent.categorical else 1 for parent in parents)
        if action is not None and interacts:
            width *= action.size or 2
        if not regression_fits(rows, width):
            raise WouldaError(f"{child.name!r} would need {width:,} coefficients. Merge labels of {_names(parents)}.")
        others: Regressors = {}
        for parent in parents:
            if parent is not action:
                others |= _main_effect(parent)
        if action is None:
            return others
        own = _indicators(action) if interacts and action.size else _main_effect(action)
        if rank_of(others | own, rows) < rank_of(others, rows) + len(own):
            raise WouldaError(
                f"The other parents of {child.name!r} fix the action in these data, so its effect cannot be told from "
                "theirs. Log other actions, or get bounds from `woulda evaluate`."
            )
        if not interacts:
            return others | own
        return others | own | {f"{a} * {b}": own[a] * others[b] for a in own for b in others}


def _names(variables: Sequence[FittedVariable]) -> str:
    return listing(variable.name for variable in variables)


def _indicators(variable: FittedVariable) -> Regressors:
    return {
        f"({variable.text} == {variable.literal(place)})": (variable.data == place).astype(float)
        for place in range(1, variable.size)
    }


def _main_effect(variable: FittedVariable) -> Regressors:
    return _indicators(variable) if variable.categorical else {variable.text: variable.numbers}
