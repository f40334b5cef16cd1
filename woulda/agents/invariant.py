"""An offline agent that acts only on the inputs whose meaning is the same in the logs of every domain."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.imitation.cloning import Imitator
from woulda.agents.protocol import BatchRng, require, require_numbered
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import Observations, digits_of
from woulda.errors import listing
from woulda.scm_core.language.labels import is_text

if TYPE_CHECKING:
    from woulda.offline.invariance.rewards import RewardScores

MAX_ARMS = 100
_TABULATED = 1024  # observations, for which each run's action is worked out at the start


class InvariantAgent(Imitator):
    """Plays the action with the best of each run's `scores`."""

    def __init__(self, briefing: Briefing, scores: Sequence["RewardScores"]) -> None:
        super().__init__(briefing)
        self.scores = list(scores)
        count = briefing.observations.count
        self._table = None
        if 0 < count <= _TABULATED:
            self._table = self._best(np.arange(count)[:, None].repeat(briefing.runs, axis=1))

    @property
    def inputs(self) -> list[tuple[str, ...]]:
        """What each run reads."""
        names = np.array(list(_labelled(self.briefing.observations)))
        return [tuple(names[own.terms.reads[own.weights.any(axis=1)].any(axis=0)].tolist()) for own in self.scores]

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        return self._best(obs) if self._table is None else self._table[obs, np.arange(self.briefing.runs)]

    def conclude(self) -> Mapping[str, Array]:
        read = [f"It acts on {listing(names) or 'no input'}." for names in self.inputs]
        return {sentence: np.array(read) == sentence for sentence in dict.fromkeys(read)} | {
            "No set of inputs is invariant, so it took the nearest. The reward itself may differ between domains.": (
                np.array([not own.is_invariant for own in self.scores])
            ),
            "It found no input unstable, so it acts as on pooled logs. They may be too few or too alike to tell.": (
                np.array([own.is_as_pooled for own in self.scores])
            ),
            "The logs lack some actions in some contexts, so it cannot tell well what is invariant.": (
                np.array([not own.has_overlap for own in self.scores])
            ),
        }

    def _best(self, obs: Array) -> Array:
        """The actions for observations `[question, run]`."""
        best = np.empty(obs.shape[:2], np.int32)
        for run, own in enumerate(self.scores):
            scores = own.terms.matrix(_inputs(self.briefing.observations, obs[:, run])) @ own.weights
            best[:, run] = np.where(own.is_logged, scores, -np.inf).argmax(axis=1)
        return best


def _labelled(seen: Observations) -> dict[str, bool]:
    """Whether each input holds labels. Each entry of a vector V is an input, V_k."""
    return {
        f"{name}_{entry}" if shape else name: name in seen.values and is_text(seen.values[name])
        for name, shape in seen.shapes.items()
        for entry in range(math.prod(shape))
    }


def _inputs(seen: Observations, obs: Array) -> Array:
    """Observations as `[row, input]`, with labels as their positions."""
    if not seen.count:
        return np.asarray(obs, float)
    places = digits_of(seen, obs).items()
    return np.array([at if is_text(seen.values[name]) else seen.values[name][at] for name, at in places], float).T


def _readable(briefing: Briefing) -> tuple[list[Episodes], str]:
    """The logs that tell what actions do, and a remark on natural actions if they need one."""
    parts = list(briefing.logs.parts) if briefing.logs else []
    graph, seen = briefing.graph, briefing.observations.shapes
    roles = briefing.arms.targets, briefing.reward, list(seen)
    if briefing.arms.optional or not any(part.natural.any() for part in parts):
        return parts, ""
    if not {*roles[0], briefing.reward, *seen} <= set(graph.nodes):
        return parts, "With no graph, it takes the logs' natural actions to have no hidden cause of the reward."
    if graph.is_backdoor(*roles):
        return parts, ""
    imposed = [part for part in parts if not part.natural.any()]
    return imposed, "The logs' natural actions may be confounded, so it leaves them unread."


@agent("invariant", batch=64, tabular=False, logs=True, waits=True)
def invariant(
    briefing: Briefing,
    rng: BatchRng,
    method: Literal["icp", "irm"] = "icp",
    alpha: Annotated[float, Field(gt=0, lt=1)] | None = None,
    linear: bool = False,
    max_size: Annotated[int, Field(ge=1)] | None = None,
    penalty: Annotated[float, Field(ge=0, le=1e12)] = 1e4,
) -> InvariantAgent:
    """Act on the inputs that predict each action's reward alike in the logs of all domains (Saengkyongam et al., 2023).

    The `method` "icp" tests each set of up to `max_size` inputs at the level `alpha`, and takes the accepted one that
    fits best. By default that level is 100 over the number of rows, kept from 0.01 to 0.25. Unless it is `linear`, a
    fit allows curves and products. "irm" weighs all inputs under a `penalty`, for rewards of unit variance. It learns
    nothing from its own steps, and does not read a source's `differs`.
    """
    from woulda.offline.invariance.rewards import LoggedChoices, RewardFits

    require_numbered(briefing, "List the action's values")
    require(len(briefing.arms) <= MAX_ARMS, f"at most {MAX_ARMS} arms, since it fits each apart. Offer fewer")
    is_bandit = briefing.horizon == 1 and len(briefing.decisions) == 1
    require(is_bandit, "a bandit. For episodes, observe what invariant_prediction finds by the method 'block-mdp'")
    seen = briefing.observations
    require(seen.shapes and not briefing.intent, "observations to choose among, and no intent. Use 'auto'")
    parts, remark = _readable(briefing)
    require(
        len({int(part.domain[0]) for part in parts if part.rows}) > 1,
        "logs of two domains or more, with actions that are imposed or not confounded. List them as logs.sources",
    )
    found = []
    for run in range(briefing.runs):
        rows = []
        for number, part in enumerate(parts):
            own = part.at(np.flatnonzero((part.run == run) & (part.weight > 0)))
            known = np.full(own.rows, np.nan) if own.propensity is None else own.propensity
            steps = _inputs(seen, own.steps.obs), own.steps.action, own.steps.reward
            rows.append((*steps, own.weight, known, own.domain, np.full(own.rows, number)))
        logged = LoggedChoices(*map(np.concatenate, zip(*rows, strict=True)))
        require(len(np.unique(logged.domain)) > 1, "some rows of two domains in every run. Log more")
        fits = RewardFits(logged, list(_labelled(seen).values()), len(briefing.arms), linear or method == "irm")
        found.append(fits.minimise_risk(penalty) if method == "irm" else fits.test_sets(alpha, max_size))
    built = InvariantAgent(briefing, found)
    built.remarks = {remark: np.ones(briefing.runs, bool)} if remark else {}
    return built
