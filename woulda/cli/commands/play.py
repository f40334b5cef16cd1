"""`woulda play`."""

from typing import Annotated

import typer

from woulda.cli.commands import Set, parse_assignments


def command(
    problem: Annotated[str, typer.Argument(help="A model file, or a problem from `woulda list`.")] = "greedy-casino",
    rounds: Annotated[int | None, typer.Option(help="Choices in a bandit (20), or else episodes (1).")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed brings the same luck.")] = None,
    assignments: Set = None,
) -> None:
    """Play a problem by hand, then see the optima, other play on the same luck, and the hidden causes."""
    from woulda.envs.problem import Problem
    from woulda.teaching.console import play

    play(Problem.load(problem, **parse_assignments(assignments)), rounds, seed=seed)
