"""The test of a log that does not say whether its actions were natural or imposed.

It is a likelihood ratio of the two readings, in two parts: what followed the actions, and the actions themselves. An
imposed reading knows no policy, so it takes each action to be as likely as it is frequent. Of several decisions, it
is tried for all together, and for each alone.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.intervened import PHASE, IntervenedModel
from woulda.envs.replay import finite, weighted
from woulda.envs.replay.evidence import Links, LogProbabilities
from woulda.envs.replay.history import History, ImpossibleError
from woulda.errors import WouldaError, listing
from woulda.scm_core.finite.elimination import TooWideError
from woulda.scm_core.language.expression import previous
from woulda.scm_core.walks import reach

_DECISIVE = math.log(1e6)  # Under a right model, natural actions reach this log ratio once in a million logs.
_STEP_CLIP = 3.0  # of the log ratio of one step, so that a few odd rows decide nothing
# What a wrong model may lose at no risk, as a share of how far apart the readings are in each step. That is as much
# as a probability of 0.5 in the place of 0.55, or of 0.66.
_OUTCOME_SLACK = 0.05
_ACTION_SLACK = 0.16
_FINITE_STEPS = 100_000  # that are tested at first, by tables
_WEIGHTED_STEPS = 5000  # or by particles
_WEIGHTED_LENGTH = 200  # of those, from one episode
_MORE_STEPS = (1, 4, 16, 64)  # times as many, while the test is open
_REMEDY = 'Say how its actions were chosen: pass kind="imposed" or kind="natural" (--kind on the command line).'


class _Gains(NamedTuple):
    """The log of how much likelier some steps are as imposed than as natural, and how much of each part is excused.

    If the log is `whole`, it has no more steps.
    """

    outcomes: float = 0
    actions: float = 0
    outcome_slack: float = 0
    action_slack: float = 0
    whole: bool = True


def require_natural(
    model: IntervenedModel, history: History, decisions: Sequence[int], reads_intent: bool, by_particles: bool
) -> None:
    """Refuse actions that the model fits far better as imposed, unless the replay would be the same either way.

    It may differ if the action has a hidden cause in common with anything else, or if the policy `reads_intent`. Where
    tables do not cover the model, the test needs to work `by_particles`. `decisions` numbers those in question.
    """
    if not history.natural.any() or len(history.t) * 2 * _STEP_CLIP < _DECISIVE:
        return
    for tested in dict.fromkeys([tuple(decisions), *((number,) for number in decisions)]):
        confounded = any(_is_confounded(model, history, str(model.stages[number].intent)) for number in tested)
        if confounded or reads_intent:
            _test(model, history, tested, confounded, by_particles)


def _test(
    model: IntervenedModel, history: History, tested: Sequence[int], confounded: bool, by_particles: bool
) -> None:
    they, remedy = "they", _REMEDY
    if model.roles.decisions:
        names = [model.arms.targets[number] for number in tested]
        they = f"those of {listing(names)}"
        remedy += f" If its decisions differ, add a column of true or false for each, such as imposed_{names[0]}."
    for times in _MORE_STEPS:
        gains = _gains(model, history, tested, times, by_particles)
        if gains is None:
            if confounded:
                raise WouldaError(
                    f"The log does not say whether its actions were natural, and that matters here. {remedy}"
                )
            return
        margin = _DECISIVE + gains.outcome_slack
        by_outcomes = gains.outcomes > margin
        # A wrong prior makes natural actions look odd too, but then what followed them speaks for them.
        by_actions = gains.actions > _DECISIVE + gains.action_slack and gains.outcomes > -margin
        if by_outcomes or by_actions:
            odd = "what followed its actions" if by_outcomes else "how often each action was taken"
            raise WouldaError(
                f"The log does not say how its actions were chosen. Judged by {odd}, {model.name!r} fits it far "
                f"better if {they} were imposed, as in a trial, than if they were natural. {remedy}"
            )
        if gains.whole or not confounded or gains.outcomes < gains.outcome_slack - _DECISIVE:
            return


def _is_confounded(model: IntervenedModel, history: History, intent: str) -> bool:
    """Whether anything but the intent reads one of its unseen causes, or one of those lasts from an earlier step."""
    equations = model.system.equations
    given = {*history.seen, *model.roles.targets, "t", PHASE}

    def unseen_parents(name: str) -> list[str]:
        return [parent for parent in equations[name].names if parent not in given] if name in equations else []

    causes = reach([intent], unseen_parents)
    others = (expr for name, expr in equations.items() if name not in causes and expr.op != "guard")  # of a mask
    return not causes <= equations.keys() or any(not causes.isdisjoint(expr.names) for expr in others)


def _gains(
    model: IntervenedModel, history: History, tested: Sequence[int], times: int, by_particles: bool
) -> _Gains | None:
    """The gains of a sample of the log, or None if its probability cannot be worked out."""
    if finite.suits(model, history):
        some = _sample(history, times * _FINITE_STEPS)
        whole = len(some) == len(history)
        with contextlib.suppress(TooWideError):
            while len(some):
                try:
                    gains = _compared(model, some, tested, partial(finite.log_probabilities, model))
                    return gains._replace(whole=whole)
                except ImpossibleError as error:  # It holds a value that the model lacks, whatever its kind.
                    some = some.take(np.flatnonzero(~np.isin(some.names, error.episodes)))
            return _Gains()
    if not by_particles:
        return None
    if history.lengths.max() > _WEIGHTED_LENGTH:
        history = history.head(_WEIGHTED_LENGTH)
    some = _sample(history, times * _WEIGHTED_STEPS)
    gains = _compared(model, some, tested, partial(weighted.log_probabilities, model))
    return gains._replace(whole=len(some) == len(history))


def _sample(history: History, steps: int) -> History:
    """Episodes from all over the log, with about so many steps. A larger sample holds a smaller one."""
    count = min(math.ceil(steps / history.lengths.mean()), len(history))
    return history.take(np.sort(np.random.default_rng(0).permutation(len(history))[:count]))


@np.errstate(invalid="ignore")
def _compared(
    model: IntervenedModel,
    history: History,
    tested: Sequence[int],
    log_probabilities: Callable[[History, Sequence[Callable[[Links], Links]]], list[LogProbabilities]],
) -> _Gains:
    before = {*map(previous, model.scm.carried), "t", PHASE, *(stage.arm for stage in model.stages)}
    aspects = []
    for number, stage in enumerate(model.stages):
        before = {*before, *stage.observations.shapes} - set(model.roles.targets)
        if number in tested:
            aspects += [partial(_only, {*before, str(stage.intent)}), partial(_only, before)]
        before = {*before, str(stage.intent)}
    whole, *parts = log_probabilities(history, aspects)
    (imposed,) = log_probabilities(history.as_imposed(tested), [])
    # An estimate from few particles is left out, unless it would have had enough if the readings agreed.
    counted = np.maximum(whole.share, imposed.share * parts[-2].share) * whole.particles
    natural = np.where(counted >= weighted.MIN_EFFECTIVE, whole.log, np.nan)
    action = np.zeros(len(natural))
    for with_action, without in zip(parts[::2], parts[1::2], strict=True):
        counted = with_action.share * with_action.particles
        action += np.where(counted >= weighted.MIN_EFFECTIVE, with_action.log - without.log, np.nan)
    first = history.starts + 2 * np.arange(len(history))
    places = first[history.episode] + history.t + 1  # of the steps among the links
    actions = np.zeros(len(natural))
    outcomes = imposed.log - (natural - action)
    frequencies = sum(_log_frequencies(model.stages[number].arms, history.choices[number].action) for number in tested)
    actions[places] = frequencies - action[places]
    # Once a reading has failed, nothing more of that episode can be compared.
    failed = np.cumsum(np.append(0, ~np.isfinite(natural + imposed.log)))
    comparable = failed[:-1] == np.repeat(failed[first], history.lengths + 2)
    outcome_gains = np.nan_to_num(outcomes[comparable].clip(-_STEP_CLIP, _STEP_CLIP))
    action_gains = np.nan_to_num(actions[comparable].clip(-_STEP_CLIP, _STEP_CLIP))
    # The log of an estimate is too low by about half its variance, which harms the reading that has more of it.
    noise = np.clip(whole.variance - imposed.variance, 0, 1 / weighted.MIN_EFFECTIVE)
    noise = noise[comparable & ~np.isnan(outcomes)].sum()
    return _Gains(
        outcomes=outcome_gains.sum(),
        actions=action_gains.sum(),
        outcome_slack=_OUTCOME_SLACK * np.abs(outcome_gains).sum() + noise,
        action_slack=_ACTION_SLACK * np.abs(action_gains).sum(),
    )


def _only(names: set[str], links: Links) -> Links:
    return links._replace(known={name: links.known[name] for name in links.known if name in names}, go_on=False)


def _log_frequencies(arms: Arms, actions: Array) -> Array:
    """Each action's log frequency, less what fitting adds. Continuous ones get a normal law."""
    if len(arms):
        return np.asarray(np.log((np.bincount(actions)[actions] - 0.5) / len(actions)))
    spread = max(actions.std(), weighted.WIDTH)
    standard = (actions[:, 0] - actions.mean()) / spread
    return np.asarray(math.log(weighted.WIDTH / spread) - (standard**2 + math.log(math.tau)) / 2)
