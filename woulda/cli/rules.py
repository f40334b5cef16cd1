"""The command `learn-policy`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from woulda.cli import logs
from woulda.cli.options import Json
from woulda.errors import WouldaError


def learn_policy_command(
    log: logs.LogFile,
    reward: logs.Reward,
    action: logs.Action = None,
    decision: logs.Decision = None,
    context: logs.Context = None,
    propensity: logs.Propensity = None,
    depth: Annotated[int, typer.Option(help="The most questions that the rule asks of a row.")] = 2,
    reads: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="The rule may ask about these only. Write a,b or repeat it.")
    ] = None,
    cost: Annotated[
        list[str] | None, typer.Option(metavar="ACTION=COST", help="In the reward's units. Repeat it for more.")
    ] = None,
    holdout: Annotated[float, typer.Option(help="The share of the rows that is kept for valuing the rule.")] = 0.5,
    group: Annotated[str | None, typer.Option(metavar="COL", help="Holds out whole groups, such as users.")] = None,
    categorical: logs.Categorical = None,
    missing_rewards: logs.MissingRewards = None,
    episode: logs.Episode = None,
    imposed: logs.Imposed = None,
    allowed: logs.Allowed = None,
    bins: logs.Bins = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the rule to this file, for --policy.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the folds and of the held-out rows.")] = 0,
    encoding: logs.Encoding = None,
    sheet: logs.Sheet = None,
    as_json: Json = False,
) -> None:
    """Learn a short rule for choosing actions from a log, and value it on held-out rows."""
    from woulda._base.saving import write_whole
    from woulda.offline.offpolicy.rule import learn_policy

    logs.require_action(action, decision)
    roles: Any = logs.read_decisions(action, decision, propensity=propensity, imposed=imposed, allowed=allowed)
    roles |= {"reward": reward, "context": context, "episode": episode}
    roles |= {"categorical": categorical, "encoding": encoding, "sheet": sheet}
    rule = learn_policy(
        log,
        depth=depth,
        reads=reads,
        cost=dict(map(_read_cost, cost or ())),
        holdout=holdout,
        group=group,
        bins=logs.read_bins(bins),
        missing_rewards=missing_rewards,
        seed=seed,
        **roles,
    )
    if as_json:
        shown = {name: getattr(rule, name) for name in ("policy", "value", "low", "high", "constant")}
        print(json.dumps(shown | {"table": rule.table().to_dicts()}))
        typer.echo("\n".join([rule.headline, *rule.notes]), err=True)
    else:
        print(rule)
    if out:
        write_whole(out, f"{rule.policy}\n".encode())


def _read_cost(text: str) -> tuple[str, float]:
    action, _, cost = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if action:
            return action.strip(), float(cost)
    raise WouldaError(f"Cannot read --cost {text}. Write ACTION=COST, such as --cost coupon=0.5.")
