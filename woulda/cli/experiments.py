"""The commands about experiments: `run`, `bench` and `report`."""

import atexit
import contextlib
import gc
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from woulda.cli.options import Json, parse_assignments
from woulda.errors import WouldaError, suggest

if TYPE_CHECKING:
    from woulda.experiments.results.measurements import Measurements
    from woulda.experiments.runner.experiment import Experiment
    from woulda.experiments.runner.workers import Workers
    from woulda.experiments.studies import Findings

Out = Annotated[Path | None, typer.Option("--out", "-o", help="Keep results in this folder, and resume from it.")]
Jobs = Annotated[int | None, typer.Option(help="Local processes. Default: one, then every core if the job is long.")]
Cluster = Annotated[str | None, typer.Option(help="Address of a Dask scheduler to run on.")]
Replace = Annotated[bool, typer.Option("--replace", help="Drop results in --out that differ, or cannot be verified.")]


def run_command(
    experiment: Annotated[str, typer.Argument(help="A study from `woulda list`, or an experiment file.")],
    out: Out = None,
    runs: Annotated[int | None, typer.Option(help="Runs of each agent on each problem.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps in each run. With 0, agents learn only from logs.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed of all noise.")] = None,
    logs: Annotated[Path | None, typer.Option(help="A log file for agents, in place of the experiment's logs.")] = None,
    delay: Annotated[int | None, typer.Option(help="Further steps played before an agent learns from one.")] = None,
    batch: Annotated[int | None, typer.Option(help="Steps that reach an agent together.")] = None,
    curriculum: Annotated[
        list[str] | None, typer.Option(metavar="PROBLEM=STEPS", help="A source problem to play first. Repeat for more.")
    ] = None,
    evaluate_every: Annotated[
        int | None, typer.Option(help="Judge agents' recommendations every so many steps.")
    ] = None,
    tensorboard: Annotated[Path | None, typer.Option(help="A folder for TensorBoard's event files.")] = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    replace: Replace = False,
    as_json: Json = False,
) -> None:
    """Run a study or an experiment file: print its table, and keep its results and plot."""
    from woulda._base import printing
    from woulda.experiments import studies
    from woulda.experiments.results import tables
    from woulda.experiments.runner.experiment import Experiment, read_experiment
    from woulda.experiments.runner.workers import Workers

    workers = Workers(jobs, cluster)
    bundled = studies.files()
    is_study = experiment in bundled
    path = bundled.get(experiment, Path(experiment))
    sizes = {"runs": runs, "steps": steps, "seed": seed}
    if not is_study and not path.is_file():
        raise WouldaError(f"{experiment!r} is neither a file nor a study. {suggest(experiment, bundled)}")
    if is_study and path.suffix == ".py":
        if cluster:
            raise WouldaError(f"{experiment!r} is a script, which runs on this machine only. Leave out --cluster.")
        if logs:
            raise WouldaError(f"{experiment!r} is a script, with its own logs. Leave out --logs.")
        if delay is not None or batch is not None:
            raise WouldaError(f"{experiment!r} is a script, with its own feedback. Leave out --delay and --batch.")
        if curriculum:
            raise WouldaError(f"{experiment!r} is a script, with its own problems. Leave out --curriculum.")
        if evaluate_every is not None or tensorboard:
            raise WouldaError(f"{experiment!r} is a script. Leave out --evaluate-every and --tensorboard.")
        _print_findings(_run_script(experiment, sizes, jobs, out, replace), out, as_json)
        return
    tasks = [_source_task(text) for text in curriculum] if curriculum else None
    given: dict[str, object] = {**sizes} | {
        "delay": delay,
        "batch": batch,
        "curriculum": tasks,
        "evaluate_every": evaluate_every,
    }
    given |= {"tensorboard": str(tensorboard.resolve())} if tensorboard else {}
    file = str(logs.resolve()) if logs else None
    parsed = Experiment.parse(read_experiment(path), path.stem, experiment, path.parent, is_study, logs=file, **given)
    measured = _execute(parsed, workers, out, replace)
    print(printing.to_json(tables.summary(measured)) if as_json else _readable(measured))
    _finish(measured, out)


def _source_task(text: str) -> dict[str, object]:
    """An entry of `curriculum`. A path on the command line starts at the working folder."""
    name, _, steps = text.rpartition("=")
    if not name or not steps.isdecimal():
        raise WouldaError(f"--curriculum takes PROBLEM=STEPS, such as easy.toml=5000, not {text!r}.")
    return {"problem": str(Path(name).resolve()) if Path(name).is_file() else name, "steps": int(steps)}


def bench_command(
    agent: Annotated[str, typer.Argument(help="module:Class from the working folder, or a name from `woulda list`.")],
    options: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An option of the agent.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="16 runs of each problem, not 256.")] = False,
    runs: Annotated[int | None, typer.Option(help="Another number of runs.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Draws the random problems and all noise.")] = 0,
    version: Annotated[int | None, typer.Option("--suite", help="A version of the suite, not the latest.")] = None,
    out: Out = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    replace: Replace = False,
    as_json: Json = False,
) -> None:
    """Score an agent by capability, from 0 (the random policy) to 1 (the exact optimum)."""
    from woulda._base import printing
    from woulda.experiments import suite
    from woulda.experiments.results import capabilities
    from woulda.experiments.runner.workers import Workers

    if runs is None:
        runs = suite.QUICK_RUNS if quick else suite.FULL_RUNS
    if version is None:
        version = suite.VERSION
    with contextlib.redirect_stdout(sys.stderr):  # this imports the user's module
        experiment = suite.with_agent({**parse_assignments(options), "name": agent}, runs, seed, version)
    measured = _execute(experiment, Workers(jobs, cluster), out, replace)
    scores = suite.scores(measured, experiment, version)
    if as_json:
        print(printing.to_json(scores))
    else:
        print(f"{experiment.description}: seed {seed}, {runs} runs. Random play scores 0, and the optimum 1.\n")
        print("\n\n".join(map(printing.to_terminal, capabilities.scoreboard(scores))))
    if out:
        printing.export(scores, out / "scores.csv")
    _finish(measured, out)


def report_command(
    folder: Annotated[Path, typer.Argument(help="The --out folder of `woulda run` or `woulda bench`.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(
            "--out",
            "-o",
            help="What to write: the page (.html), the table (.csv .md .tex) or the plot (.png .svg .pdf). "
            "May be repeated. Default: FOLDER/report.html.",
        ),
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The metric to show. Default: each problem's headline.")] = None,
) -> None:
    """Write one self-contained HTML page about a folder of results, or export its table and plot."""
    from woulda._base import printing, style
    from woulda.experiments.api import load

    paths = out or [folder / "report.html"]
    suffixes = [".html", *printing.FORMATS, *style.FORMATS]
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise WouldaError(f"Cannot write {path}: its suffix names no format. {suggest(path.suffix, suffixes)}")
    results = load(folder)
    if results.summary().is_empty():
        raise WouldaError(f"{folder} has no finished runs yet. Run its experiment again, with the same --out.")
    for path in paths:
        suffix = path.suffix.lower()
        if suffix == ".html":
            results.report(path, metric)
        elif suffix in style.FORMATS:
            style.save(results.plot(metric), path)
        else:
            results.export(path, None if suffix == ".csv" else results.table(metric))
        print(path)


def _execute(experiment: "Experiment", workers: "Workers", out: Path | None, replace: bool) -> "Measurements":
    """Play an experiment for a command, which Ctrl-C ends without a traceback."""
    from woulda.experiments.runner.execution import execute

    atexit.unregister(gc.freeze)  # A user's agent may leave a file open, which only the last collection writes out.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what an agent prints must not spoil --json
            return execute(experiment, workers, out, replace)
    except KeyboardInterrupt:
        kept = f"Finished blocks are in {out}: the same command goes on from there." if out else "Nothing was kept."
        typer.echo(f"Stopped. {kept}", err=True)
        raise typer.Exit(130) from None


def _finish(measured: "Measurements", out: Path | None) -> None:
    """Draw the plot, say where the results are, and end with status 1 if an agent failed."""
    if out is None:
        typer.echo("Add --out FOLDER to keep the results and a plot.", err=True)
    else:
        from woulda._base import style
        from woulda.experiments.api import load
        from woulda.experiments.results.store import locked

        with locked(out):
            style.save(load(out).plot(), out / "plot.png")
        typer.echo(f"Wrote summary.csv and plot.png in {out}. For a page to share: woulda report {out}", err=True)
    if measured.notes.failures:
        raise typer.Exit(1)


def _readable(measured: "Measurements") -> str:
    from woulda.experiments.results import tables
    from woulda.experiments.results.cell import titled

    notes = measured.notes
    sizes = dict.fromkeys(f"{cell.runs:,} runs of {cell.steps:,} steps" for cell in measured.cells)
    over = ", ".join(sizes) if len(sizes) < 4 else "runs"
    lines = [tables.as_text(measured), "", f"Mean ± standard error over {over}."]
    lines += [f"Published: {source}." for source in measured.sources(measured.cells)]
    lines += [f"Tuned on {choice.problem}: {titled(choice.agent, choice.chosen)}." for choice in notes.tuning]
    return "\n".join([notes.description, "", *lines] if notes.description else lines)


def _run_script(
    name: str, sizes: dict[str, int | None], jobs: int | None, out: Path | None, replace: bool
) -> "Findings":
    """Call a script's `study` with the sizes that were given and that it takes, and keep its findings in `out`."""
    import polars as pl

    from woulda._base import printing, style
    from woulda._base.files import read_text, validate
    from woulda._base.saving import write_whole
    from woulda.experiments import studies
    from woulda.experiments.results.cell import version
    from woulda.experiments.results.store import locked, refuse_other_results
    from woulda.experiments.runner.experiment import ExperimentPart

    module = importlib.import_module(f"{studies.__name__}.{studies.files()[name].stem}")
    study: Callable[..., Findings] = module.study
    defaults = {key: parameter.default for key, parameter in inspect.signature(study).parameters.items()}
    given = {key: value for key, value in sizes.items() if value is not None}
    validate(ExperimentPart, {"agents": [name], **given}, name)
    if given.get("steps") == 0 and defaults.get("steps"):
        raise WouldaError(f"The study {name!r} needs steps. Give --steps 1 or more.")
    settings = {key: given.get(key, defaults[key]) for key in sizes if key in defaults}
    workers = {"jobs": jobs} if "jobs" in defaults and jobs is not None else {}
    if out is None:
        return study(**settings, **workers)
    record = json.dumps({"study": name, **settings, "woulda": version("woulda")})
    with locked(out):
        refuse_other_results(out, "study.json")
        earlier = read_text(out / "study.json") if (out / "study.json").exists() else record
        if earlier != record and not replace:
            raise WouldaError(f"{out} holds a different experiment, {earlier}. Choose another folder, or --replace.")
        findings = study(**settings, **workers)
        write_whole(out / "study.json", record.encode())
        for title, finding in findings.items():
            if isinstance(finding, pl.DataFrame):
                printing.export(finding, out / f"{title}.csv")
            else:
                style.save(finding, out / f"{title}.png")
    return findings


def _print_findings(findings: "Findings", out: Path | None, as_json: bool) -> None:
    import polars as pl

    from woulda._base import printing

    tables = {title: table for title, table in findings.items() if isinstance(table, pl.DataFrame)}
    if as_json:
        print(printing.to_json(next(iter(tables.values()))))
    else:
        print("\n\n".join(f"{title}\n\n{printing.to_terminal(table)}" for title, table in tables.items()))
    where = f"Wrote its tables and figures in {out}." if out else "Add --out FOLDER to keep its tables and figures."
    typer.echo(where, err=True)
