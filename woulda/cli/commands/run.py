"""`woulda run`: a bundled study, or an experiment file."""

import atexit
import contextlib
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from woulda.cli.commands import Json
from woulda.errors import WouldaError, suggest

if TYPE_CHECKING:
    from woulda.experiments.results.results import Results
    from woulda.experiments.runner.experiment import Experiment
    from woulda.experiments.runner.workers import Workers

Out = Annotated[Path | None, typer.Option("--out", "-o", help="Keep results in this folder, and resume from it.")]
Jobs = Annotated[int | None, typer.Option(help="Local processes. Default: one, then every core if the job is long.")]
Cluster = Annotated[str | None, typer.Option(help="Address of a Dask scheduler to run on.")]
Replace = Annotated[bool, typer.Option("--replace", help="Drop results in --out that differ, or cannot be verified.")]


def command(
    experiment: Annotated[str, typer.Argument(help="A study from `woulda list`, or an experiment file.")],
    out: Out = None,
    runs: Annotated[int | None, typer.Option(help="Runs of each agent on each problem.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps in each run.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed of all noise.")] = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    replace: Replace = False,
    json: Json = False,
) -> None:
    """Run a study or an experiment file: print its table, and keep its results and plot."""
    from woulda._base import printing as tables
    from woulda._base.files import read_toml
    from woulda.experiments import studies
    from woulda.experiments.runner.experiment import Experiment
    from woulda.experiments.runner.workers import Workers

    workers, bundled = Workers(jobs, cluster), studies.files()
    path = bundled.get(experiment, Path(experiment))
    if experiment not in bundled and not path.is_file():
        raise WouldaError(f"{experiment!r} is neither a file nor a study. {suggest(experiment, bundled)}")
    if experiment in bundled and path.suffix == ".py":
        if cluster:
            raise WouldaError(f"{experiment!r} is a script, which runs on this machine only. Leave out --cluster.")
        _run_script(experiment, out, replace, json, jobs, runs=runs, steps=steps, seed=seed)
        return
    lenient = experiment in bundled
    parsed = Experiment.parse(
        read_toml(path), path.stem, experiment, path.parent, lenient, runs=runs, steps=steps, seed=seed
    )
    results = race(parsed, workers, out, replace)
    print(tables.to_json(results.summary()) if json else _readable(results))
    finish(results, out)


def race(experiment: "Experiment", workers: "Workers", out: Path | None, replace: bool) -> "Results":
    """Play an experiment for a command, which Ctrl-C ends without a traceback."""
    from woulda.experiments.runner.api import conduct

    atexit.unregister(gc.freeze)  # A user's agent may leave a file open, which only the last collection writes out.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what an agent prints must not spoil --json
            return conduct(experiment, workers, out, replace)
    except KeyboardInterrupt:
        kept = f"Finished blocks are in {out}: the same command goes on from there." if out else "Nothing was kept."
        typer.echo(f"Stopped. {kept}", err=True)
        raise typer.Exit(130) from None


def finish(results: "Results", out: Path | None) -> None:
    """Draw the plot, say where the results are, and end with status 1 if an agent failed."""
    if out is None:
        typer.echo("Add --out FOLDER to keep the results and a plot.", err=True)
    else:
        from woulda._base import style
        from woulda.experiments.results.results import load
        from woulda.experiments.results.store import locked

        with locked(out):
            style.save(load(out).plot(), out / "plot.png")
        typer.echo(f"Wrote summary.csv and plot.png in {out}. For a page to share: woulda report {out}", err=True)
    if results.notes.failures:
        raise typer.Exit(1)


def _readable(results: "Results") -> str:
    from woulda.experiments.results.cell import titled

    notes = results.notes
    sizes = dict.fromkeys(f"{cell.runs:,} runs of {cell.steps:,} steps" for cell in results.cells)
    sources = dict.fromkeys(entry.source for cell in results.cells for entry in results.published(cell))
    lines = [repr(results), "", f"Mean ± standard error over {', '.join(sizes) if len(sizes) < 4 else 'runs'}."]
    lines += [f"Published: {source}." for source in sources]
    lines += [f"Tuned on {choice.problem}: {titled(choice.agent, choice.chosen)}." for choice in notes.tuning]
    return "\n".join([notes.description, "", *lines] if notes.description else lines)


def _run_script(name: str, out: Path | None, replace: bool, json: bool, jobs: int | None, **sizes: int | None) -> None:
    import polars as pl

    from woulda._base import printing as tables
    from woulda.experiments.runner.script import run_script

    findings = run_script(name, out, replace, jobs, **sizes)
    found = {title: table for title, table in findings.items() if isinstance(table, pl.DataFrame)}
    if json:
        print(tables.to_json(next(iter(found.values()))))
    else:
        print("\n\n".join(f"{title}\n\n{tables.to_terminal(table)}" for title, table in found.items()))
    where = f"Wrote its tables and figures in {out}." if out else "Add --out FOLDER to keep its tables and figures."
    typer.echo(where, err=True)
