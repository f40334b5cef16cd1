"""Playing runs a batch at a time, or one of them again with a row for each step."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.offline_data import logged_numbers
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.metric_names import lacking_in_some
from woulda.experiments.play.judging import judge
from woulda.experiments.play.match import Match
from woulda.experiments.play.metrics import REGRET
from woulda.experiments.play.resuming import Checkpointing, Keeper
from woulda.experiments.play.setting import Player, Setting

if TYPE_CHECKING:
    import polars as pl

_CLOCK_RANGE = 2**31 - 1  # steps, which 32 bits count
_BATCH_NUMBERS = 10_000_000  # in the tables and logs of one batch
_CACHED_LANES = 2048  # runs times arms, so that a step's scratch space stays in the processor's cache
_BATCH_LANES = 2**18  # where that would leave under 64 runs
_CACHED_NUMBERS = 2**19  # in the tables of a batch, unless that leaves under 32 runs


@dataclass(frozen=True)
class Scores:
    """Each metric at the end of each run (`finals`), and for some also at each of the `checkpoints` (`curves`).

    Where a metric rests on estimated means, `errors` holds the standard error that they leave in it, as
    `[run, checkpoint]`. `absent` says why a metric that such a problem could have is missing. `concluded` counts
    the runs in which the agent came to each conclusion. Where there are episodes, `by_episode` has curves whose
    checkpoints count those.
    """

    checkpoints: Array
    finals: dict[str, Array]
    curves: dict[str, Array]
    errors: dict[str, Array]
    absent: dict[str, str]
    concluded: Counter[str] = field(default_factory=Counter)
    by_episode: "Scores | None" = None


def check(setting: Setting) -> None:
    """Raise a `WouldaError` if the agent does not suit the problem."""
    if not 0 <= setting.steps <= _CLOCK_RANGE:
        raise WouldaError(f"steps must be from 0 to {_CLOCK_RANGE:,}, not {setting.steps}.")
    if setting.source_steps + setting.steps > _CLOCK_RANGE:
        raise WouldaError(f"A run and its curriculum have at most {_CLOCK_RANGE:,} steps together. Shorten them.")
    if not setting.steps and setting.problem.drift_cycle:
        raise WouldaError(f"{setting.problem.name!r} drifts, so no one policy suits it. Give it steps, or no drift.")
    with setting.seeded(range(1)):
        Player.of(setting, range(1))


def play(
    setting: Setting,
    runs: range,
    progress: Callable[[int], None] | None = None,
    checkpointing: Checkpointing | None = None,
) -> Scores:
    """Play these runs. Run k comes out the same in any batch. `progress(n)` hears of each n further steps."""
    began = time.monotonic()

    def keeper(batch: range) -> Keeper | None:
        return Keeper(checkpointing, batch, began) if checkpointing else None

    if setting.instances:
        return _joined([_play_instance(setting, run, progress, keeper(range(run, run + 1))) for run in runs])
    return _joined([_play_batch(setting, batch, progress, keeper(batch)) for batch in _batches(setting, runs)])


def _joined(batches: list[Scores]) -> Scores:
    """The runs of all, without the metrics that some lack."""
    if len(batches) == 1:
        return batches[0]
    absent = lacking_in_some([batch.finals for batch in batches])
    absent |= {name: reason for batch in batches for name, reason in batch.absent.items()}

    def joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: np.concatenate([part[name].T for part in parts], axis=-1).T for name in names}

    by_episode = [batch.by_episode for batch in batches if batch.by_episode]
    return Scores(
        checkpoints=batches[0].checkpoints,
        finals=joined([batch.finals for batch in batches]),
        curves=joined([batch.curves for batch in batches]),
        errors=joined([batch.errors for batch in batches]),
        absent=absent,
        concluded=sum((batch.concluded for batch in batches), Counter()),
        by_episode=_joined(by_episode) if len(by_episode) == len(batches) else None,
    )


def _play_instance(setting: Setting, run: int, progress: Callable[[int], None] | None, keeper: Keeper | None) -> Scores:
    """The errors of instances' estimated optima are independent, so the spread of the runs has them already."""
    own = setting.of_run(run)
    try:
        return replace(_play_batch(own, range(run, run + 1), progress, keeper), errors={})
    except WouldaError as error:
        raise WouldaError(f"On the instance of run {run}: {error}") from error


def _play_batch(setting: Setting, runs: range, progress: Callable[[int], None] | None, keeper: Keeper | None) -> Scores:
    def finished(match: Match) -> Scores:
        match.keeper = keeper
        with closing(match.monitor):
            match.finish()
            return _scores(match)

    if keeper and keeper.has_checkpoint:
        with setting.seeded(runs):
            if resumed := keeper.resume(lambda: Match(setting, runs, progress)):
                return finished(resumed)
    with setting.seeded(runs):
        return finished(Match(setting, runs, progress)) if setting.steps else _judge_unplayed(setting, runs, progress)


def _scores(match: Match) -> Scores:
    """Those of a match that is over."""
    runs = match.runs
    checkpoints = match.scorer.running.checkpoints
    curves = match.curves()
    judged, absent, notes, judged_errors = judge(match.setting, match.player, runs)
    monitored, own_finals = match.monitor.finish(judged)
    finals = {name: curve[:, -1].copy() for name, curve in curves.items()} | judged | own_finals
    if "episode_return" in finals and np.isnan(finals["episode_return"]).any():
        absent["episode_return"] = "Some runs finished no episode. Give them more steps."
    for name, values in own_finals.items():
        if np.isnan(values).any():
            absent[name] = "In some runs it has no value, or one that is not finite."
    if match.truth.no_regret:
        regrets = ["counterfactual_regret", "interventional_regret"]
        if match.player.briefing.can_end:
            regrets.append("episode_regret")
        absent |= dict.fromkeys(regrets, match.truth.no_regret)
    errors = match.scorer.errors()
    errors |= {name: error[:, None].repeat(len(checkpoints), axis=1) for name, error in judged_errors.items()}
    model_steps = match.player.agent.model_steps
    if model_steps is not None:
        finals["model_steps"] = np.zeros(len(runs)) + model_steps

    def measured(metrics: dict[str, Array]) -> dict[str, Array]:
        return {name: values for name, values in metrics.items() if name not in absent}

    episodes, by_episode = match.scorer.curves_by_episode()
    return Scores(
        checkpoints=checkpoints,
        finals=measured(finals),
        curves=measured(curves | monitored),
        errors=errors,
        absent=absent,
        concluded=_concluded(match.player, notes),
        by_episode=Scores(episodes, {}, measured(by_episode), {}, {}) if len(episodes) else None,
    )


def _judge_unplayed(setting: Setting, runs: range, progress: Callable[[int], None] | None) -> Scores:
    """With no steps there are no curves, and all that counts is what the agent recommends."""
    if setting.curriculum:
        match = Match(setting, runs)
        match.finish()
        player = match.player
    else:
        player = Player.of(setting, runs)
    judged, absent, notes, _ = judge(setting, player, runs)
    if "final_return" in absent:
        raise WouldaError(f"With steps = 0, only its recommendations are scored. {absent['final_return']}")
    if _is_untrained(setting, player):
        remedy = "It does not read the logs: give it steps, or logs = true if it can learn from them."
        remedy = remedy if setting.logs.granted() else "Give it steps, logs or a curriculum."
        notes = {**notes, f"It was scored untrained. {remedy}": len(runs)}
    if progress:
        progress(len(runs))
    return Scores(np.zeros(1, np.int64), judged, {}, {}, {}, _concluded(player, notes))


def _is_untrained(setting: Setting, player: Player) -> bool:
    """Whether a learner with no steps has had nothing else to learn from, and was not loaded from a file."""
    agent = setting.agent
    has_model = player.briefing.model is not None and not agent.is_built_in
    return agent.entry.improves and not (
        setting.has_logs or setting.curriculum or has_model or agent.options.get("load")
    )


def _concluded(player: Player, notes: Mapping[str, int]) -> Counter[str]:
    return Counter(notes) + Counter({sentence: int(holds.sum()) for sentence, holds in player.agent.findings().items()})


def _batches(setting: Setting, runs: range) -> list[range]:
    size = _batch_size(setting)
    return [runs[first : first + size] for first in range(0, len(runs), size)]


def _batch_size(setting: Setting) -> int:
    if setting.agent.loads_alone:
        return 1
    problem = setting.problem
    arms = max(len(problem.arms), 1)
    stages = problem.horizon or (problem.time_limit if "t" in problem.state else None) or 1
    if len(problem.decisions) > 1:  # Their observations tell the steps apart already.
        stages = 1
    contexts = max(problem.observations.count, 1) * (arms if setting.intent else 1)
    tables = 3 * stages * contexts * arms if setting.agent.entry.tabular else 1
    logs = logged_numbers(problem, setting.logs) if setting.has_logs else 0
    limits = [setting.agent.batch, _BATCH_NUMBERS // (tables + logs + setting.kept_numbers), _BATCH_LANES // arms]
    if setting.agent.entry.tabular and not problem.sequential and not problem.observations.count:
        regressions = 12 * arms * problem.observations.width**2  # They take the place of tables.
        limits.append(max(32, _BATCH_NUMBERS // (regressions + 1)))
    played = [problem, *(task.problem for task in setting.curriculum)]
    limits += [each.largest_batch for each in played if each.largest_batch]
    if not problem.calls_python:  # A call to Python is best shared widely.
        limits += [max(64, _CACHED_LANES // arms), max(32, _CACHED_NUMBERS // tables)]
    return max(1, min(limits))


class _TracedMatch(Match):
    """A match that keeps a row for every step of one `run`. `names` maps the model's variables to their columns."""

    def __init__(self, setting: Setting, batch: range, run: int, names: Mapping[str, str]) -> None:
        super().__init__(setting, batch, record=tuple(names))
        self.names = names
        self.rows = list[dict[str, Array]]()
        self._episode = np.arange(self.player.agent.copies)
        self._lanes = self._episode + batch.index(run) * self.player.agent.copies

    def step(self, actions: object) -> Step:
        own = self._lanes
        regret = self.scorer.running.totals[REGRET]
        regret_before = regret[own]
        row = {"step": self.clock + np.arange(len(own))}
        step = super().step(actions)
        self.scorer.flush()
        if self.setting.problem.sequential:
            row |= {"episode": self._episode, "t": step.t[own]}
            self._episode = self._episode + len(own) * (step.terminated | step.truncated)[own]
        row |= {"action": self.player.arms(actions)[own], "reward": step.reward[own]}
        if not self.truth.no_regret:
            row["regret"] = regret[own] - regret_before
        self.rows.append(row | {shown: self.simulator.recorded[name][own] for name, shown in self.names.items()})
        return step


def trace(setting: Setting, run: int, among: range | None = None) -> "pl.DataFrame":
    """A row for each step of one run: every variable, hidden ones included, and the regret of the action.

    Where rounding may depend on the batch, the run is played in the one that `play` gives it `among` these runs.
    """
    import polars as pl

    from woulda.scm_core.sampling import column

    has_instances = setting.instances is not None
    setting = replace(setting.of_run(run), board=None, evaluate_every=None)
    names = setting.problem.traced
    batch = range(run, run + 1)
    if among and setting.agent.may_round_by_batch and not has_instances:
        batch = next(each for each in _batches(setting, among) if run in each)
    with setting.seeded(batch):
        match = _TracedMatch(setting, batch, run, names)
        match.drive()
    values = {shown: setting.problem.finite_values.get(name) for name, shown in names.items()}
    columns = (
        column(name, np.concatenate([row[name] for row in match.rows]), values.get(name)) for name in match.rows[0]
    )
    return pl.DataFrame(list(columns)).head(setting.steps)
