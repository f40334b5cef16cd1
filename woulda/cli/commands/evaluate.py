"""`woulda evaluate`: what another policy would have earned, from a log."""

from pathlib import Path
from typing import Annotated, Any

import typer

from woulda.cli.commands import Json
from woulda.errors import WouldaError


def column(meaning: str) -> Any:
    """An option that names a column."""
    return typer.Option(metavar="COL", help=meaning)


LogFile = Annotated[Path, typer.Argument(help="A CSV, gzipped CSV or Parquet file, one row a decision.")]
Action = Annotated[str, column("The action taken.")]
Reward = Annotated[str, column("The reward that followed.")]
Propensity = Annotated[str | None, column("The logging policy's probability of the action, if it was recorded.")]
Context = Annotated[list[str] | None, column("Seen before acting. Repeat it for each column.")]
Imposed = Annotated[str | None, column("In a pooled log, whether the action was experimental.")]
Kind = Annotated[str | None, typer.Option(help="natural or imposed: how all the logged actions were chosen.")]
Bins = Annotated[str | None, typer.Option(help="Cut the action into this many ranges, or at edges: 0,10,20.")]
Episode = Annotated[str | None, column("The episode, in a sequential log.")]
Step = Annotated[str | None, column("Orders each episode's rows, if they are not in order.")]
Terminated = Annotated[str | None, column("Whether the step ended its episode, as a cut-off does not.")]


def command(
    log: LogFile,
    action: Action,
    reward: Reward,
    policy: Annotated[
        str, typer.Option(help="uniform, always:VALUE, a column, an expression, or a file that holds one.")
    ],
    propensity: Propensity = None,
    context: Context = None,
    episode: Episode = None,
    step: Step = None,
    terminated: Terminated = None,
    intent: Annotated[str | None, column("The action that would have come naturally.")] = None,
    imposed: Imposed = None,
    kind: Kind = None,
    discount: Annotated[float | None, typer.Option(help="On later rewards. Default: the model's, or 1.")] = None,
    group: Annotated[str | None, column("Clusters intervals and folds, such as by user.")] = None,
    bins: Bins = None,
    cap: Annotated[float | None, typer.Option(help="The largest weight allowed.")] = None,
    estimator: Annotated[list[str] | None, typer.Option(help="Only this estimator. Repeat it for more.")] = None,
    graph: Annotated[str | None, typer.Option(help="A causal graph, as text, a text file or a model.")] = None,
    model: Annotated[str | None, typer.Option(help="A problem in which to replay the log.")] = None,
    reward_range: Annotated[tuple[float, float] | None, typer.Option(help="For bounds. Default: as logged.")] = None,
    sensitivity: Annotated[bool, typer.Option("--sensitivity", help="Bounds as hidden confounding grows.")] = False,
    odds_ratio: Annotated[list[float] | None, typer.Option(help="Sensitivity at this odds ratio only.")] = None,
    instrument: Annotated[str | None, column("Sways the action, and has no other path to the reward.")] = None,
    proxy: Annotated[str | None, column("A second reading of the hidden state that the context reads.")] = None,
    causation: Annotated[
        bool, typer.Option("--causation", help="Bound PN, PS and PNS of always:VALUE instead.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the result in this PNG, SVG or PDF file.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the folds and of resampling.")] = 0,
    json: Json = False,
) -> None:
    """Estimate what another policy would have earned, from a log of past decisions."""
    from woulda._base import printing as tables
    from woulda.envs.logs.log import Log
    from woulda.offline.offpolicy.api import evaluate

    steps = {"episode": episode, "step": step, "terminated": terminated, "imposed": imposed, "intent": intent}
    read = Log(log, action=action, reward=reward, propensity=propensity, context=context or (), **steps)
    read = read.of_kind(kind)
    if causation:
        from woulda.offline.offpolicy.confounded.causation import causation_bounds

        if not policy.startswith("always:"):
            raise WouldaError("--causation asks about one action. Name it: --policy always:VALUE.")
        table = causation_bounds(read, policy.removeprefix("always:").strip())
        print(tables.to_json(table) if json else tables.to_terminal(table))
        return
    found = evaluate(
        read,
        policy,
        discount=discount,
        estimators=estimator,
        group=group,
        bins=read_bins(bins),
        cap=cap,
        reward_range=reward_range,
        graph=graph,
        model=model,
        sensitivity=odds_ratio or sensitivity,
        instrument=instrument,
        proxy=proxy,
        seed=seed,
    )
    print(tables.to_json(found.table()) if json else found)
    if json:
        typer.echo("\n".join([found.headline, *found.notes]), err=True)
    if plot:
        from woulda._base import style

        style.save(found.plot(), plot)


def read_bins(text: str | None) -> int | list[float] | None:
    """The value of `--bins`: a count, or edges."""
    if text is None:
        return None
    try:
        return [float(edge) for edge in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise WouldaError(f"Cannot read --bins {text}. Give a count, such as 5, or edges, such as 0,10,20.") from None
