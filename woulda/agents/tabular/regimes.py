"""Optimism over whole histories, for dynamic treatment regimes.

Zhang and Bareinboim (2019), "Near-Optimal Reinforcement Learning in Dynamic Treatment Regimes". Outcomes are measured
from 0 to 1 over the range of an episode's return.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.kernel_agent import KernelAgent, Turn, pick_best
from woulda.agents.protocol import BatchRng, require, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.tabular.histories import Tree
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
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
    return KernelAgent(briefing, rng, state, _choose, _learn, _Guess(state, len(briefing.arms)))


class _Regimes(NamedTuple):
    """Counts of histories. At step t of episode n, a radius is sqrt(`width[t]` * (`union[t]` + log n) / plays)."""

    tree: Tree
    visits: Array  # [run, node]
    plays: Array  # [run, cell]
    totals: Array  # [run, cell]: of the outcomes, in those of the last step
    earned: Array  # [run]: so far, in the episode that is being learned
    episodes: Array  # one item: how many the first run has learned
    next_bounds: Array  # [side, run, node], on its probability after its cell. It has no runs without natural logs.
    mean_bounds: Array  # [side, run, cell of the last step], likewise
    width: Array
    union: Array
    low: float
    span: float
    discounts: Array  # [t]
    caution: Array  # [t]: scratch space, as are the rest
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
            earned=np.zeros(runs),
            episodes=own[0][:1, : tree.first_node[1]].sum(axis=1).round(),
            next_bounds=next_bounds,
            mean_bounds=mean_bounds,
            width=scale**2 * np.append(6.0 * tree.news[1:], 2.0),
            union=np.log(2 * horizon * np.diff(tree.first_cell) / delta),
            low=float(low),
            span=float(span),
            discounts=float(briefing.discount) ** np.arange(horizon),
            caution=np.empty(horizon),
            values=np.empty(nodes),
            order=np.tile(np.arange(nodes, dtype=np.uint32), (runs, 1)),
            share=np.empty(nodes),
        )


def _causal_bounds(
    tree: Tree, visits: Array, plays: Array, totals: Array, confidence: float | None
) -> tuple[Array, Array]:
    """The bounds that each run's natural episodes put on every transition and mean outcome."""
    by_node = np.split(visits, tree.first_node[1:-1], axis=1)
    by_cell = np.split(plays, tree.first_cell[1:-1], axis=1)
    *moves, means = history_bounds(by_node, by_cell, totals[:, tree.first_cell[-2] :], confidence)
    return np.concatenate([np.zeros((2, *by_node[0].shape)), *moves], axis=-1), means


class _Guess(NamedTuple):
    """Scores arms by backward induction on the counts, within any bounds. What was never tried is as bad as can be."""

    state: _Regimes
    arms: int

    def __call__(self, obs: Array, t: Array) -> Array:
        state, tree = self.state, self.state.tree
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
        cells = tree.cell(t[..., None], obs[..., None], np.arange(self.arms))
        return np.asarray(q[np.arange(runs)[:, None], cells])


@inline_kernel
def _best_mean(state: _Regimes, run: int, cell: int, t: int) -> float:
    """The highest mean outcome that a cell of the last step may have."""
    plays = state.plays[run, cell]
    mean = 1.0
    if plays > state.caution[t]:  # Otherwise the radius is over 1.
        mean = min((state.totals[run, cell] + math.sqrt(state.caution[t] * plays)) / plays, 1.0)
    if state.mean_bounds.size:
        place = np.uint32(cell - state.tree.first_cell[t])
        mean = min(max(mean, state.mean_bounds[LOWER, run, place]), state.mean_bounds[UPPER, run, place])
    return float(mean)


@inline_kernel
def _sort(order: Array, values: Array) -> None:
    """Insertion sort, since an order seldom changes between two plans."""
    for end in range(1, len(order)):
        node = order[end]
        place = end
        while place and values[order[place - 1]] > values[node]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = node


@inline_kernel
def _best_ahead(state: _Regimes, run: int, cell: int, t: int) -> float:
    """The highest mean value of the nodes after a cell, over their laws within the radius and any bounds.

    It brings their frequencies within the bounds, and then moves probability from the worst nodes to the best.
    """
    tree, values, share, bounds = state.tree, state.values, state.share, state.next_bounds
    first = tree.first_node[t + 1] + (cell - tree.first_cell[t]) * tree.news[t + 1]
    order = state.order[run, first : first + tree.news[t + 1]]
    _sort(order, values)
    plays = state.plays[run, cell]
    movable = math.sqrt(state.caution[t] / plays) / 2
    raised = lowered = 0.0
    for node in order:
        seen = state.visits[run, node] / plays if plays > 0 else 1 / len(order)
        share[node] = min(max(seen, bounds[LOWER, run, node]), bounds[UPPER, run, node]) if bounds.size else seen
        raised += max(share[node] - seen, 0.0)
        lowered += max(seen - share[node], 0.0)
    movable = max(movable, raised, lowered)
    # Take what may be moved from the worst nodes, and hand it to the best. A node may get back what it gave.
    spare = lowered - raised
    left = movable - lowered
    for node in order:
        taken = min(left, share[node] - (bounds[LOWER, run, node] if bounds.size else 0.0))
        share[node] -= taken
        left -= taken
        spare += taken
    best = values[order[-1]]
    shortfall = 0.0  # It is 0 where all nodes are worth the same, so that ties between arms are exact.
    for node in order[::-1]:
        given = min(spare, (bounds[UPPER, run, node] if bounds.size else 1.0) - share[node])
        spare -= given
        shortfall += (share[node] + given) * (best - values[node])
    return float(best - shortfall)


@inplace_kernel
def _choose(state: _Regimes, turn: Turn) -> None:
    """Plan over the histories that can follow each run's own."""
    tree = state.tree
    last = len(tree.arms) - 1
    log_episode = math.log(state.episodes[0] + 1)
    for t in range(last + 1):
        state.caution[t] = state.width[t] * (state.union[t] + log_episode)
    for run in range(len(turn.t)):
        now = turn.t[run]
        own = tree.node_of[now, turn.context[run]] - tree.first_node[now]
        nodes = 1
        for t in range(now, last):
            nodes *= tree.arms[t] * tree.news[t + 1]
        for t in range(last, now - 1, -1):
            arms = tree.arms[t]
            for node in range(own * nodes, (own + 1) * nodes):
                best = 0.0
                for arm in range(arms):
                    cell = np.uint32(tree.first_cell[t] + node * arms + arm)
                    if tree.allowed[cell]:
                        q = _best_mean(state, run, cell, t) if t == last else _best_ahead(state, run, cell, t)
                        turn.scores[arm, run] = q  # Those of the run's own node come last.
                        best = max(best, q)
                state.values[np.uint32(tree.first_node[t] + node)] = best
            if t > now:
                nodes //= tree.arms[t - 1] * tree.news[t]
    pick_best(turn)


@inplace_kernel
def _learn(state: _Regimes, turn: Turn) -> None:
    tree = state.tree
    last = len(tree.arms) - 1
    for run in range(len(turn.t)):
        t = turn.t[run]
        node = tree.node_of[t, turn.context[run]] - tree.first_node[t]
        cell = tree.first_cell[t] + node * tree.arms[t] + min(turn.action[run], tree.arms[t] - 1)
        state.plays[run, cell] += 1
        state.earned[run] = (state.earned[run] if t else 0.0) + state.discounts[t] * turn.reward[run]
        if t == last:
            state.totals[run, cell] += (state.earned[run] - state.low) / state.span
        else:
            state.visits[run, tree.node_of[t + 1, turn.next_context[run]]] += 1
    state.episodes[0] += turn.t[0] == last
