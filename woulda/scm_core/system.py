"""Equations in causal order: the form in which a model is simulated, tabulated and transformed."""

import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.errors import WouldaError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, current
from woulda.scm_core.language.families import FAMILIES
from woulda.scm_core.noise import Law, Noise
from woulda.scm_core.walks import causal_order, reach

PROBE_ROWS = 32
QUERY = "the query"  # starts the names of the variables that a query adds


class System:
    """One `Expr` for each variable, and the values of those that list them.

    A name that is read but has no equation, such as `prev(V)` or `t`, is an *input*. Names that the package makes up
    hold `@` or `#`, which users' names cannot.
    """

    def __init__(self, equations: Mapping[str, Expr], declared: Mapping[str, Array]) -> None:
        order = causal_order({name: expr.names for name, expr in equations.items()}, "The equations form")
        self.equations = {name: equations[name] for name in order}
        self.declared = declared

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names that must be given from outside."""
        read = (name for expr in self.equations.values() for name in expr.names)
        return tuple(dict.fromkeys(name for name in read if name not in self.equations))

    @functools.cached_property
    def families(self) -> frozenset[str]:
        """The families of laws that it draws from."""
        return frozenset(part.op for expr in self.equations.values() for part in expr.walk() if part.op in FAMILIES)

    def ancestors(self, names: Iterable[str]) -> list[str]:
        """The variables needed to compute `names`, themselves included, in causal order."""
        needed = reach(names, lambda name: self.equations[name].names if name in self.equations else ())
        return [name for name in self.equations if name in needed]

    def descendants(self, names: Iterable[str]) -> set[str]:
        """`names`, and the variables that they can affect."""
        reached = set(names)
        for name, expr in self.equations.items():
            if not reached.isdisjoint(expr.names):
                reached.add(name)
        return reached

    def run(self, values: dict[str, Array], rows: int, noise: Noise, names: Iterable[str] | None = None) -> None:
        """Compute `names` (by default every variable) in the order given, into `values`, which holds the inputs."""
        evaluator = Evaluator(values, rows, noise)
        name = ""
        try:
            for name in self.equations if names is None else names:
                values[name] = evaluator.result(self.equations[name], self.declared.get(name))
        except WouldaError as error:
            raise fault_in(name, str(error)) from error.__cause__

    def probe(self, inputs: Mapping[str, Array], lenient: bool = False) -> dict[str, Array]:
        """A few possible rows of every variable. They show shapes and kinds, and the commonest faults.

        Be `lenient` where the inputs may be ones that never occur. `prev(V)` holds fractions if V does, whatever it
        starts as.
        """
        values = dict(inputs)
        items = 0
        evaluator = Evaluator(values, PROBE_ROWS, probe_noise, lenient)
        for name, expr in self.equations.items():
            with blame(name):
                value = evaluator.result(expr, self.declared.get(name))
                items += value[0].size
                if items > MAX_COMBINATIONS:
                    raise WouldaError(f"the variables hold over {MAX_COMBINATIONS:,} items in all. Use shorter lists.")
                if expr.op == "python":
                    _require_pure(expr, values, self.declared.get(name), value)
                values[name] = np.where(np.isfinite(value), value, 0) if value.dtype.kind == "f" else value
        whole = [name for name in inputs if current(name) != name and inputs[name].dtype.kind in "biu"]
        widened = [name for name in whole if current(name) in values and values[current(name)].dtype.kind == "f"]
        if widened:
            return self.probe({**inputs, **{name: inputs[name].astype(float) for name in widened}}, lenient)
        return values


@contextmanager
def blame(name: str) -> Iterator[None]:
    """Name the equation in any error raised inside."""
    try:
        yield
    except WouldaError as error:
        raise fault_in(name, str(error)) from error.__cause__


def fault_in(name: str, message: str) -> WouldaError:
    """The error for a fault in one equation. A made-up name is cut back to the user's."""
    own = name.split("#")[0].split("@")[0] or name
    place = QUERY if own == QUERY else f"the equation of {own}"
    return WouldaError(f"In {place}: {message}")


def probe_noise(site: str, law: Law, shape: tuple[int, ...]) -> Array:
    """Noise for `System.probe`: possible values of each law, the same on every call."""
    draws = _probe_draws(site, shape) if shape else _single_probe_draws(site, shape)
    return draws if law == "uniform" else 4 * draws - 2


def _probe_draws(site: str, shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(zlib.crc32(site.encode())).random((PROBE_ROWS, *shape))


_single_probe_draws = functools.lru_cache(maxsize=1024)(_probe_draws)


def _require_pure(expr: Expr, values: Mapping[str, Array], allowed: Array | None, whole: Array) -> None:
    """Refuse a function that draws its own noise or mixes rows: tabulating it would freeze one outcome."""
    tail = {name: values[name][1:] for name in expr.names}
    again = Evaluator(tail, PROBE_ROWS - 1, lenient=True).result(expr, allowed)
    close = whole.dtype.kind == "f" and again.shape == whole[1:].shape and np.allclose(again, whole[1:], equal_nan=True)
    if not close and not np.array_equal(again, whole[1:]):
        raise WouldaError(
            "the function gives different results for the same parents. Take randomness from a noise variable, as a "
            "parameter, and compute each row from that row alone."
        )
