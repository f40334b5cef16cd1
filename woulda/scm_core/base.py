"""A model as it is declared, and the systems and tables that are derived from that.

Queries, samples and files are built on `BaseSCM`. Users meet its subclass `SCM`, which offers them as methods.
"""

import copy
import dataclasses
import functools
import numbers
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OBJECTS
from woulda.errors import WouldaError, suggest
from woulda.scm_core.finite.elimination import refuse_reachable_faults
from woulda.scm_core.finite.network import Network, tabulate_over_time
from woulda.scm_core.fitted import Fitted, refitted
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import (
    DISCRETE,
    DISTRIBUTIONS,
    Equation,
    Expr,
    constant,
    current,
    lookup,
    previous,
)
from woulda.scm_core.language.labels import is_text, order_labels
from woulda.scm_core.language.parser import from_function, parse, quoted
from woulda.scm_core.system import PROBE_ROWS, System, blame, probe_noise

TABLES = ("constants", "values", "noise", "initial", "equations", "interventions")
AS_WRITTEN = "as written"
UNKNOWN = "unknown"
BEFORE_DO = "_before_do"  # ends the name under which a shifted variable's own equation lives on

_COUPLED_DRAWS = {"gumbel-max": "gumbel_max", "inverse-cdf": "categorical"}
_COUPLINGS = (*_COUPLED_DRAWS, AS_WRITTEN, UNKNOWN)


@dataclass(frozen=True)
class ObservedValues:
    """Evidence that was given as a dict: some variables' `values`, seen under some `interventions`.

    >>> print(ObservedValues({"Y": "cured"}, {"X": "1"}))
    do(X=1), Y='cured'
    """

    values: Mapping[str, object]
    interventions: Mapping[str, Equation]

    def __str__(self) -> str:
        conditions = ", ".join(f"{quoted(name)}={value!r}" for name, value in self.values.items())
        return seen_under(self.interventions, conditions)


def seen_under(interventions: Mapping[str, Equation], conditions: str) -> str:
    """The text of evidence that holds under some interventions."""
    return "".join(f"do({quoted(name)}={to}), " for name, to in interventions.items()) + conditions


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BaseSCM:
    """A model's fields, which `SCM` describes, and what is derived from them on first use."""

    equations: Mapping[str, Equation]
    noise: Mapping[str, Equation] = field(default_factory=dict)
    constants: Mapping[str, object] = field(default_factory=dict)
    values: Mapping[str, Sequence[object]] = field(default_factory=dict)
    hidden: Collection[str] = ()
    initial: Mapping[str, Equation] = field(default_factory=dict)
    name: str = "model"
    description: str = ""
    coupling: str = AS_WRITTEN
    evidence: Collection[str | ObservedValues] = ()
    interventions: Mapping[str, Equation] = field(default_factory=dict)
    fitted: Fitted | None = field(default=None, metadata={"fingerprint": False})  # It changes no simulation.

    def __post_init__(self) -> None:
        for table in TABLES:
            given = getattr(self, table)
            if not isinstance(given, Mapping):
                raise WouldaError(f"{table} must be a dict from names, not {given!r:.60}.")
            private = copy.deepcopy(dict(given)) if table in ("constants", "values") else dict(given)
            object.__setattr__(self, table, MappingProxyType(private))
        for key, listed in (("hidden", self.hidden), ("evidence", self.evidence)):
            items = tuple(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else (listed,)
            object.__setattr__(self, key, items)
        if self.coupling not in _COUPLINGS:
            raise WouldaError(f"There is no coupling {self.coupling!r:.60}. {suggest(self.coupling, _COUPLINGS)}")
        if not isinstance(self.fitted, Fitted | None):
            raise WouldaError(f"fitted must be that of a model from `fit`, or None, not {self.fitted!r:.60}.")
        _check_names(self)

    @cached_property
    def observed(self) -> tuple[str, ...]:
        """The variables that are neither noise nor hidden."""
        hidden = set(self.hidden)
        return tuple(name for name in self.equations if name not in hidden)

    @cached_property
    def sequential(self) -> bool:
        """Whether its equations read `prev(V)` or `t`."""
        return bool(self.initial or self.system.inputs)

    @cached_property
    def carried(self) -> tuple[str, ...]:
        """The variables V for which `prev(V)` exists."""
        return tuple(name for name in self.initial if name in self.equations or name in self.noise)

    @cached_property
    def constant_expressions(self) -> dict[str, Expr]:
        """The constants, ready to stand in an expression."""
        return {name: read_constant(name, value) for name, value in self.constants.items()}

    @cached_property
    def system(self) -> System:
        """The equations of one step, ready to run."""
        return bind_step(self, {})

    @cached_property
    def start(self) -> System:
        """The equations of `initial`, ready to run."""
        try:
            return _bind(self, self.initial, self.constant_expressions, site_prefix="initial ")
        except WouldaError as error:
            raise WouldaError(f"[initial]: {error}") from error.__cause__

    @cached_property
    def probe(self) -> Mapping[str, Array]:
        """A few example rows of every variable and input, which show its shape and kind."""
        first = self.start.probe({}, lenient=True)
        inputs = {previous(name): first[name] for name in self.carried}
        inputs["t"] = np.zeros(PROBE_ROWS, int)
        return self.system.probe(inputs, lenient=self.sequential or bool(self.evidence))

    @cached_property
    def network(self) -> Network:
        """The finite variables, as tables."""
        return tabulate_step(self, self.system, self.probe, {}, None)

    @cached_property
    def start_network(self) -> Network:
        """The finite variables of `initial`, as tables."""
        network = Network(self.start, {}, self.start.probe({}, lenient=True))
        refuse_reachable_faults(network)
        return network

    @cached_property
    def choices(self) -> Mapping[str, Array]:
        """What each finite variable can be set to. A single fraction, as after `do(X=0.5)`, is left free."""
        found = self.network.values.items()
        return {name: each for name, each in found if len(each) > 1 or each.dtype.kind != "f" or name in self.values}

    @property
    def refits(self) -> Iterator[Self]:
        """If it was fitted, models that as many other rows could have given. They keep only its readings."""
        is_small = self.sequential or sum(node.table.size for node in self.network.nodes.values()) <= MAX_COMBINATIONS
        return iter(self._kept_refits) if is_small else self._new_refits()

    @cached_property
    def _kept_refits(self) -> tuple[Self, ...]:
        return tuple(self._new_refits())

    def _new_refits(self) -> Iterator[Self]:
        drawn = refitted(self.fitted, {table: getattr(self, table) for table in TABLES}) if self.fitted else ()
        kept = self.fitted.only_readings() if self.fitted else None
        return (dataclasses.replace(self, **tables, fitted=kept) for tables in drawn)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        fields.update({table: dict(fields[table]) for table in TABLES})
        return functools.partial(type(self), **fields), ()


def require_one_step(scm: BaseSCM, verb: str) -> None:
    """Refuse a sequential model. `verb` starts the remedy."""
    if scm.sequential:
        raise WouldaError(
            f"{scm.name!r} is sequential, so each variable has a value at every step. {verb} scm.unroll(steps), "
            "in which V_0, V_1... stand for V; on the command line, add --steps."
        )


def bind_step(scm: BaseSCM, replaced: Mapping[str, Expr]) -> System:
    """The equations of one step, with expressions in the place of some constants."""
    inputs = {"t", *map(previous, scm.carried)}
    return _bind(scm, {**scm.noise, **scm.equations}, {**scm.constant_expressions, **replaced}, inputs)


def tabulate_step(
    scm: BaseSCM, system: System, probe: Mapping[str, Array], inputs: Mapping[str, Array], steps: int | None
) -> Network:
    """The tables of `system`, a variant of the model's step, for episodes of at most `steps`."""
    if steps and "t" not in system.equations:
        inputs = {**inputs, "t": np.arange(steps)}
    first = {name: scm.start_network.values[name] for name in scm.carried if name in scm.start_network.values}
    return tabulate_over_time(system, probe, first, inputs, steps)


def bind_equation(scm: BaseSCM, name: str, source: Equation, replaced: Mapping[str, Expr]) -> Expr:
    """Another equation for a variable, with the sites of its own. It may read any variable, this one too."""
    constants = {**scm.constant_expressions, **replaced}
    known = {*scm.system.equations, "t", *map(previous, scm.carried)}
    expr = read_equation(source, name, {})
    for parent in expr.names:
        if parent not in known and parent not in constants:
            raise _unknown_name(parent, scm.system.equations, constants)
    return _coupled(simplify(expr.substitute(constants), scm.system.declared), scm.coupling)


def _bind(
    scm: BaseSCM,
    sources: Mapping[str, Equation],
    constants: Mapping[str, Expr],
    inputs: Collection[str] = (),
    site_prefix: str = "",
) -> System:
    """The system of some of a model's equations, which may read each other, `constants` and `inputs`."""
    if len(sources) > MAX_OBJECTS:
        raise WouldaError(f"The model has {len(sources):,} variables, past the limit of {MAX_OBJECTS:,}.")
    declared = {name: read_values(name, listed) for name, listed in scm.values.items()}
    arguments = {name: _as_argument(expr.value[0]) for name, expr in constants.items() if expr.op == "constant"}
    # A shifted variable's own equation takes its noise along, and the shift gets new noise.
    moved = {name: name + BEFORE_DO for name in sources if name + BEFORE_DO in sources and BEFORE_DO not in name}
    owners = moved | {new: old for old, new in moved.items()}
    equations = {}
    for name, source in sources.items():
        with blame(name):
            expr = read_equation(source, site_prefix + owners.get(name, name), arguments)
            for parent in expr.names:
                if parent not in sources and parent not in constants and parent not in inputs:
                    raise _unknown_name(parent, sources, constants)
            expr = simplify(expr.substitute(constants), declared)
            if name in declared:
                expr = by_position(expr, declared[name])
        equations[name] = _coupled(expr, scm.coupling)
    return System(equations, {name: declared[name] for name in sources if name in declared})


def _coupled(expr: Expr, coupling: str) -> Expr:
    """`expr` in which each draw among several outcomes is of the kind that the coupling names."""

    def rule(part: Expr) -> Expr:
        return Expr(_COUPLED_DRAWS[coupling], part.args, part.value) if part.op in _COUPLED_DRAWS.values() else part

    return expr.rewrite(rule) if coupling in _COUPLED_DRAWS else expr


def simplify(expr: Expr, declared: Mapping[str, Array]) -> Expr:
    """`expr` with its constant parts computed, and its labelled variables ordered as `declared`."""

    def rule(part: Expr) -> Expr:
        if part.args and part.op not in (*DISTRIBUTIONS, "python") and all(arg.op == "constant" for arg in part.args):
            evaluator = Evaluator({}, 1, lenient=True)
            value = evaluator.result(part)
            unchosen_labels = part.op == "if" and is_text(value)  # They stay among the variable's values.
            return part if evaluator.faults or unchosen_labels else constant(value[0])
        return order_labels(part, declared)

    return expr.rewrite(rule)


def by_position(expr: Expr, values: Array) -> Expr:
    """Let a draw that gives a variable its value choose among the listed values, if it has as many outcomes."""
    if expr.op == "if":
        test, then, otherwise = expr.args
        return expr.over(test, by_position(then, values), by_position(otherwise, values))
    if expr.op not in DISCRETE or (expr.op == "bernoulli" and set(values.tolist()) == {0, 1}):
        return expr
    outcomes = 2 if expr.op == "bernoulli" else _width(expr.args[0])
    return lookup(values, expr) if outcomes in (len(values), None) else expr


def _width(probabilities: Expr) -> int | None:
    """The length of a list of probabilities, where the expression alone shows it."""
    if not probabilities.names:
        return int(Evaluator({}, PROBE_ROWS, probe_noise, lenient=True).unchecked(probabilities).shape[-1])
    if probabilities.op == "index":
        return _width(probabilities.args[0])
    if probabilities.op == "if":
        return _width(probabilities.args[1])
    if probabilities.op == "list":
        return len(probabilities.args) if probabilities.args[0].op != "list" else _width(probabilities.args[0])
    return None


def read_equation(source: Equation, owner: str, constants: Mapping[str, object]) -> Expr:
    """One equation, whose draws get the sites of `owner`."""
    if isinstance(source, str):
        return parse(source, owner)
    if isinstance(source, numbers.Real | np.bool_):
        return constant(source)
    if callable(source):
        return from_function(source, constants)
    raise WouldaError(f"{source!r:.60} is not an equation. Write an expression in quotes, or pass a function.")


def read_constant(name: str, value: object) -> Expr:
    """One entry of `[constants]`."""
    check_name(name, "[constants]")
    try:
        return constant(value)
    except WouldaError as error:
        raise WouldaError(f"In the constant {name}: {error}") from None


def read_values(name: str, listed: Sequence[object]) -> Array:
    """One entry of `[values]`."""
    try:
        values: Array = constant(listed).value[0]
    except WouldaError as error:
        raise WouldaError(f"In the values of {name}: {error}") from None
    if np.ndim(values) != 1 or len(np.unique(values)) < len(values):
        raise WouldaError(f"The values of {name} must be a flat list with no repeats, not {listed!r:.60}.")
    return values


def _as_argument(value: Array) -> object:
    """A constant as a Python equation gets it."""
    return value if np.ndim(value) else value.item()


def check_name(name: object, place: str) -> None:
    """Refuse a name that an expression could not refer to."""
    usable = isinstance(name, str) and name.strip() and name.isprintable() and current(name) == name
    if not usable or any(mark in str(name) for mark in "@#`"):
        raise WouldaError(f"{place}: {name!r} cannot be a name. Use letters, digits and underscores.")
    if not unicodedata.is_normalized("NFC", str(name)):
        raise WouldaError(f"{place}: {name!a} has an accent as a character of its own. Type the name again.")


def _check_names(scm: BaseSCM) -> None:
    if not scm.equations:
        raise WouldaError(
            'A model needs at least one equation. Add one under [equations], such as X = "bernoulli(0.5)".'
        )
    owners: dict[str, str] = {}
    for table in ("constants", "noise", "equations"):
        for name in getattr(scm, table):
            check_name(name, f"[{table}]")
            if owners.setdefault(name, table) != table:
                raise WouldaError(f"{name!r} is under both [{owners[name]}] and [{table}]. Rename one of them.")
    for name in scm.initial:
        check_name(name, "[initial]")
        if name in scm.constants:
            raise WouldaError(f"{name!r} is under both [constants] and [initial]. Rename one of them.")
    _require_known("hidden", scm.hidden, {**scm.equations, **scm.noise})
    _require_known("[values]", scm.values, {**scm.equations, **scm.noise, **scm.initial})
    for name in scm.noise:
        if parents := scm.system.equations[name].names:
            raise WouldaError(f"The noise {name} reads {parents[0]}, but noise is independent. Move it to [equations].")


def _require_known(place: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise WouldaError(f"{place} names {name!r}, which is not a variable. {suggest(name, known)}")


def _unknown_name(name: str, sources: Collection[str], constants: Collection[str]) -> WouldaError:
    own = current(name)
    if name != own and own in sources:
        return WouldaError(f"{name} has no value at the first step. Give {own} an equation under [initial].")
    return WouldaError(f"unknown name {own!r}. {suggest(own, [*sources, *constants])} A label goes in quotes.")
