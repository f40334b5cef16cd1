"""The structural causal model, as users call it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from woulda.errors import WouldaError, suggest
from woulda.scm_core import files, named_models, transforms
from woulda.scm_core.base import BaseSCM
from woulda.scm_core.finite.elimination import refuse_reachable_faults
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.over_time import step_graph
from woulda.scm_core.language.parser import shown
from woulda.scm_core.queries.answer import Answer
from woulda.scm_core.queries.methods import answer_as_written, ask, check_evidence

if TYPE_CHECKING:
    import polars as pl

_SHOWN_ROWS = 40  # in a notebook
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SCM(BaseSCM):
    """A structural causal model (Pearl, 2009, chapter 7): exogenous noise, and one equation for each variable.

    An equation is an expression, or a vectorised function whose parameters name its parents. A model never changes:
    `do` and `abduct` return another. Each argument is an attribute too.

    Args:
        equations: The equation of each endogenous variable, in any order.
        noise: The equation of each exogenous variable. They have no parents, and agents never see them.
        constants: Numbers, labels and rectangular tables that equations read by name.
        values: Some variables' values or labels, in order. Those of the others are inferred.
        hidden: The endogenous variables that are not observed.
        initial: The equations that give `prev(V)` at the first step of a sequential model.
        name: What messages and reports call it.
        description: Text that is shown with it.
        coupling: How a categorical draw is tied across worlds: "as written", "gumbel-max", "inverse-cdf" or "unknown".
        evidence: Conditions that hold in the model as written. `abduct` fills them in.
        interventions: Settings that are made after the evidence. `do` fills them in.
        fitted: For a model from `fit`: its rows, its forms' held-out scores, and the errors of its constants.

    Attributes:
        observed: The variables that are neither noise nor hidden.
        sequential: Whether its equations read `prev(V)` or `t`.

    >>> casino = SCM(
    ...     noise={"drunk": "bernoulli(0.5)"},
    ...     equations={"X": "drunk", "Y": "bernoulli(0.15 if X == drunk else 0.45)"},
    ... )
    >>> casino.do(X=1).sample(3, seed=0)["X"].to_list()
    [1, 1, 1]
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.evidence or self.interventions:
            check_evidence(self)
        elif self.sequential:
            self.probe  # noqa: B018, since computing example rows checks the equations
        else:
            refuse_reachable_faults(self.network)

    @classmethod
    def load(cls, path: str | os.PathLike[str], /, **constants: object) -> SCM:
        """Read a model. No code is run.

        Args:
            path: A `.toml`, `.bif` or `.bif.gz` file, or the name of a textbook or catalogue model.
            **constants: Other values for its constants, or a `coupling`.

        Returns:
            The model, without any `[problem]` table of its file.

        >>> SCM.load("firing-squad", p_order=0).query("P(death=1)").value
        0.1
        """
        if isinstance(path, str) and path in named_models:
            return cast(SCM, named_models[path](**constants))
        scm, _ = read_model(path, constants)
        return scm

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load` reads back as the same model, with the same samples for each seed.

        Args:
            path: A `.toml` file. An existing one is replaced whole or not at all.
        """
        files.write_model(self, path)

    def query(self, text: str, *, samples: int = 100_000, seed: int | None = 0) -> Answer:
        """Answer an observational, interventional or counterfactual query, exactly where that is possible.

        Args:
            text: One `P(...)`, `E[...]` or `Var[...]`, such as `"E[Y[X=1] - Y[X=0] | X=1]"`.
            samples: How many draws to take where no exact method applies. More are taken if few of them count.
            seed: The seed of those draws, or None for a fresh one.

        Returns:
            The value, with its standard error and the method that found it. In a fitted model, the error
            includes that of the fit. A neural causal model adds the `bounds` of a value that is not identified.

        >>> eyes = SCM.load("eye-disease")
        >>> print(eyes.query("P(B=0 | do(T=0))"))
        0.01 (exact, by variable elimination)
        >>> eyes.query("P(B[T=0]=0 | T=1, B=1)").value
        1.0
        """
        return answer_of(self, text, samples, seed)

    def abduct(self, evidence: str | Mapping[str, object]) -> SCM:
        """Condition the exogenous noise on evidence, the first step of a counterfactual (Pearl, 2009, 7.1.7).

        Args:
            evidence: Conditions such as `"X=1, Y > 0"`, or a dict of observed values. They must be possible.

        Returns:
            The posterior model. A `do` on it is a counterfactual.

        >>> SCM.load("eye-disease").abduct({"T": 1, "B": 1}).do(T=0).sample(2, seed=0)["B"].to_list()
        [0, 0]
        """
        posterior = transforms.condition(self, evidence)
        answer_as_written(posterior, "E[0]", 10_000, 0)  # Any query refuses evidence of probability zero.
        return posterior

    def do(self, /, **interventions: object) -> SCM:
        """Set some variables, and leave all noise as it is.

        Args:
            **interventions: For each variable a value or, for a soft intervention, an expression or a function. In its
                own expression, a variable stands for the value that it would have taken.

        Returns:
            The intervened model.

        >>> SCM.load("linear-pair").do(C="C + 2").query("E[E]").value
        8.0
        """
        changed = transforms.intervene(self, interventions)
        if self.fitted:
            from woulda.scm_core.queries.methods import caution

            caution(self, interventions.items())
        return changed

    def unroll(self, steps: int) -> SCM:
        """Write a sequential model out as an ordinary one.

        Args:
            steps: How many steps to write out.

        Returns:
            The model in which `V_k` is V at `t = k`, and `V_init` its `initial` value.

        >>> walk = SCM(initial={"S": "0"}, equations={"S": "prev(S) + bernoulli(0.5)"})
        >>> walk.unroll(3).query("E[S_2 | S_0=1]").value
        2.0
        """
        return transforms.unroll(self, steps)

    def with_constants(self, /, **changes: object) -> SCM:
        """Replace some constants.

        Args:
            **changes: The new value of each.

        Returns:
            The same model with those constants.

        >>> SCM(constants={"p": 0.5}, equations={"X": "bernoulli(p)"}).with_constants(p=0.2).query("E[X]").value
        0.2
        """
        for name in changes:
            if name not in self.constants:
                raise WouldaError(f"{self.name!r} has no constant {name!r}. {suggest(name, self.constants)}")
        if not changes:
            return self
        fitted = self.fitted and self.fitted.without(changes)
        return dataclasses.replace(self, constants={**self.constants, **changes}, fitted=fitted)

    def sample(self, n: int, seed: int | None = None, *, hidden: bool = False) -> pl.DataFrame:
        """Draw independent rows.

        Args:
            n: How many rows.
            seed: The same seed gives the same noise, under any intervention. None takes a fresh one.
            hidden: Whether to add the noise and the hidden variables.

        Returns:
            A column for each observed variable. Those with labels are `Enum` columns.

        >>> SCM.load("linear-pair").sample(100, seed=0).shape
        (100, 2)
        """
        from woulda.scm_core.sampling import sample  # It loads polars and numba.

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

    def __repr__(self) -> str:
        fitted = f", fitted to {self.fitted.rows:,} rows" if self.fitted else ""
        return f"<SCM {self.name!r}: {len(self.equations)} equations, {len(self.noise)} noise variables{fitted}>"

    def _repr_html_(self) -> str:
        """Its description, its equations, and beside them its graph, if that is small enough to draw."""
        rows = [("", "", line) for line in str(self.fitted or "").splitlines()]
        rows += [(f"initial {name}", "=", shown(source)) for name, source in self.initial.items()]
        rows += [(name, "~", shown(source)) for name, source in self.noise.items()]
        for name, source in self.equations.items():
            rows.append((f"{name} (hidden)" if name in self.hidden else name, "=", shown(source)))
        rows += [("given", "", str(evidence)) for evidence in self.evidence]
        rows += [(f"do {name}", "=", shown(source)) for name, source in self.interventions.items()]
        for name, value in self.constants.items():
            rows.append((name, "=", str(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)))
        if len(rows) > _SHOWN_ROWS:
            rows[_SHOWN_ROWS:] = [("", "", f"and {len(rows) - _SHOWN_ROWS:,} more")]
        table = "".join(
            f'<tr><td style="text-align:right">{escape(name)}</td><td style="padding:0 .5em">{sign}</td>'
            f'<td style="text-align:left">{code_html(text)}</td></tr>'
            for name, sign, text in rows
        )
        return (
            f"<div><p><strong>{escape(self.name)}</strong> {escape(self.description)}</p>"
            '<div style="display:flex;flex-wrap:wrap;gap:2em;margin:.6em 0;align-items:flex-start">'
            f"<table>{table}</table><div>{self.graph._repr_svg_() or ''}</div></div></div>"
        )


def answer_of(scm: SCM, text: str, samples: int, seed: int | None, once: bool = False) -> Answer:
    """`SCM.query`. A neural causal model is one of many that fit its data, so it says what the others allow."""
    found = ask(scm, text, samples, seed, once)
    if not (scm.fitted and scm.fitted.graph):
        return found
    from woulda.scm_core.graphs.bounds.rivals import with_rivals  # It loads polars and SciPy.

    is_as_fitted = not scm.evidence and scm.graph == Graph.parse(scm.fitted.graph)
    return with_rivals(found, text, scm, scm.graph if is_as_fitted else None)


def code_html(text: str) -> str:
    """A user's text as code, cut short if it is long."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:_SHOWN_CHARACTERS]} ..."
    return f"<code>{escape(text)}</code>"


def read_model(
    source: str | os.PathLike[str], parameters: Mapping[str, object], roles: tuple[str, ...] = ()
) -> tuple[SCM, dict[str, Any]]:
    """A file's model and `[problem]` table. `parameters` replace constants or the coupling, or are `roles`."""
    file = files.read_model_file(source)
    return _build(file, parameters, roles), file.problem


def model_of(
    contents: Mapping[str, Any], path: Path, parameters: Mapping[str, object], roles: tuple[str, ...]
) -> tuple[SCM, dict[str, Any]]:
    """`read_model`, for the contents of a TOML file."""
    file = files.check_contents(contents, path)
    return _build(file, parameters, roles), file.problem


def _build(file: files.ModelFile, parameters: Mapping[str, object], roles: tuple[str, ...]) -> SCM:
    fields = files.changed_fields(file, parameters, roles)
    try:
        return SCM(**fields)
    except WouldaError as error:
        raise WouldaError(f"{file.path}: {error}") from None
