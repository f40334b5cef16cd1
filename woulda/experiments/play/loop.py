"""Playing runs, and judging what the agent has learned from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from woulda.arrays import Array
from woulda.envs.granted_logs import logged_rows
from woulda.envs.simulator import simulate
from woulda.errors import WouldaError
from woulda.experiments.play import tally
from woulda.experiments.play.match import Match, checkpoints
from woulda.experiments.play.setting import Player, Setting

if TYPE_CHECKING:
    import polars as pl

MAX_STEPS = 2**31 - 1
TEST_EPISODES = 100
_MAX_TEST_STEPS = 1000  # of an episode that has no limit
_BATCH_NUMBERS = 10_000_000  # in the tables and logs of one batch
_BATCH_LANES = 2048  # runs times arms, so that a step's scratch space stays in the processor's cache


@dataclass(frozen=True)
class Scores:
    """Each metric at the end of each run (`finals`), and for some also at each of the `checkpoints` (`curves`)."""

    checkpoints: Array
    finals: dict[str, Array]
    curves: dict[str, Array]


def check(setting: Setting) -> None:
    """Raise a `WouldaError` if the agent does not suit the problem."""
    if not 0 < setting.steps <= MAX_STEPS:
        raise WouldaError(f"steps must be from 1 to {MAX_STEPS:,}, not {setting.steps}.")
    Player.of(setting, range(1))


def play(setting: Setting, runs: range, progress: Callable[[int], None] | None = None) -> Scores:
    """Play these runs. Run k comes out the same in any batch. `progress(n)` hears of each n further steps."""
    size = _batch_size(setting)
    finals, curves = [], []
    for first in range(0, len(runs), size):
        match = Match(setting, runs[first : first + size], progress)
        match.finish()
        curves.append(match.curves())
        finals.append(
            {name: curve[:, -1] for name, curve in curves[-1].items()} | _judge(match, runs[first : first + size])
        )
    joined = ({name: np.concatenate([part[name] for part in parts]) for name in parts[0]} for parts in (finals, curves))
    return Scores(checkpoints(setting.steps), *joined)


def trace(setting: Setting, run: int) -> "pl.DataFrame":
    """One run again, with a row for each step: every variable, hidden ones included, and the action's regret."""
    import polars as pl

    from woulda.scm_core.sampling import column

    problem, played = setting.problem, setting.problem.played
    names = {name: name for name in (*problem.scm.system.inputs, *problem.scm.noise, *problem.scm.equations)}
    names |= {played.intent: "natural_action"} if played.intent else {}
    match = Match(setting, range(run, run + 1), record=tuple(names))
    agent, totals, episode = match.player.agent, match.tally.totals, 0
    rows: list[dict[str, Array]] = []
    for clock in range(setting.steps):
        regret = totals[tally.REGRET].copy()
        actions = agent.act(*match.seen())
        step = match.step(actions)
        rows.append(
            {"step": np.array([clock]), **({"episode": np.array([episode]), "t": step.t} if problem.sequential else {})}
        )
        rows[-1] |= {"action": match.player.arms(actions), "reward": step.reward.copy()}
        if len(match.tally.edge) or match.truth.regret:
            rows[-1]["regret"] = totals[tally.REGRET] - regret
        rows[-1] |= {shown: match.simulator.recorded[name] for name, shown in names.items()}
        episode += int(step.terminated[0] | step.truncated[0])
        agent.update(step)
    values = {shown: played.network.values.get(name) for name, shown in names.items()}
    return pl.DataFrame(
        [column(name, np.concatenate([row[name] for row in rows]), values.get(name)) for name in rows[0]]
    )


def _batch_size(setting: Setting) -> int:
    problem = setting.problem
    arms = max(len(problem.arms), 1)
    numbers = max(problem.observations.count, 1) * arms ** (1 + setting.intent) * 3
    numbers += logged_rows(problem, setting.logs) if setting.has_logs else 0
    in_cache = (
        max(64, _BATCH_LANES // arms) if problem.played.network.covers([problem.roles.reward]) else setting.agent.batch
    )
    return max(1, min(setting.agent.batch, in_cache, _BATCH_NUMBERS // numbers))


def _judge(match: Match, runs: range) -> dict[str, Array]:
    """The metrics of the agent's recommendations: from the model where it gives them, and else from fresh episodes."""
    setting, player = match.setting, match.player
    if not hasattr(player.agent, "recommend"):
        return {}
    exact = match.truth.judge(player.recommend, len(runs), setting.steps) if match.truth.judge else {}
    wanted = {"final_return", *["success_rate"] * bool(setting.problem.roles.success)}
    if not setting.problem.sequential or wanted <= set(exact):
        return exact
    return _test(setting, player, runs) | exact


def _test(setting: Setting, player: Player, runs: range) -> dict[str, Array]:
    problem, success = setting.problem, setting.problem.roles.success
    limit = None if problem.horizon or problem.time_limit else _MAX_TEST_STEPS
    options = {
        "intent": setting.intent,
        "feedback": False,
        "record": (success,) if success else (),
        "time_limit": limit,
    }
    simulator = simulate(problem, runs, setting.seed, stream="test", **options)
    returns, successes, episodes = np.zeros((3, len(runs)))
    while (counting := episodes < TEST_EPISODES).any():
        step = simulator.step_checked(player.recommend(simulator.obs, simulator.intent, simulator.t))
        ended = counting & (step.terminated | step.truncated)
        returns += counting * step.reward * problem.discount**step.t
        successes += ended & (simulator.recorded[success] != 0 if success else False)
        episodes += ended
    return {"final_return": returns / TEST_EPISODES} | ({"success_rate": successes / TEST_EPISODES} if success else {})
