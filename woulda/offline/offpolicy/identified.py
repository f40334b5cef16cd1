"""Using a causal graph to choose how the target policy's value is estimated, or to refuse."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.rows import first_rows
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing
from woulda.offline.estimation import divide, effective_size
from woulda.offline.features import codes_of
from woulda.offline.inputs import require_nodes
from woulda.offline.offpolicy.estimate import CountStatistic, Estimate
from woulda.offline.offpolicy.task import NEEDS_CONTEXT, OffPolicyTask
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.identification import Formula, NotIdentifiable
from woulda.scm_core.graphs.terms import Normalised, Probability, Product, Sum, Term
from woulda.scm_core.language.expression import current, previous

_TO_BOUNDS = "For bounds that hold under any confounding, run `woulda evaluate` without the graph."
_RESAMPLE = "(resample)"
_CELLS_AT_ONCE = 200_000


def logged_variables(graph: Graph, log: Log) -> list[str]:
    """The variables that need a column. A sequential log needs an earlier value only if the action depends on it."""
    if log.episodes == len(log) or log.action not in graph.nodes:
        return list(graph.nodes)
    return [name for name in graph.nodes if current(name) == name or name in graph.parents(log.action)]


def identify(graph: Graph, log: Log, context: Sequence[str]) -> list[str] | Formula | None:
    """An adjustment set that includes the `context`, or where no set will do, another formula.

    It is None for a trial whose action has hidden causes in the graph: its propensities are enough.
    """
    require_nodes(graph, [log.action, log.reward, *context])
    descendants = graph.descendants(log.action)
    if effects := [name for name in context if name in descendants]:
        raise WouldaError(f"In the graph, the action affects {listing(effects)}. Take them out of the context.")
    if log.is_trial and any(graph.spouses(name) for name in graph.nodes if current(name) == log.action):
        return None
    if log.episodes < len(log):
        _require_sequential_ignorability(graph, log.action)
        return list(dict.fromkeys([*context, *graph.parents(log.action)]))
    # If any set that holds the context blocks the back doors, these ancestors do. Van der Zander and others (2014).
    ancestors = graph.ancestors([log.action, log.reward, *context]) - descendants - {log.reward}
    adjustment = [name for name in graph.nodes if name in ancestors]
    if graph.is_backdoor(log.action, log.reward, adjustment):
        for name in [name for name in adjustment if name not in context]:
            fewer = [other for other in adjustment if other != name]
            if graph.is_backdoor(log.action, log.reward, fewer):
                adjustment = fewer
        return adjustment
    try:
        return graph.identify(log.reward, do=log.action, given=context)
    except NotIdentifiable as error:
        raise WouldaError(f"{error} {_TO_BOUNDS}") from error


def _require_sequential_ignorability(graph: Graph, action: str) -> None:
    if hidden := graph.spouses(action):
        raise WouldaError(f"The action shares a hidden cause with {listing(hidden)}, step after step. {_TO_BOUNDS}")
    earlier = previous(action)
    if earlier not in graph.nodes:
        return
    if linked := [name for name in graph.spouses(earlier) if current(name) == name]:
        raise WouldaError(f"The action, as {earlier}, shares a hidden cause with {listing(linked)}. {_TO_BOUNDS}")


def by_formula(task: OffPolicyTask, graph: Graph, formula: Formula) -> Estimate:
    """The plug-in estimate: the formula, on the log's frequencies.

    It is linear in the reward's distribution, so each reward is split between the two ends of the range. That keeps
    every mean, and lets a continuous reward be counted.
    """
    data = task.data
    log = data.log
    assumption = f"the graph ({formula.method})"
    if task.among_share is not None:
        return Estimate("identified", assumption=assumption, note=NEEDS_CONTEXT)
    ancestors = graph.ancestors([log.reward, log.action, *formula.given])
    names = [name for name in graph.nodes if name in ancestors and name != log.reward]
    for name in names:
        if name not in formula.given:
            columns.filled(log.table[name])
    coded = pl.DataFrame({name: codes_of(log.table[name]) for name in names})
    count, kind = columns.encode_rows(coded, len(log))
    if count > max(100, len(log) / 5):
        note = f"Unsupported: {listing(names)} take {count:,} combinations of values. Round them, so that rows repeat."
        return Estimate("identified", assumption=assumption, note=note)

    example = first_rows(kind, count)
    kinds = pl.concat([coded[example].with_columns(pl.lit(end).alias(log.reward)) for end in (0, 1)])
    sizes = {name: kinds[name].n_unique() for name in kinds.columns}
    contexts = coded[first_rows(data.context, data.shape[0])]
    given = np.ravel_multi_index([contexts[name] for name in formula.given], [sizes[name] for name in formula.given])
    stacked = replace(formula, given=(_RESAMPLE, *formula.given), product=_in_each_resample(formula.product))
    least, _ = task.reward_range

    def means(counts: Array, totals: Array) -> tuple[Array, Array]:
        """For each resample, context and action: the mean reward, and its share of the policy if it is determined."""
        resamples = len(counts)
        high = np.clip((totals - least * counts) / (task.reward_span or 1), 0, counts)
        rows = pl.DataFrame({_RESAMPLE: np.arange(resamples)}).join(kinds, how="cross", maintain_order="left_right")
        effects = stacked.table(rows, np.hstack([counts - high, high]).ravel())["probability"].to_numpy()
        by_action = effects.reshape(len(data.actions), resamples, -1, 2)[:, :, np.atleast_1d(given), 1]
        probability_high = by_action.transpose(1, 2, 0)
        asked = counts if task.among is None else counts * task.among[example]
        reached = np.array([np.bincount(data.context[example], each / (each.sum() or 1)) for each in asked])
        share = np.where(np.isnan(probability_high), 0, reached[..., None] * task.target.probabilities)
        return least + task.reward_span * np.nan_to_num(probability_high), share

    def values(counts: Array, totals: Array) -> Array:
        mean, share = means(counts, totals)
        return divide((mean * share).sum(axis=(1, 2)), share.sum(axis=(1, 2)))

    _, determined = means(np.bincount(kind)[None], np.bincount(kind, data.steps.reward)[None])
    if determined.sum() < 1 - 1e-9:
        note = "Unsupported: the formula needs combinations of values that were never logged."
        return Estimate("identified", assumption=assumption, note=note)
    batch = max(_CELLS_AT_ONCE // math.prod(sizes.values()), 1)
    statistic = CountStatistic(values, kind, data.steps.reward, data.episodes.episode, batch)
    return task.compare.bootstrapped("identified", statistic, effective_size(task.ratios), assumption, task.seed)


def _in_each_resample(product: Product) -> Product:
    """The formula with every probability conditioned on the resample, so that one evaluation serves many."""

    def within(term: Term) -> Term:
        if isinstance(term, Probability):
            return Probability(term.of, (_RESAMPLE, *term.given))
        body = _in_each_resample(term.body)
        return Sum(term.over, body) if isinstance(term, Sum) else Normalised(term.of, body)

    return tuple(map(within, product))
