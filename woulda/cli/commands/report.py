"""`woulda report`: a page, tables and figures from a folder of results."""

from pathlib import Path
from typing import Annotated

import typer

from woulda.errors import WouldaError, suggest


def command(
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
    from woulda._base import printing as tables
    from woulda._base import style
    from woulda.experiments.results.results import load

    paths, suffixes = out or [folder / "report.html"], [".html", *tables.FORMATS, *style.FORMATS]
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise WouldaError(f"Cannot write {path}: its suffix names no format. {suggest(path.suffix, suffixes)}")
    results = load(folder)
    if not results.means:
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
