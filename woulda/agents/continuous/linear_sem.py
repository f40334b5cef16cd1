"""Causal bandits in linear models: one regression for each mechanism of each variable, and no list of arms."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, inline_kernel, inplace_kernel
from woulda.agents.briefed import require_graph
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import BatchRng, require, require_room
from woulda.agents.registry import agent
from woulda.agents.rewards import undersampled
from woulda.agents.state import expect_below, restorable
from woulda.agents.waiting import longest_wait, with_pending
from woulda.envs.briefing import Briefing
from woulda.envs.linear_means import ArmSearch, LinearGraph, best_choices, fill_effects, fill_means, mechanism_mean
from woulda.envs.step import Step
from woulda.errors import WouldaError, listing
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.walks import causal_order, reach

RIDGE = 0.01  # the weight, in rounds, of a prior at the scale that each variable has shown
BRANCHES = 50_000  # in each search for the best arm, by default
_BATCH = 128  # runs
_ASCENTS = 3  # rounds of optimistic weights, and of the best arm for them

Width = Annotated[float, Field(ge=0)]
Branches = Annotated[int, Field(ge=1, le=10**8)]


@agent("linsem-thompson", batch=_BATCH, tabular=False, waits=True, feedback=True)
def linsem_thompson(
    briefing: Briefing, rng: BatchRng, scale: Width = 1.0, branches: Branches = BRANCHES
) -> "LinearSemAgent":
    """Draw each mechanism's weights, and play the best arm of that linear model (Varici et al., 2023).

    This is LinSEM-TS-Gaussian, with intercepts and noise that are learned. It knows the graph, and sees every cause of
    the reward. `scale` widens the posteriors, and `branches` is the budget of each search for the best arm.
    """
    return LinearSemAgent(briefing, rng, scale, None, branches)


@agent("linsem-ucb", batch=_BATCH, tabular=False, waits=True, feedback=True)
def linsem_ucb(
    briefing: Briefing, rng: BatchRng, alpha: Width = 1.0, branches: Branches = BRANCHES
) -> "LinearSemAgent":
    """Play the arm that is best in the most hopeful plausible linear model (Varici et al., 2023).

    This is LinSEM-UCB. Each mechanism's weights lie within `alpha` standard errors of its regression. The best of those
    models is sought by ascent from a posterior draw. The rest is as in `linsem-thompson`.
    """
    return LinearSemAgent(briefing, rng, 1.0, alpha, branches)


class SeenMoments(NamedTuple):
    """What each run has seen. Slot 0 of a mechanism holds its own variable, and the others its parents."""

    counts: Array  # [run, mechanism]
    means: Array  # [run, mechanism, slot]
    products: Array  # [run, mechanism, slot, slot], about the means; only the lower triangle
    pooled: Array  # [run, node, 2]: its mean, and its sum of squares about that, under any mechanism
    rounds: Array  # one item
    begun: Array  # [run, mechanism]: its counts, with the plays that are still to be heard of
    wait: int  # the most of those


class RunPosterior(NamedTuple):
    """One run's regressions, and room to work in. Slopes have the precision `factor @ factor.T / sd**2`."""

    fitted: Array  # [mechanism, slot]: the level at the parents' means, and the slopes
    factors: Array  # [mechanism, slot, slot]
    sds: Array  # [mechanism]
    weights: Array  # [mechanism, slot], of the model in which it acts
    direction: Array  # [slot]
    means: Array  # [node]
    effects: Array  # [node]


@restorable(skipped="_work _search _guessed _played", changing="_chosen")
class LinearSemAgent(CheckedAgent):
    """It acts in a model whose weights are drawn with this `scale`, and then made hopeful if there is a `radius`.

    A mechanism is also played wherever it is undersampled, or has too few rounds for a regression.

    Attributes:
        variables: The reward and its causes, in causal order.
    """

    def __init__(self, briefing: Briefing, rng: BatchRng, scale: float, radius: float | None, branches: int) -> None:
        super().__init__(briefing)
        reads = _mechanisms(briefing)
        arms, runs = briefing.arms, briefing.runs
        self.rng = rng
        self.scale = scale
        self.variables = tuple(reads)
        self.graph = graph = LinearGraph.of(reads)
        mechanisms, slots = graph.parents.shape
        require_room(mechanisms * slots**2, "mechanisms times parents squared", _BATCH, "Use fewer variables")
        self._targets = [place for place, name in enumerate(arms.targets) if name in reads]
        self._nodes = [self.variables.index(name) + 1 for name in arms.targets if name in reads]
        most = len(arms.targets)
        if len(arms):
            most = int((arms.table >= 0).sum(axis=1).max())
            require(arms.sets_any(most), "all the arms. Use arms = 'all'")
            keys = _keys(arms.table + 1)
            self._order = np.argsort(keys)
            self._keys = keys[self._order]
        self.moments = SeenMoments(
            counts=np.zeros((runs, mechanisms)),
            means=np.zeros((runs, mechanisms, slots)),
            products=np.zeros((runs, mechanisms, slots, slots)),
            pooled=np.zeros((runs, graph.nodes, 2)),
            rounds=np.zeros(1),
            begun=np.zeros((runs, mechanisms)),
            wait=longest_wait(briefing),
        )
        fitted, weights = np.zeros((2, mechanisms, slots))
        means, effects = np.zeros((2, graph.nodes))
        factors = np.zeros((mechanisms, slots, slots))
        self._work = work = RunPosterior(
            fitted, factors, np.zeros(mechanisms), weights, np.zeros(slots), means, effects
        )
        # The kernels' arguments and results stay in place, so that calling them is quick.
        self._draws = np.zeros((runs, mechanisms, slots))
        self._chosen, self._guessed, self._played = np.zeros((3, runs, graph.nodes), int)
        self._seen = np.zeros((runs, graph.nodes))
        self._search = work, ArmSearch.of(graph, most), branches
        self._radius = float(radius or 0)
        self._explore, self._learn = self._kernels_on(self.moments)
        greedy = np.zeros_like(self._draws), 0.0, False, self._guessed
        self._guess = BoundKernel(_choose, graph, self.moments, *self._search, *greedy)

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(self._chosen, np.maximum(np.diff(self.graph.starts), 1))

    def _kernels_on(self, moments: SeenMoments) -> tuple[BoundKernel, BoundKernel]:
        """One that chooses by these moments, and one that adds a round to them."""
        graph = self.graph
        return (
            BoundKernel(_choose, graph, moments, *self._search, self._draws, self._radius, True, self._chosen),
            BoundKernel(_add_round, graph, moments, self._played, self._seen, np.zeros(graph.parents.shape[1])),
        )

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        np.multiply(self.rng.normal(*self._draws.shape[1:]), self.scale, out=self._draws)
        self._explore()
        return self._actions(self._chosen)

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The best arm of each run's regressions."""
        self._guessed[:] = self._chosen
        self._guess()
        return self._actions(self._guessed)[None].repeat(len(t), axis=0)

    def update_checked(self, step: Step) -> None:
        """Add one row to the regression of each mechanism that was in force."""
        self._read(step)
        self._learn()

    def _read(self, step: Step) -> None:
        for node, name in enumerate(self.variables[:-1], 1):
            if step.feedback[name].ndim > 1:
                raise WouldaError(f"A linear model needs single numbers, but {name} is a list. Use 'thompson'.")
            self._seen[:, node] = step.feedback[name]
        self._seen[:, -1] = step.reward
        self._played[:, self._nodes] = self.briefing.arms.choices(step.action)[:, self._targets]

    def _actions(self, chosen: Array) -> Array:
        arms = self.briefing.arms
        choices = np.zeros((len(chosen), len(arms.targets)), np.int32)
        choices[:, self._targets] = chosen[:, self._nodes]
        return self._order[np.searchsorted(self._keys, _keys(choices))] if len(arms) else choices


def _keys(choices: Array) -> Array:
    """Each row as one item, which can be sorted."""
    return np.ascontiguousarray(choices, np.int32).view(f"V{4 * choices.shape[1]}")[:, 0]


def _mechanisms(briefing: Briefing) -> dict[str, list[list[str]]]:
    """The parents of each mechanism, for the reward and its causes in causal order."""
    arms, graph, reward = briefing.arms, briefing.graph, briefing.reward
    require(briefing.horizon == 1 and not briefing.state, "a bandit, whose episodes have one step. Use 'ppo'")
    require(arms.optional and len(arms.values) == len(arms.targets), "finite arms from `intervene`. Use another agent")
    require(
        not briefing.observations.shapes,
        "one best arm for all rounds, but the problem has observations. Use 'auto', or give it observe = false",
    )
    require(briefing.logs is None, "to collect its own steps, so it takes no logs. Remove logs = true")
    require_graph(briefing, "use 'auto'")
    require(reward in graph.nodes, "a graph that has the reward. Use 'thompson'")

    def reads(name: str) -> list[list[str]]:
        own = list(graph.parents(name)) if name in graph.nodes else []
        if name not in arms.alternatives:
            return [own, *([] for _ in arms.values.get(name, ()))]
        listed = ([*each.reads, *(own if name in each.reads else ())] for each in arms.alternatives[name])
        return [own, *([parent for parent in dict.fromkeys(each) if parent != name] for each in listed)]

    causes = reach([reward], lambda name: [parent for each in reads(name) for parent in each])
    found = {name: reads(name) for name in dict.fromkeys([*graph.nodes, *sorted(causes)]) if name in causes}
    unseen = [name for name in found if name not in briefing.feedback and name != reward]
    require(not unseen, f"to see every cause of {reward}. List {listing(unseen)} under feedback")
    for name, values in briefing.finite_feedback.items():
        require(name not in found or not is_text(values), f"numbers, but {name} has labels. Use 'thompson'")
    for one, other in sorted(graph.bidirected):
        is_biased = one in causes and other in causes
        require(not is_biased, f"no hidden confounder, which biases its regressions, but {one} <-> {other}. Use 'ucb'")
    parents = {name: [parent for each in listed for parent in each] for name, listed in found.items()}
    return {name: found[name] for name in causal_order(parents, "The briefed graph and the alternatives form")}


@inplace_kernel
def _add_round(graph: LinearGraph, moments: SeenMoments, choices: Array, seen: Array, gaps: Array) -> None:
    """Welford's updates, which keep their precision however far from 0 the variables are."""
    moments.rounds[0] += 1
    for run in range(len(seen)):
        for node in range(1, seen.shape[1]):
            gap = seen[run, node] - moments.pooled[run, node, 0]
            moments.pooled[run, node, 0] += gap / moments.rounds[0]
            moments.pooled[run, node, 1] += gap * gap * (1 - 1 / moments.rounds[0])
            mechanism = graph.starts[node] + choices[run, node]
            moments.counts[run, mechanism] += 1
            share = 1 / moments.counts[run, mechanism]
            for i in range(graph.widths[mechanism]):
                gaps[i] = seen[run, graph.parents[mechanism, i] if i else node] - moments.means[run, mechanism, i]
                moments.means[run, mechanism, i] += gaps[i] * share
                for j in range(i + 1):
                    moments.products[run, mechanism, i, j] += gaps[i] * gaps[j] * (1 - share)


@inplace_kernel
def _choose(
    graph: LinearGraph,
    moments: SeenMoments,
    work: RunPosterior,
    search: ArmSearch,
    branches: int,
    draws: Array,
    radius: float,
    explores: bool,
    out: Array,
) -> None:
    """Each run's choices, as `out[run, node]`. The search starts from those that are there."""
    for run in range(len(out)):
        choices = out[run]
        for node in range(1, len(choices)):
            for mechanism in range(graph.starts[node], graph.starts[node + 1]):
                _regress(graph, moments, work, run, node, mechanism)
                for slot in range(graph.widths[mechanism]):
                    work.direction[slot] = draws[run, mechanism, slot]
                _move(graph, moments, work, run, mechanism, 1.0)
        best_choices(graph, work.weights, search, branches, choices)
        for _ in range(_ASCENTS if radius > 0 else 0):
            _hope(graph, moments, work, run, choices, radius)
            before = work.means[-1]
            best_choices(graph, work.weights, search, branches, choices)
            fill_means(graph, work.weights, choices, work.means)
            if work.means[-1] <= before:
                break
        if explores:
            _force(graph, moments, run, search.most, work.effects, choices)


@inline_kernel
def node_variance(moments: SeenMoments, run: int, node: int) -> float:
    """A node's variance under any mechanism, or 1 if it has shown none."""
    squares = moments.pooled[run, node, 1]
    return squares / moments.rounds[0] if squares > 0 else 1.0


@inline_kernel
def _regress(graph: LinearGraph, moments: SeenMoments, work: RunPosterior, run: int, node: int, mechanism: int) -> None:
    """Ridge regression, by Cholesky's factor."""
    width = graph.widths[mechanism]
    products, factors, fitted = moments.products, work.factors, work.fitted
    residual = products[run, mechanism, 0, 0]
    for i in range(1, width):
        prior = RIDGE * node_variance(moments, run, graph.parents[mechanism, i])
        along = products[run, mechanism, i, 0]
        for j in range(1, i + 1):
            total = products[run, mechanism, i, j]
            for k in range(1, j):
                total -= factors[mechanism, i, k] * factors[mechanism, j, k]
            if j < i:
                factors[mechanism, i, j] = total / factors[mechanism, j, j]
                along -= factors[mechanism, i, j] * fitted[mechanism, j]
            else:
                factors[mechanism, i, i] = math.sqrt(max(total, 0.0) + prior)
        fitted[mechanism, i] = along / factors[mechanism, i, i]  # until `_move` solves for the slopes
        residual -= fitted[mechanism, i] ** 2
    count = moments.counts[run, mechanism]
    fitted[mechanism, 0] = moments.means[run, mechanism, 0] if count else moments.pooled[run, node, 0]
    squares = max(residual, 0.0) + RIDGE * node_variance(moments, run, node)
    work.sds[mechanism] = math.sqrt(squares / max(count - width, 1.0))


@inline_kernel
def _move(
    graph: LinearGraph, moments: SeenMoments, work: RunPosterior, run: int, mechanism: int, length: float
) -> None:
    """Set a mechanism's weights to its regression's, plus `length` times `direction` in units of standard errors."""
    width = graph.widths[mechanism]
    step = length * work.sds[mechanism]
    level = work.fitted[mechanism, 0] + step * work.direction[0] / math.sqrt(max(moments.counts[run, mechanism], 1.0))
    for i in range(width - 1, 0, -1):
        total = work.fitted[mechanism, i] + step * work.direction[i]
        for j in range(i + 1, width):
            total -= work.factors[mechanism, j, i] * work.weights[mechanism, j]
        work.weights[mechanism, i] = total / work.factors[mechanism, i, i]
        level -= work.weights[mechanism, i] * moments.means[run, mechanism, i]
    work.weights[mechanism, 0] = level


@inline_kernel
def fit_weights(
    graph: LinearGraph, moments: SeenMoments, work: RunPosterior, run: int, node: int, mechanism: int
) -> None:
    """Set a mechanism's weights and deviation to its regression's."""
    _regress(graph, moments, work, run, node, mechanism)
    _move(graph, moments, work, run, mechanism, 0.0)


@inline_kernel
def _hope(
    graph: LinearGraph, moments: SeenMoments, work: RunPosterior, run: int, choices: Array, radius: float
) -> None:
    """Move each mechanism in turn to the edge of its confidence set that most helps the reward, and fill in `means`."""
    fill_effects(graph, work.weights, choices, work.effects)
    means, direction = work.means, work.direction
    means[0] = 1.0
    for node in range(1, len(choices)):
        for mechanism in range(graph.starts[node], graph.starts[node + 1]):
            direction[0] = 1 / math.sqrt(max(moments.counts[run, mechanism], 1.0))
            squares = direction[0] ** 2
            for i in range(1, graph.widths[mechanism]):
                total = means[graph.parents[mechanism, i]] - moments.means[run, mechanism, i]
                for j in range(1, i):
                    total -= work.factors[mechanism, i, j] * direction[j]
                direction[i] = total / work.factors[mechanism, i, i]
                squares += direction[i] ** 2
            _move(graph, moments, work, run, mechanism, math.copysign(radius / math.sqrt(squares), work.effects[node]))
        means[node] = mechanism_mean(graph, work.weights, graph.starts[node] + choices[node], means)


@inline_kernel
def _force(graph: LinearGraph, moments: SeenMoments, run: int, most: int, fewest: Array, choices: Array) -> None:
    """Give each node its least played mechanism among those that are owed a play, and count the choices as begun.

    Plays that are still to be heard of count, so that owed mechanisms take turns. The least played stay within `most`.
    """
    counts, begun = moments.counts, moments.begun
    for node in range(1, len(choices)):
        first, end = graph.starts[node], graph.starts[node + 1]
        fewest[node] = np.inf
        for mechanism in range(first, end):
            heard = counts[run, mechanism]
            plays = begun[run, mechanism] = with_pending(heard, begun[run, mechanism], moments.wait)
            is_constant = moments.products[run, mechanism, 0, 0] == 0
            is_owed = heard < graph.widths[mechanism] + 2
            is_owed |= undersampled(plays, moments.rounds[0] / (end - first), is_constant)
            if is_owed and plays < fewest[node]:
                choices[node] = mechanism - first
                fewest[node] = plays
        most -= choices[node] > 0
    for _ in range(-most):
        dropped = 0
        for node in range(1, len(choices)):
            if choices[node] and (not dropped or fewest[node] >= fewest[dropped]):
                dropped = node
        choices[dropped] = 0
    for node in range(1, len(choices)):
        begun[run, graph.starts[node] + choices[node]] += 1
