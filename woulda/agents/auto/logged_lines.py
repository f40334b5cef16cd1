"""The logged rounds in `auto`'s linear mechanisms: which regressions they join, and the test that drops them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.auto.checks import LEVEL
from woulda.agents.briefed import differing
from woulda.agents.continuous.linear_sem import LinearSemAgent, SeenMoments
from woulda.agents.factored.records import Logged
from woulda.envs.episodes import Episodes
from woulda.envs.linear_means import LinearGraph
from woulda.scm_core.language.labels import is_text

_SPARE_ROUNDS = 20  # beyond their weights, that two regressions need between them to know their noise


class Moments(NamedTuple):
    """The part of `SeenMoments` on which the regressions rest."""

    counts: Array
    means: Array
    products: Array

    @classmethod
    def of(cls, seen: SeenMoments) -> "Moments":
        """The same arrays, not copies."""
        return cls(seen.counts, seen.means, seen.products)


def logged_moments(agent: LinearSemAgent) -> Iterator[tuple[Logged, Moments]]:
    """Those of each kind of log. No cause is hidden, so a row counts for every variable that does not differ."""
    logs, differs = agent.briefing.logs, differing(agent.briefing)
    for part in logs.parts if logs else ():
        shown = [part.steps.feedback[name] for name in agent.variables[:-1]]
        if part.rows and not any(each.ndim > 1 or is_text(each) for each in shown):
            seen = np.column_stack([np.ones(part.rows), *shown, part.steps.reward])
            yield Logged.of(part), _moments(agent, part, seen, differs.get(int(part.domain[0]), frozenset()))


def _moments(agent: LinearSemAgent, part: Episodes, seen: Array, differs: frozenset[str]) -> Moments:
    graph, targets = agent.graph, agent.briefing.arms.targets
    found = Moments(*(np.zeros_like(each) for each in Moments.of(agent.moments)))
    choices = dict(zip(targets, agent.briefing.arms.choices(part.steps.action).astype(int).T, strict=True))
    for node, name in enumerate(agent.variables, 1):
        if name in differs:
            continue
        first, end = graph.starts[node : node + 2]
        choice = choices.get(name, np.zeros(part.rows, int))
        counts = found.counts[:, first:end] = part.total(choice, end - first)
        gaps = []
        for slot in range(graph.widths[first:end].max()):
            column = seen[np.arange(part.rows), graph.parents[first + choice, slot]] if slot else seen[:, node]
            means = found.means[:, first:end, slot] = part.total(choice, end - first, column) / counts.clip(1e-300)
            gaps.append((column - means[part.run, choice]) * (slot < graph.widths[first + choice]))
            for other, gap in enumerate(gaps):
                found.products[:, first:end, slot, other] = part.total(choice, end - first, gaps[-1] * gap)
    return found


def merged(parts: Sequence[Moments]) -> Moments:
    """The moments of all those rounds together."""
    counts = np.sum([part.counts for part in parts], axis=0)
    means = np.sum([part.counts[..., None] * part.means for part in parts], axis=0) / counts[..., None].clip(1e-300)
    products = np.zeros_like(parts[0].products)
    for part in parts:
        gap = part.means - means
        products += (part.counts > 0)[..., None, None] * part.products
        products += np.tril(part.counts[..., None, None] * gap[..., None] * gap[..., None, :])
    return Moments(counts, means, products)


def contradicted(graph: LinearGraph, own: Moments, logged: Moments) -> Array:
    """Whether, by `[run, mechanism]`, two lines fit so much better than one that chance would not do (Chow, 1960)."""
    both = merged([own, logged])
    misses = [_squared_misses(graph, each) for each in (own, logged)]
    spare = [each.counts - graph.widths for each in (own, logged)]
    noise = np.maximum(*(miss / rounds.clip(1) for miss, rounds in zip(misses, spare, strict=True)))
    bar = 2 * math.log(len(graph.widths) / LEVEL) + graph.widths * np.log1p(own.counts)
    rounding = 1e-9 * both.products[..., 0, 0] + 1e-18 * both.counts * both.means[..., 0] ** 2
    gain = _squared_misses(graph, both) - sum(misses)
    return np.asarray((gain > noise * bar + rounding) & (np.minimum(*spare) >= 2) & (sum(spare) >= _SPARE_ROUNDS))


def _squared_misses(graph: LinearGraph, moments: Moments) -> Array:
    """The residual sum of squares of each regression, by sweeping out one parent after another."""
    products = moments.products + np.tril(moments.products, -1).swapaxes(-1, -2)
    for slot in range(1, products.shape[-1]):
        pivot, row = products[..., slot, slot], products[..., slot, :]
        is_new = (slot < graph.widths) & (pivot > 1e-10 * moments.products[..., slot, slot]) & (pivot > 0)
        share = np.divide(1, pivot, out=np.zeros_like(pivot), where=is_new)
        products = products - share[..., None, None] * row[..., None] * row[..., None, :]
    return np.asarray(products[..., 0, 0].clip(0))
