"""Using a causal graph to choose how the policy's value is estimated, or to refuse."""

import dataclasses
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.files import read_text
from woulda._base.rows import first_rows
from woulda.envs.logs.log import Log
from woulda.envs.policies import names_a_file
from woulda.errors import WouldaError, listing
from woulda.offline.offpolicy.estimate import Estimate, Tallies, divide, effective_size
from woulda.offline.offpolicy.trial import Trial
from woulda.scm_core.files import is_model_file
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.identification import Formula, NotIdentifiable
from woulda.scm_core.graphs.terms import Normalised, Probability, Product, Sum, Term
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.model import SCM

TO_BOUNDS = "For bounds that hold under any confounding, run `woulda evaluate` without the graph."
_DRAW = "(draw)"
_CELLS_AT_ONCE = 200_000


def as_graph(source: Any) -> Graph:
    """A graph from its text, a text file, a model file, or anything that has one."""
    if isinstance(source, PathLike) or (isinstance(source, str) and names_a_file(source)):
        path = Path(source)
        source = SCM.load(path) if is_model_file(path) else read_text(path)
    graph = Graph.parse(source) if isinstance(source, str) else getattr(source, "graph", source)
    if not isinstance(graph, Graph):
        raise WouldaError(f"{source!r:.60} is not a graph. Write one as text, such as 'z -> x; z -> y; x -> y'.")
    return graph


def logged_variables(graph: Graph, log: Log) -> list[str]:
    """The variables that need a column. A sequential log needs an earlier value only if the action depends on it."""
    if log.episodes == len(log) or log.action not in graph.nodes:
        return list(graph.nodes)
    return [name for name in graph.nodes if current(name) == name or name in graph.parents(log.action)]


def identify(graph: Graph, log: Log, seen: Sequence[str]) -> list[str] | Formula | None:
    """The columns to adjust for, which include the `seen` ones, or where no set will do, another formula.

    It is None for a trial whose action has hidden causes in the graph: its propensities are enough.
    """
    if absent := [name for name in (log.action, log.reward, *seen) if name not in graph.nodes]:
        raise WouldaError(f"The graph leaves out {listing(absent)}. Add them, with their edges.")
    later = graph.descendants(log.action)
    if effects := [name for name in seen if name in later]:
        raise WouldaError(f"In the graph, the action affects {listing(effects)}. Take them out of the context.")
    if log.is_trial and any(graph.spouses(name) for name in graph.nodes if current(name) == log.action):
        return None
    if log.episodes < len(log):
        if hidden := graph.spouses(log.action):
            raise WouldaError(f"The action shares a hidden cause with {listing(hidden)}, step after step. {TO_BOUNDS}")
        earlier = previous(log.action)
        if earlier in graph.nodes and (linked := [name for name in graph.spouses(earlier) if current(name) == name]):
            raise WouldaError(f"The action, as {earlier}, shares a hidden cause with {listing(linked)}. {TO_BOUNDS}")
        return list(dict.fromkeys([*seen, *graph.parents(log.action)]))
    # If any set that holds `seen` blocks the back doors, these ancestors do. Van der Zander and others (2014).
    ancestors = graph.ancestors([log.action, log.reward, *seen]) - later - {log.reward}
    adjust = [name for name in graph.nodes if name in ancestors]
    if graph.is_backdoor(log.action, log.reward, adjust):
        for name in [name for name in adjust if name not in seen]:
            if graph.is_backdoor(log.action, log.reward, fewer := [other for other in adjust if other != name]):
                adjust = fewer
        return adjust
    try:
        return graph.identify(log.reward, do=log.action, given=seen)
    except NotIdentifiable as error:
        raise WouldaError(f"{error} {TO_BOUNDS}") from error


def by_formula(trial: Trial, graph: Graph, formula: Formula) -> Estimate:
    """The formula, on the log's frequencies.

    It is linear in the reward's distribution, so each reward is split between the two ends of the range. That keeps
    every mean, and lets a continuous reward be counted.
    """
    data, log = trial.data, trial.data.log
    assumption = f"the graph ({formula.method})"
    names = [name for name in graph.nodes if name in graph.ancestors([log.reward, log.action, *formula.given])]
    names.remove(log.reward)
    coded = pl.DataFrame({name: columns.encode(columns.filled(log.table[name]))[1] for name in names})
    count, kind = columns.encode_rows(coded, len(log))
    if count > max(100, len(log) / 5):
        note = f"Unsupported: {listing(names)} take {count:,} combinations of values. Round them, so that rows repeat."
        return Estimate("identified", assumption=assumption, note=note)
    example = first_rows(kind, count)
    kinds = pl.concat([coded[example].with_columns(pl.lit(end).alias(log.reward)) for end in (0, 1)])
    sizes = {name: kinds[name].n_unique() for name in kinds.columns}
    contexts = coded[first_rows(data.cell, data.shape[0])]
    stacked = dataclasses.replace(formula, given=(_DRAW, *formula.given), product=_in_each_draw(formula.product))
    least, most = trial.reward_range

    def means(counts: Array, totals: Array) -> tuple[Array, Array]:
        """For each draw, context and action: the mean reward, and its share of the policy if it is determined."""
        draws, high = len(counts), np.clip((totals - least * counts) / (most - least or 1), 0, counts)
        rows = pl.DataFrame({_DRAW: np.arange(draws)}).join(kinds, how="cross", maintain_order="left_right")
        effects = stacked.table(rows, np.hstack([counts - high, high]).ravel())["probability"].to_numpy()[1::2]
        place = np.ravel_multi_index(
            [contexts[name] for name in formula.given], [sizes[name] for name in formula.given]
        )
        chance = effects.reshape(data.shape[1], draws, -1)[..., np.atleast_1d(place)].transpose(1, 2, 0)
        reached = np.array([np.bincount(data.cell[example], draw / draw.sum()) for draw in counts])
        share = np.where(np.isnan(chance), 0, reached[..., None] * trial.asked.chances)
        return least + (most - least) * np.nan_to_num(chance), share

    def values(counts: Array, totals: Array) -> Array:
        mean, share = means(counts, totals)
        return divide((mean * share).sum(axis=(1, 2)), share.sum(axis=(1, 2)))

    if means(np.bincount(kind)[None], np.bincount(kind, data.steps.reward)[None])[1].sum() < 1 - 1e-9:
        note = "Unsupported: the formula needs combinations of values that were never logged."
        return Estimate("identified", assumption=assumption, note=note)
    tallies = Tallies(
        values, kind, data.steps.reward, data.episodes.episode, max(_CELLS_AT_ONCE // math.prod(sizes.values()), 1)
    )
    return trial.compare.bootstrapped("identified", tallies, effective_size(trial.ratios), assumption, trial.seed)


def _in_each_draw(product: Product) -> Product:
    """The formula with every probability conditioned on the draw, so that one evaluation serves many resamples."""

    def within(term: Term) -> Term:
        if isinstance(term, Probability):
            return Probability(term.of, (_DRAW, *term.given))
        body = _in_each_draw(term.body)
        return Sum(term.over, body) if isinstance(term, Sum) else Normalised(term.of, body)

    return tuple(map(within, product))
