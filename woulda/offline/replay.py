"""`replay`: what would have happened in logged episodes, had other actions been taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.envs.episodes import Episodes
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.histories import as_log, history_of, unstated_parts
from woulda.envs.logs.log import Log, TableLike
from woulda.envs.naming import arm_values, numbered, written
from woulda.envs.policies import NumberedPolicy, Policy, PolicyLike, policy_for
from woulda.envs.problem import Problem
from woulda.envs.replay.history import CUT_OFF, History
from woulda.envs.scenarios import AsLogged, abduct, again, replayed_numbers, require_natural
from woulda.envs.simulator import Options, Scenario
from woulda.envs.situations import Seen
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.noise import resolve_seed

if TYPE_CHECKING:
    from woulda._base.style import Figure

MAX_REPLAYS = 100_000_000
_BATCH_NUMBERS = 2**23  # in the variables of one batch, over all its steps


def replay(
    problem: Problem | str | PathLike[str],
    log: Log | TableLike | History,
    policy: PolicyLike = "logged",
    *,
    kind: str | None = None,
    at: Mapping[int, Any] | None = None,
    episode: Any = None,
    draws: int = 1,
    observations: int | None = None,
    seed: int | None = None,
) -> "Replay":
    """Draw the luck behind each logged episode from its posterior, and play `policy` on that same luck.

    The mean return is counterfactual policy evaluation: Buesing et al. (2018), "Woulda, Coulda, Shoulda". It needs no
    propensities and no overlap, and is unbiased if the model is right, even where the log is confounded.

    `log` is a `Log`, or a table or file with the model's names. `policy` is in any form, or "logged":
    imposed actions are repeated, and natural ones come naturally again. `at={t: action}` overrides it at some steps.
    `episode` picks one episode, and each is replayed `draws` times. `observations` uses only so many of each episode's;
    0 ignores the log, which is model-based evaluation.

    `kind` says that the logged actions were "natural" or "imposed". Where neither it nor the log says so, they are
    taken as natural, unless the model fits them far better as imposed, which is refused.

    >>> lost = {"X": [0, 1], "Y": [0, 0]}
    >>> replay("inevitable-regret", lost, "1 - intent", seed=0).returns.tolist()
    [[1.0], [1.0]]
    """
    problem = Problem.load(problem)
    if isinstance(log, History):
        history, unstated = log, []
    else:
        log = as_log(problem, log).of_kind(kind)
        history = history_of(problem, log)
        unstated = unstated_parts(log, history)
    return replay_history(
        problem, history, unstated, policy, at=at, episode=episode, draws=draws, observations=observations, seed=seed
    )


def replay_history(
    problem: Problem,
    history: History,
    unstated: Sequence[Array],
    policy: PolicyLike,
    *,
    at: Mapping[int, Any] | None = None,
    episode: Any = None,
    draws: int = 1,
    observations: int | None = None,
    seed: int | None = None,
) -> "Replay":
    """`replay`, once the log is read. `unstated` lists the groups of episodes whose kind of action must be tested."""
    entire = history
    numbers = np.arange(len(history))
    if episode is not None:
        numbers = np.array([_place(history, episode)])
        history = history.take(numbers)
    draws = whole("draws", draws, MAX_REPLAYS // len(history))
    observations = None if observations is None else whole("observations", observations, least=0)
    logged = isinstance(policy, str) and policy == "logged"
    target = None if logged else policy_for(policy, problem.arms, problem.observations, intent=problem.reveals_intent)
    actions, seed = _overrides(problem, at or {}), resolve_seed(seed)
    if logged or observations not in (0, 1):
        for episodes in unstated:
            require_natural(problem, entire.take(episodes), reads_intent=target is None or target.reads_intent)
    found = Replay(problem, history, numbers, target, actions, draws, observations, seed, not unstated)
    found.returns  # noqa: B018  # Any fault shows now.
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """Logged episodes beside their counterfactuals. `policy` is None for the logged one."""

    problem: Problem
    history: History
    numbers: Array  # each episode's place in the whole log, which addresses its noise
    policy: Policy | None
    at: Mapping[int, Array]
    draws: int
    observations: int | None
    seed: int
    stated: bool  # whether the log or the caller said which kind its actions are

    @property
    def reading(self) -> str:
        """How the logged actions were read: as natural ones, which are evidence about the noise, or as imposed."""
        natural = self.history.natural
        if not natural.any():
            return "actions imposed"
        if not natural.all():
            return "some actions natural, some imposed"
        return "actions natural" if self.stated else "actions taken as natural"

    @cached_property
    def factual(self) -> Array:
        """Each episode's logged return."""
        return self.history.returns(self.problem)

    @cached_property
    def returns(self) -> Array:
        """The counterfactual returns, as `[episode, draw]`."""
        problem, lanes = self.problem, np.arange(len(self.history) * self.draws)
        steps = problem.horizon or problem.time_limit or int(self.history.lengths.max())
        size = max(_BATCH_NUMBERS // replayed_numbers(problem) // steps, min(_BATCH_NUMBERS // steps, 256), 1)
        parts = (self._play(lanes[first : first + size]) for first in range(0, len(lanes), size))
        return np.concatenate([part.returns(problem.discount) for part in parts]).reshape(-1, self.draws)

    @property
    def value(self) -> float:
        """The mean counterfactual return."""
        return float(self.returns.mean())

    @property
    def stderr(self) -> float:
        """The standard error of `value`: over the episodes, or over the draws if there is only one episode."""
        return stderr(self.returns.mean(axis=1) if len(self.returns) > 1 else self.returns[0])

    def table(self) -> pl.DataFrame:
        """Each episode's return, its mean counterfactual one, and the shares of draws that do better and worse."""
        gain = np.round(self.returns - self.factual[:, None], 9)
        means = {"counterfactual": self.returns, "better": gain > 0, "worse": gain < 0}
        known = {"episode": self.history.names.tolist(), "factual": self.factual}
        return pl.DataFrame(known | {name: each.mean(axis=1) for name, each in means.items()})

    def steps(self, episode: Any = None) -> pl.DataFrame:
        """One episode (by default the first) step by step: as it happened, where `draw` is null, and in each draw."""
        problem, place = self.problem, 0 if episode is None else _place(self.history, episode)
        fact, roles = self.history.take(np.array([place])), problem.roles
        shown = [name for name in fact.seen if name not in (roles.reward, roles.action, "t")]
        shown.sort(key=lambda name: name not in roles.observe)
        found = self._play(place * self.draws + np.arange(self.draws), record=tuple(shown))

        def both(logged: Array, replayed: Array) -> Array:
            return np.concatenate([logged if logged.dtype.kind == "U" else logged.astype(replayed.dtype), replayed])

        cells = {
            spare_name(problem, "draw"): pl.Series(both(np.full(len(fact.t), -1), found.episode)).replace(-1, None),
            "t": both(fact.t, found.steps.t),
            **{name: both(fact.seen[name], found.recorded[name]) for name in shown},
            roles.action or spare_name(problem, "arm"): written(problem.arms, both(fact.action, found.steps.action)),
            roles.reward: both(fact.seen[roles.reward], found.steps.reward),
        }
        return pl.DataFrame(cells)

    def plot(self, episode: Any = None) -> "Figure":
        """One episode beside its counterfactuals: what was seen, done and earned at each step."""
        from woulda.offline.replay_plot import plot_replay

        name = self.history.names[0] if episode is None else episode
        return plot_replay(self.problem, self.steps(episode), f"{self.problem.name}, episode {name}")

    def __repr__(self) -> str:
        episodes = f"{len(self.history):,} episode{'s' * (len(self.history) > 1)}"
        returns = f"{self.factual.mean():.4g} logged, {self.value:.4g} +/- {self.stderr:.2g} replayed"
        return f"<Replay of {episodes}, {self.reading}: {returns}>"

    def _play(self, lanes: Array, record: tuple[str, ...] = ()) -> Episodes:
        problem, (places, runs) = self.problem, np.divmod(lanes, self.draws)
        entire = self.draws == 1 and len(lanes) == len(self.history)
        history, episode = self.history if entire else self.history.take(places), self.numbers[places]
        scenario = Scenario()
        if self.observations != 0:
            evidence = history if self.observations is None else history.head(self.observations - 1)
            scenario = abduct(problem, evidence, runs, self.seed, episode)
        policy, cut_at = self.policy or AsLogged(history), None
        if self.policy is None and (history.ending == CUT_OFF).any():  # Such an episode is compared over its own steps.
            cut_at = np.where(history.ending == CUT_OFF, history.lengths, np.iinfo(np.int64).max)
        options = Options(episode=episode, feedback=False, record=record)
        return again(
            problem, scenario, _Overridden(policy, self.at) if self.at else policy, runs, self.seed, options, cut_at
        )


class _Overridden(NumberedPolicy):
    """A policy with other actions `at` some steps."""

    reads_t = True

    def __init__(self, policy: Policy, at: Mapping[int, Array]) -> None:
        self._policy = policy
        self._at = at
        self.reads_intent = policy.reads_intent

    def answer(self, seen: Seen) -> Array:
        policy = self._policy
        own = policy.answer(seen) if isinstance(policy, NumberedPolicy) else policy.probabilities(seen)
        has_probabilities = own.shape == seen.shape
        answer = own.copy() if has_probabilities else seen.arms.check(own, len(seen.t))
        for step, action in self._at.items():
            answer[seen.t == step] = np.arange(len(seen.arms)) == action if has_probabilities else action[0]
        return answer

    def for_rows(self, rows: Array) -> Policy:
        return _Overridden(self._policy.for_rows(rows), self._at)


def _overrides(problem: Problem, at: Mapping[int, Any]) -> dict[int, Array]:
    limit = problem.horizon or problem.time_limit or 2**31
    if not isinstance(at, Mapping) or any(not isinstance(t, int | np.integer) or not 0 <= t < limit for t in at):
        raise WouldaError(
            f"Give the actions to change by their steps, which run from 0 to {limit - 1}, not {at!r:.60}."
        )
    actions = {}
    for t, action in at.items():
        try:
            actions[t] = problem.arms.check(numbered(problem.arms, pl.Series([action])), 1)
        except (WouldaError, ValueError, TypeError):
            known = suggest(action, arm_values(problem.arms)) if len(problem.arms) else "Keep within its bounds."
            raise WouldaError(f"{action!r:.60}, at step {t}, is not an action of {problem.name!r}. {known}") from None
    return actions


def _place(history: History, episode: Any) -> int:
    found = np.flatnonzero(history.names.astype(str) == str(episode))
    if not len(found):
        raise WouldaError(f"The log has no episode {episode!r}. {suggest(episode, history.names[:1000].tolist())}")
    return int(found[0])
