"""Judging what an agent recommends at the end of its runs."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.base import FirstEpisodes, interact
from woulda.envs.interface import BaseProblem
from woulda.envs.policies import Policy
from woulda.envs.problem import Problem
from woulda.envs.situations import Situations
from woulda.envs.task import TEST_EPISODE_STEPS, episode_limit, scored_steps
from woulda.experiments.play.setting import Player, Setting

TEST_EPISODES = 100  # in each run, if there is time
_TEST_ROUNDS = 1000  # likewise, of a bandit
_EPISODES_OF_A_COPY = 16
_LEAST_STEPS_IN_TURN = 2000  # that a run's test may take, however short the run was
_LEAST_STEPS_ABREAST = 50_000
_CUT = "cut off"  # among the scores: the share of test episodes that were, for want of a limit


class Verdict(NamedTuple):
    """Each metric's value in each run, why the others are `absent`, and in how many runs each of the `notes` holds.

    `errors` has the standard error of any that is estimated.
    """

    scores: dict[str, Array]
    absent: dict[str, str]
    notes: Mapping[str, int] = MappingProxyType({})
    errors: Mapping[str, Array] = MappingProxyType({})


def judge(setting: Setting, player: Player, runs: range) -> Verdict:
    """The metrics of the agent's recommendations: from the model where it gives them, and else from fresh episodes."""
    verdict = _judge(setting, player, runs, by_return=setting.problem.sequential or not setting.steps)
    if not setting.with_return:
        return verdict
    also = _judge(setting, player, runs, by_return=True)
    return Verdict(verdict.scores | also.scores, verdict.absent | also.absent, also.notes, verdict.errors)


def _judge(setting: Setting, player: Player, runs: range, by_return: bool) -> Verdict:
    problem = setting.problem
    wanted = ["final_return" if by_return else "simple_regret"]
    if problem.sequential and problem.success:
        wanted.append("success_rate")
    reason = player.agent.why_not_judged()
    if reason:
        return Verdict({}, dict.fromkeys(wanted, reason))
    if by_return:
        scores = _returns(setting, player, runs)
    elif problem.truth.judge:
        kept = []

        def recommend(obs: Array, intent: Array, t: Array) -> Array:
            answers = player.recommend(obs, intent, t)
            kept.append(_keeps_to_mask(setting, player, obs, intent, answers).all())
            return answers

        scores = problem.truth.judge(recommend, player.rows, setting.steps)
        if not all(kept):
            return Verdict({}, dict.fromkeys(wanted, "It recommends an action that is ruled out. Keep to the mask."))
    else:
        return Verdict({}, dict.fromkeys(wanted, problem.truth.optimum.note))
    means = {name: values.reshape(len(runs), -1).mean(axis=1) for name, values in scores.items()}
    note = (
        f"final_return leaves out the rest of test episodes that had not ended after {TEST_EPISODE_STEPS:,} steps. "
        f"Give the problem a {problem.limit_key}."
    )
    errors = {name: means.pop(f"{name}_error") for name in wanted if f"{name}_error" in means}
    return Verdict(means, {}, {note: int(np.count_nonzero(means.pop(_CUT, 0)))}, errors)


def _keeps_to_mask(setting: Setting, player: Player, obs: Array, intent: Array | None, answers: Array) -> Array:
    """Whether each answer is allowed, or the question is one that cannot come up, since its intent is not."""
    mask = player.mask(obs, answers.ndim) if setting.problem.masked else None
    if mask is None:
        return np.ones(answers.shape[:2], bool)
    kept = np.take_along_axis(mask, answers[..., None], axis=-1)[..., 0]
    if setting.intent and intent is not None:
        kept |= ~np.take_along_axis(mask, intent[..., None], axis=-1)[..., 0]
    return kept


def _returns(setting: Setting, player: Player, runs: range) -> dict[str, Array]:
    """The exact return of each run whose recommendations are a fixed table, and test episodes for all else."""
    exact, is_table = _exact_returns(setting, player)
    if is_table.all() and not setting.problem.success:
        return {"final_return": exact}
    scores = _test(setting, player, runs)
    return scores | {"final_return": np.where(is_table, exact, scores["final_return"])}


def _exact_returns(setting: Setting, player: Player) -> tuple[Array, Array]:
    """The return of each row's answers to every question, and whether those answers are its policy.

    If one is ruled out, only test episodes can show whether the policy ever gets there.
    """
    problem = setting.problem
    is_table = np.ones(player.rows, bool)
    if (sampled := _sampling_returns(problem, player)) is not None:
        return sampled, is_table
    truth = problem.truth
    if problem.sequential:
        evaluate = truth.judge_by_step if player.agent.reads_t else truth.judge
    else:
        evaluate = truth.judge if truth.table is not None and truth.optimum.kind == "exact" else None
    if evaluate is None or player.agent.remembers:
        return np.zeros(player.rows), ~is_table

    def recommend(obs: Array, intent: Array, t: Array) -> Array:
        answers, is_fixed = player.tabulate(obs, intent, t)
        is_table[:] &= is_fixed & _keeps_to_mask(setting, player, obs, intent, answers).all(axis=0)
        return answers

    scores = evaluate(recommend, player.rows, setting.steps)
    if problem.sequential:
        return scores["final_return"], is_table
    return truth.optimum.counterfactual - scores["simple_regret"], is_table


class _Sampled(Policy):
    """One row of `BaseAgent.policy_tables`."""

    reads_obs = True

    def __init__(self, table: Array) -> None:
        self._table = table
        self.reads_t = len(table) > 1

    def probabilities(self, situations: Situations) -> Array:
        return situations.by_number(lambda seen: self._table[np.minimum(seen.t, len(self._table) - 1), seen.obs])


def _sampling_returns(problem: BaseProblem, player: Player) -> Array | None:
    """The exact return of each row, where the agent shows the probabilities that it draws from."""
    if not (isinstance(problem, Problem) and problem.horizon and player.observes) or problem.drift_cycle:
        return None
    tables = player.agent.policy_tables()
    if tables is None:
        return None
    from woulda.envs.truth import decisions, sequential
    from woulda.envs.truth.tables import NoTablesError

    value = decisions.value if problem.roles.decisions else sequential.value
    try:
        return np.array([value(problem.intervened, _Sampled(table)) for table in tables])
    except NoTablesError:
        return None


def _test(setting: Setting, player: Player, runs: range) -> dict[str, Array]:
    """Fresh episodes: side by side for an agent that answers many questions at once, and else in turn.

    They get about as many steps as the run had. Those that end in time count, whose mean is unbiased since the first
    always does.
    """
    problem = setting.problem
    copies = player.agent.copies
    limit = episode_limit(problem) if problem.success else scored_steps(problem)
    wanted = max(math.ceil((TEST_EPISODES if problem.sequential else _TEST_ROUNDS) / copies), _EPISODES_OF_A_COPY)
    if player.agent.answers_at_once and problem.largest_batch is None:
        abreast = int(np.clip(max(setting.steps, _LEAST_STEPS_ABREAST) // limit, 1, wanted))
        in_turn = 1
    else:
        abreast = 1
        in_turn = wanted
    lanes, first_episodes = player.lanes(runs)
    options = setting.shown._replace(
        episode=(np.arange(abreast)[:, None] + first_episodes).ravel(),
        stream="test",
        feedback=False,
        record=(problem.success,) if problem.success else (),
        time_limit=None if limit in (problem.horizon, problem.time_limit) else limit,
    )
    simulator = problem.simulate(np.tile(lanes, abreast), setting.seed, options)
    test = FirstEpisodes(simulator, in_turn, max(limit, setting.steps // copies, _LEAST_STEPS_IN_TURN), problem.success)

    def as_questions(rows: Array) -> Array:
        return rows.reshape(abreast, player.rows, *rows.shape[1:])

    def recommend(obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        intended, allowed = (None if each is None else as_questions(each) for each in (intent, mask))
        answers = player.recommend(as_questions(obs), intended, as_questions(t), allowed)
        return answers.reshape(len(t), *answers.shape[2:])

    def mean(totals: Array) -> Array:
        """A running sum rounds alike in any batch."""
        return np.asarray(as_questions(totals / test.completed).cumsum(axis=0)[-1] / abreast)

    interact(test, recommend)
    scores = {"final_return": mean(test.returns)}
    if problem.success:
        scores["success_rate"] = mean(test.successes)
    if problem.can_end and options.time_limit == TEST_EPISODE_STEPS:
        scores[_CUT] = mean(test.cut)
    return scores
