"""Closed forms for linear-Gaussian models, in which every variable is a linear form in standard normal noise."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.scm_core.base import BaseSCM
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, written_out
from woulda.scm_core.noise import Noise
from woulda.scm_core.queries.answer import Answer, impossible, tidy
from woulda.scm_core.queries.twin import TwinNetwork

_METHOD = "linear-Gaussian closed form"
_NUMBERS_A_CELL = 8  # of the matrix from noise to evidence, with the factors of its decomposition

Form = dict[str, float]  # The weights of variables and of sites. That of "" is the intercept.

_read: "weakref.WeakKeyDictionary[BaseSCM, dict[str, Form | Array]]" = weakref.WeakKeyDictionary()


class NotLinearError(Exception):
    """The query has no linear-Gaussian closed form."""


class LinearGaussian:
    """A query's linear system, given its evidence. The noise is its prior, moved onto the evidence's plane."""

    def __init__(self, twin: TwinNetwork) -> None:
        self._observed = twin.observed
        self._constants: dict[str, Array] = {}
        self._forms: dict[str, Form] = {}
        kept = _read.setdefault(twin.scm, {})  # The model's own equations are read once.
        for name, expr in twin.system.equations.items():
            if name != twin.event:
                read = kept if name in twin.scm.system.equations else {}
                if name not in read:
                    read[name] = self._equation(expr, twin.system.declared.get(name))
                found = read[name]
                if not isinstance(found, dict):
                    self._constants[name] = found
                    found = self.form(Expr("constant", value=found))
                self._forms[name] = found
        self.sites = sorted(twin.sites)

    def posterior(self, forms: list[Form]) -> tuple[Array, Array]:
        """The mean of each form, and its weights on the noise that is still free."""
        seen = np.array(list(self._observed.values()), float)
        count = len(seen)
        means, loadings = self._in_noise([{name: 1.0} for name in self._observed] + forms)
        lengths = np.linalg.norm(loadings, axis=1)
        shown = loadings[:count]
        gap = seen - means[:count]
        scale = np.where(lengths > 0, lengths, 1)[:count]
        left, singular, right = np.linalg.svd(shown / scale[:, None], full_matrices=False)
        rank = np.count_nonzero(singular > 1e-11)
        fixed = right[:rank]  # the directions of the noise that the evidence fixes
        centre = (left[:, :rank].T @ (gap / scale) / singular[:rank]) @ fixed
        room = 1e-12 + 1e-8 * (np.abs(seen) + np.abs(means[:count]) + np.abs(shown) @ np.abs(centre))
        if (np.abs(shown @ centre - gap) > room).any():
            raise impossible()
        free = loadings[count:] - loadings[count:] @ fixed.T @ fixed
        free[np.linalg.norm(free, axis=1) <= 1e-12 * lengths[count:]] = 0
        return means[count:] + loadings[count:] @ centre, free

    def form(self, expr: Expr) -> Form:
        """An expression's linear form, in which variables that hold a constant count as numbers."""
        return linear_form(expr, self._constants)

    def _equation(self, expr: Expr, listed: Array | None) -> Form | Array:
        """A variable's form, or its value if that is constant."""
        value = _constant(expr, self._constants, listed)
        if value is None and listed is not None:
            raise NotLinearError
        return self.form(expr) if value is None else value

    def _in_noise(self, forms: list[Form]) -> tuple[Array, Array]:
        """Replace variables by their own forms, from the last to the first, until only noise is left."""
        if _NUMBERS_A_CELL * len(forms) * len(self._forms) > MAX_TABLE_NUMBERS:
            raise NotLinearError
        weights: defaultdict[str, Array] = defaultdict(np.zeros(len(forms)).copy)
        for row, form in enumerate(forms):
            for name, weight in form.items():
                weights[name][row] = weight
        for name in reversed(self._forms):
            if name in weights:
                carried = weights.pop(name)
                for parent, weight in self._forms[name].items():
                    weights[parent] += weight * carried
        loadings = np.array([weights[site] for site in self.sites]).reshape(len(self.sites), len(forms)).T
        if not (np.isfinite(np.square(loadings).sum()) and np.isfinite(weights[""]).all()):
            raise NotLinearError
        return weights[""], loadings


def closed_form(twin: TwinNetwork) -> Answer | None:
    """A mean, a variance, or the probability of an interval, if the query is linear and Gaussian."""
    try:
        with np.errstate(all="ignore"):
            if twin.kind == "P" and twin.targets:
                return None
            gaussian = LinearGaussian(twin)
            if twin.event:
                return Answer(_probability(gaussian, twin.system.equations[twin.event]), 0.0, _METHOD)
            means, free = gaussian.posterior([dict.fromkeys(twin.targets, 1.0)])
            return Answer(tidy(means[0] if twin.kind == "E" else free[0] @ free[0]), 0.0, _METHOD)
    except NotLinearError:
        return None


@np.errstate(all="ignore")
def sample(twin: TwinNetwork, n: int, noise: Noise) -> list[Array]:
    """`n` independent rows of each target, given the evidence. It raises `NotLinearError` for any other model."""
    gaussian = LinearGaussian(twin)
    means, free = gaussian.posterior([{name: 1.0} for name in twin.targets])
    draws = np.array([noise(site, "normal", ()) for site in gaussian.sites]).reshape(-1, n)
    columns = zip(twin.targets, means[:, None] + free @ draws, strict=True)
    return [np.full(n, twin.observed.get(name, rows), twin.probe[name].dtype) for name, rows in columns]


def linear_form(expr: Expr, constants: Mapping[str, Array]) -> Form:
    """An expression as a linear form in its parents and its normal draws.

    >>> from woulda.scm_core.language.parser import parse
    >>> linear_form(parse("normal(4 * C, 2) - 1", "E"), {})
    {'C': 4.0, 'E#0': 2.0, '': -1.0}
    """

    def form(part: Expr) -> Form:
        return linear_form(part, constants)

    expr = written_out(expr)
    op, args = expr.op, expr.args
    value = _constant(expr, constants)
    if value is not None:
        if value.ndim > 1 or value.dtype.kind == "U":
            raise NotLinearError
        return {"": float(value[0])}
    if op == "name":
        return {expr.value: 1.0}
    if op == "if":
        test, then, otherwise = args
        return form(then if _intercept(form(test)) else otherwise)
    if op in ("+", "neg"):
        return _combine([(1.0 if op == "+" else -1.0, form(arg)) for arg in args])
    if op == "normal" and not expr.value.shape:
        mean, sd = map(form, args)
        if _intercept(sd) >= 0:
            return _combine([(1.0, mean), (_intercept(sd), {expr.value.name: 1.0})])
    if op == "/":
        divisor = math.prod(_intercept(form(arg)) for arg in args[1:])
        if divisor:
            return _combine([(1 / divisor, form(args[0]))])
    if op == "*":
        *factors, last = sorted(map(form, args), key=lambda each: bool(each.keys() - {""}))
        return _combine([(math.prod(map(_intercept, factors)), last)])
    raise NotLinearError


def _constant(expr: Expr, constants: Mapping[str, Array], allowed: Array | None = None) -> Array | None:
    if expr.op == "constant" and allowed is None:
        return np.asarray(expr.value)
    if expr.sites or any(name not in constants for name in expr.names):
        return None
    evaluator = Evaluator(constants, 1, lenient=True)
    value = evaluator.result(expr, allowed)
    if evaluator.faults:
        raise NotLinearError  # Sampling reports it.
    return value


def _probability(gaussian: LinearGaussian, event: Expr) -> float:
    """The probability of some inequalities that all bound one direction of the noise."""
    tests = _inequalities(event)
    gaps = []  # Each inequality says that one of these is positive.
    for test in tests:
        greater, lesser = test.args if test.op in (">", ">=") else reversed(test.args)
        gaps.append(_combine([(1.0, gaussian.form(greater)), (-1.0, gaussian.form(lesser))]))
    means, loadings = gaussian.posterior(gaps)
    low, high = -math.inf, math.inf
    direction = None
    for test, mean, free in zip(tests, means, loadings, strict=True):
        sd = float(np.linalg.norm(free))
        if not sd:
            holds = mean >= -1e-9 if test.op in ("<=", ">=") else mean > 1e-9
            if not holds:
                return 0.0
            continue
        direction = free / sd if direction is None else direction
        if np.allclose(free / sd, direction, rtol=0, atol=1e-10):
            low = max(low, -mean / sd)
        elif np.allclose(free / sd, -direction, rtol=0, atol=1e-10):
            high = min(high, mean / sd)
        else:
            raise NotLinearError
    low, high = (low, high) if low > -high else (-high, -low)  # Upper tails keep their digits.
    return max(0.0, (math.erfc(low / math.sqrt(2)) - math.erfc(high / math.sqrt(2))) / 2)


def _inequalities(event: Expr) -> list[Expr]:
    if event.op == "and":
        return [test for part in event.args for test in _inequalities(part)]
    if event.op not in ("<", "<=", ">", ">="):
        raise NotLinearError
    return [event]


def _intercept(form: Form) -> float:
    if form.keys() - {""}:
        raise NotLinearError
    return form.get("", 0.0)


def _combine(terms: list[tuple[float, Form]]) -> Form:
    total: Form = {}
    for factor, form in terms:
        if factor:
            for name, weight in form.items():
                total[name] = total.get(name, 0.0) + factor * weight
    return total
