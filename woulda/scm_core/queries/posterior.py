"""Abduction for one equation: the noise that explains an observed value, and how likely that value was."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.scm_core.language.evaluator import Evaluator, cut_points
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, variable
from woulda.scm_core.language.labels import is_text, positions
from woulda.scm_core.noise import Law, Noise

# The inverse of each one-to-one function, and that inverse's slope.
_INVERSES: dict[str, Callable[[Array], tuple[Array, Any]]] = {
    "neg": lambda y: (-y, 1.0),
    "exp": lambda y: (np.log(y), 1 / y),
    "log": lambda y: (np.exp(y), np.exp(y)),
    "sqrt": lambda y: (np.where(y >= 0, y * y, np.nan), 2 * y),
    "tanh": lambda y: (np.arctanh(y), 1 / (1 - y * y)),
    "sigmoid": lambda y: (np.log(y / (1 - y)), 1 / (y * (1 - y))),
}


def intervals(kind: str, probabilities: Array) -> tuple[Array, Array]:
    """Where each outcome's share of a uniform draw starts and ends. Outcomes run along the last axis.

    >>> [ends.tolist() for ends in intervals("bernoulli", np.array([0.75, 0.25]))]
    [[0.25, 0.0], [1.0, 0.25]]
    """
    cuts = probabilities[..., 1:] if kind == "bernoulli" else cut_points(probabilities)
    zero = np.zeros((*cuts.shape[:-1], 1))
    low, high = np.concatenate([zero, cuts], axis=-1), np.concatenate([cuts, zero + 1], axis=-1)
    return (low[..., ::-1], high[..., ::-1]) if kind == "bernoulli" else (low, high)


def noise_given(kind: str, probabilities: Array, outcome: Array, prior: Array) -> Array:
    """Turn a discrete draw's `prior` noise into noise from its posterior, given `outcome[row]`.

    `probabilities[row]` lists every outcome's, both of a `bernoulli` too. Gumbel noise is drawn from the top down:
    Oberst and Sontag (2019), "Counterfactual Off-Policy Evaluation with Gumbel-Max Structural Causal Models".

    >>> noise_given("categorical", np.array([[0.5, 0.5]]), np.array([1]), np.array([0.5])).tolist()
    [0.75]
    """
    rows = np.arange(len(outcome))
    if kind != "gumbel_max":
        low, high = (ends[rows, outcome] for ends in intervals(kind, probabilities))
        return np.asarray(np.minimum(low + (high - low) * prior, np.nextafter(high, 0)))
    arrivals = np.exp(-prior)  # A Gumbel draw is the logarithm of a waiting time. All others wait for the first.
    first = arrivals[rows, outcome]
    arrivals[rows, outcome] = 0
    with np.errstate(divide="ignore"):
        return np.asarray(-np.log(arrivals + probabilities * first[:, None]))


def matches(found: Array, observed: Any) -> Array:
    """Where values equal an observed one. Fractions may be off by rounding."""
    if "f" in (found.dtype.kind, np.asarray(observed).dtype.kind) and not is_text(found):
        return np.asarray(np.isclose(found, observed, rtol=1e-9, atol=1e-12))
    return np.asarray(found == observed)


def routes(expr: Expr) -> list[int]:
    """The arguments that can be worked out from the value of `expr` and its other arguments, the likeliest first."""
    if expr.op == "index":
        table = expr.args[0]
        listed = table.op == "constant" and table.value.ndim == 2 and len(np.unique(table.value)) == table.value.size
        return [1] if listed else []
    if expr.op == "python" and hasattr(expr.value.code, "abduct"):
        named = inspect.signature(expr.value.code.abduct).parameters
        return [place for place, name in enumerate(expr.value.parameters) if name not in named][:1]
    if expr.op in ("+", "*", "/", "^", "python") or (expr.op in ("min", "max") and len(expr.args) > 1):
        return sorted(range(len(expr.args)), key=lambda place: (expr.args[place].op not in DISTRIBUTIONS, -place))
    if expr.op == "**":
        powers = expr.args[1:]
        return [0] if all(p.op == "constant" and p.value.ndim == 1 and p.value[0] % 2 == 1 for p in powers) else []
    return [1, 2] if expr.op == "if" else [0] if expr.op in (*_INVERSES, "listed", "clip") else []


@dataclass
class Inversion:
    """What `invert` found, for each row."""

    noise: dict[str, Array]  # by site: solved where that was possible, and otherwise as it was given
    log_weight: Array  # the observed value's log probability, or log density
    is_density: Array  # A density counts for nothing beside a row that gives the value a positive probability.
    unsolved: Array  # No draw could be solved for, so the weight only says whether the value came out as observed.


def invert(
    expr: Expr, observed: Array, values: Mapping[str, Array], noise: Noise, sites: Collection[str] | None = None
) -> Inversion:
    """Solve `expr == observed[row]` for one draw in each row, keeping all other `noise`: likelihood weighting.

    `values` holds the parents. The draw is one of `sites`; by default, any continuous one, or else any discrete one.
    The value must be a single number or label. A Python equation must be linear in its noise, or bring an attribute
    `abduct(value, **other_parents)` that returns the one parent that it does not name. To solve for named noise,
    substitute its equation into `expr` first.

    >>> from woulda.scm_core.language.parser import parse
    >>> equation, parents = parse("x + 2 * normal(0, 1)", "Y"), {"x": np.array([1])}
    >>> invert(equation, np.array([7.0]), parents, lambda *_: np.zeros(1)).noise["Y#0"].tolist()
    [3.0]
    """
    if sites is None:
        draws = [part for part in expr.walk() if part.op in DISTRIBUTIONS]
        sites = {draw.value.name for draw in [draw for draw in draws if draw.op not in DISCRETE] or draws}
    solver = _Solver(values, noise, len(observed), sites)
    found = solver.found
    with np.errstate(all="ignore"):
        found.unsolved = ~solver.solve(expr, observed, np.ones(len(observed), bool))
        if found.unsolved.any():
            found.log_weight[found.unsolved & ~matches(solver.value(expr), observed)] = -np.inf
    found.log_weight[~np.isfinite(found.log_weight)] = -np.inf
    return found


class _Solver:
    """Walks from the top of an expression down to a draw, undoing one operation at a time."""

    def __init__(self, values: Mapping[str, Array], noise: Noise, rows: int, sites: Collection[str]) -> None:
        self.values, self.prior, self.rows, self.sites = values, noise, rows, sites
        self.found = Inversion({}, np.zeros(rows), np.zeros(rows, bool), np.zeros(rows, bool))

    def value(self, expr: Expr) -> Array:
        return Evaluator(self.values, self.rows, self.prior, lenient=True).result(expr)

    def solve(self, expr: Expr, target: Array, live: Array) -> Array:
        """Make `expr` equal `target` in the `live` rows. Returns those in which some draw could do so."""
        if expr.op in DISTRIBUTIONS and expr.value.name in self.sites and self._is_single(expr):
            return (self._discrete if expr.op in DISCRETE else self._continuous)(expr, target, live)
        solved = np.zeros(self.rows, bool)
        for place in routes(expr):
            holds = not expr.args[place].sites.isdisjoint(self.sites)
            if holds and (live & ~solved).any() and self._is_single(expr.args[place]):
                inner, slope, possible = self._undo(expr, place, target)
                rows = self.solve(expr.args[place], inner, live & ~solved & possible)
                self.found.log_weight += np.where(rows & self.found.is_density, np.log(np.abs(slope)), 0)
                solved |= rows
        return solved

    def _is_single(self, expr: Expr) -> bool:
        """Whether its value is not a list, which one row shows."""
        first = {name: self.values[name][:1] for name in expr.names}
        return (
            Evaluator(first, 1, lambda site, law, shape: np.zeros((1, *shape)), lenient=True).evaluate(expr, None).ndim
            == 1
        )

    def _undo(self, expr: Expr, place: int, y: Array) -> tuple[Array, Any, Any]:
        """The argument that gives `y`, its slope in `y`, and the rows in which that argument decides the result."""
        op, others = expr.op, expr.args[:place] + expr.args[place + 1 :]
        if op in _INVERSES:
            return *_INVERSES[op](y), True
        if op == "python":
            return self._undo_function(expr, place, y)
        if op == "listed":
            by_position = is_text(expr.value) and not is_text(self.value(expr.args[0]))
            return positions(expr.value, y) if by_position else y, 1.0, True
        if op == "index":
            return positions(others[0].value[0], y), 1.0, True
        if op == "if":
            return y, 1.0, (self.value(others[0]) != 0) == (place == 1)
        if op == "clip":
            return y, 1.0, (self.value(others[0]) < y) & (y < self.value(others[1]))
        joined = "*" if op in ("/", "**") and place == 0 else op  # a / b / c is a / (b * c), and powers likewise.
        rest = self.value(Expr(joined, others) if len(others) > 1 else others[0])
        if op in ("min", "max"):
            return y, 1.0, y < rest if op == "min" else y > rest
        if op == "+":
            return y - rest, 1.0, True
        if op == "^":
            return y.astype(np.int64) ^ rest, 1.0, y == np.floor(y)
        if op == "*":
            return y / rest, 1 / rest, rest != 0
        if op == "**":
            root = np.sign(y) * np.abs(y) ** (1 / rest)
            return root, root / (rest * y), True
        return (y * rest, rest, True) if place == 0 else (rest / y, rest / y**2, rest != 0)

    def _undo_function(self, expr: Expr, place: int, y: Array) -> tuple[Array, Any, Any]:
        function, now = expr.value, self.value(expr.args[place])
        parents = {name: self.value(arg) for name, arg in zip(function.parameters, expr.args, strict=True)}

        def call(changed: Array) -> Array:
            given = parents | {function.parameters[place]: changed}
            return Evaluator(given, self.rows, lenient=True).result(expr.over(*map(variable, function.parameters)))

        if hasattr(function.code, "abduct"):
            named = list(inspect.signature(function.code.abduct).parameters)[1:]
            known = {**function.constants, **parents}
            inner = np.broadcast_to(function.code.abduct(y, **{n: known[n] for n in named if n in known}), y.shape)
            if now.dtype.kind != "f":
                return inner, 1.0, True
            step = 1e-6 * (np.abs(inner) + 1e-3)
            return (
                np.where(np.isclose(call(inner), y), inner, np.nan),
                2 * step / (call(inner + step) - call(inner - step)),
                True,
            )
        if now.dtype.kind != "f" or is_text(y):
            return now, 1.0, False
        base = call(now)
        slope = call(now + 1) - base
        inner = np.where(slope != 0, now + (y - base) / slope, now)
        linear = np.isclose(call(now - 1), base - slope) & (np.isclose(call(inner), y) | (slope == 0))
        return inner, 1 / slope, (slope != 0) & linear[np.isfinite(base)].all()

    def _continuous(self, draw: Expr, target: Array, live: Array) -> Array:
        a, b = (arg.value * 1.0 if arg.op == "constant" else self.value(arg) for arg in draw.args)
        scale = b if draw.op == "normal" else b - a
        standard, rows = (target - a) / scale, live & (scale > 0)
        if draw.op == "normal":
            density = -0.5 * (standard**2 + math.log(2 * math.pi))
        else:
            density = np.where(np.abs(standard - 0.5) <= 0.5 + 1e-12, 0, -np.inf)
        self.found.is_density |= rows
        return self._keep(draw, rows, standard, "normal" if draw.op == "normal" else "uniform", density - np.log(scale))

    def _discrete(self, draw: Expr, target: Array, live: Array) -> Array:
        p = Evaluator(self.values, self.rows, self.prior, lenient=True).parameters(draw)
        p = np.stack([1 - p, p], axis=-1) if draw.op == "bernoulli" else p
        p = np.broadcast_to(p, (self.rows, p.shape[-1]))
        found = positions(np.arange(p.shape[-1]), target)
        law: Law = "gumbel" if draw.op == "gumbel_max" else "uniform"
        prior = self.prior(draw.value.name, law, p.shape[-1:] if law == "gumbel" else ())
        chance = np.where(found >= 0, p[np.arange(self.rows), found], 0)
        return self._keep(draw, live, noise_given(draw.op, p, found, prior), law, np.log(chance))

    def _keep(self, draw: Expr, rows: Array, solution: Array, law: Law, log_weight: Array) -> Array:
        site, possible = draw.value.name, rows & np.isfinite(log_weight)
        if not possible.all():
            earlier = self.found.noise[site] if site in self.found.noise else self.prior(site, law, solution.shape[1:])
            solution = np.where(possible.reshape(-1, *[1] * (solution.ndim - 1)), solution, earlier)
            log_weight = np.where(rows, log_weight, 0)
        self.found.noise[site] = solution
        self.found.log_weight += log_weight
        return rows
