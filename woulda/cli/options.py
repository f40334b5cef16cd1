"""The options that several groups of commands share."""

import tomllib
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from woulda.errors import WouldaError

Model = Annotated[str, typer.Argument(help="A model file, or a name from `woulda list`.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Replace a constant.")]


def parse_assignments(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Read `NAME=VALUE` options. A value is TOML where it can be, and otherwise text.

    >>> parse_assignments(["p=0.3", "drug=low", "rates=[1, 2]"])
    {'p': 0.3, 'drug': 'low', 'rates': [1, 2]}
    """
    parsed = {}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not equals or not name.strip():
            raise WouldaError(f"Cannot read {assignment!r}. Write NAME=VALUE, such as X=1.")
        try:
            parsed[name.strip()] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            parsed[name.strip()] = text.strip()
    return parsed
