"""`replay`: what would have happened in logged episodes, had other actions been taken."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.statistics import stderr
from woulda._base.tables import TableLike
from woulda.envs.arms import joint_actions, own_actions
from woulda.envs.episodes import Episodes
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.histories import Unstated, as_log, history_of, unstated_parts
from woulda.envs.logs.log import Log, episodes_of
from woulda.envs.naming import arm_values, numbered, written
from woulda.envs.policies import Lookup, NumberedPolicy, Policy, PolicyLike, Regime, policy_for
from woulda.envs.problem import Problem, refits_of
from woulda.envs.replay.history import CUT_OFF, History, ImpossibleError
from woulda.envs.scenarios import AsLogged, abduct, again, replayed_numbers, require_natural
from woulda.envs.simulator import Options, Scenario
from woulda.envs.situations import Seen
from woulda.errors import WouldaError, suggest, whole
from woulda.offline.transport import Transport
from woulda.scm_core.fitted import spread
from woulda.scm_core.noise import resolve_seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ByStep: TypeAlias = Mapping[int, object] | Mapping[str, object] | Mapping[int | str, object]
"""Actions by their steps, or by the names of their decisions."""

_REFITS = 10  # in which the error of a fit is judged
_REFITTED_REPLAYS = 128  # in each
_BATCH_NUMBERS = 2**23  # in the variables of one batch, over all its steps


def replay(
    problem: Problem | str | PathLike[str],
    log: Log | TableLike | History,
    policy: PolicyLike = "logged",
    *,
    kind: str | None = None,
    at: ByStep | None = None,
    episode: object = None,
    draws: int = 1,
    observations: int | None = None,
    transport: str | None = None,
    seed: int | None = None,
) -> Replay:
    """Draw each logged episode's exogenous noise from its posterior, and play a policy on that same noise.

    The mean return is counterfactual policy evaluation: Buesing et al. (2018), "Woulda, Coulda, Shoulda". It needs no
    propensities and no positivity, and is unbiased if the model is right, even where the log is confounded.

    Args:
        problem: The model: a problem, or its name or file.
        log: A `Log`, a table or file with the model's names, or a `History`.
        policy: The target policy in any form, or "logged": imposed actions are repeated, and natural ones come
            naturally again.
        kind: Says that the logged actions were "natural" or "imposed". Where neither it nor the log says so, they are
            taken as natural, unless the model fits them far better as imposed, which is refused.
        at: Actions to take in the policy's place, as `{step: action}`. Steps count from 0. One of several
            decisions may be named instead.
        episode: The name of the one episode to replay, or its row, from 0, in a log of a bandit or of several
            decisions. By default, all.
        draws: How many times each episode is replayed.
        observations: Use only so many of each episode's observations. 0 ignores the log, which is model-based
            evaluation.
        transport: For one-step episodes, adds counterfactuals by optimal transport to `table()`, which use the log
            and none of the model's equations: by the optimal "plan", or by an "affine" map. De Lara et al. (2021).
        seed: Decides the draws. By default, they differ from call to call.

    Returns:
        The logged episodes beside their counterfactuals.

    Examples:
        >>> lost = {"X": [0, 1], "Y": [0, 0]}
        >>> replay("inevitable-regret", lost, "1 - intent", seed=0).returns.tolist()
        [[1.0], [1.0]]
        >>> dry = {"test": [0], "result": ["none"], "drill": [1], "profit": [-70]}
        >>> replay("oil-wildcatter", dry, at={"test": 1, "drill": 0}, seed=0).value
        -10.0
    """
    problem = Problem.load(problem)
    unstated: list[Unstated] = []
    propensity = None
    if isinstance(log, History):
        history = log
    else:
        log = as_log(problem, log).of_kind(kind)
        history = history_of(problem, log)
        unstated = unstated_parts(log, history)
        if transport is not None and not log.decisions:
            propensity = episodes_of(log).propensity
    mover = None if transport is None else Transport.of(problem, history, transport, propensity)
    found = replay_history(
        problem, history, unstated, policy, at=at, episode=episode, draws=draws, observations=observations, seed=seed
    )
    return found if mover is None else found._beside(mover)


def replay_history(
    problem: Problem,
    history: History,
    unstated: Sequence[Unstated],
    policy: PolicyLike,
    *,
    at: ByStep | None = None,
    episode: object = None,
    draws: int = 1,
    observations: int | None = None,
    seed: int | None = None,
) -> Replay:
    """`replay`, once the log is read. `unstated` lists the groups of episodes whose kind of action must be tested."""
    entire = history
    numbers = np.arange(len(history))
    if episode is not None:
        numbers = np.array([_place(history, episode)])
        history = history.take(numbers)
    draws = whole("draws", draws, MAX_TABLE_NUMBERS // len(history))
    observations = None if observations is None else whole("observations", observations, least=0)
    logged = isinstance(policy, str) and policy == "logged"
    target = None if logged else policy_for(policy, problem.arms, problem.observations, intent=problem.reveals_intent)
    actions = _overrides(problem, at or {})
    seed = resolve_seed(seed)
    found = Replay(problem, history, numbers, target, actions, draws, observations, seed, stated=not unstated)
    try:
        if logged or observations not in (0, 1):
            for episodes, decisions in unstated:
                require_natural(problem, entire.take(episodes), target is None or target.reads_intent, decisions)
        found.returns  # noqa: B018  # Any fault shows now.
    except ImpossibleError:
        _require_fitted_values(problem, history)
        raise
    return found


def _require_fitted_values(problem: Problem, history: History) -> None:
    """Name a logged value that a fitted model lacks, since that is no fault of the log."""
    if problem.scm.fitted is None:
        return
    for name in history.seen:
        listed = problem.finite_values.get(name)
        if listed is not None and len(new := np.flatnonzero(history.seen.positions(name, listed) < 0)):
            episode = history.names.repeat(history.lengths).tolist()[new[0]]
            raise WouldaError(
                f"In episode {episode!r}, {name} is {history.seen[name][new].tolist()[0]!r:.60}, which it never was in "
                "the rows that the model was fitted to. Fit both logs together, or leave out such episodes."
            ) from None


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """Logged episodes beside their counterfactuals.

    Attributes:
        problem: The model.
        history: The episodes that were replayed.
        numbers: Each one's place in the whole log, which addresses its noise.
        policy: The target policy, or None for the logged one.
        at: The actions that take its place at some steps, by their numbers.
        draws: How many times each episode was replayed.
        observations: How many of each episode's observations were used, or None for all.
        seed: That of the draws.
        stated: Whether the log or the caller said which kind its actions are.
        transported: The columns that `transport` adds to `table()`, if it was given.
    """

    problem: Problem
    history: History
    numbers: Array
    policy: Policy | None
    at: Mapping[int, Array]
    draws: int
    observations: int | None
    seed: int
    stated: bool
    transported: pl.DataFrame | None = None

    @property
    def reading(self) -> str:
        """How the logged actions were read: as natural ones, which are evidence about the noise, or as imposed."""
        natural = np.array([choice.natural for choice in self.history.choices])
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
        parts = [part.returns(self.problem.discount) for part in self._batches()]
        return np.concatenate(parts).reshape(-1, self.draws)

    @property
    def value(self) -> float:
        """The mean counterfactual return."""
        return float(self.returns.mean())

    @property
    def stderr(self) -> float:
        """The standard error of `value`: over the episodes, or over the draws if there is only one episode.

        In a fitted model, it includes `fit_error`.
        """
        sampled = stderr(self.returns.mean(axis=1) if len(self.returns) > 1 else self.returns[0])
        return math.hypot(sampled, self.fit_error or 0)

    @cached_property
    def fit_error(self) -> float | None:
        """In a fitted model, how `value` varies among refitted ones, judged from some episodes. Otherwise None."""
        if self.problem.scm.fitted is None:
            return None
        episodes = len(self.history)
        places = np.linspace(0, episodes - 1, min(episodes, _REFITTED_REPLAYS)).astype(int)
        some = replace(self, history=self.history.take(places), numbers=self.numbers[places])
        values = []
        for refit in itertools.islice(refits_of(self.problem), _REFITS):
            with contextlib.suppress(ImpossibleError):  # An outlying row may be beyond one of them.
                values.append(replace(some, problem=refit, draws=_REFITTED_REPLAYS // len(places)).value)
        return spread(values)

    def table(self) -> pl.DataFrame:
        """Summarise each episode.

        Returns:
            A row for each `episode`: its `factual` return, its mean `counterfactual` one, and the shares of draws that
            do `better` and `worse`. With `transport`, also its `transported` return, and for each variable V of the
            feedback, `factual_V`, `counterfactual_V` and `transported_V`.
        """
        gain = np.round(self.returns - self.factual[:, None], 9)
        return pl.DataFrame(
            {
                "episode": self.history.names.tolist(),
                "factual": self.factual,
                "counterfactual": self.returns.mean(axis=1),
                "better": (gain > 0).mean(axis=1),
                "worse": (gain < 0).mean(axis=1),
                **({} if self.transported is None else self.transported.to_dict()),
            }
        )

    def steps(self, episode: object = None) -> pl.DataFrame:
        """List one episode step by step.

        Args:
            episode: Its name. By default, the first.

        Returns:
            What was seen, done and earned at each step: as it happened, where `draw` is null, and in each draw.
            Several decisions take one row together, as in their log.
        """
        problem = self.problem
        roles = problem.roles
        place = 0 if episode is None else _place(self.history, episode)
        fact = self.history.take(np.array([place]))
        shown = [name for name in fact.seen if name not in (roles.reward, roles.action, "t")]
        shown.sort(key=lambda name: name not in roles.observe)
        found = self._play(place * self.draws + np.arange(self.draws), record=tuple(shown))

        if fact.turns:
            return _side_by_side(problem, fact, found)
        cells = {
            spare_name(problem, "draw"): pl.Series(_both(np.full(len(fact.t), -1), found.episode)).replace(-1, None),
            "t": _both(fact.t, found.steps.t),
            **{name: _both(fact.seen[name], found.recorded[name]) for name in shown},
            roles.action or spare_name(problem, "arm"): written(problem.arms, _both(fact.action, found.steps.action)),
            roles.reward: _both(fact.seen[roles.reward], found.steps.reward),
        }
        return pl.DataFrame(cells)

    def plot(self, episode: object = None) -> Figure:
        """Draw one episode beside its counterfactuals.

        Args:
            episode: Its name. By default, the first.

        Returns:
            A figure of what was seen, done and earned at each step.
        """
        from woulda.offline.replay_plots import plot_decisions, plot_steps

        title = f"{self.problem.name}, episode {self.history.names[0] if episode is None else episode}"
        steps = self.steps(episode)
        return plot_decisions(steps, title) if self.history.turns else plot_steps(self.problem, steps, title)

    def __repr__(self) -> str:
        episodes = "1 episode" if len(self.history) == 1 else f"{len(self.history):,} episodes"
        returns = f"{self.factual.mean():.4g} logged, {self.value:.4g} +/- {self.stderr:.2g} replayed"
        fitted = " in a fitted model" if self.problem.scm.fitted else ""
        moved = (
            "" if self.transported is None else f", {self.transported['transported'].to_numpy().mean():.4g} transported"
        )
        return f"<Replay of {episodes}{fitted}, {self.reading}: {returns}{moved}>"

    def _beside(self, transport: Transport) -> Replay:
        """The same replays, beside the log's own episodes moved to the actions that the replays took."""
        feedback = transport.names[1:]
        parts = [[part.steps.action, *map(part.recorded.__getitem__, feedback)] for part in self._batches(feedback)]
        action, *structural = map(np.concatenate, zip(*parts, strict=True))
        moved = transport.moved(self.numbers.repeat(self.draws), action)
        reward, *others = moved.reshape(len(self.history), self.draws, -1).mean(axis=1).T
        cells = {"transported": reward}
        for name, replayed, transported in zip(feedback, structural, others, strict=True):
            cells[f"factual_{name}"] = self.history.seen[name].astype(float)
            cells[f"counterfactual_{name}"] = replayed.reshape(-1, self.draws).mean(axis=1)
            cells[f"transported_{name}"] = transported
        return replace(self, transported=pl.DataFrame(cells))

    def _batches(self, record: tuple[str, ...] = ()) -> Iterator[Episodes]:
        """All the replays, in order."""
        problem = self.problem
        replays = np.arange(len(self.history) * self.draws)
        steps = problem.horizon or problem.time_limit or int(self.history.lengths.max())
        size = max(_BATCH_NUMBERS // replayed_numbers(problem) // steps, min(_BATCH_NUMBERS // steps, 256), 1)
        return (self._play(replays[first : first + size], record) for first in range(0, len(replays), size))

    def _play(self, replays: Array, record: tuple[str, ...] = ()) -> Episodes:
        """Play some replays, which are numbered episode after episode, and within each by draw."""
        places, runs = np.divmod(replays, self.draws)
        episode = self.numbers[places]
        is_whole_log = self.draws == 1 and len(replays) == len(self.history)
        history = self.history if is_whole_log else self.history.take(places)
        scenario = Scenario()
        if self.observations != 0:
            evidence = history if self.observations is None else history.head(self.observations - 1)
            scenario = abduct(self.problem, evidence, runs, self.seed, episode)
        policy = self.policy or AsLogged(history)
        if isinstance(policy, Regime):  # A continuous rule has no probabilities to override.
            names = list(policy.rules)
            policy = Regime({**policy.rules, **{names[t]: Lookup(own.reshape(())) for t, own in self.at.items()}})
        elif self.at:
            policy = _Overridden(policy, self.at)
        cut_at = None
        if self.policy is None and (history.ending == CUT_OFF).any():  # Such an episode is compared over its own steps.
            cut_at = np.where(history.ending == CUT_OFF, history.lengths, np.iinfo(np.int64).max)
        options = Options(episode=episode, feedback=False, record=record)
        return again(self.problem, scenario, policy, runs, self.seed, options, cut_at)


class _Overridden(NumberedPolicy):
    """A policy with other actions `at` some steps."""

    reads_t = True

    def __init__(self, policy: Policy, at: Mapping[int, Array]) -> None:
        self._policy = policy
        self._at = at
        self.reads_intent = policy.reads_intent

    def answer(self, seen: Seen) -> Array:
        policy = self._policy
        given = policy.answer(seen) if isinstance(policy, NumberedPolicy) else policy.probabilities(seen)
        has_probabilities = given.shape == seen.shape
        answer = given.copy() if has_probabilities else seen.arms.check(given, len(seen.t))
        for step, own in self._at.items():
            action = joint_actions(seen.arms, step, own) if seen.arms.stages else own
            answer[seen.t == step] = np.arange(len(seen.arms)) == action if has_probabilities else action[0]
        return answer

    def for_rows(self, rows: Array) -> Policy:
        return _Overridden(self._policy.for_rows(rows), self._at)


def _both(logged: Array, replayed: Array) -> Array:
    return np.concatenate([logged if logged.dtype.kind == "U" else logged.astype(replayed.dtype), replayed])


def _side_by_side(problem: Problem, fact: History, found: Episodes) -> pl.DataFrame:
    """`Replay.steps` for several decisions."""
    seen = {name: _both(fact.seen[name], values[found.ends]) for name, values in found.recorded.items()}
    cells: dict[str, Array | pl.Series] = {spare_name(problem, "draw"): pl.Series([None, *range(found.count)])}
    for number, (stage, turn) in enumerate(zip(problem.intervened.stages, fact.choices, strict=True)):
        cells |= {name: seen[name] for name in turn.sees if name not in cells}
        replayed = own_actions(problem.arms, number, found.steps.action[found.starts + number])
        cells[stage.arms.targets[0]] = written(stage.arms, _both(turn.action, replayed))
    reward = _both(fact.seen[problem.reward], found.steps.reward[found.ends])
    return pl.DataFrame(cells | seen | {problem.reward: reward})


def _overrides(problem: Problem, at: Mapping[Any, object]) -> dict[int, Array]:
    """The actions by their steps, each as its own decision numbers it."""
    limit = problem.horizon or problem.time_limit or 2**31
    decisions = list(problem.roles.decisions)
    if decisions and isinstance(at, Mapping):
        named, at = at, {_step_of(problem, key): action for key, action in at.items()}
        if len(at) < len(named):
            raise WouldaError(f"{named!r:.60} gives one decision two actions. Keep one.")
    if not isinstance(at, Mapping) or any(not isinstance(t, int | np.integer) or not 0 <= t < limit for t in at):
        raise WouldaError(
            f"Give the actions to change by their steps, which run from 0 to {limit - 1}, not {at!r:.60}."
        )
    actions = {}
    for t, action in at.items():
        arms = problem.intervened.stages[t if decisions else 0].arms
        try:
            actions[t] = arms.check(numbered(arms, pl.Series([action])), 1)
        except (WouldaError, ValueError, TypeError):
            known = suggest(action, arm_values(arms)) if len(arms) else "Keep within its bounds."
            place = f"for {decisions[t]}" if decisions else f"at step {t}"
            raise WouldaError(f"{action!r:.60}, {place}, is not an action of {problem.name!r}. {known}") from None
    return actions


def _step_of(problem: Problem, key: object) -> object:
    """The step of the decision that a key of `at` names. A number is a step already."""
    decisions = list(problem.roles.decisions)
    if not isinstance(key, str):
        return key
    name = columns.find(decisions, key)
    if name is None:
        raise WouldaError(f"{key!r:.60} is no decision of {problem.name!r}. {suggest(key, decisions)}")
    return decisions.index(name)


def _place(history: History, episode: object) -> int:
    found = np.flatnonzero(history.names.astype(str) == str(episode))
    if not len(found):
        raise WouldaError(f"The log has no episode {episode!r}. {suggest(episode, history.names[:1000].tolist())}")
    return int(found[0])
