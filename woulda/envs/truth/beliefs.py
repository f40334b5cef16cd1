"""The best that memory can do about a hidden state: backward induction over beliefs (Smallwood and Sondik, 1973)."""

from typing import Any

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda.envs.truth.dynamic import MDP, mix
from woulda.envs.truth.propagation import NoTablesError
from woulda.scm_core.finite.rows import grouped

MAX_BELIEF_ENTRIES = 1_000_000
_LEAST_STEP = 1000  # entries that take about as long as a step's own overhead


def best_with_memory(mdp: MDP, start: Array, looks: Array, horizon: int) -> float:
    """The optimum of an agent that remembers all that it saw, where situations with equal `looks` seem the same.

    Histories that lead to the same belief are merged, which two random projections of it detect.
    """
    directions = np.random.default_rng(0).random((len(looks), 2)) @ [1, 1j]
    branches, room = sparse.csr_array(start[None]), MAX_BELIEF_ENTRIES
    levels: list[tuple[Any, ...]] = []
    while branches.nnz and len(levels) < horizon:
        room = _spend(room, branches, mdp.arrive.indptr)
        met = (branches @ mdp.arrive).tocoo()
        first, history = grouped([met.row, looks[met.col]])
        chance = np.bincount(history, met.data)
        beliefs = sparse.csr_array((met.data / chance[history], (history, met.col)), (len(first), len(looks)))
        _, kept, same = np.unique((beliefs @ directions).round(13), return_index=True, return_inverse=True)
        beliefs = beliefs[kept]
        levels.append(
            (sparse.csr_array((chance, (met.row[first], same)), (met.shape[0], len(kept))), beliefs @ mdp.reward)
        )
        if len(levels) < horizon:
            room = _spend(room, beliefs, mdp.moves.indptr[:: mdp.reward.shape[1]])
            branches = mix(beliefs, mdp.moves)
    values = np.zeros(levels[-1][1].size)
    for arrive, reward in reversed(levels):
        values = arrive @ (reward + mdp.discount * values.reshape(reward.shape)).max(axis=1)
    return float(values[0])


def _spend(room: int, weights: Any, row_starts: Array) -> int:
    """The room that is left after multiplying `weights` by a matrix whose rows start there."""
    room -= max(int(np.diff(row_starts)[weights.indices].sum()), _LEAST_STEP)
    if room < 0:
        raise NoTablesError(f"Its beliefs have over {MAX_BELIEF_ENTRIES:,} entries.")
    return room
