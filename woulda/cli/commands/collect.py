"""`woulda collect`: a log of a policy playing a problem."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from woulda.cli.commands import Model, Set, parse_assignments
from woulda.errors import WouldaError


def command(
    problem: Model,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A .csv, .csv.gz or .parquet file.")] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help="natural (the default), uniform, always:VALUE, an expression or a file. Repeat it to pool."),
    ] = None,
    episodes: Annotated[int, typer.Option("--episodes", "-n", help="Episodes of each policy.")] = 1000,
    intent: Annotated[bool, typer.Option("--intent", help="Log the natural action too.")] = False,
    record: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Log this observed variable too.")] = None,
    minari: Annotated[str | None, typer.Option(metavar="ID", help="Export to Minari, such as woulda/log-v0.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of all noise.")] = 0,
    set_: Set = None,
) -> None:
    """Play a policy in a problem, and save the log."""
    from woulda.envs.logs.collect import collect
    from woulda.envs.logs.log import Log
    from woulda.envs.problem import Problem
    from woulda.scm_core.noise import noise_key

    if out is None and minari is None:
        raise WouldaError("Say where the log goes: --out log.csv, or --minari woulda/log-v0.")
    loaded = Problem.load(problem, **parse_assignments(set_))
    policies = policy or ["natural"]
    seeds = [seed, *(abs(int(noise_key(seed, "pooled", str(place)))) for place in range(1, len(policies)))]
    logs = [
        collect(loaded, each, episodes, seed=own, intent=intent, record=record or ())
        for each, own in zip(policies, seeds, strict=True)
    ]
    log = logs[0] if len(logs) == 1 else Log.pool(*logs)
    if minari:
        log.to_minari(minari, loaded)
    if out:
        log.save(out)
    roles = {role: str(name) for role, name in log.roles.items() if name and role not in ("context", "feedback")}
    flags = [f"--{role} {shlex.quote(name)}" for role, name in [*roles.items(), *(("context", c) for c in log.context)]]
    typer.echo(f"Wrote {len(log):,} steps to {out or minari}. Its columns: {' '.join(flags)}", err=True)
