"""Dynamic programming (Puterman, 1994, "Markov Decision Processes") on sparse tables."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda.envs.truth.base import rounding_scale

Sparse: TypeAlias = sparse.csr_array

_ALMOST_ONE = 1 - 1e-9
_DIRECT_STATES = 2000  # Past this, factorising a well-connected chain takes far longer than iterating.


class MDP(NamedTuple):
    """A decision process in which each state leads at random to a *situation*, where the action is chosen.

    A situation is what is seen, such as a state and an intent.

    Attributes:
        reward: The mean reward of each `[situation, action]`.
        moves: The probability `[situation * actions + action, state]` of going on to each state. What a row lacks of
            1 ends the episode.
        arrive: The probability `[state, situation]` of each situation.
        discount: The worth of a step's reward, as a share of the one before.
    """

    reward: Array
    moves: Sparse
    arrive: Sparse
    discount: float

    @classmethod
    def of(cls, reward: Array, transitions: Array, discount: float = 1.0) -> "MDP":
        """An ordinary MDP, whose situations are its states.

        Args:
            reward: The mean reward of each `[state, action]`.
            transitions: The probability of each `[state, action, next state]`.
            discount: The worth of a step's reward, as a share of the one before.

        Returns:
            The MDP.

        >>> wait_or_leave = MDP.of(np.array([[1.0, 3.0]]), np.array([[[1.0], [0.0]]]), discount=0.75)
        >>> solve(wait_or_leave).tolist()
        [[4.0, 3.0]]
        """
        moves = sparse.csr_array(transitions.reshape(reward.size, -1))
        return cls(reward, moves, sparse.eye_array(len(reward), format="csr"), discount)


def mix(weights: Sparse, moves: Sparse) -> Sparse:
    """The `moves` of new situations, each of which is old ones in the proportions `weights[new, old]`."""
    return sparse.kron(weights, sparse.eye_array(moves.shape[0] // weights.shape[1]), format="csr") @ moves


def back_up(mdp: MDP, values: Array) -> Array:
    """Q[situation, action], if the next states are worth `values`."""
    return np.asarray(mdp.reward + mdp.discount * (mdp.moves @ values).reshape(mdp.reward.shape))


def greedy_values(q: Array) -> Array:
    """The highest Q of each situation."""
    return np.asarray(functools.reduce(np.maximum, q.T))  # `max` is slow along a short axis.


def state_values(mdp: MDP, q: Array, policy: Array | None = None) -> Array:
    """The worth of each state to a policy of probabilities `[situation, action]`, or else to the greedy one."""
    if policy is None:
        return np.asarray(mdp.arrive @ greedy_values(q))
    return np.asarray(mdp.arrive @ np.einsum("sa,sa->s", policy, np.where(policy > 0, q, 0)))


def plan(mdp: MDP, steps: int, stages: int, policy: Array | None = None) -> Array:
    """Backward induction over `steps`: Q[t, situation, action] for the first `stages` of them.

    It is that of the best policy, or of `policy[t, situation, action]`, whose last stage holds from then on.
    """
    values = np.zeros(mdp.moves.shape[1])
    kept = np.empty((stages, *mdp.reward.shape))
    for t in reversed(range(steps)):
        q = back_up(mdp, values)
        if t < stages:
            kept[t] = q
        values = state_values(mdp, q, None if policy is None else policy[min(t, len(policy) - 1)])
    return kept


def follow(mdp: MDP, steps: int, actions: Array) -> Array:
    """The values `[state, policy]` over `steps` of many policies at once, given as `actions[t, situation, policy]`."""
    values = np.zeros((mdp.moves.shape[1], actions.shape[2]))
    count = actions.shape[2]
    rows = np.arange(0, mdp.reward.size, mdp.reward.shape[1])[:, None] + actions
    rewards = mdp.reward.ravel()[rows]
    cells = rows * count + np.arange(count)
    for step in reversed(range(steps)):
        t = min(step, len(actions) - 1)
        values = mdp.arrive @ (rewards[t] + mdp.discount * (mdp.moves @ values).ravel()[cells[t]])
    return values


def evaluate(mdp: MDP, policy: Array) -> Array:
    """Q[situation, action] of a policy of probabilities, with no horizon.

    Without a discount, a policy that can go on for ever is worth 0 from then on if it earns nothing there, plus or
    minus infinity if it only gains or only loses, and otherwise NaN.
    """
    situation, action = np.nonzero(policy)
    entries = policy[situation, action], (situation, situation * policy.shape[1] + action)
    taken = mdp.arrive @ sparse.csr_array(entries, shape=(len(policy), policy.size))
    chain = mdp.discount * (taken @ mdp.moves)
    reward = taken @ mdp.reward.ravel()
    if mdp.discount == 1:
        values, ends = _endless(chain, reward)
    else:
        values = np.zeros(len(reward))
        ends = np.ones(len(reward), bool)
    if ends.any():
        values[ends] += _sum_over_visits(chain if ends.all() else chain[ends][:, ends], reward[ends])
    return back_up(mdp, values)


def solve(mdp: MDP) -> Array:
    """Q[situation, action] of the best policy with no horizon, by policy iteration.

    Without a discount, the search uses one just under 1, which ranks policies that never end as well.
    """
    search = mdp._replace(discount=min(mdp.discount, _ALMOST_ONE))
    situations, actions = mdp.reward.shape
    every = np.arange(situations)
    scale = rounding_scale(mdp.reward)
    choice = evaluate(search, np.full(mdp.reward.shape, 1 / actions)).argmax(axis=1)
    tried: set[int] = set()  # Rounding can make policies that are equally good take turns.
    while hash(choice.tobytes()) not in tried:
        tried.add(hash(choice.tobytes()))
        q = evaluate(search, np.eye(actions)[choice])
        better = q.max(axis=1) - q[every, choice] > 1e-12 * (np.abs(q[every, choice]) + scale)
        choice = np.where(better, q.argmax(axis=1), choice)
    return q if search.discount == mdp.discount else evaluate(mdp, np.eye(actions)[choice])


def _endless(chain: Sparse, reward: Array) -> tuple[Array, Array]:
    """What each state gets from loops that are never left, and which states are outside all such loops."""
    from scipy.sparse import csgraph

    _, part = csgraph.connected_components(chain, connection="strong")
    source, target = chain.nonzero()
    leaky = np.concatenate([source[part[source] != part[target]], np.flatnonzero(chain.sum(axis=1) < 1 - 1e-12)])
    ends = np.isin(part, part[leaky])
    values = np.zeros(len(reward))
    for sign in (1, -1):
        paying = np.flatnonzero(~ends & (sign * reward > 0))
        if len(paying):
            reaches = np.isfinite(csgraph.dijkstra(chain.T, indices=paying, min_only=True))
            values[reaches] = np.where(values[reaches] == 0, sign * np.inf, np.nan)
    return values, ends


def _sum_over_visits(chain: Sparse, reward: Array) -> Array:
    from scipy.sparse import linalg

    system = sparse.eye_array(len(reward)) - chain
    fills_in = len(reward) > 300 and chain.nnz > 5 * len(reward)  # as the factors of a grid's chain do not
    if fills_in or len(reward) > _DIRECT_STATES:
        values = linalg.bicgstab(system, reward, rtol=1e-14, maxiter=500)[0]
        if np.abs(system @ values - reward).max() <= 1e-13 * np.abs(values).max():
            return np.asarray(values)
    return np.asarray(linalg.spsolve(system.tocsc(), reward))
