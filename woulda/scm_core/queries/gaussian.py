"""Closed forms for linear-Gaussian models, in which every variable is a linear form in standard normal noise."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.model import SCM
from woulda.scm_core.queries.answer import Answer, impossible, tidy
from woulda.scm_core.queries.twin import Twin

METHOD = "linear-Gaussian closed form"
MAX_CELLS = 2**24  # of the matrix from noise to evidence

Form = dict[str, float]  # The weights of variables and of sites. That of "" is the intercept.

_read: "weakref.WeakKeyDictionary[SCM, dict[str, Form | Array]]" = weakref.WeakKeyDictionary()


class NotLinearError(Exception):
    """The question has no linear-Gaussian closed form."""


class Gaussian:
    """A question's linear system, given its evidence. The noise is its prior, moved onto the evidence's plane."""

    def __init__(self, twin: Twin) -> None:
        self._observed, self._constants, self._forms = twin.observed, dict[str, Array](), dict[str, Form]()
        kept = _read.setdefault(twin.scm, {})  # The model's own equations are read once.
        for name, expr in twin.system.equations.items():
            if name != twin.event:
                read = kept if name in twin.scm.system.equations else {}
                if name not in read:
                    read[name] = self._equation(expr, twin.system.declared.get(name))
                if not isinstance(found := read[name], dict):
                    self._constants[name], found = found, self.form(Expr("constant", value=found))
                self._forms[name] = found
        self.sites = sorted(twin.sites)

    def posterior(self, forms: list[Form]) -> tuple[Array, Array]:
        """The mean of each form, and its weights on the noise that is still free."""
        seen, count = np.array(list(self._observed.values()), float), len(self._observed)
        means, loadings = self._in_noise([*({name: 1.0} for name in self._observed), *forms])
        lengths = np.linalg.norm(loadings, axis=1)
        shown, gap, scale = loadings[:count], seen - means[:count], np.where(lengths > 0, lengths, 1)[:count]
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
        if len(forms) * len(self._forms) > MAX_CELLS:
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


def closed_form(twin: Twin) -> Answer | None:
    """A mean, a variance, or the chance of an interval, if the question is linear and Gaussian."""
    try:
        with np.errstate(all="ignore"):
            if twin.kind == "P" and twin.targets:
                return None
            gaussian = Gaussian(twin)
            if twin.event:
                return Answer(_chance(gaussian, twin.system.equations[twin.event]), 0.0, METHOD)
            means, free = gaussian.posterior([dict.fromkeys(twin.targets, 1.0)])
            return Answer(tidy(means[0] if twin.kind == "E" else free[0] @ free[0]), 0.0, METHOD)
    except NotLinearError:
        return None


def linear_form(expr: Expr, constants: Mapping[str, Array]) -> Form:
    """An expression as a linear form in its parents and its normal draws.

    >>> from woulda.scm_core.language.parser import parse
    >>> linear_form(parse("normal(4 * C, 2) - 1", "E"), {})
    {'C': 4.0, 'E#0': 2.0, '': -1.0}
    """

    def form(part: Expr) -> Form:
        return linear_form(part, constants)

    op, args = expr.op, expr.args
    if (value := _constant(expr, constants)) is not None:
        if value.ndim > 1 or value.dtype.kind == "U":
            raise NotLinearError
        return {"": float(value[0])}
    if op == "name":
        return {expr.value: 1.0}
    if op == "if":
        return form(args[1 if _intercept(form(args[0])) else 2])
    if op in ("+", "neg"):
        return _combine([(1.0 if op == "+" else -1.0, form(arg)) for arg in args])
    if op == "normal" and not expr.value.shape and (sd := _intercept(form(args[1]))) >= 0:
        return _combine([(1.0, form(args[0])), (sd, {expr.value.name: 1.0})])
    if op == "/" and (divisor := math.prod(_intercept(form(arg)) for arg in args[1:])):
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


def _chance(gaussian: Gaussian, event: Expr) -> float:
    """The probability of some inequalities that all bound one direction of the noise."""
    tests = _inequalities(event)
    gaps = [
        _combine([(1.0, gaussian.form(t.args[t.op[0] == "<"])), (-1.0, gaussian.form(t.args[t.op[0] == ">"]))])
        for t in tests
    ]
    low, high, direction = -math.inf, math.inf, None
    for test, mean, free in zip(tests, *gaussian.posterior(gaps), strict=True):
        sd = float(np.linalg.norm(free))
        if not sd:
            if not (mean >= -1e-9 if test.op[1:] else mean > 1e-9):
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
        for name, weight in form.items() if factor else ():
            total[name] = total.get(name, 0.0) + factor * weight
    return total
