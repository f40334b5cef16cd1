"""`woulda.run`, `woulda.load`, and the `Results` that they return.

The runner, polars and matplotlib are each imported by the first call that needs them.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from woulda._base.saving import write_whole
from woulda.errors import WouldaError
from woulda.experiments.results.cell import Cell, why_absent
from woulda.experiments.results.manifest import Notes
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.runner.arguments import (
    AgentsLike,
    ClusterLike,
    CurriculumLike,
    LogsLike,
    MetricsLike,
    ModelLike,
    ProblemsLike,
    ValueLists,
)

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

    from woulda.envs.interface import BaseProblem


def run(
    problem: ProblemsLike,
    agents: AgentsLike,
    runs: int = 100,
    steps: int = 1000,
    seed: int = 0,
    jobs: int | None = 1,
    *,
    logs: LogsLike | None = None,
    model: ModelLike | None = None,
    curriculum: CurriculumLike | None = None,
    delay: int = 0,
    batch: int = 1,
    sweep: ValueLists | None = None,
    tune: ValueLists | None = None,
    metric: str | None = None,
    metrics: MetricsLike | None = None,
    evaluate_every: int | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    replace: bool = False,
    cluster: ClusterLike | None = None,
    progress: bool = True,
) -> Results:
    """Race agents on problems. Run k of every agent meets the same noise, whoever plays it.

    The arguments down to `tensorboard`, but for `jobs`, are the keys of an experiment file (docs/experiments.md).

    Args:
        problem: One problem or a list. Each is a `Problem`, a path, a catalogue name, a Gymnasium id, or a dict of
            `name`, `label` and parameters. A function of a NumPy generator gives each run a fresh instance, as does
            the parameter `"seed": "fresh"`.
        agents: One agent or a list. Each is a name, a class, `"module:Class"`, or a dict of `name`, `label` and
            options.
        runs: How many independent runs each agent has on each problem.
        steps: How many steps of the real environment each run has. With 0, agents learn only from `logs`, and are
            scored by `final_return`.
        seed: Decides all noise: the world's, the logs' and the agents'.
        jobs: How many local processes play. -1 is one for each core, and None as many as prove worthwhile.
        logs: The offline data that each run is granted: a `Log`, a table, a file, or keys such as
            `{"observational": 200}` and `sources` (docs/logs.md).
        model: A model for agents that ask for one: a problem in any form, or True for the problem's own.
        curriculum: Source problems that are played first, in order and unscored, such as
            `[{"problem": "easy.toml", "steps": 5000}]` (docs/transport.md).
        delay: How many further steps are played before a step reaches the agent's `update`.
        batch: How many steps reach `update` together. What is still waiting arrives after the last step.
        sweep: Lists of values by dotted name, such as `{"problem.m": [2, 10]}`. Every combination is run.
        tune: Lists of agents' options, such as `{"ucb.c": [0.3, 1]}`, and a `budget` of runs to choose among them.
        metric: The headline, which is printed first, plotted, ranked and tuned. By default it suits the problem.
        metrics: Functions of a `Step`, by name. Each becomes a metric: its mean over the steps so far
            (docs/metrics.md).
        evaluate_every: Judge the agent's recommendations after every so many steps, and not just after the last.
        tensorboard: A folder for TensorBoard, which gets every metric as the runs go on.
        out: A folder that keeps results as they come. Only what it lacks is played (docs/folders.md).
        replace: Drop the folder's results that differ, which are otherwise an error, or that cannot be verified.
        cluster: A Dask cluster that plays in place of local processes: its address, the cluster, or a client.
        progress: Show a progress bar once the job has proved slow.

    Returns:
        The results. An agent that raises an exception is left out of them, and is listed in their `notes`.

    Examples:
        >>> results = run("greedy-casino", ["natural"], runs=4, steps=100)
        >>> round(results.mean("natural", "counterfactual_regret"), 6)
        30.0
    """
    from woulda.experiments.runner.execution import execute
    from woulda.experiments.runner.experiment import Experiment
    from woulda.experiments.runner.workers import Workers

    listed = list(agents) if isinstance(agents, Sequence) and not isinstance(agents, str) else [agents]
    optional = {"logs": logs, "model": model, "curriculum": curriculum, "sweep": sweep, "tune": tune, "metric": metric}
    optional |= {"metrics": metrics, "evaluate_every": evaluate_every, "tensorboard": tensorboard and str(tensorboard)}
    table = {"problem": problem, "agents": listed, "runs": runs, "steps": steps, "seed": seed}
    if (delay, batch) != (0, 1):
        table |= {"delay": delay, "batch": batch}
    experiment = Experiment.parse(table | {key: value for key, value in optional.items() if value is not None})
    folder = None if out is None else Path(out)
    return Results(execute(experiment, Workers(jobs, cluster, progress), folder, replace))


def load(folder: str | os.PathLike[str]) -> Results:
    """Reopen results that were kept in a folder. It runs none of their code.

    Args:
        folder: The `out` of `woulda.run`, or the `--out` of `woulda run`.

    Returns:
        All the results that the folder holds.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     results = run("greedy-casino", ["random"], runs=4, steps=10, out=folder)
        ...     load(folder).summary().equals(results.summary())
        True
    """
    return Results(Measurements.load(Path(folder)))


def _run_number(run: int, cell: Cell) -> int:
    if not isinstance(run, int | np.integer) or not 0 <= run < cell.runs:
        raise WouldaError(f"There is no run {run!r}. The runs are numbered from 0 to {cell.runs - 1}.")
    return int(run)


class Results:
    """What `woulda.run` measured. Tables are polars frames, and each swept parameter is a column of them.

    Intervals are at 95%, over runs. An agent or a problem is named by its label, and in a sweep also by its title, such
    as `"ucb (c=0.5)"`.

    Args:
        measured: The scores, which `woulda.run` and `woulda.load` supply.

    Examples:
        >>> results = run("greedy-casino", ["thompson", "natural"], runs=20, steps=100)
        >>> results.summary().columns
        ['problem', 'agent', 'metric', 'mean', 'stderr', 'runs', 'steps', 'given']
        >>> results.ranking()["agent"].to_list()
        ['thompson', 'natural']
    """

    def __init__(self, measured: Measurements) -> None:
        self._measured = measured

    @property
    def notes(self) -> Notes:
        """The pairs that were `skipped`, the `failures`, the `unverified` cells, and the choices made by `tuning`."""
        return self._measured.notes

    def headline(self, problem: str | None = None) -> str:
        """The metric that is shown by default: the experiment's `metric`, or else the most fitting regret or return.

        Args:
            problem: Whose headline it is. By default, one that all the problems have.

        Returns:
            The metric's name.
        """
        return self._measured.shared_metric(self._measured.matching(None, problem), None)

    def summary(self) -> pl.DataFrame:
        """Every metric's mean over runs.

        Returns:
            A row for each `problem`, `agent` and `metric`, with its `mean`, `stderr`, `runs` and `steps`, and if
            any feedback was late, its `delay` and `batch`. Here, as in every table, `given` says what the agent got
            besides its rewards.
        """
        from woulda.experiments.results import tables

        return tables.summary(self._measured)

    def mean(self, agent: str, metric: str | None = None, problem: str | None = None) -> float:
        """One number of the summary.

        Args:
            agent: Whose mean it is.
            metric: Of which metric. By default, the headline.
            problem: On which problem, if there are several.

        Returns:
            The mean over runs.
        """
        cell = self._measured.only_match(agent, problem)
        name = self._measured.shared_metric([cell], metric)
        summary = self._measured.summaries[cell]
        if name not in summary.means:
            reason = why_absent(name, summary.absent, cell.steps)
            raise WouldaError(f"{agent!r} has no metric {name!r} on {cell.problem_title!r}. {reason}")
        return summary.means[name]

    def per_run(self) -> pl.DataFrame:
        """Every metric at the end of each run.

        Returns:
            A row for each `problem`, `agent`, `metric` and `run`, with its `value`.
        """
        from woulda.experiments.results import tables

        return tables.per_run(self._measured)

    def curves(self, per_run: bool = False, by: Literal["step", "episode"] = "step") -> pl.DataFrame:
        """The learning curves, at checkpoints that suit both a linear and a log axis.

        A mean is given wherever every run has a value, so that of a metric of episodes starts once all have ended one.

        Args:
            per_run: Give each run's own curve, as far as they were kept (docs/metrics.md).
            by: Whether the checkpoints count steps or episodes. It names their column.

        Returns:
            A row for each `problem`, `agent`, `metric` and `step`, with its `mean` and `stderr`, or else for each
            `run` too, with its `value`.
        """
        from woulda.experiments.results import tables

        return tables.curves(self._measured, per_run, by)

    def conclusions(self) -> pl.DataFrame:
        """What agents such as `auto` concluded as they played, such as that the graph lacks an edge.

        Returns:
            A row for each `problem`, `agent` and `conclusion`, with the `runs` that came to it and their `share`.
        """
        from woulda.experiments.results import tables

        return tables.conclusions(self._measured)

    def table(self, metric: str | None = None) -> pl.DataFrame:
        """A table to read or print.

        Args:
            metric: The metric that comes first. By default, each problem's headline.

        Returns:
            A row for each problem and agent, with mean ± standard error as text, and any published value beside it.
        """
        from woulda.experiments.results import tables

        return tables.readable(self._measured, metric)

    def spread(self, metric: str | None = None) -> pl.DataFrame:
        """How runs differ, as Agarwal et al. (2021) recommend to report it.

        Args:
            metric: In which metric. By default, each problem's headline.

        Returns:
            A row for each problem and agent: the interquartile mean `iqm` with its interval, the standard deviation
            `sd`, and quantiles from `min` to `max`.
        """
        from woulda.experiments.results import tables

        return tables.spread(self._measured, metric)

    def compare(self, baseline: str, metric: str | None = None) -> pl.DataFrame:
        """Each agent against a baseline, run by run on the same noise.

        Args:
            baseline: The agent to compare with.
            metric: In which metric. By default, each problem's headline.

        Returns:
            A row for each problem and other agent. `difference` is its mean minus the baseline's, and `improvement` is
            the probability that its run is the better of a pair. Each has an interval.
        """
        from woulda.experiments.results import tables

        return tables.comparison(self._measured, baseline, metric)

    def ranking(self, metric: str | None = None) -> pl.DataFrame:
        """The agents from best to worst.

        Args:
            metric: By which metric. By default, each problem's headline.

        Returns:
            A row for each agent. `beats` is the share of its rivals with a worse mean, averaged over the `problems`
            that it played, and has a bootstrap interval.
        """
        from woulda.experiments.results import tables

        return tables.ranking(self._measured, metric)

    def plot(self, metric: str | None = None, problem: str | None = None, against: str | None = None) -> Figure:
        """Draw the learning curves, or the final values against a swept parameter, with their intervals as bands.

        Args:
            metric: The metric to draw. By default, each problem's headline.
            problem: Draw only this problem.
            against: A swept parameter, or `"step"` for curves. By default, the first swept parameter if there is one.

        Returns:
            A matplotlib figure with a panel for each problem. It says so if it leaves out panels or lines.
        """
        from woulda.experiments.results.plots import plot

        return plot(self._measured, metric, problem, against)

    def trace(self, agent: str, run: int = 0, problem: str | None = None) -> pl.DataFrame:
        """Play one run again. It is refused if it does not come out as it did.

        An agent that holds the networks of many runs in one tensor plays the run's whole batch again, to round alike.

        Args:
            agent: Whose run it is.
            run: Its number, from 0.
            problem: On which problem, if there are several.

        Returns:
            A row for each step, with the action, reward and regret, and every variable, hidden ones included.
        """
        from woulda.experiments.play import trace
        from woulda.experiments.runner.grid import rebuild

        cell = self._measured.only_match(agent, problem)
        run = _run_number(run, cell)
        if not cell.steps:
            raise WouldaError("With steps = 0 no step was played. To look at the agent, use woulda.train.")
        setting = cell.setting or rebuild(cell)
        steps = trace(setting, run, self._measured.played_with(cell, run))
        _, block = next(self._measured.scores([cell]))
        rewards = block.finals["reward"]
        if run < len(rewards) and not math.isclose(steps["reward"].to_numpy().mean(), rewards[run], abs_tol=1e-9):
            rounding = "it ran on hardware that rounds differently, " if setting.agent.may_round_by_batch else ""
            raise WouldaError(
                f"Run {run} of {cell.agent_title!r} does not come out as it did. Its code or woulda has changed since, "
                f"{rounding}or it draws from another generator than the one it is given. Run the experiment again."
            )
        return steps

    def instance(self, run: int, problem: str | None = None) -> BaseProblem:
        """The problem that one run played, where each has a fresh instance.

        Args:
            run: Its number, from 0.
            problem: Of which problem, if there are several.

        Returns:
            The instance, with its model and its optima.
        """
        from woulda.experiments.runner.grid import rebuild

        first, *_ = self._measured.matching(None, problem)
        cell = self._measured.only_match(first.agent_title, problem)
        return (cell.setting or rebuild(cell)).of_run(_run_number(run, cell)).problem

    def export(self, path: str | os.PathLike[str], table: pl.DataFrame | None = None) -> None:
        """Write a table to a file.

        Args:
            path: A .csv, .md or .tex file.
            table: What to write. By default CSV gets `summary()`, and the others `table()`.
        """
        from woulda._base.printing import export

        if table is None:
            table = self.summary() if Path(path).suffix.lower() == ".csv" else self.table()
        export(table, Path(path))

    def report(self, path: str | os.PathLike[str], metric: str | None = None) -> None:
        """Write one self-contained HTML page.

        Args:
            path: The file to write.
            metric: The metric to rank and plot by. By default, each problem's headline.
        """
        from woulda.experiments.results.report import page

        write_whole(Path(path), page(self._measured, metric).encode())

    def __repr__(self) -> str:
        from woulda.experiments.results import tables

        return tables.as_text(self._measured)

    def _repr_html_(self) -> str:
        from woulda.experiments.results.report import notebook_view

        return notebook_view(self._measured)
