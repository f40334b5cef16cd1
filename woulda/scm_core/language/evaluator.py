"""The meaning of an expression, on a batch of rows at once.

Every array has the batch on its first axis, of length 1 where all rows agree. Both branches of a condition are
computed, so `live` marks the rows in which a part counts: only there can it be at fault.
"""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda._base.quoting import brief
from woulda.errors import WouldaError, listing
from woulda.scm_core.language.expression import COMPARISONS, DISCRETE, DISTRIBUTIONS, TABLE_LEVELS, Expr, Function
from woulda.scm_core.language.families import FAMILIES, Domain
from woulda.scm_core.language.labels import is_text, positions
from woulda.scm_core.noise import Noise

SUM_TOLERANCE = 1e-5

_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "+": np.add, "*": np.multiply, "/": np.true_divide, "//": np.floor_divide, "%": np.mod, "**": np.float_power,
    "^": np.bitwise_xor, "&": np.bitwise_and, "|": np.bitwise_or, "min": np.minimum, "max": np.maximum,
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal,
    "neg": np.negative, "not": np.logical_not, "abs": np.abs, "exp": np.exp, "log": np.log, "sqrt": np.sqrt,
    "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}  # fmt: skip
_PARTIAL = ("/", "//", "%", "**", "log", "sqrt")
_GRID_ROWS = 4096
_NO_FAULTS = np.zeros(0, np.int32)

Live = Array | None


class Evaluator:
    """Evaluates expressions on `rows` rows of `values`.

    A fault (a bad index, a probability outside [0, 1], NaN) raises a `WouldaError`. With `lenient`, it is recorded
    instead: `faulty[row]` is 0, or 1 plus the position of the row's first fault in `faults`.

    >>> from woulda.scm_core.language.parser import parse
    >>> Evaluator({"x": np.array([0, 4])}, 2).result(parse("1 / x if x else -1")).tolist()
    [-1.0, 0.25]
    """

    def __init__(self, values: Mapping[str, Array], rows: int, noise: Noise | None = None, lenient: bool = False):
        self.values = values
        self.rows = rows
        self.noise = noise
        self.lenient = lenient
        self.faults: list[str] = []
        self.faulty = np.zeros(rows, np.int32) if lenient else _NO_FAULTS
        self._names: tuple[str, ...] = ()

    def result(self, expr: Expr, allowed: Array | None = None) -> Array:
        """A whole equation's value in every row: finite, and among `allowed` if the variable lists its values."""
        value = self.unchecked(expr)
        if value.dtype.kind == "f":
            self._require(np.isfinite(value), None, "the result is {}. Keep it finite", value)
        elif value.ndim == 1 and not is_text(value):
            value = _number(value)
        if allowed is not None:
            with np.errstate(all="ignore"):
                value = self._conform(value, allowed, None)
        if len(value) == self.rows:
            return value
        _require_short((self.rows, *value.shape[1:]))
        return np.repeat(value, self.rows, axis=0)

    @np.errstate(all="ignore")
    def unchecked(self, expr: Expr) -> Array:
        """The value as it comes: perhaps not finite, and in one row where all agree."""
        self._names = expr.names
        return self.evaluate(expr, None)

    def parameters(self, draw: Expr) -> Array:
        """The checked probabilities of a discrete draw: p for `bernoulli`, or else one for each outcome."""
        self._names = draw.names
        with np.errstate(all="ignore"):
            return self._probabilities(draw, None)

    @np.errstate(all="ignore")
    def arguments(self, draw: Expr) -> list[Array]:
        """The checked parameters of a draw from one of the families."""
        self._names = draw.names
        return self._arguments(draw, None)

    def evaluate(self, expr: Expr, live: Live) -> Array:
        """The value of one part of an equation."""
        op = expr.op
        if op == "constant":
            return np.asarray(expr.value)
        if op == "name":
            return self.values[expr.value]
        if op == "python":
            return _call(expr.value, [self.evaluate(arg, live) for arg in expr.args], self.rows)
        if op in DISTRIBUTIONS:
            return self._draw(expr, live)
        if op in ("if", "and", "or"):
            return self._choose(expr, live)
        args = [self.evaluate(arg, live) for arg in expr.args]
        if op == "list":
            return _stack(args)
        if op == "index":
            return self._index(args[0], args[1:], live)
        if op == "position":
            return self._position(args[0], expr.value, live)
        if op == "listed":
            return self._conform(args[0], expr.value, live)
        if op == "guard":
            for number, message in enumerate(expr.value, start=1):
                self._fault(args[1] == number, live, lambda row, message=message: message)  # type: ignore[misc]
            return args[0]
        if op == "parameter":
            return self._parameter(args[0], live, *expr.value)
        if op == "quantile":
            return FAMILIES[expr.value].quantile(*_aligned([_number(arg).astype(float) for arg in args]))
        if op in ("floor", "round"):
            return self._whole(op, _number(args[0]), live)
        if op in ("sum", "argmax", "dot"):
            return _reduced(op, [_number(arg) for arg in args])
        if op in ("min", "max") and len(args) == 1:
            if args[0].ndim == 1:
                return args[0]
            return np.asarray(getattr(_number(args[0]).reshape(len(args[0]), -1), op)(axis=1))
        if len(args) > 2 and op != "clip":
            return functools.reduce(lambda left, right: self._apply(op, [left, right], live), args)
        return self._apply(op, args, live)

    def _apply(self, op: str, args: list[Array], live: Live) -> Array:
        if op in COMPARISONS and (is_text(args[0]) or is_text(args[1])):
            if is_text(args[0]) != is_text(args[1]):
                raise WouldaError(
                    "a label is compared with a number. Quote labels. In a model, a time is a number of days."
                )
            if op not in ("==", "!="):
                raise WouldaError(f"{op} needs labels that have an order. List the variable's labels under [values].")
            return _ELEMENTWISE[op](*_aligned(args))
        args = _aligned([_number(arg) for arg in args])
        whole = args[0].dtype.kind == args[-1].dtype.kind == "i"
        if op in ("^", "&", "|") and not whole:
            remedy = "For a power, write **" if op == "^" else "Put each comparison in brackets, or use `and` and `or`"
            raise WouldaError(f"{op} works on the bits of whole numbers, but gets a fraction. {remedy}.")
        value = _ELEMENTWISE[op](*args)
        if op in _PARTIAL:
            call = f"{op}({{}})" if len(args) == 1 else f"{{}} {op} {{}}"
            defined = args[1] != 0 if op in ("//", "%") else np.isfinite(value)
            self._require(defined, live, f"{call} has no finite value. Guard it with `a if c else b`", *args)
        if op == "**" and whole and (args[1] >= 0).all() and (np.abs(value) < 2**53).all():
            return value.astype(np.int64)
        if op in ("*", "+") and whole and np.abs(_ELEMENTWISE[op](args[0].astype(float), args[1])).max() >= 2**63:
            return _ELEMENTWISE[op](args[0].astype(float), args[1])  # Whole numbers would wrap around.
        return value

    def _whole(self, op: str, value: Array, live: Live) -> Array:
        if value.dtype.kind != "f":
            return value
        finite = np.isfinite(value)
        self._require(finite, live, f"{op}({{}}) has no finite value. Guard it with `a if c else b`", value)
        whole = (np.floor if op == "floor" else np.rint)(np.where(finite, value, 0))
        return np.asarray(whole.astype(np.int64) if (np.abs(whole) < 2**53).all() else whole)

    def _choose(self, expr: Expr, live: Live) -> Array:
        """`b if a else c`, `a and b` and `a or b`, as in Python."""

        def branch(part: Expr, taken: Array) -> Array:
            rows = taken if taken.ndim == 1 else _any_in_row(taken)
            return self.evaluate(part, rows if live is None else rows & live)

        value = self.evaluate(expr.args[0], live)
        if expr.op == "if":
            test = _number(value) != 0
            return _where(test, branch(expr.args[1], test), branch(expr.args[2], ~test))
        for operand in expr.args[1:]:
            undecided = (_number(value) != 0) == (expr.op == "and")
            value = _where(undecided, branch(operand, undecided), value)
        return value

    def _index(self, table: Array, indices: list[Array], live: Live) -> Array:
        if table.ndim == 1:
            raise WouldaError("a single value is indexed like a table. Only a query names a world, as in Y[X=1, Z=0].")
        if len(indices) >= table.ndim:
            raise WouldaError(f"{len(indices)} indices go into a table that has {table.ndim - 1} levels. Remove some.")
        safe = []
        for size, index in zip(table.shape[1:], _aligned([_number(index) for index in indices]), strict=False):
            inside = (index >= 0) & (index < size)
            if index.dtype.kind == "f":
                inside &= index == np.floor(index)
            message = f"the index {{}} is outside its table. Use a whole number from 0 to {size - 1}"
            fine = self._require(inside, live, message, index)
            safe.append((index if fine else np.where(inside, index, 0)).astype(np.intp, copy=False))
        if safe[0].ndim > 1 or table.ndim > len(safe) + 1:
            rows, *picked = np.broadcast_shapes(*(index.shape for index in safe))
            _require_short((max(rows, len(table)), *picked, *table.shape[len(safe) + 1 :]))
        batch = np.arange(len(table)).reshape(-1, *[1] * (safe[0].ndim - 1))
        return np.asarray(table[(batch, *safe)] if len(table) > 1 else table[0][tuple(safe)])

    def _position(self, value: Array, allowed: Array, live: Live) -> Array:
        found = positions(allowed, value)
        choices = listing(allowed.tolist()).replace("{", "{{").replace("}", "}}")
        remedy = "Stay among them, as by clip(x, low, high), or add it under [values], or fit with the kind 'linear'"
        self._require(found >= 0, live, f"{{}} is not among the values {choices}. {remedy}", value)
        return np.maximum(found, 0)

    def _conform(self, value: Array, allowed: Array, live: Live) -> Array:
        """A result as one of the variable's listed values. For a labelled variable, a number is a position."""
        if value.ndim > 1:
            raise WouldaError("the result is a list, but the variable has listed values. Index it, or draw from it.")
        if is_text(allowed) and not is_text(value):
            return self._index(allowed[None], [value], live)
        return np.asarray(allowed[self._position(value, allowed, live)])

    def _probabilities(self, draw: Expr, live: Live) -> Array:
        p = _number(self.evaluate(draw.args[0], live)).astype(float, copy=False)
        if not 0 <= p.min(initial=0) <= p.max(initial=1) <= 1:
            inside = (p >= -1e-12) & (p <= 1 + 1e-12)
            self._require(inside, live, f"{draw.op} gets the probability {{}}. Keep it within [0, 1]", p)
            p = np.where(inside, p, 0).clip(0, 1)
        if draw.op == "bernoulli":
            return p
        if p.ndim < 2:
            raise WouldaError(f"{draw.op} needs a list of probabilities, such as {draw.op}([0.2, 0.8]).")
        total = np.cumsum(p, axis=-1)[..., -1:]  # Unlike sum, its rounding does not depend on the batch.
        message = f"the probabilities of {draw.op} sum to {{}}. Make them sum to 1"
        self._require(np.abs(total - 1) <= SUM_TOLERANCE, live, message, total)
        return np.asarray(np.where(total > 0, p / total, 1 / p.shape[-1]))

    def _draw(self, draw: Expr, live: Live) -> Array:
        if self.noise is None:
            raise WouldaError(f"{draw.op}() draws at random, which is not allowed here.")
        site, shape = draw.value
        if draw.op in DISCRETE:
            p = self._probabilities(draw, live)
            if draw.op == "bernoulli":
                p, u = _aligned([p, self.noise(site, "uniform", shape or p.shape[1:])])
                return u < p
            if draw.op == "gumbel_max":
                p, g = _aligned([p, self.noise(site, "gumbel", (*(shape or p.shape[1:-1]), p.shape[-1]))])
                return np.asarray((np.log(p) + g).argmax(axis=-1))
            cuts = cut_points(p)
            u = self.noise(site, "uniform", shape or p.shape[1:-1])
            if cuts.size == cuts.shape[-1]:
                return np.searchsorted(cuts.ravel(), u, side="right")
            cuts, u = _aligned([cuts, u[..., None]])
            return np.asarray((u >= cuts).sum(axis=-1))
        if draw.op in FAMILIES:
            family = FAMILIES[draw.op]
            given = self._arguments(draw, live)
            shape = shape or np.broadcast_shapes(*(each.shape for each in given))[1:]
            noise, *given = _aligned([self.noise(site, family.noise, shape), *given])
            location, scale, shapes = family.parts(given)
            value = family.quantile(noise, *shapes)
            value = value if scale is None else scale * value
            return value if location is None else location + value
        a, b = _aligned([_number(self.evaluate(arg, live)) for arg in draw.args])
        shape = shape or (np.broadcast_shapes(a.shape, b.shape)[1:] if a.ndim > 1 else ())
        if draw.op == "uniform":
            self._require(a <= b, live, "uniform({}, {}) has its ends the wrong way round. Swap them", a, b)
            low, width, u = _aligned([a, b - a, self.noise(site, "uniform", shape)])
            return np.asarray(low + width * u)
        self._require(b >= 0, live, "normal gets the standard deviation {}. Keep it at 0 or more", b)
        mean, sd, z = _aligned([a, b, self.noise(site, "normal", shape)])
        return np.asarray(mean + sd * z)

    def _arguments(self, draw: Expr, live: Live) -> list[Array]:
        named = zip(draw.args, FAMILIES[draw.op].parameters.items(), strict=True)
        return _aligned([self._parameter(self.evaluate(arg, live), live, draw.op, *which) for arg, which in named])

    def _parameter(self, value: Array, live: Live, law: str, name: str, domain: Domain) -> Array:
        """A law's parameter. Where it is at fault, 1 stands in."""
        value = _number(value).astype(float, copy=False)
        inside = domain.holds(value)
        fine = self._require(inside, live, f"{law} gets {name} = {{}}. Keep it {domain.say}", value)
        return value if fine else np.where(inside, value, 1.0)

    def _require(self, fine: Array, live: Live, message: str, *shown: Array) -> bool:
        """Whether `fine` holds everywhere. Where a live row breaks it, `message` is filled in from `shown`."""
        if np.count_nonzero(fine) == fine.size:
            return True

        def describe(row: int) -> str:
            broken, *items = (each[row % len(each)] for each in np.broadcast_arrays(~fine, *shown))
            filled = message.format(*(_show(np.asarray(item)[broken].flat[0]) for item in items))
            cause, _, remedy = filled.rpartition(". ")
            parents = {name: self.values[name] for name in self._names[:8] if "#" not in name and "@" not in name}
            case = ", ".join(f"{name}={_show(at[row % len(at)])}" for name, at in parents.items() if at.ndim == 1)
            return f"{cause} when {case}. {remedy}." if case else f"{cause}. {remedy}."

        self._fault(_any_in_row(~fine), live, describe)
        return False

    def _fault(self, broken: Array, live: Live, describe: Callable[[int], str]) -> None:
        rows = broken if live is None else broken & live
        if rows.any():
            self.faults.append(describe(int(rows.argmax())))
            if not self.lenient:
                raise WouldaError(self.faults[-1])
            self.faulty[rows & (self.faulty == 0)] = len(self.faults)


def on_grid(expr: Expr, values: Mapping[str, Array]) -> Evaluator | None:
    """A lenient evaluator whose rows are all the cases of an expression, if it does not draw and they are few."""
    sizes = [len(values[name]) if name in values else math.inf for name in expr.names]
    if not 0 < math.prod(sizes) <= _GRID_ROWS or len(sizes) > TABLE_LEVELS or expr.sites:
        return None
    columns = np.meshgrid(*(values[name] for name in expr.names), indexing="ij")
    return Evaluator(dict(zip(expr.names, map(np.ravel, columns), strict=True)), int(math.prod(sizes)), lenient=True)


def _call(function: Function, args: list[Array], rows: int) -> Array:
    """What a Python equation gives for these parents."""
    parents = {}
    for name, arg in zip(function.parameters, args, strict=True):
        parents[name] = arg.view() if len(arg) == rows else np.broadcast_to(arg, (rows, *arg.shape[1:]))
        parents[name].setflags(write=False)
    try:
        returned = function.code(**parents, **function.constants)
        value = np.asarray(returned)
    except Exception as error:
        raise WouldaError(
            f"the function raised {error!r}. It gets each parent as a read-only array, one item for each row."
        ) from error
    if value.dtype.kind == "O":
        value = np.array(value.tolist())
    if value.dtype.kind not in "biufU" or (value.ndim and len(value) != rows):
        raise WouldaError(f"the function returned {brief(returned)}. Return an array with one item for each row.")
    return value if value.ndim else value[None]


def _reduced(op: str, args: list[Array]) -> Array:
    """`sum`, `argmax` or `dot`. Items are added from the left, so that rounding does not depend on the batch."""
    first, last = args[0], args[-1]
    if min(first.ndim, last.ndim) == 1:
        raise WouldaError(f"{op} gets a single number. Give it a list, such as [a, b].")
    if op == "argmax":
        if first.ndim > 2:
            raise WouldaError("argmax gets a table. Index it, so that it is one list.")
        return np.asarray(first.argmax(axis=1))
    if math.prod(float(np.abs(each).max(initial=0)) for each in args) * last.shape[1] >= 2**63:
        first = first.astype(float)  # Whole numbers would wrap around.
    if op == "sum":
        return np.asarray(np.cumsum(first, axis=1)[:, -1])
    if first.shape[-1] != last.shape[1]:
        shapes = " and ".join(str(list(each.shape[1:])) for each in args)
        raise WouldaError(f"dot gets lists of the shapes {shapes}. Make the first end with the length of the second.")
    _require_short((max(len(first), len(last)), *first.shape[1:-1], *last.shape[2:]))
    left = first.reshape(*first.shape, *[1] * (last.ndim - 2))
    right = last.reshape(len(last), *[1] * (first.ndim - 2), *last.shape[1:])
    products = map(np.multiply, np.moveaxis(left, first.ndim - 1, 0), np.moveaxis(right, first.ndim - 1, 0))
    return np.asarray(functools.reduce(np.add, products))


def cut_points(probabilities: Array) -> Array:
    """Where a uniform draw passes from one outcome to the next. An outcome of probability 0 is never reached."""
    cumulative = np.cumsum(probabilities, axis=-1)
    return np.asarray(cumulative[..., :-1] / cumulative[..., -1:])


def _any_in_row(flags: Array) -> Array:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))


def _show(item: np.generic) -> str:
    return f"{item:.10g}" if isinstance(item, np.floating) else repr(item.item())


def _number(value: Array) -> Array:
    if is_text(value):
        raise WouldaError(
            f"the label {value.flat[0].item()!r} is used as a number. Compare it with ==, or list the variable's "
            "labels under [values] and index a table with it."
        )
    return value.astype(float if value.dtype.kind == "f" else np.int64, copy=False)


def _aligned(arrays: list[Array]) -> list[Array]:
    """Arrays that broadcast against each other, with the batch still first."""
    levels = max(array.ndim for array in arrays)
    if levels == 1:
        return arrays
    padded = [array.reshape(len(array), *[1] * (levels - array.ndim), *array.shape[1:]) for array in arrays]
    try:
        _require_short(np.broadcast_shapes(*(array.shape for array in padded)))
    except ValueError:
        shapes = " and ".join(str(list(array.shape[1:])) for array in arrays)
        raise WouldaError(f"lists of the shapes {shapes} do not fit together. Give them the same length.") from None
    return padded


def _require_short(shape: tuple[int, ...]) -> None:
    """Refuse a batch of lists that is too large, before it is made."""
    rows = shape[0]
    items = math.prod(shape[1:])
    # A list that differs by row is compiled item by item. One that all rows share is copied as it is checked.
    most = min(MAX_OBJECTS, MAX_TABLE_NUMBERS // rows) if rows > 1 else MAX_TABLE_NUMBERS // 8
    if items > max(most, 1) or len(shape) > TABLE_LEVELS + 2:
        raise WouldaError(
            f"a list has {items:,} items, past the limit of {most:,} for {rows:,} rows at once, or nests too deeply. "
            "Index a table before computing with it."
        )


def _one_kind(arrays: list[Array]) -> list[Array]:
    if len({is_text(array) for array in arrays}) > 1:
        raise WouldaError("numbers and labels are mixed in one list or condition. Use one kind.")
    return arrays


def _where(test: Array, then: Array, otherwise: Array) -> Array:
    return np.where(*_aligned([test, *_one_kind([then, otherwise])]))


def _stack(items: list[Array]) -> Array:
    if len({item.shape[1:] for item in items}) > 1 or items[0].ndim > TABLE_LEVELS:
        raise WouldaError("the rows of a list differ in length, or nest too deeply. Make it a rectangular table.")
    _require_short((max(map(len, items)), len(items), *items[0].shape[1:]))
    return np.stack(np.broadcast_arrays(*_one_kind(items)), axis=1)
