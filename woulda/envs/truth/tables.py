"""A finite problem as sparse transition tables, over the states that some policy can reach."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import ARM, PHASE, IntervenedModel, following
from woulda.envs.truth.dynamic import MDP, mix
from woulda.envs.truth.means import mean_network
from woulda.envs.truth.propagation import NoTablesError, Outcomes, mixed_radix, needed_nodes, push, require_room
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Node
from woulda.scm_core.finite.rows import grouped
from woulda.scm_core.language.expression import current

MAX_STATES = 1_000_000
MAX_DEPTH = 2000  # steps that it takes to reach a state


class SituationTable(NamedTuple):
    """The rows of an `mdp`: each one's `state`, `obs` and `intent`, and its `codes`, the positions of its variables.

    Rows with equal `looks` differ only in what is hidden.
    """

    mdp: MDP
    state: Array
    obs: Array
    intent: Array
    looks: Array
    codes: dict[str, Array]


@dataclass(frozen=True, eq=False)
class Tables:
    """`states` holds the values of all that one step hands to the next, and `start` the chance of each state.

    The situations of `blind` are pairs of a state and an observation, so its tables are those of an experiment. Those
    of `aware` add the intent.

    >>> from woulda import Problem
    >>> tables = Problem.load("medical").tables
    >>> tables.blind.mdp.moves.toarray().reshape(2, 2, 2)[0].round(2).tolist()
    [[0.9, 0.1], [0.3, 0.7]]
    """

    states: dict[str, Array]
    start: Array
    blind: SituationTable
    aware: SituationTable
    stops_at_time_limit: bool  # as it must where `t` matters, since later steps would be unlike all that are played


def tables_of(model: IntervenedModel) -> Tables:
    """The problem's tables, worked out once, or a `NoTablesError` that says why it has none."""
    found = _tables_or_reason(model)
    if isinstance(found, str):
        raise NoTablesError(found)
    return found


@cached_in_owner
def _tables_or_reason(model: IntervenedModel) -> Tables | str:
    try:
        return _Explorer(model).tables()
    except NoTablesError as error:
        return f"{model.name!r} has no exact tables. {error}"


def tables_with_recall(model: IntervenedModel) -> Tables:
    """Tables whose states also hold, and show, the last reward and feedback: they too are clues to a hidden state."""
    return _Explorer(model, (model.roles.reward, *model.feedback)).tables()


class _Explorer:
    """A breadth-first search. A step is taken in two halves, joined by *worlds*: the variables that both halves read.

    Noise that only the intent reads stays out of the second half, where most of the work is.
    """

    def __init__(self, model: IntervenedModel, recalled: tuple[str, ...] = ()) -> None:
        if not (len(model.arms) and model.observations.count):
            raise NoTablesError("Its observations or actions are continuous, or too many.")
        self.model, self.arms, roles = model, len(model.arms), model.roles
        self.network, self.reward = mean_network(model)
        if not self.network.covers(recalled):
            raise NoTablesError("Its reward or feedback is continuous.")
        self.recall = {f"{name}@last": name for name in recalled}
        inputs = {last: Node("input", self.network.values[name]) for last, name in self.recall.items()}
        self.network = copy.copy(self.network)
        self.network.nodes = self.network.nodes | inputs
        self.observed = [*roles.observe, *self.recall]
        self.shown = [*self.observed, *filter(None, [model.intent])]
        self.results = [self.reward, *filter(None, [roles.terminal])]
        self.successors: dict[str, str] = {}
        self.names = self._state_names()
        self.results += self.successors.values()
        timed = "t" in self.names and "t" in self.network.ancestors([*self.results, *self.shown[len(self.observed) :]])
        self.ends_by_the_clock = bool(model.horizon and "t" in self.names) or bool(model.time_limit and timed)
        self.shape = self.network.sizes(self.names)
        if math.prod(self.shape) > MAX_STATES:
            raise NoTablesError(f"Its state has over {MAX_STATES:,} combinations of values.")
        early = set(self.network.ancestors(self.shown)) | set(self.names)
        late = needed_nodes(self.network, self.results, {*early, ARM})
        read = [*self.names, *self.results, *(parent for name in late for parent in self.network.nodes[name].parents)]
        self.shared = [name for name in dict.fromkeys(read) if name in early]

    def tables(self) -> Tables:
        """Explore every state, and number them in order of their codes."""
        first, chance = self._start()
        found = np.zeros(math.prod(self.shape), bool)
        fresh, worlds, size = first[grouped([first])[0]], 0, 0
        before: list[Outcomes] = []
        after: list[Outcomes] = []
        while len(fresh) and len(before) != self.model.horizon:
            found[fresh] = True
            seen, outcomes = self._step(fresh, len(before))
            before.append(seen._replace(codes=seen.codes | {"@world": seen.codes["@world"] + worlds}))
            after.append(outcomes._replace(origin=outcomes.origin + worlds * self.arms))
            worlds, size = worlds + int(seen.codes["@world"].max()) + 1, size + len(outcomes.origin)
            require_room(size)
            reached = outcomes.codes["@next"]
            reached = reached[(reached >= 0) & ~found[reached]]
            fresh = reached[grouped([reached])[0]]

        number, outcomes, count = np.cumsum(found) - 1, _joined(after), int(found.sum())
        paid = outcomes.chance * self.network.values[self.reward][outcomes.codes["@reward"]]
        reward = np.bincount(outcomes.origin, paid, worlds * self.arms).reshape(worlds, self.arms)
        going = outcomes.take((outcomes.codes["@next"] >= 0) & found[outcomes.codes["@next"]])
        moves = sparse.csr_array((going.chance, (going.origin, number[going.codes["@next"]])), (reward.size, count))
        seen = _joined(before)
        seen = seen._replace(origin=number[seen.origin])
        return Tables(
            {name: self.network.nodes[name].values[code] for name, code in self._decode(np.flatnonzero(found)).items()},
            np.bincount(number[first], chance, count) / chance.sum(),
            self._situations(seen, self.observed, reward, moves),
            self._situations(seen, self.shown, reward, moves),
            self.ends_by_the_clock and not self.model.horizon,
        )

    def _state_names(self) -> list[str]:
        """The inputs that matter to what is seen or earned, now or later."""
        network, model = self.network, self.model
        while True:
            wanted = [*self.shown, *self.results, *self.successors.values()]
            if not network.covers(wanted):
                raise NoTablesError("Its state, intent or reward depends on something continuous or unbounded.")
            inputs = [name for name in network.ancestors(wanted) if network.nodes[name].kind == "input" and name != ARM]
            successors = {name: following(current(name)) for name in inputs if name != current(name)}
            if not model.start_network.covers([*successors.values(), *{"require"} & set(model.start.equations)]):
                raise NoTablesError("Its first state depends on something continuous.")
            if successors | self.recall == self.successors:
                return inputs
            self.successors = successors | self.recall

    def _start(self) -> tuple[Array, Array]:
        """The codes of the first states, and their weights. Each phase of a drifting problem counts equally."""
        network, phases = self.model.start_network, self.model.phases
        required = ["require"] * ("require" in network.nodes)
        carried = [source for name, source in self.successors.items() if name not in self.recall]
        drawn = push(network, {}, phases, [*carried, *required])
        drawn.codes.update(dict.fromkeys(self.recall.values(), 0 * drawn.origin))
        if required:
            drawn = drawn.take(network.values["require"][drawn.codes["require"]] != 0)
            if not len(drawn.origin):
                raise WouldaError("[initial]: `require` can never be true. Make it easier to meet.")
        return self._encode(drawn, 0 * drawn.origin, drawn.origin), drawn.chance

    def _step(self, states: Array, depth: int) -> tuple[Outcomes, Outcomes]:
        """From each state to what is shown and the world; and from each world and arm to the reward and next state."""
        model, network = self.model, self.network
        if depth == MAX_DEPTH:
            raise NoTablesError(f"Some of its states take over {MAX_DEPTH:,} steps to reach.")
        try:
            seen = push(network, self._decode(states), len(states), [*self.shown, *self.shared])
            first, world = grouped([seen.origin, *(seen.codes[name] for name in self.shared)])
            require_room(rows := len(first) * self.arms)
            given = {name: seen.codes[name][first].repeat(self.arms) for name in self.shared}
            kept = [name for name in self.names if name not in self.successors]
            outcomes = push(network, given | {ARM: np.arange(rows) % self.arms}, rows, [*self.results, *kept])
        except NoTablesError:
            raise
        except WouldaError as error:
            if depth >= (model.time_limit or math.inf):
                raise NoTablesError(f"Optima ignore the time limit, and past it the model fails. {error}") from None
            raise WouldaError(f"{model.name!r} can fail at step {depth} of an episode. {error}") from None
        clock, last = outcomes.codes.get("t", 0) + 1, (model.horizon or model.time_limit or 1) - 1
        following = self._encode(outcomes, np.minimum(clock, last), outcomes.codes.get(PHASE, 0))
        if self.ends_by_the_clock:
            following[clock > last] = -1
        if terminal := model.roles.terminal:
            following[network.values[terminal][outcomes.codes[terminal]] != 0] = -1
        codes = {name: seen.codes[name] for name in (*self.names, *self.shown)} | {"@world": world}
        return (
            Outcomes(states[seen.origin], seen.chance, codes),
            outcomes._replace(codes={"@reward": outcomes.codes[self.reward], "@next": following}),
        )

    def _situations(self, seen: Outcomes, shown: list[str], reward: Array, moves: Any) -> SituationTable:
        """Average the worlds over what `shown` does not tell apart."""
        first, row = grouped([seen.origin, *(seen.codes[name] for name in shown)])
        chance, count = np.bincount(row, seen.chance), len(first)
        belief = sparse.csr_array((seen.chance / chance[row], (row, seen.codes["@world"])), (count, len(reward)))
        require_room(int(np.diff(moves.indptr[:: self.arms])[belief.indices].sum()) // 4)
        arrive = sparse.csr_array((chance, (seen.origin[first], np.arange(count))), (moves.shape[1], count))
        codes = {name: seen.codes[name][first] for name in (*self.names, *shown)}
        obs = mixed_radix(self.network, self.model.roles.observe, codes, count)
        intent = codes.get(self.model.intent or "", 0 * obs)
        mdp = MDP(belief @ reward, mix(belief, moves), arrive, self.model.discount)
        _, looks = grouped([obs, *(codes[name] for name in (*shown, *{"t", PHASE} & set(self.names)))])
        return SituationTable(mdp, seen.origin[first], obs.astype(np.int32), intent.astype(np.int32), looks, codes)

    def _encode(self, outcomes: Outcomes, clock: Any, phase: Any) -> Array:
        codes = {"t": clock, PHASE: phase} | {name: outcomes.codes[source] for name, source in self.successors.items()}
        return mixed_radix(self.network, self.names, codes, len(outcomes.origin))

    def _decode(self, states: Array) -> dict[str, Array]:
        codes = np.unravel_index(states, self.shape) if self.names else ()
        return {name: code.astype(np.int32) for name, code in zip(self.names, codes, strict=True)}


def _joined(parts: list[Outcomes]) -> Outcomes:
    codes = {name: np.concatenate([part.codes[name] for part in parts]) for name in parts[0].codes}
    return Outcomes(np.concatenate([p.origin for p in parts]), np.concatenate([p.chance for p in parts]), codes)
