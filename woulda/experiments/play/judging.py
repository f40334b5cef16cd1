"""Judging what an agent recommends at the end of its runs."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.kernel_agent import KernelAgent
from woulda.agents.single_run import OnePerRun, takes_t
from woulda.agents.yardsticks import Rule
from woulda.envs.simulator import Options
from woulda.envs.task import episode_limit, scored_steps
from woulda.experiments.play.match import Match
from woulda.experiments.play.memory import snapshots

TEST_EPISODES = 100  # in each run, if there is time
_EPISODES_OF_A_COPY = 16
_LEAST_STEPS_IN_TURN = 2000  # that a run's test may take, however short the run was
_LEAST_STEPS_ABREAST = 50_000


class Verdict(NamedTuple):
    """Each metric's value in each run, and why the others are `absent`."""

    scores: dict[str, Array]
    absent: dict[str, str]


def judge(match: Match) -> Verdict:
    """The metrics of the agent's recommendations: from the model where it gives them, and else from fresh episodes."""
    problem, player = match.setting.problem, match.player
    wanted = ["final_return" if problem.sequential else "simple_regret"]
    if problem.sequential and problem.success:
        wanted.append("success_rate")
    if reason := _why_not(match):
        return Verdict({}, dict.fromkeys(wanted, reason))
    if problem.sequential:
        scores = _returns(match)
    else:
        assert match.truth.judge is not None
        scores = match.truth.judge(player.recommend, match.simulator.size, match.setting.steps)
    return Verdict({name: values.reshape(-1, player.copies).mean(axis=1) for name, values in scores.items()}, {})


def _why_not(match: Match) -> str:
    agent, problem = match.player.agent, match.setting.problem
    if not hasattr(agent, "recommend"):
        return "The agent has no method recommend."
    if not problem.sequential:
        return "" if match.truth.judge else match.truth.optimum.note
    if kept := match.kept_by_update:
        return (
            f"Its recommend reads self.{kept}, in which update seems to keep a memory of the episode, but test "
            "episodes never call update. Give recommend a parameter t, and keep that memory in recommend itself. If "
            "it is something learned, set remembers = False."
        )
    return ""


def _returns(match: Match) -> dict[str, Array]:
    """The exact return of each run whose recommendations are a fixed table, and test episodes for all else."""
    exact, is_table = _of_table(match)
    if is_table.all() and not match.setting.problem.success:
        return {"final_return": exact}
    scores = _test(match)
    return scores | {"final_return": np.where(is_table, exact, scores["final_return"])}


def _of_table(match: Match) -> tuple[Array, Array]:
    """The return of each run's answers to every question, and whether those answers are its policy.

    A user's agent may remember or draw at random without saying so. It then answers otherwise, or is left in another
    state, when the questions come in the opposite order.
    """
    player, size = match.player, match.simulator.size
    judge = match.truth.judge_by_step if _may_read_t(match) else match.truth.judge
    if judge is None or getattr(player.agent, "remembers", False):
        return np.zeros(size), np.zeros(size, bool)
    is_table = np.ones(size, bool)

    def recommend(obs: Array, intent: Array, t: Array) -> Array:
        answers = player.recommend(obs, intent, t)
        if not match.setting.agent.is_built_in and not hasattr(player.agent, "remembers"):
            before = snapshots(player.agent)
            again = player.recommend(obs[::-1], intent[::-1], t[::-1])[::-1]
            steady = [old is not None and old == new for old, new in zip(before, snapshots(player.agent), strict=True)]
            is_table[:] = (again == answers).all(axis=0) & steady
        return answers

    exact = judge(recommend, size, match.setting.steps)["final_return"]
    if isinstance(player.agent, Rule):
        is_table[:] = not player.agent.has_drawn
    return exact, is_table


def _may_read_t(match: Match) -> bool:
    agent = match.player.agent
    if isinstance(agent, OnePerRun):
        return takes_t(agent.agents[0].recommend)
    if isinstance(agent, Rule):
        return agent.policy.reads_t
    return not match.setting.agent.is_built_in or "t" in match.player.briefing.state


def _test(match: Match) -> dict[str, Array]:
    """Fresh episodes: side by side for an agent that answers many questions at once, and else in turn.

    They get about as many steps as the run had. Those that end in time count, whose mean is unbiased since the first
    always does.
    """
    setting, player = match.setting, match.player
    problem, success = setting.problem, setting.problem.success
    lanes, first_episodes = player.lanes(match.runs)
    limit = episode_limit(problem) if success else scored_steps(problem)
    wanted = max(math.ceil(TEST_EPISODES / player.copies), _EPISODES_OF_A_COPY)
    abreast, in_turn = 1, wanted
    if isinstance(player.agent, KernelAgent | Rule) and problem.largest_batch is None:
        abreast, in_turn = int(np.clip(max(setting.steps, _LEAST_STEPS_ABREAST) // limit, 1, wanted)), 1
    options = Options(
        episode=(np.arange(abreast)[:, None] + first_episodes).ravel(),
        stream="test",
        intent=setting.intent,
        feedback=False,
        record=(success,) if success else (),
        time_limit=None if limit in (problem.horizon, problem.time_limit) else limit,
    )
    simulator = problem.simulate(np.tile(lanes, abreast), setting.seed, options)

    def recommend(obs: Array, intent: Array | None, t: Array) -> Array:
        if abreast == 1:
            return player.recommend(obs, intent, t, simulator.mask)
        seen = obs, 0 * t if intent is None else intent, t
        answers = player.recommend(*(each.reshape(abreast, -1, *each.shape[1:]) for each in seen))
        return answers.reshape(-1, *answers.shape[2:])

    running, returns, successes, episodes = np.zeros((4, simulator.size))
    for _ in range(max(limit, setting.steps // player.copies, _LEAST_STEPS_IN_TURN)):
        step = simulator.step_checked(recommend(simulator.obs, simulator.intent, simulator.t))
        running += step.reward * problem.discount**step.t
        ended = step.terminated | step.truncated
        if ended.any():
            counted = ended & (episodes < in_turn)
            returns += counted * running
            successes += counted & (simulator.recorded[success] != 0 if success else False)
            episodes += counted
            running[ended] = 0
            if (episodes == in_turn).all():
                break
    totals = {"final_return": returns, "success_rate": successes} if success else {"final_return": returns}
    return {
        name: (total / episodes).reshape(abreast, -1).cumsum(axis=0)[-1] / abreast for name, total in totals.items()
    }
