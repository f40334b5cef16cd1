"""The structural causal model."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.scm_core import named_models
from woulda.scm_core.binding import bind, check_name, read_constant, read_values
from woulda.scm_core.finite.elimination import refuse_reachable_faults
from woulda.scm_core.finite.network import Network
from woulda.scm_core.finite.over_time import tabulate_over_time
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.over_time import step_graph
from woulda.scm_core.language.expression import Equation, Expr, previous
from woulda.scm_core.system import PROBE_ROWS, System

if TYPE_CHECKING:
    import polars as pl

    from woulda.scm_core.queries.answer import Answer

TABLES = ("constants", "values", "noise", "initial", "equations", "interventions")
AS_WRITTEN, UNKNOWN = "as written", "unknown"
_COUPLINGS = {"gumbel-max": "gumbel_max", "inverse-cdf": "categorical"}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SCM:
    """A structural causal model (Pearl, 2009, chapter 7): independent noise, and one equation for each variable.

    An equation is an expression, or a vectorised function whose parameters name its parents. `values` lists some
    variables' values or labels, `hidden` names unobserved ones, and `initial` gives `prev(V)` at the first step of a
    sequential model. A model never changes: `do` and `abduct` return another.

    `evidence` holds in the model as written, and `interventions` are made after it; `abduct` and `do` fill them in.
    `coupling` ties a categorical draw across worlds: "as written", "gumbel-max", "inverse-cdf" or "unknown".

    >>> casino = SCM(
    ...     noise={"drunk": "bernoulli(0.5)"},
    ...     equations={"X": "drunk", "Y": "bernoulli(0.15 if X == drunk else 0.45)"},
    ... )
    >>> casino.do(X=1).sample(3, seed=0)["X"].to_list()
    [1, 1, 1]
    """

    equations: Mapping[str, Equation]
    noise: Mapping[str, Equation] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    hidden: Collection[str] = ()
    initial: Mapping[str, Equation] = field(default_factory=dict)
    name: str = "model"
    description: str = ""
    coupling: str = AS_WRITTEN
    evidence: Collection[str] = ()
    interventions: Mapping[str, Equation] = field(default_factory=dict)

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
        if self.coupling not in (known := (*_COUPLINGS, AS_WRITTEN, UNKNOWN)):
            raise WouldaError(f"There is no coupling {self.coupling!r:.60}. {suggest(self.coupling, known)}")
        self._check_names()
        if self.evidence or self.interventions:
            from woulda.scm_core.queries.asking import check_evidence

            check_evidence(self)
        elif self.sequential:
            self.probe  # noqa: B018
        else:
            refuse_reachable_faults(self.network)

    @classmethod
    def load(cls, path: str | os.PathLike[str], /, **constants: Any) -> SCM:
        """Read a `.toml`, `.bif` or `.bif.gz` file, or a textbook or catalogue model by name.

        Keywords replace its constants or `coupling`.
        """
        from woulda.scm_core.files.reading import read_model

        if isinstance(path, str) and path in named_models:
            return cast(SCM, named_models[path](**constants))
        return read_model(path, constants)[0]

    @classmethod
    def from_network(cls, network: Network, **fields: Any) -> SCM:
        """A model whose reader has checked it and has its tables. Its equations are parsed when first needed."""
        scm = object.__new__(cls)
        tables = {table: MappingProxyType(fields.get(table, {})) for table in TABLES}
        vars(scm).update(fields | tables, network=network, sequential=False)
        return scm

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.toml` file that `load` reads back as the same model, with the same samples for each seed."""
        from woulda.scm_core.files.writing import write_model

        write_model(self, path)

    def query(self, text: str, *, samples: int = 100_000, seed: int | None = 0) -> Answer:
        """A probability, distribution, mean or variance on any rung of the ladder: exact, or else from `samples` draws.

        >>> eyes = SCM.load("eye-disease")
        >>> print(eyes.query("P(B=0 | do(T=0))"))
        0.01 (exact, by variable elimination)
        >>> eyes.query("P(B[T=0]=0 | T=1, B=1)").value
        1.0
        """
        from woulda.scm_core.queries.asking import ask

        return ask(self, text, samples, seed)

    def abduct(self, evidence: str | Mapping[str, Any]) -> SCM:
        """The model whose noise is conditioned on `evidence`. A `do` on it is a counterfactual (Pearl, 2009, 7.1.7).

        >>> SCM.load("eye-disease").abduct("T=1, B=1").do(T=0).sample(2, seed=0)["B"].to_list()
        [0, 0]
        """
        from woulda.scm_core.queries.asking import abduct

        return abduct(self, evidence)

    def unroll(self, steps: int) -> SCM:
        """A sequential model as an ordinary one, in which `V_k` is V at `t = k`, and `V_init` its `initial` value.

        >>> walk = SCM(initial={"S": "0"}, equations={"S": "prev(S) + bernoulli(0.5)"})
        >>> walk.unroll(3).query("E[S_2 | S_0=1]").value
        2.0
        """
        from woulda.scm_core.unrolling import unroll

        return unroll(self, steps)

    def do(self, /, **interventions: Equation) -> SCM:
        """The model in which some variables are set: to a value, or to an expression for a soft intervention.

        In its own expression, a variable stands for the value that it would have taken.

        >>> SCM.load("linear-pair").do(C="C + 2").query("E[E]").value
        8.0
        """
        from woulda.scm_core.interventions import intervene

        return intervene(self, interventions)

    def with_constants(self, /, **changes: Any) -> SCM:
        """The same model with other constants."""
        for name in changes:
            if name not in self.constants:
                raise WouldaError(f"{self.name!r} has no constant {name!r}. {suggest(name, self.constants)}")
        return dataclasses.replace(self, constants={**self.constants, **changes}) if changes else self

    def sample(self, n: int, seed: int | None = None, *, hidden: bool = False) -> pl.DataFrame:
        """`n` independent rows of the observed variables; with `hidden`, of the noise and hidden ones too."""
        from woulda.scm_core.sampling import sample

        return sample(self, n, seed, (*self.noise, *self.equations) if hidden else self.observed)

    @cached_property
    def graph(self) -> Graph:
        """The causal diagram of the observed variables. Shared noise or a hidden cause is a bidirected edge.

        A sequential model's is that of any one step, with the links that earlier steps make among the `prev(V)`.
        """
        if self.interventions:
            return dataclasses.replace(self, evidence=(), interventions={}).do(**self.interventions).graph
        equations = self.system.equations
        step = {
            name: [parent for parent in expr.names if parent != "t" or "t" in equations]
            for name, expr in equations.items()
        }
        initial = {name: expr.names for name, expr in self.start.equations.items()}
        return step_graph(step, initial, set(self.observed))

    @cached_property
    def observed(self) -> tuple[str, ...]:
        """The variables that are neither noise nor hidden."""
        hidden = set(self.hidden)
        return tuple(name for name in self.equations if name not in hidden)

    @cached_property
    def sequential(self) -> bool:
        """Whether its equations read `prev(V)` or `t`."""
        return bool(self.initial or self.system.inputs)

    def require_one_step(self, verb: str) -> None:
        """Refuse a sequential model."""
        if self.sequential:
            raise WouldaError(
                f"{self.name!r} is sequential, so each variable has a value at every step. {verb} scm.unroll(steps), "
                "in which V_0, V_1... stand for V; on the command line, add --steps."
            )

    def require_coupling(self) -> None:
        """Refuse a model that cannot say what a draw would have given in another world."""
        if self.coupling == UNKNOWN:
            raise WouldaError(
                f"{self.name!r} is a Bayesian network, whose tables do not settle this counterfactual. Name a "
                'coupling: load it with coupling="gumbel-max" or coupling="inverse-cdf" (--set coupling=gumbel-max).'
            )

    @cached_property
    def system(self) -> System:
        """The equations of one step, ready to run."""
        return self.bind({})

    def bind(self, replaced: Mapping[str, Expr]) -> System:
        """The equations of one step, with expressions in the place of some constants."""
        inputs = {"t", *(previous(name) for name in self.carried)}
        constants = {**self.constant_expressions, **replaced}
        return self._coupled(bind({**self.noise, **self.equations}, constants, self._declared, inputs))

    @cached_property
    def start(self) -> System:
        """The equations of `initial`, ready to run."""
        try:
            return self._coupled(bind(self.initial, self.constant_expressions, self._declared, site_prefix="initial "))
        except WouldaError as error:
            raise WouldaError(f"[initial]: {error}") from error.__cause__

    @cached_property
    def carried(self) -> tuple[str, ...]:
        """The variables V for which `prev(V)` exists."""
        return tuple(name for name in self.initial if name in self.equations or name in self.noise)

    @cached_property
    def probe(self) -> Mapping[str, Array]:
        """A few example rows of every variable and input, which show its shape and kind."""
        first = self.start.probe({}, lenient=True)
        inputs = {previous(name): first[name] for name in self.carried}
        return self.system.probe(
            {**inputs, "t": np.zeros(PROBE_ROWS, int)}, lenient=self.sequential or bool(self.evidence)
        )

    @cached_property
    def network(self) -> Network:
        """The finite variables, as tables."""
        return self.tabulate(self.system, self.probe, {}, None)

    @cached_property
    def choices(self) -> Mapping[str, Array]:
        """What each finite variable can be set to. A single fraction, as after `do(X=0.5)`, is left free."""
        found = self.network.values.items()
        return {name: each for name, each in found if len(each) > 1 or each.dtype.kind != "f" or name in self.values}

    @cached_property
    def start_network(self) -> Network:
        """The finite variables of `initial`, as tables."""
        network = Network(self.start, {}, self.start.probe({}, lenient=True))
        refuse_reachable_faults(network)
        return network

    def tabulate(
        self, system: System, probe: Mapping[str, Array], inputs: Mapping[str, Array], steps: int | None
    ) -> Network:
        """The tables of `system`, a variant of this model's step, for episodes of at most `steps`."""
        if steps and "t" not in system.equations:
            inputs = {**inputs, "t": np.arange(steps)}
        first = {name: self.start_network.values[name] for name in self.carried if name in self.start_network.values}
        return tabulate_over_time(system, probe, first, inputs, steps)

    def __repr__(self) -> str:
        return f"<SCM {self.name!r}: {len(self.equations)} equations, {len(self.noise)} noise variables>"

    def _repr_html_(self) -> str:
        from woulda.scm_core.files.html import model_html

        return model_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        fields.update({table: dict(fields[table]) for table in TABLES})
        return functools.partial(SCM, **fields), ()

    @cached_property
    def constant_expressions(self) -> dict[str, Expr]:
        """The constants, ready to stand in an expression."""
        return {name: read_constant(name, value) for name, value in self.constants.items()}

    @cached_property
    def _declared(self) -> dict[str, Array]:
        return {name: read_values(name, listed) for name, listed in self.values.items()}

    def _coupled(self, system: System) -> System:
        def rule(part: Expr) -> Expr:
            return Expr(_COUPLINGS[self.coupling], part.args, part.value) if part.op in _COUPLINGS.values() else part

        if self.coupling not in _COUPLINGS:
            return system
        return System({name: expr.rewrite(rule) for name, expr in system.equations.items()}, system.declared)

    def _check_names(self) -> None:
        if not self.equations:
            raise WouldaError(
                'A model needs at least one equation. Add one under [equations], such as X = "bernoulli(0.5)".'
            )
        owners: dict[str, str] = {}
        for table in ("constants", "noise", "equations"):
            for name in getattr(self, table):
                check_name(name, f"[{table}]")
                if owners.setdefault(name, table) != table:
                    raise WouldaError(f"{name!r} is under both [{owners[name]}] and [{table}]. Rename one of them.")
        for name in self.initial:
            check_name(name, "[initial]")
            if name in self.constants:
                raise WouldaError(f"{name!r} is under both [constants] and [initial]. Rename one of them.")
        _require_known("hidden", self.hidden, {**self.equations, **self.noise})
        _require_known("[values]", self.values, {**self.equations, **self.noise, **self.initial})
        for name in self.noise:
            if parents := self.system.equations[name].names:
                raise WouldaError(
                    f"The noise {name} reads {parents[0]}, but noise is independent. Move it to [equations]."
                )


def _require_known(place: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise WouldaError(f"{place} names {name!r}, which is not a variable. {suggest(name, known)}")
