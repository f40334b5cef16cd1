"""`fit` with the kind "ncm": a neural causal model, written out as tables over its hidden causes.

Where hidden causes leave an effect open, it is one of many models that fit equally well, and it says so.
"""

import contextlib
import logging
import time
from collections.abc import Mapping

import numpy as np
import polars as pl
from scipy import special

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.errors import WouldaError, import_extra, listing
from woulda.offline.fitting.variables import FittedVariable
from woulda.offline.mechanisms import c_component
from woulda.scm_core.fitted import REFITS, Fitted, Form
from woulda.scm_core.graphs.bounds.checks import reconciled, require_independences
from woulda.scm_core.graphs.bounds.records import GraphRecords, c_components
from woulda.scm_core.graphs.bounds.response_types import TooManyTypes
from woulda.scm_core.graphs.bounds.tabled import TabledModel
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current
from woulda.scm_core.model import SCM

_MOST_VALUES = 20
_CHECK_SECONDS = 5.0
_MISFIT_LEVEL = 1e-4
_DIGITS = 7  # of a chance, which is all that single precision gives

_logger = logging.getLogger("woulda")


def finite_variables(table: pl.DataFrame, graph: Graph) -> dict[str, FittedVariable]:
    """The graph's columns, if a neural causal model can take them."""
    if lagged := [name for name in graph.nodes if current(name) != name]:
        raise WouldaError(f"The kind 'ncm' fits one step, but the graph has {listing(lagged)}. Use the kind 'auto'.")
    if table.is_empty():
        raise WouldaError("The table has no rows. Check the file, or the filter that made it.")
    table = columns.require_variables(table, graph.nodes, "graph")
    variables = {name: FittedVariable.of(table[name], _MOST_VALUES) for name in graph.nodes}
    if continuous := [name for name, each in variables.items() if not each.size]:
        raise WouldaError(
            f"The kind 'ncm' takes labels, and numbers with at most {_MOST_VALUES} values, unlike "
            f"{listing(continuous)}. Put them into bins."
        )
    return variables


def neural_causal_model(
    variables: Mapping[str, FittedVariable],
    graph: Graph,
    coupling: str,
    seed: int,
    title: str,
    facts: Mapping[str, object],
) -> SCM:
    """The model, which remembers some more `facts` in its `Fitted`."""
    import_extra("torch", "deep", "The kind 'ncm'")
    from woulda.scm_core.graphs.bounds._networks import fitted_models

    rows = {name: np.asarray(each.values)[each.data] for name, each in variables.items()}
    records = GraphRecords.read(graph, rows, values={name: each.listed for name, each in variables.items()})
    require_independences(records, graph.nodes)
    for members in c_components(graph, graph.nodes):
        with contextlib.suppress(TooManyTypes):
            reconciled(records, members, time.monotonic() + _CHECK_SECONDS)
    models, divergence = fitted_models(records, REFITS, seed)

    model = TabledModel(graph, records.domains)
    refits = {}
    for part in models.components:
        causes = {}
        for effects, logs in zip(part.causes, part.log_chances().detach().unbind(1), strict=True):
            chances = _chances(logs.numpy())
            causes[effects], table = model.add_cause(effects, chances[0])
            refits[table] = chances[1:].tolist()
        for name in part.names:
            chances = _chances(part.log_table(name).detach().numpy()).reshape(1 + REFITS, *part.shapes[name], -1)
            read = [cause for effects, cause in causes.items() if name in effects]
            is_unordered = variables[name].labelled and variables[name].size > 2
            draw = ("gumbel_max" if is_unordered else "categorical") if coupling == "auto" else coupling
            refits[model.add_equation(name, read, chances[0], draw)] = chances[1:].tolist()
    count = len(rows[graph.nodes[0]])
    freedom = sum(len(each.events) for part in models.components for each in part.frequencies)
    if special.chdtrc(freedom, 2 * count * max(divergence, 0)) < _MISFIT_LEVEL:
        _logger.warning(
            "The networks miss the rows' frequencies by more than chance would (divergence %.2g), and the model's "
            "errors do not cover that. Check the graph, or try another seed.",
            divergence,
        )
    fitted = {
        "rows": count,
        "forms": dict.fromkeys(graph.nodes, Form(chosen="neural causal model")),
        "unsupported": _open_effects(records, graph),
        "graph": str(graph),
        "tables": refits,
    }
    return SCM(**model.fields, name=title, fitted=Fitted.model_validate({**fitted, **facts}))


def _chances(logs: Array) -> Array:
    """Rounded probabilities, of which the largest makes up the sum."""
    chances = np.exp(logs.astype(float)).round(_DIGITS)
    largest = chances.argmax(axis=-1, keepdims=True) == np.arange(chances.shape[-1])
    return np.asarray((chances + largest * (1 - chances.sum(axis=-1, keepdims=True))).round(_DIGITS))


def _open_effects(records: GraphRecords, graph: Graph) -> dict[str, str]:
    """For each variable whose setting has an effect that the rows do not determine, a sentence that says so."""
    found = {}
    for name in graph.nodes:
        later = graph.in_order(graph.descendants(name) - {name})
        effects = listing(each for each in later if _is_open(records, each, name))
        if not effects and c_component(graph, name, graph.nodes).intersection(graph.children(name)):
            effects = "its effects together with the other variables"
        if effects:
            found[name] = (
                f"The rows do not determine what setting {name} does to {effects}. This model is one of many that fit "
                "as well, and its errors do not cover the others. `woulda bounds` gives their range."
            )
    return found


def _is_open(records: GraphRecords, outcome: str, cause: str) -> bool:
    """Whether an effect has no formula that can be computed, or one that conditions on what never occurs."""
    try:
        tables = [records.effect([outcome], {cause: value}) for value in range(records.sizes[cause])]
    except TooManyTypes:
        return True
    return any(table is None or np.isnan(table[..., 0]).any() for table in tables)
