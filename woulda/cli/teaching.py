"""The commands for learners: `play` and `learn`."""

from pathlib import Path
from typing import Annotated

import typer

from woulda.cli.options import Set, parse_assignments
from woulda.errors import WouldaError


def play_command(
    problem: Annotated[str, typer.Argument(help="A model file, or a problem from `woulda list`.")] = "greedy-casino",
    rounds: Annotated[int | None, typer.Option(help="Choices in a bandit (20), or else episodes (1).")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed brings the same noise.")] = None,
    assignments: Set = None,
) -> None:
    """Play a problem by hand, then see the optima, other play with the same noise, and the hidden causes."""
    from woulda.envs.problem import Problem
    from woulda.teaching.console import play

    play(Problem.load(problem, **parse_assignments(assignments)), rounds, seed=seed)


def learn_command(
    lesson: Annotated[str | None, typer.Argument(help="A lesson's number or name. Leave it out for the list.")] = None,
    folder: Annotated[Path, typer.Option(help="Where your copies and exports are kept.")] = Path("woulda-lessons"),
    export: Annotated[str | None, typer.Option(metavar="html|ipynb", help="Export the lesson, or all of them.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Let an export replace an earlier one.")] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port on this computer.")] = None,
    browser: Annotated[bool, typer.Option(help="Open a browser, or only print the address.")] = True,
) -> None:
    """List the lessons, open your own copy of one in a browser, or export them."""
    from woulda.teaching import library

    chosen = library.lessons() if lesson is None else [library.find(lesson)]
    if export is not None:
        _export([each.path for each in chosen], folder, export.lower().removeprefix("."), replace)
    elif lesson is None:
        print("\n".join(f"{each.number}  {each.name:<17}{each.title}" for each in chosen))
        print("\nEach takes about 15 minutes. Open one with: woulda learn 1")
    else:
        library.marimo()
        copy = chosen[0].copy_into(folder)
        typer.echo(f"Your copy is {copy}. It keeps your edits; delete it to start afresh.", err=True)
        raise typer.Exit(library.serve(copy, port, browser))


def _export(originals: list[Path], folder: Path, kind: str, replace: bool) -> None:
    """Export the reader's own copies where they have any. An earlier export may hold their work, so it is kept."""
    from woulda._base.saving import write_whole
    from woulda.teaching.exports import FORMATS, export

    targets = [folder / f"{original.stem}.{kind}" for original in originals]
    taken = [target for target in targets if target.exists()]
    if taken and kind in FORMATS and not replace:
        raise WouldaError(f"{taken[0]} exists, and may hold your work. Give another --folder, or add --replace.")
    for original, target in zip(originals, targets, strict=True):
        copy = folder / original.name
        write_whole(target, export(copy if copy.is_file() else original, kind).encode())
        print(target)
