"""The optima of a sequential problem whose state is partly hidden, so that its history matters."""

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda._base.rows import grouped
from woulda.envs.truth import dynamic
from woulda.envs.truth.dynamic import MDP, Sparse
from woulda.envs.truth.tables import NoTablesError, SituationTable

_LEAST_BELIEF_STEP = 1000  # entries of beliefs that take about as long as a step's own overhead


def plan_on_what_is_seen(situations: SituationTable, start: Array, horizon: int, allowed: Array) -> tuple[Array, Array]:
    """A policy's actions `[t, situation]`, which are the same in situations that look alike, and its Q.

    This is backward induction on what is seen. Where that is the whole history, the chance of each hidden state behind
    it is the same under every policy, and so this policy is the best. An action is -1 where no policy leads.
    """
    mdp = situations.mdp
    first, look = grouped([situations.looks])
    arms = mdp.reward.shape[1]
    met = [start @ mdp.arrive]
    for _ in range(horizon - 1):
        met.append(np.repeat(met[-1] / arms, arms) @ mdp.moves @ mdp.arrive)
    actions = np.empty((horizon, len(look)), np.int32)
    q = np.empty((horizon, *mdp.reward.shape))
    values = np.zeros(len(start))
    for t in reversed(range(horizon)):
        q[t] = dynamic.back_up(mdp, values)
        weights = sparse.csr_array((met[t], (look, np.arange(len(look)))), (len(first), len(look)))
        chosen = np.where(allowed[first], weights @ q[t], -np.inf).argmax(axis=1)[look]
        values = mdp.arrive @ q[t, np.arange(len(look)), chosen]
        actions[t] = np.where(np.bincount(look, met[t])[look] > 0, chosen, -1)
    return actions, q


def best_with_memory(situations: SituationTable, start: Array, horizon: int) -> float:
    """The optimum of an agent that remembers its episode: backward induction over beliefs (Smallwood and Sondik, 1973).

    Each step is an MDP whose situations are beliefs, and whose states are a belief and an action of the step before.
    Histories that lead to the same belief are merged, which two random projections of it detect.
    """
    mdp = situations.mdp
    looks = situations.looks
    directions = np.random.default_rng(0).random((len(looks), 2)) @ [1, 1j]
    branches = sparse.csr_array(start[None])
    room = MAX_COMBINATIONS
    steps: list[MDP] = []
    while branches.nnz and len(steps) < horizon:
        room = _spend(room, branches, mdp.arrive.indptr)
        met = (branches @ mdp.arrive).tocoo()
        first, history = grouped([met.row, looks[met.col]])
        probability = np.bincount(history, met.data)
        beliefs = sparse.csr_array((met.data / probability[history], (history, met.col)), (len(first), len(looks)))
        _, kept, same = np.unique((beliefs @ directions).round(13), return_index=True, return_inverse=True)
        beliefs = beliefs[kept]
        arrive = sparse.csr_array((probability, (met.row[first], same)), (met.shape[0], len(kept)))
        reward = beliefs @ mdp.reward
        steps.append(MDP(reward, sparse.eye_array(reward.size, format="csr"), arrive, mdp.discount))
        if len(steps) < horizon:
            room = _spend(room, beliefs, mdp.moves.indptr[:: mdp.reward.shape[1]])
            branches = dynamic.mix(beliefs, mdp.moves)
    values = np.zeros(steps[-1].reward.size)
    for step in reversed(steps):
        values = dynamic.state_values(step, dynamic.back_up(step, values))
    return float(values[0])


def _spend(room: int, weights: Sparse, row_starts: Array) -> int:
    """The room that is left after multiplying `weights` by a matrix whose rows start there."""
    room -= max(int(np.diff(row_starts)[weights.indices].sum()), _LEAST_BELIEF_STEP)
    if room < 0:
        raise NoTablesError(f"Its beliefs have over {MAX_COMBINATIONS:,} entries.")
    return room
