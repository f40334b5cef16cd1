"""`woulda fit`: from a table and a causal graph to a model file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from woulda.cli.commands import evaluate as logs


def command(
    data: logs.LogFile,
    graph: Annotated[str, typer.Option(help="Edges such as 'segment -> price; price -> margin', or a file of them.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write.")],
    action: Annotated[
        str | None, logs.column("The action. With the reward, it makes the model a decision problem.")
    ] = None,
    reward: Annotated[str | None, logs.column("The reward.")] = None,
    context: logs.Context = None,
    propensity: logs.Propensity = None,
    imposed: logs.Imposed = None,
    episode: logs.Episode = None,
    step: logs.Step = None,
    terminated: logs.Terminated = None,
    discount: Annotated[float, typer.Option(help="The discount on later rewards.")] = 1.0,
    kind: Annotated[str, typer.Option(help="auto, tables, linear or neural.")] = "auto",
    bins: logs.Bins = None,
    coupling: Annotated[str, typer.Option(help="For counterfactuals: auto, categorical or gumbel_max.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Seed of a neural fit.")] = 0,
) -> None:
    """Fit a model to a table and a causal graph, and save it as a model file."""
    from woulda.offline.fitting.api import fit

    named = {"action": action, "reward": reward, "context": context, "propensity": propensity, "imposed": imposed}
    named |= {"episode": episode, "step": step, "terminated": terminated}
    roles: Any = {role: name for role, name in named.items() if name}
    settings: Any = {
        "kind": kind,
        "bins": logs.read_bins(bins),
        "coupling": coupling,
        "discount": discount,
        "seed": seed,
    }
    fit(data, graph, name=out.stem, **settings, **roles).save(out)
    typer.echo(f"Wrote {out}. To see it: woulda show {out}", err=True)
