"""`woulda sample`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from woulda.cli.commands import Model, Set, parse_assignments
from woulda.errors import WouldaError


def command(
    model: Model,
    rows: Annotated[int, typer.Option("--rows", "-n", help="How many rows.")] = 1000,
    do: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable to a value or an expression.")
    ] = None,
    given: Annotated[str | None, typer.Option(help='Evidence such as "X=1, Y=0", which holds before any --do.')] = None,
    assignments: Set = None,
    steps: Annotated[int | None, typer.Option(help="Unroll a sequential model: V becomes V_0, V_1...")] = None,
    hidden: Annotated[bool, typer.Option("--hidden", help="Add the noise and the hidden variables.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same rows.")] = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A .csv, .csv.gz or .parquet file.")] = None,
) -> None:
    """Draw rows from a model. Without --out, they are printed as CSV."""
    from woulda._base.spreadsheets import guarded
    from woulda._base.tables import write_table
    from woulda.envs.sources import open_model
    from woulda.scm_core.queries.text import read_settings

    scm, _ = open_model(model, parse_assignments(assignments))
    scm = scm if steps is None else scm.unroll(steps)
    scm = scm.abduct(given) if given else scm
    # The shell has already set each name apart, so an odd one needs no backticks.
    settings = read_settings(re.sub(r"^\s*([^`=]+?)\s*=", r"`\1`=", each) for each in do or ())
    table = (scm.do(**settings) if settings else scm).sample(rows, seed, hidden=hidden)
    if out:
        write_table(table, out)
        typer.echo(f"Wrote {rows:,} rows to {out}.", err=True)
    elif any(dtype.is_nested() for dtype in table.dtypes):
        raise WouldaError("CSV cannot hold this model's lists. Write them with --out rows.parquet.")
    else:
        guarded(table).write_csv(sys.stdout.buffer)
