"""`woulda bench`: one agent on the fixed suite, beside the built-in ones."""

import contextlib
import sys
from typing import Annotated

import typer

from woulda.cli.commands import Json, parse_assignments
from woulda.cli.commands.run import Cluster, Jobs, Out, Replace, finish, race


def command(
    agent: Annotated[str, typer.Argument(help="module:Class from the working folder, or a name from `woulda list`.")],
    options: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An option of the agent.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="16 runs of each problem, not 256.")] = False,
    runs: Annotated[int | None, typer.Option(help="Another number of runs.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Draws the random problems and all noise.")] = 0,
    out: Out = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    replace: Replace = False,
    json: Json = False,
) -> None:
    """Score an agent by capability, from 0 (the random policy) to 1 (the exact optimum)."""
    from woulda._base import printing as tables
    from woulda.experiments.runner.workers import Workers
    from woulda.experiments.suite import scoring

    runs = (scoring.QUICK_RUNS if quick else scoring.FULL_RUNS) if runs is None else runs
    with contextlib.redirect_stdout(sys.stderr):  # this imports the user's module
        experiment = scoring.suite({**parse_assignments(options), "name": agent}, runs, seed)
    results = race(experiment, Workers(jobs, cluster), out, replace)
    scores = scoring.scores(results, experiment)
    if json:
        print(tables.to_json(scores))
    else:
        print(f"{experiment.description}: seed {seed}, {runs} runs. Random play scores 0, and the optimum 1.\n")
        print(tables.to_terminal(scoring.scoreboard(scores)))
    if out:
        results.export(out / "scores.csv", scores)
    finish(results, out)
