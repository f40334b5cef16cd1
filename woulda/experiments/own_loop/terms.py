"""Between a user's single values, in the problem's terms, and the checked rows of an agent's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.base import with_mask
from woulda.agents.checked import CheckedAgent
from woulda.envs.arms import invalid_actions
from woulda.envs.codings import ActionCoding, ObservationCoding
from woulda.envs.external import ExternalProblem
from woulda.envs.observations import Observations, as_objects
from woulda.envs.problem import Problem
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.errors import WouldaError, listing, whole
from woulda.experiments.play.setting import Player, Setting

ONE = (1,)  # the shape of a field


class ActArguments(NamedTuple):
    """The arguments of an agent's `act`, with one row."""

    obs: Array
    intent: Array | None
    t: Array
    mask: Array | None


class Translator(CheckedAgent):
    """A player's agent, behind the checks of a built-in one, which here go by the problem's own observations.

    Attributes:
        reads_obs: Whether the observation matters: to the agent, or to its mask.
        needs_last_obs: Whether the agent learns from the observation that ends an episode.
    """

    def __init__(self, setting: Setting, player: Player) -> None:
        problem, briefing = setting.problem, player.briefing
        self.player = player
        self.problem = problem
        self.external = problem if isinstance(problem, ExternalProblem) else None
        self.reads_obs = player.observes or player.mask_of is not None
        self._is_offered_mask = bool(self.external and self.external.offers_mask and setting.shown.offered_mask)
        seen = problem.observations if self.reads_obs else Observations()
        super().__init__(replace(briefing, observations=seen, masked=briefing.masked or self._is_offered_mask))
        has_model = briefing.model is not None or briefing.learns_model
        self.needs_last_obs = problem.sequential and (has_model or getattr(player.agent, "reads_last_obs", False))

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        agent = self.player.agent
        act = agent.act_checked if isinstance(agent, CheckedAgent) else agent.act
        return np.asarray(act(obs, intent, t, **with_mask(mask)))

    def update_checked(self, step: Step) -> None:
        agent = self.player.agent
        (agent.update_checked if isinstance(agent, CheckedAgent) else agent.update)(step)

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        return self.player.agent.recommend_each(obs, intent, t, mask)

    def question(self, obs: object, intent: object, t: object, mask: object) -> ActArguments:
        """A user's arguments to `act`, checked."""
        seen = self._seen("obs", obs)
        steps = np.array([self.checked_t(t)], np.int32)
        return ActArguments(self.player.shown(seen), self._intended("intent", intent), steps, self._allowed(seen, mask))

    def checked_t(self, t: object) -> int:
        """The step within an episode, if the problem has such a step."""
        return whole("t", t, (self.problem.horizon or self.problem.time_limit or 2**31) - 1, least=0)

    def answer(self, actions: object) -> Any:
        """The agent's one action, as the user's environment takes it."""
        (action,) = self.briefing.arms.check(actions, 1)
        if self.player.menu is not None:
            action = self.player.menu[action]
        if self.external:
            return self.external.action_coding.decode(action)
        return action if action.ndim else int(action)

    def action(self, given: object) -> Array:
        """An action of the problem's, as the agent numbers it."""
        if self.external:
            given = _coded(self.external.action_coding, "action", given)
        try:
            action = self.problem.arms.check([given], 1)
        except WouldaError:
            if self.problem.arms.bounds is not None:
                raise
            raise invalid_actions(self.problem.arms, given, 1) from None
        menu = self.player.menu
        if menu is None:
            return action
        if action[0] not in menu:
            raise WouldaError(
                f"The agent does not consider the action {given}. Give one of {listing(menu.tolist())}, or make it "
                "with arms = 'all'."
            )
        return np.flatnonzero(menu == action[0]).astype(np.int32)

    def step(self, given: Step) -> Step:
        """A user's step, checked, and with the fields filled in that it can do without."""
        for name in ("action", "reward"):
            if getattr(given, name) is None:
                raise WouldaError(f"update needs the {name}. Pass {name}=...")
        t = self.checked_t(given.t)
        steps = np.array([t], np.int32)
        obs, intent = self._seen("obs", given.obs), self._intended("intent", given.intent)
        action = self.action(given.action)
        reward = self._reward(given.reward, steps)
        terminated, truncated = self._ending(t, given.terminated, given.truncated)
        next_obs, next_intent = obs, intent
        if self.needs_last_obs or not terminated or (self.problem.sequential and given.next_obs is not None):
            next_obs = self._seen("next_obs", given.next_obs)
        if not terminated or (self.problem.sequential and given.next_intent is not None):
            next_intent = self._intended("next_intent", given.next_intent)
        feedback = self._revealed(given.feedback, reward, t)
        if self.problem.masked:
            mask = self._allowed(obs, (given.feedback or {}).get(MASK))
            arms = self.problem.arms
            assert mask is not None and self.player.mask_of is not None
            if not mask[0, arms.table[action[0], t] if arms.stages else action[0]]:
                choices = listing(np.flatnonzero(mask).tolist())
                raise WouldaError(f"The action {given.action} is ruled out at that step. Its mask allows {choices}.")
            feedback |= {MASK: mask, NEXT_MASK: self.player.mask_of(next_obs)}
        shown = self.player.shown
        ended = np.array([terminated]), np.array([truncated])
        return Step(shown(obs), intent, action, reward, feedback, shown(next_obs), next_intent, *ended, steps)

    def _seen(self, name: str, given: object) -> Array:
        observations = self.briefing.observations
        if not self.reads_obs or (given is None and observations.count == 1):
            return np.zeros(1, np.int32)
        if given is None:
            raise WouldaError(f"The agent needs {name}, a point of {observations.space()!s:.200}. Pass it.")
        if self.external:
            given = _coded(self.external.obs_coding, name, given)
        if observations.structure is not None:
            return self._obs(name, as_objects([given]), ONE)
        return self._obs(name, [given] if np.isscalar(given) and not observations.count else given, ONE)

    def _intended(self, name: str, given: object) -> Array | None:
        if not self.briefing.intent:
            return None
        if given is None:
            raise WouldaError(
                f'The agent needs {name}, which an environment gives as info["natural_action"]. Pass it, or make the '
                "agent with intent = False."
            )
        if self.external:
            given = _coded(self.external.action_coding, name, given)
        return self._intent(name, [given] if np.isscalar(given) else given, ONE)

    def _allowed(self, obs: Array, given: object) -> Array | None:
        """The problem's own mask, narrowed by the user's."""
        own = self.player.mask(obs, axes=1)
        if given is None and self._is_offered_mask:
            raise WouldaError('The agent needs the mask that the environment offers, as info["action_mask"]. Pass it.')
        if given is not None and self.external and self.external.action_coding.count:
            given = self.external.action_coding.allowed(given)
        menu = self.player.menu
        if menu is not None and isinstance(given, list | np.ndarray) and len(given) == len(self.problem.arms):
            given = [given[arm] for arm in menu]
        narrower = self._mask(given, ONE)
        if own is None or narrower is None:
            return narrower if own is None else own if self.player.takes_mask else None
        if not self.player.takes_mask and (own & ~narrower).any():
            raise WouldaError("This agent cannot keep to a mask. Give none, or use 'thompson' or 'q-learning'.")
        return self._mask(own & narrower, ONE) if self.player.takes_mask else None

    def _ending(self, t: int, terminated: object, truncated: object) -> tuple[bool, bool]:
        problem = self.problem
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if flag is not None and not (isinstance(flag, int | np.integer | np.bool_) and flag in (0, 1)):
                raise WouldaError(f"Invalid {name} {flag!r:.60}. Give True or False.")
        is_last, is_cut = t + 1 == problem.horizon, t + 1 == problem.time_limit
        if not problem.sequential or (is_last and terminated is None):
            return True, False
        if terminated is None and problem.can_end:
            raise WouldaError(f"Episodes of {problem.name!r} can end at any step. Pass terminated=True or False.")
        if terminated and not (is_last or problem.can_end):
            raise WouldaError(
                f"No episode of {problem.name!r} terminates at t = {t}. If you cut it off, pass truncated=True. If t "
                "is another, pass that."
            )
        if not (terminated or truncated) and (is_last or (is_cut and truncated is not None)):
            raise WouldaError(
                f"Every episode of {problem.name!r} is over after t = {t}, but this one goes on. Pass the right t, or "
                f"make the agent for a problem with another {'horizon' if is_last else problem.limit_key}."
            )
        ends = bool(terminated) or is_last
        return ends, not ends and (bool(truncated) or is_cut)

    def _revealed(self, given: object, reward: Array, t: int) -> dict[str, Array]:
        """The feedback, of which the reward is given already. Several decisions have none before the last."""
        if given is not None and not isinstance(given, Mapping):
            raise WouldaError(f"Invalid feedback {given!r:.60}. Give a dict of variables and their values.")
        wanted = self.briefing.feedback
        if isinstance(self.problem, Problem) and t < len(self.problem.decisions) - 1:
            probe = self.problem.intervened.probe
            return {
                name: np.zeros((1, *probe[name].shape[1:])) if values is None else values[:1]
                for name, values in wanted.items()
            }
        known = {self.briefing.reward: reward[0], **(given or {})}
        if lacking := [name for name in wanted if name not in known]:
            raise WouldaError(
                f'The feedback lacks {listing(lacking)}. Pass feedback=info["feedback"], or a dict like it, or make '
                "the agent with feedback = False."
            )
        return self._feedback({name: [known[name]] for name in wanted}, ONE)


def _coded(coding: ActionCoding | ObservationCoding, name: str, point: object) -> Any:
    try:
        return coding.encode(point)
    except (LookupError, TypeError, ValueError):
        raise WouldaError(f"Invalid {name} {point!r:.60}. Give a point of {coding.space!s:.200}.") from None
