"""Independent rows of a model. A longer sample starts with a shorter one."""

import weakref
from collections.abc import Sequence

import polars as pl

from woulda._base.arrays import Array
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda.errors import whole
from woulda.scm_core.base import BaseSCM, require_one_step
from woulda.scm_core.kernels import Routine, compile_system
from woulda.scm_core.language.labels import is_text, positions
from woulda.scm_core.noise import resolve_seed
from woulda.scm_core.queries.methods import posterior_rows

_samplers: "weakref.WeakKeyDictionary[BaseSCM, dict[tuple[str, ...], _Sampler]]" = weakref.WeakKeyDictionary()


def sample(scm: BaseSCM, n: int, seed: int | None, names: tuple[str, ...]) -> pl.DataFrame:
    """A table of `n` rows. Labelled variables are `Enum` columns."""
    require_one_step(scm, "Sample")
    samplers = _samplers.setdefault(scm, {})
    if names not in samplers:
        samplers[names] = _Sampler(scm, names)
    n = whole("The number of rows", n, MAX_STORED_NUMBERS // samplers[names].items)
    seed = resolve_seed(seed)
    if not scm.evidence:
        return samplers[names].draw(n, seed)
    rows = posterior_rows(scm, names, n, seed)
    return pl.DataFrame(
        [column(name, each, scm.network.values.get(name)) for name, each in zip(names, rows, strict=True)]
    )


def column(name: str, rows: Array, values: Array | None) -> pl.Series:
    """A variable's rows as a column, given its values where it is finite."""
    if values is None or not is_text(values):
        return pl.Series(name, rows)
    return _labels(name, values)[positions(values, rows)]


class _Sampler:
    """The program that computes `names`, from so many `items` in each row."""

    def __init__(self, scm: BaseSCM, names: Sequence[str]) -> None:
        network = scm.network
        if network.covers(names):  # A model that was read as tables need never build its equations.
            routine = Routine(network, variables=names)
            self.items = max(1, len(network.ancestors(names)))
        else:
            routine = Routine(network, scm.system, scm.probe, variables=names)
            self.items = sum(scm.probe[name][0].size for name in scm.system.ancestors(names))
        self._names = names
        self._compiled = compile_system(routine, pinned=names)
        finite = {name: network.values[name] for name in names if name in network.values}
        self._labels = {name: _labels(name, values) for name, values in finite.items() if is_text(values)}

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        """The table."""
        rows = self._compiled.sample(n, seed, "sample")
        columns = []
        for name in self._names:
            if name in self._labels:
                columns.append(self._labels[name][rows.positions(name)])
            else:
                columns.append(pl.Series(name, rows.read(name, copy=False)))
        return pl.DataFrame(columns)


def _labels(name: str, values: Array) -> pl.Series:
    return pl.Series(name, values.tolist(), dtype=pl.Enum(values.tolist()))
