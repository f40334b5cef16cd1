"""A system's finite variables as tables, each over its own parents, filled in by the ordinary evaluator."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import (
    COMPARISONS,
    DISCRETE,
    DISTRIBUTIONS,
    TABLE_LEVELS,
    Expr,
    constant,
    previous,
    variable,
    written_out,
)
from woulda.scm_core.language.families import COUNTS
from woulda.scm_core.language.labels import check_labels, is_text, positions, written_labels
from woulda.scm_core.system import PROBE_ROWS, System, blame, probe_noise
from woulda.scm_core.walks import reach

_SPLIT_CELLS = 4096  # A wider expression is cut at its operators into smaller tables.
_FIRST_ROWS = 40_000  # of a table, which are more than the values that a variable may have
_WORKING_A_CELL = 32  # numbers, while a table is filled in
_KEPT_A_CELL = 2
_MOST_ROUNDS = 200  # Values that still grow after so many steps are taken to grow for ever.
_MOST_TRIALS = 1000  # of a binomial draw that is a finite variable
MEAN = "@mean"  # ends the name of a variable that is only averaged, so that its values may be many, and repeat

Kind = Literal["input", "table", "bernoulli", "categorical", "gumbel_max", "opaque"]


def fits_in_table(cells: float) -> bool:
    """Whether one variable's table may have so many cells."""
    return cells * _WORKING_A_CELL <= MAX_TABLE_NUMBERS


@dataclass(frozen=True, eq=False)
class Node:
    """A finite variable, or a part of one's equation. Its state is a position in `values`.

    - A `table` node is a function: `table[parents]` is its position, or `-1 - i` where it commits `faults[i]`.
    - A draw (`bernoulli`, `categorical`, `gumbel_max`) reads the noise at `site`; `table[parents]` holds the
      probability of each position.
    - An `input` is given from outside. An `opaque` node depends on something that has no table.
    """

    kind: Kind
    values: Array
    parents: tuple[str, ...] = ()
    table: Array = field(default_factory=lambda: np.empty(0))
    site: str = ""
    faults: tuple[str, ...] = ()


class Network:
    """The finite part of a system, as `nodes` in causal order.

    Each draw is a node of its own, so that every other node is a function of its parents. `inputs` lists the values of
    the finite inputs, and `probe` holds example rows of every variable (see `System.probe`). While the inputs are
    still `growing`, a label that is not among a variable's values is no fault. With `all_counts`, Poisson and large
    binomial draws get tables too, which end where the probabilities that are left are under 1e-300.

    >>> from woulda import SCM
    >>> node = SCM(equations={"A": "bernoulli(0.25)", "B": "3 * A"}).network.nodes["B"]
    >>> node.parents, node.values[node.table].tolist()
    (('A',), [0, 3])
    """

    def __init__(
        self,
        system: System,
        inputs: Mapping[str, Array],
        probe: Mapping[str, Array],
        growing: bool = False,
        all_counts: bool = False,
    ) -> None:
        self.nodes = {name: Node("input", values) for name, values in inputs.items()}
        self.values = dict(inputs)  # of the system's own finite names, without the parts
        self._probe = probe
        self._room = MAX_TABLE_NUMBERS // _KEPT_A_CELL  # for the cells of all tables
        self._growing = growing
        self._all_counts = all_counts
        self._owner = ""  # the variable that is being added
        for name, expr in system.equations.items():
            with blame(name):
                self._add_variable(name, expr, system.declared.get(name))
        del self._probe

    @classmethod
    def of_nodes(cls, nodes: Mapping[str, Node]) -> "Network":
        """A network of ready tables, which are in causal order."""
        network = cls(System({}, {}), {name: node.values for name, node in nodes.items()}, {})
        network.nodes = dict(nodes)
        return network

    def ancestors(self, names: Iterable[str]) -> list[str]:
        """The nodes needed to compute `names`, themselves included, in causal order."""
        needed = reach(names, lambda name: self.nodes[name].parents if name in self.nodes else ())
        return [name for name in self.nodes if name in needed]

    def tabulated(self) -> dict[str, Node]:
        """The nodes that tables alone decide, in causal order."""
        found: dict[str, Node] = {}
        for name, node in self.nodes.items():
            if node.kind != "opaque" and all(parent in found for parent in node.parents):
                found[name] = node
        return found

    def covers(self, names: Iterable[str]) -> bool:
        """Whether `names` can be computed from tables alone."""
        wanted = list(names)
        finite = all(name in self.nodes for name in wanted)
        return finite and all(self.nodes[name].kind != "opaque" for name in self.ancestors(wanted))

    def sizes(self, names: Iterable[str]) -> tuple[int, ...]:
        """How many values each node has."""
        return tuple(len(self.nodes[name].values) for name in names)

    def _add_variable(self, name: str, expr: Expr, declared: Array | None) -> None:
        self._owner = name
        self._draws: dict[str, Expr | None] = {}
        reduced = self._reduce(expr) if self._probe[name].ndim == 1 else None
        if reduced and reduced.op == "name" and expr.op in (*DISCRETE, *COUNTS) and declared is None:
            node: Node | None = self.nodes.pop(reduced.value)  # It is just its draw.
        else:
            node = self._tabulate(reduced, declared, name.endswith(MEAN)) if reduced else None
        if node is None and declared is not None:
            node = Node("opaque", declared)
        if node is None:
            return
        part = node.parents[0] if len(node.parents) == 1 else ""
        if part.startswith(f"{name}#") and np.array_equal(node.table, np.arange(len(node.values))):
            node = replace(self.nodes.pop(part), values=node.values)  # The equation is just this part.
        self.nodes[name] = node
        self.values[name] = node.values

    def _reduce(self, expr: Expr) -> Expr | None:
        """`expr` as a function of few enough finite nodes, or None if it is not finite."""
        if expr.op in ("constant", "name"):
            return expr if expr.op == "constant" or expr.value in self.nodes else None
        if expr.op in DISTRIBUTIONS:
            if expr.value.name not in self._draws:  # `a < draw < b` holds one draw twice.
                add = self._add_count if expr.op in COUNTS else self._add_draw
                self._draws[expr.value.name] = add(expr) if expr.op in (*DISCRETE, *COUNTS) else None
            return self._draws[expr.value.name]
        if expr.op == "dot" and not self._shape(expr):
            expr = written_out(expr)
        if not self._growing:
            check_labels(expr, self.values)
        args = [arg for arg in map(self._reduce, expr.args) if arg]
        reduced = self._narrowed(expr, args) if len(args) == len(expr.args) else None
        if reduced is None and expr.op == "listed":
            return self._add_part(Node("opaque", expr.value))
        if reduced is None and expr.op in (*COMPARISONS, "not") and not self._shape(expr):
            return self._add_part(Node("opaque", np.arange(2)))
        if reduced is None and expr.op == "argmax":
            return self._add_part(Node("opaque", np.arange(self._shape(expr.args[0])[0])))
        return reduced

    def _narrowed(self, expr: Expr, args: list[Expr]) -> Expr | None:
        """`expr` over its reduced arguments, which become tables of their own if together they are too wide."""
        whole = expr.over(*args)
        if self._cells(whole) <= _SPLIT_CELLS:
            return whole
        if len(args) > 2 and expr.op in ("+", "*", "^", "&", "|", "and", "or", "min", "max"):
            if self._shape(expr):
                return None
            left: Expr | None = args[0]
            for right in args[1:]:
                left = self._split(expr.over(left, right), [False, False]) if left else None
            return left
        return self._split(whole, [bool(self._shape(arg)) for arg in expr.args])

    def _split(self, expr: Expr, is_list: list[bool]) -> Expr | None:
        if self._cells(expr) <= _SPLIT_CELLS:
            return expr
        parts = [arg if listed else self._as_node(arg) for arg, listed in zip(expr.args, is_list, strict=True)]
        split = expr.over(*parts)
        narrowest = min(expr, split, key=self._cells)
        return narrowest if fits_in_table(self._cells(narrowest)) else None

    def _as_node(self, expr: Expr) -> Expr:
        node = self._tabulate(expr, None) if expr.args and expr.names else None
        if node is None:
            return expr
        part = self._add_part(replace(node, table=np.maximum(node.table, 0), faults=()))
        return self._guarded(part, node.parents, np.maximum(-node.table, 0), node.faults)

    def _add_draw(self, draw: Expr) -> Expr | None:
        shape = self._shape(draw.args[0])
        axes_of_one_draw = 0 if draw.op == "bernoulli" else 1
        if draw.value.shape or len(shape) != axes_of_one_draw:
            return None
        values = np.arange(shape[0] if shape else 2)
        p = self._reduce(draw.args[0])
        evaluator = self._grid(p, len(values)) if p else None
        if p is None or evaluator is None:
            return self._add_part(Node("opaque", values))
        table = evaluator.parameters(draw.over(p))
        table = np.stack([1 - table, table], axis=-1) if draw.op == "bernoulli" else table
        sizes = self.sizes(p.names)
        table = np.broadcast_to(table, (evaluator.rows, len(values))).reshape(*sizes, len(values))
        part = self._add_part(Node(draw.op, values, p.names, table, draw.value.name))  # type: ignore[arg-type]
        return self._guarded(part, p.names, evaluator.faulty.reshape(sizes), tuple(evaluator.faults))

    @np.errstate(all="ignore")
    def _add_count(self, draw: Expr) -> Expr | None:
        """A count is a `categorical` draw, since both invert the distribution function."""
        if (draw.op == "poisson" and not self._all_counts) or self._shape(draw):
            return None
        family = COUNTS[draw.op]
        args = [self._reduce(arg) for arg in draw.args]
        given = draw.over(*(arg or constant(0.5) for arg in args))
        evaluator = self._grid(given, 1) if args[0] else None
        if evaluator is None:
            return None
        shapes = [each[:, None] for each in evaluator.arguments(given)]
        most = family.largest(*shapes).max() if self._all_counts else shapes[0].max()
        if not (fits_in_table(most) if self._all_counts else most <= _MOST_TRIALS):
            return None
        values = np.arange(int(most) + 1)
        if not all(args) or not self._grid(given, len(values)):
            return None if most > _MOST_TRIALS or draw.op == "poisson" else self._add_part(Node("opaque", values))
        table = family.between(values, values, *shapes)
        if draw.op == "poisson":  # `largest` is a loose bound.
            values = values[: np.flatnonzero(table.any(axis=0))[-1] + 1]
        sizes = self.sizes(given.names)
        table = np.broadcast_to(table[:, : len(values)], (evaluator.rows, len(values))).reshape(*sizes, len(values))
        part = self._add_part(Node("categorical", values, given.names, table, draw.value.name))
        return self._guarded(part, given.names, evaluator.faulty.reshape(sizes), tuple(evaluator.faults))

    def _guarded(self, part: Expr, parents: tuple[str, ...], faulty: Array, faults: tuple[str, ...]) -> Expr:
        """A part's faults count only in the branch that reads it, so they travel up to the variable's own table."""
        if not faults:
            return part
        return Expr("guard", (part, self._add_part(Node("table", np.arange(len(faults) + 1), parents, faulty))), faults)

    def _add_part(self, node: Node) -> Expr:
        name = f"{self._owner}#{len(self.nodes)}"
        self.nodes[name] = node
        return variable(name)

    def _tabulate(self, expr: Expr, values: Array | None, is_mean: bool = False) -> Node | None:
        if values is None and not is_mean and self._starts_with_too_many_values(expr):
            return None
        evaluator = self._grid(expr, 1)
        if evaluator is None:
            return None
        try:
            result = evaluator.result(expr, values)
        except WouldaError:
            if any(part.op == "python" for part in expr.walk()):  # It may fail where its parents never are.
                return None
            raise
        found = None
        if values is None:
            sound = result[evaluator.faulty == 0] if evaluator.faults else result
            values = np.unique(sound) if len(sound) else np.zeros(1, result.dtype)
            if 2 * len(values) ** 2 > MAX_OPERATIONS:  # of a sum over just two such variables
                if not is_mean:
                    return None
                values = np.where(evaluator.faulty, 0, result)
                found = np.arange(len(result))
            elif is_text(values):
                values = np.array(list(dict.fromkeys([*sound.tolist(), *written_labels(expr)])) or values)
            elif expr.op in (*COMPARISONS, "not"):
                values = np.arange(2)
        found = positions(values, result) if found is None else found
        table = np.where(evaluator.faulty, -evaluator.faulty, found).astype(np.int32)
        return Node("table", values, expr.names, table.reshape(self.sizes(expr.names)), faults=tuple(evaluator.faults))

    def _grid(self, expr: Expr, width: int) -> Evaluator | None:
        """An evaluator whose rows are all combinations of the nodes that `expr` reads, if there is room."""
        rows = self._cells(expr)
        if not fits_in_table(rows * width) or rows * width > self._room or len(expr.names) > TABLE_LEVELS:
            return None
        self._room -= rows * width
        grid = np.indices(self.sizes(expr.names)).reshape(len(expr.names), rows)
        values = {name: self.nodes[name].values[column] for name, column in zip(expr.names, grid, strict=True)}
        return Evaluator(values, rows, lenient=True)

    def _starts_with_too_many_values(self, expr: Expr) -> bool:
        """Whether the first rows of a large table already show that, as those of a long sum do."""
        rows = self._cells(expr)
        if rows < 4 * _FIRST_ROWS or not fits_in_table(rows) or len(expr.names) > TABLE_LEVELS:
            return False
        if any(part.op == "python" for part in expr.walk()):
            return False
        grid = np.unravel_index(np.arange(_FIRST_ROWS), self.sizes(expr.names))
        values = {name: self.nodes[name].values[column] for name, column in zip(expr.names, grid, strict=True)}
        evaluator = Evaluator(values, _FIRST_ROWS, lenient=True)
        result = evaluator.result(expr)
        return 2 * len(np.unique(result[evaluator.faulty == 0])) ** 2 > MAX_OPERATIONS

    def _cells(self, expr: Expr) -> int:
        return math.prod(self.sizes(expr.names))

    def _shape(self, expr: Expr) -> tuple[int, ...]:
        with np.errstate(all="ignore"):
            return Evaluator(self._probe, PROBE_ROWS, probe_noise, lenient=True).evaluate(expr, None).shape[1:]


def tabulate_over_time(
    system: System,
    probe: Mapping[str, Array],
    first: Mapping[str, Array],
    given: Mapping[str, Array],
    steps: int | None,
) -> Network:
    """The tables of a sequential model, whose `prev(V)` takes every value that V can reach.

    It starts from the `first` values of the carried variables, and adds those that a step gives until none is new.
    With a limit of `steps`, that many rounds are enough. A variable whose values keep growing is not finite.
    `given` lists the values of the other inputs.
    """

    def inputs() -> dict[str, Array]:
        return {**given, **{previous(name): values for name, values in carried.items()}}

    carried = dict(first)
    feeding = System({name: system.equations[name] for name in system.ancestors(first)}, system.declared)
    for rounds in itertools.count(1):
        found = Network(feeding, inputs(), probe, growing=True).values
        if steps is not None and rounds > steps and all(name in found for name in carried):
            break
        grown = {}
        for name, known in carried.items():
            if name in found:
                values = _union(name, known, found[name])
                may_grow = fits_in_table(len(values) ** 2) and rounds < _MOST_ROUNDS  # from each value to each
                if len(values) == len(known) or may_grow:
                    grown[name] = values
        if all(name in grown and len(grown[name]) == len(carried[name]) for name in carried):
            break
        carried = grown
    return Network(system, inputs(), probe)


def _union(name: str, known: Array, found: Array) -> Array:
    if is_text(known) != is_text(found):
        raise WouldaError(f"{name} is a label at one step and a number at another. List its labels under [values].")
    new = found[positions(known, found) < 0]
    if not len(new):
        return known
    return np.concatenate([known, new]) if is_text(known) else np.union1d(known, new)
