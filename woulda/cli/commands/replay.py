"""`woulda replay`: what would have happened in logged episodes, had other actions been taken."""

from pathlib import Path
from typing import Annotated

import typer

from woulda.cli.commands import Model, Set, parse_assignments
from woulda.cli.commands.evaluate import Kind
from woulda.errors import WouldaError

_MOST_SHOWN = 20  # episodes


def command(
    model: Model,
    log: Annotated[Path, typer.Argument(help="A log with the model's names, such as `woulda collect` writes.")],
    at: Annotated[list[str] | None, typer.Option(metavar="STEP=ACTION", help="Take this action at this step.")] = None,
    policy: Annotated[str, typer.Option(help="At other steps: logged, natural, or any of evaluate's.")] = "logged",
    kind: Kind = None,
    episode: Annotated[str | None, typer.Option(help="Only this episode, or row of a bandit's log (from 0).")] = None,
    draws: Annotated[
        int | None, typer.Option(help="Replays of each. Default: up to 1,000, and 100,000 in all.")
    ] = None,
    constants: Set = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the first episode in this PNG, SVG or PDF file.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the posterior's draws.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print every episode's row as JSON.")] = False,
) -> None:
    """Replay logged episodes on their own luck: what if the action at some step had been another?"""
    import polars as pl

    from woulda._base import printing as tables
    from woulda.envs.logs.histories import as_log
    from woulda.envs.problem import Problem
    from woulda.offline.replay import replay

    changes = parse_assignments(at)
    if not all(step.isdecimal() for step in changes):
        raise WouldaError("Write --at STEP=ACTION, with steps counted from 0, such as --at 2=1.")
    problem = Problem.load(model, **parse_assignments(constants))
    read = as_log(problem, log)
    draws = min(max(100_000 // (read.episodes if episode is None else 1), 1), 1000) if draws is None else draws
    actions = {int(step): action for step, action in changes.items()}
    found = replay(problem, read, policy, kind=kind, at=actions, episode=episode, draws=draws, seed=seed)
    table, replayed = found.table(), tables.plus_minus(found.value, found.stderr)
    logged = tables.number(found.factual.mean())
    headline = f"Mean return: {logged} as logged, {replayed} replayed ({draws:,} draws each; {found.reading})."
    if json:
        print(tables.to_json(table))
    elif len(table) > _MOST_SHOWN:
        change = (pl.col("counterfactual") - pl.col("factual")).abs()
        print(f"The {_MOST_SHOWN} of {len(table):,} episodes that change most:")
        print(tables.to_terminal(table.sort(change, descending=True, maintain_order=True).head(_MOST_SHOWN)))
    else:
        print(tables.to_terminal(table))
    typer.echo(headline, err=json)
    if plot:
        from woulda._base import style

        style.save(found.plot(), plot)
