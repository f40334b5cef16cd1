"""`woulda discover`."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from woulda.cli.commands import Json

if TYPE_CHECKING:
    from woulda.scm_core.graphs.graph import Graph


def command(
    data: Annotated[Path, typer.Argument(help="A CSV or Parquet table, one column a variable.")],
    method: Annotated[str, typer.Option(help="pc, fci, ges, lingam or anm.")] = "pc",
    column: Annotated[list[str] | None, typer.Option(help="Use this column; repeat it. By default, all.")] = None,
    alpha: Annotated[float, typer.Option(help="The level of the independence tests.")] = 0.01,
    test: Annotated[
        str | None, typer.Option(help="chisq, fisherz or kci. By default, chosen from the columns.")
    ] = None,
    depth: Annotated[int, typer.Option(help="The most columns that a test holds fixed.")] = 4,
    truth: Annotated[str | None, typer.Option(help="A model, or a graph's text or file, to compare with.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the rows for kernel tests.")] = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Draw to a .png, .svg or .pdf file.")] = None,
    as_json: Json = False,
) -> None:
    """Learn a causal graph from a table. Directions that the data cannot settle stay open."""
    from woulda.offline.discovery import discover
    from woulda.offline.discovery.learned import MEANINGS

    true_graph = None if truth is None else _true_graph(truth)
    learned = discover(data, method, columns=column, alpha=alpha, test=test, depth=depth, seed=seed)
    if true_graph is not None and column:
        true_graph = true_graph.project(learned.nodes)
    distances = None if true_graph is None else learned.compare(true_graph)
    if out:
        learned.draw(out)
    if as_json:
        edges = [edge._asdict() for edge in learned.edges]
        print(json.dumps({"nodes": learned.nodes, "edges": edges, "notes": learned.notes, "distances": distances}))
        return
    print(*learned.edges or ["No edges were found."], "", sep="\n")
    for kind in sorted({edge.kind for edge in learned.edges} & MEANINGS.keys()):
        print(f"{kind} means that {MEANINGS[kind]}.")
    print(*learned.notes, sep="\n")
    if distances:
        print("\nSHD {shd}: {missing} missing, {extra} extra, {wrong} wrong, {undetermined} open.".format(**distances))
        print("SID {sid}: of {effects} pairwise effects, that many come out wrong or unknown.".format(**distances))


def _true_graph(source: str) -> "Graph":
    from woulda._base.files import read_text
    from woulda.envs.sources import open_model
    from woulda.scm_core.files.reading import is_model_file
    from woulda.scm_core.graphs.graph import Graph

    if os.path.isfile(source):  # noqa: PTH113, since Path.is_file raises on a long text
        if not is_model_file(Path(source)):
            return Graph.parse(read_text(Path(source)))
    elif re.search("->|<-|[→←↔{;]", source):
        return Graph.parse(source)
    return open_model(source, {})[0].graph
