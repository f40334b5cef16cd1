"""Optimism over whole histories, for dynamic treatment regimes.

Zhang and Bareinboim (2019), "Near-Optimal Reinforcement Learning in Dynamic Treatment Regimes". Outcomes are measured
from 0 to 1 over the range of an episode's return.
"""

import math
from functools import partial
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.kernel_agent import KernelAgent, Turn, pick_best
from woulda.agents.protocol import BatchRng, require, require_finite, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.state import expect_below, restorable
from woulda.agents.tabular.histories import Tree
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.errors import listing
from woulda.offline.bounds import LOWER, UPPER, history_bounds


@agent("uc-dtr", waits=True, masks=True)
def uc_dtr(
    briefing: Briefing,
    rng: BatchRng,
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.05,
    scale: Annotated[float, Field(gt=0)] = 1.0,
) -> KernelAgent:
    """UC-DTR: follow the best regime of the best model that its episodes allow (Zhang and Bareinboim, 2019).

    Its confidence sets hold with probability 1 - `delta`. Their radii are the paper's times `scale`; smaller ones
    often learn sooner, but void the guarantee. With `logs = true` it is UC^c-DTR: the model must also lie within the
    causal bounds of the natural episodes, however they are confounded, and experimental ones count as its own.
    """
    recall = briefing.recall
    require(not briefing.intent, "to be blind, since its histories hold no intents. Remove intent = true")
    for earlier, later in pairwise(briefing.decisions):
        require_finite(briefing)
        unseen = [name for name in (*earlier.sees, *earlier.variables) if name not in later.sees]
        forgets = f"{later.variables[0]} does not see {listing(unseen)}"
        require(recall or not unseen, f"perfect recall, but {forgets}. Add that to its list, or use 'q-learning'")
    require(
        recall and all(name in briefing.observations.shapes for shown in recall.shown for name in shown),
        "episodes of one length, in which each step sees all that earlier ones saw and did. Observe that, or use "
        "'q-learning'",
    )
    assert recall is not None
    low, high = recall.return_range
    require(math.isfinite(high - low), "rewards with a known range. Use 'ucbvi'")
    require_seen_mask(briefing)
    tree = Tree.of(briefing, recall)
    state = _Regimes.of(briefing, tree, low, (high - low) or 1.0, delta, scale)
    return KernelAgent(briefing, rng, state, _choose, _learn, partial(_guess, state))


@restorable(skipped="radius q values share", changing="order")
class _Regimes(NamedTuple):
    """Counts of histories. At step t of episode n, a radius is sqrt(`width[t]` * (`union[t]` + log n) / plays)."""

    tree: Tree
    visits: Array  # [run, node]
    plays: Array  # [run, cell]
    totals: Array  # [run, cell]: of the outcomes, in those of the last step
    slack: Array  # [run, cell]: 1 / sqrt(plays), or a vast number before the first
    earned: Array  # [run]: so far, in the episode that is being learned
    episodes: Array  # one item: how many the first run has learned
    next_bounds: Array  # [side, run, node], on its probability after its cell. It has no runs without natural logs.
    mean_bounds: Array  # [side, run, cell of the last step], likewise
    width: Array
    union: Array
    low: float
    span: float
    discounts: Array  # [t]
    spread: Array  # [t, later t]: how many nodes follow from one
    radius: Array  # [t]: of a cell with one play. This and the rest are scratch space.
    q: Array  # of the cells that are being planned
    values: Array  # [node]
    order: Array  # [run, node]: the nodes after each cell, from worst to best when that was last needed
    share: Array  # [node]

    @classmethod
    def of(cls, briefing: Briefing, tree: Tree, low: float, span: float, delta: float, scale: float) -> "_Regimes":
        runs, nodes, cells, horizon = briefing.runs, tree.first_node[-1], tree.first_cell[-1], len(tree.arms)

        def counted(episodes: Episodes) -> tuple[Array, Array, Array]:
            return tree.counted(episodes, (episodes.returns(briefing.discount) - low) / span)

        own = np.zeros((runs, nodes)), np.zeros((runs, cells)), np.zeros((runs, cells))
        next_bounds, mean_bounds = np.empty((2, 2, 0, 0))
        if logs := briefing.logs:
            own = counted(logs.experimental)
            if logs.observational.rows:
                confidence = None if logs.expected else 1 - delta
                next_bounds, mean_bounds = _causal_bounds(tree, *counted(logs.observational), confidence)
        return cls(
            tree,
            *own,
            slack=1 / np.sqrt(np.maximum(own[1], 1e-200)),
            earned=np.zeros(runs),
            episodes=own[0][:1, : tree.first_node[1]].sum(axis=1).round(),
            next_bounds=next_bounds,
            mean_bounds=mean_bounds,
            width=scale**2 * np.append(6.0 * tree.news[1:], 2.0),
            union=np.log(2 * horizon * np.diff(tree.first_cell) / delta),
            low=float(low),
            span=float(span),
            discounts=float(briefing.discount) ** np.arange(horizon),
            spread=np.diff(tree.first_node) // np.diff(tree.first_node)[:, None],
            radius=np.empty(horizon),
            q=np.empty(cells),
            values=np.empty(nodes),
            order=np.tile(np.arange(nodes, dtype=np.uint32), (runs, 1)),
            share=np.empty(nodes),
        )

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(self.order, len(self.values))


def _causal_bounds(
    tree: Tree, visits: Array, plays: Array, totals: Array, confidence: float | None
) -> tuple[Array, Array]:
    """The bounds that each run's natural episodes put on every transition and mean outcome."""
    by_node = np.split(visits, tree.first_node[1:-1], axis=1)
    by_cell = np.split(plays, tree.first_cell[1:-1], axis=1)
    *moves, means = history_bounds(by_node, by_cell, totals[:, tree.first_cell[-2] :], confidence)
    return np.concatenate([np.zeros((2, *by_node[0].shape)), *moves], axis=-1), means


def _guess(state: _Regimes, obs: Array, t: Array) -> Array:
    """Score arms by backward induction on the counts, within any bounds. What was never tried is as bad as can be."""
    tree = state.tree
    runs = len(state.plays)
    q = state.totals / np.where(state.plays > 0, state.plays, 1)
    if state.mean_bounds.size:
        q[:, tree.first_cell[-2] :] = np.clip(q[:, tree.first_cell[-2] :], *state.mean_bounds)
    for step in range(len(tree.arms) - 1, 0, -1):
        before, here, after = tree.first_cell[step - 1 : step + 2]
        nodes = slice(*tree.first_node[step : step + 2])
        scores = np.where(tree.allowed[here:after], q[:, here:after], 0)
        values = scores.reshape(runs, here - before, -1, tree.arms[step]).max(axis=-1)
        plays = state.plays[:, before:here, None]
        share = state.visits[:, nodes].reshape(values.shape) / np.where(plays > 0, plays, 1)
        if state.next_bounds.size:
            share = np.clip(share, *state.next_bounds[:, :, nodes].reshape(2, *values.shape))
            share /= np.maximum(share.sum(axis=-1, keepdims=True), 1)
        q[:, before:here] = (share * values).cumsum(axis=-1)[..., -1]  # It rounds alike in any batch.
    cells = tree.cell(t[..., None], obs[..., None], np.arange(tree.arms.max()))
    return np.asarray(q[np.arange(runs)[:, None], cells])


@inline_kernel
def _best_mean(state: _Regimes, run: int, place: int, first_cell: int, radius: float) -> float:
    """The highest mean outcome that a cell of the last step may have, by its place among those."""
    cell = np.uint64(first_cell + place)
    slack = state.slack[run, cell]
    mean = min((state.totals[run, cell] * slack + radius) * slack, 1.0)
    if state.mean_bounds.size:
        own = np.uint64(place)
        mean = min(max(mean, state.mean_bounds[LOWER, run, own]), state.mean_bounds[UPPER, run, own])
    return float(mean)


@inline_kernel
def _sort(order: Array, values: Array) -> None:
    """Insertion sort, since an order seldom changes between two plans."""
    for end in range(1, len(order)):
        node = order[end]
        place = end
        while place > 0 and values[order[place - 1]] > values[node]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = node


@inline_kernel
def _shortfall(state: _Regimes, run: int, order: Array, slack: float, movable: float) -> float:
    """How far the mean value of some nodes lies below the best, once probability has moved to it from the worst."""
    visits, values = state.visits[run], state.values
    best = values[order[-1]]
    shortfall = 0.0
    for node in order:
        share = visits[node] * slack * slack
        taken = min(movable, share)
        movable -= taken
        shortfall += (share - taken) * (best - values[node])
    return shortfall


@inline_kernel
def _bounded_shortfall(state: _Regimes, run: int, order: Array, slack: float, movable: float) -> float:
    """The same within the bounds. Where no law within them is near enough, the nearest ones count."""
    visits, values, share = state.visits[run], state.values, state.share
    low, high = state.next_bounds[LOWER, run], state.next_bounds[UPPER, run]
    raised = lowered = 0.0
    for node in order:
        seen = visits[node] * slack * slack
        share[node] = min(max(seen, low[node]), high[node])
        raised += max(share[node] - seen, 0.0)
        lowered += max(seen - share[node], 0.0)
    movable = max(movable, raised, lowered) - lowered
    spare = 1.0
    for node in order:
        taken = min(movable, share[node] - low[node])
        movable -= taken
        share[node] -= taken
        spare -= share[node]
    best = values[order[-1]]
    shortfall = 0.0
    for node in order[::-1]:
        given = min(spare, high[node] - share[node])
        spare -= given
        shortfall += (share[node] + given) * (best - values[node])
    return shortfall


@inline_kernel
def _best_ahead(state: _Regimes, run: int, t: int, first: int, count: int) -> None:
    """Set `q` to the highest mean value of the nodes after each of some cells, over the laws within their radii.

    It counts down from the best node's value, so that arms which are equally hopeful tie exactly.
    """
    tree = state.tree
    news, cells, nodes, radius = tree.news[t + 1], tree.first_cell[t], tree.first_node[t + 1], state.radius[t]
    for place in range(count):
        start = nodes + (first + place) * news
        slack = state.slack[run, np.uint64(cells + first + place)]
        if news == 2 and not state.next_bounds.size:  # The usual case needs no sorting.
            one, other = state.values[np.uint64(start)], state.values[np.uint64(start + 1)]
            worse = state.visits[run, np.uint64(start + (other < one))] * slack * slack
            state.q[place] = max(one, other) - max(worse - radius * slack / 2, 0.0) * abs(one - other)
            continue
        order = state.order[run, start : start + news]
        _sort(order, state.values)
        if state.next_bounds.size:
            shortfall = _bounded_shortfall(state, run, order, slack, radius * slack / 2)
        else:
            shortfall = _shortfall(state, run, order, slack, radius * slack / 2)
        state.q[place] = state.values[order[-1]] - shortfall


@inline_kernel
def _best_arms(state: _Regimes, t: int, first: int, count: int) -> None:
    """Set the value of some nodes to the best `q` of their allowed cells."""
    tree, q = state.tree, state.q
    arms = np.uint64(tree.arms[t])
    cells = np.uint64(tree.first_cell[t] + first * tree.arms[t])
    nodes = np.uint64(tree.first_node[t] + first)
    for node in range(np.uint64(count)):
        best = 0.0
        for place in range(node * arms, node * arms + arms):
            best = max(best, q[place] * tree.allowed[cells + place])
        state.values[nodes + node] = best


@inplace_kernel
def _choose(state: _Regimes, turn: Turn) -> None:
    """Plan over the histories that can follow each run's own."""
    tree = state.tree
    last = len(tree.arms) - 1
    log_episode = math.log(state.episodes[0] + 1)
    for t in range(last + 1):
        state.radius[t] = math.sqrt(state.width[t] * (state.union[t] + log_episode))
    arms, first_cell, radius = tree.arms[last], tree.first_cell[last], state.radius[last]
    for run in range(len(turn.t)):
        now = np.uint32(turn.t[run])
        own = tree.node_of[now, np.uint32(turn.context[run])] - tree.first_node[now]
        if now == last:
            for arm in range(arms):
                turn.scores[arm, run] = _best_mean(state, run, own * arms + arm, first_cell, radius)
            continue
        cells = state.spread[now, last] * arms
        for place in range(cells):
            state.q[place] = _best_mean(state, run, own * cells + place, first_cell, radius)
        for t in range(last, now, -1):
            nodes = state.spread[now, t]
            _best_arms(state, t, own * nodes, nodes)
            cells = state.spread[now, t - 1] * tree.arms[t - 1]
            _best_ahead(state, run, t - 1, own * cells, cells)
        for arm in range(tree.arms[now]):
            turn.scores[arm, run] = state.q[arm]
    pick_best(turn)


@inplace_kernel
def _learn(state: _Regimes, turn: Turn) -> None:
    tree = state.tree
    last = len(tree.arms) - 1
    for run in range(len(turn.t)):
        t = np.uint32(turn.t[run])
        node = tree.node_of[t, np.uint32(turn.context[run])] - tree.first_node[t]
        cell = np.uint64(tree.first_cell[t] + node * tree.arms[t] + min(turn.action[run], tree.arms[t] - 1))
        plays = state.plays[run, cell] + 1
        state.plays[run, cell] = plays
        state.slack[run, cell] = 1 / math.sqrt(plays)
        earned = (state.earned[run] if t else 0.0) + state.discounts[t] * turn.reward[run]
        state.earned[run] = earned
        if t == last:
            state.totals[run, cell] += (earned - state.low) / state.span
        else:
            state.visits[run, np.uint32(tree.node_of[np.uint32(t + 1), np.uint32(turn.next_context[run])])] += 1
    state.episodes[0] += turn.t[0] == last
