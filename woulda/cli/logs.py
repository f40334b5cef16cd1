"""The commands about logs and tables: `collect`, `evaluate`, `replay`, `fit` and `discover`."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from woulda.cli.options import Json, Model, Set, parse_assignments
from woulda.errors import WouldaError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from woulda.envs.logs.log import Log
    from woulda.scm_core.graphs.graph import Graph

_EPISODES_SHOWN = 20


def _column(meaning: str) -> Any:
    """An option that names a column."""
    return typer.Option(metavar="COL", help=meaning)


LogFile = Annotated[Path, typer.Argument(help="A CSV, gzipped CSV, Parquet or .xlsx file, one row a decision.")]
Action = Annotated[str | None, _column("The action taken.")]
Decision = Annotated[
    list[str] | None,
    typer.Option(metavar="COL=SEEN", help="Instead of --action, each decision in order, and what it saw: X2=S1,X1."),
]
Reward = Annotated[str, _column("The reward that followed.")]
Propensity = Annotated[
    list[str] | None, _column("The logging policy's probability of the action. Of each decision: X1=p1, repeated.")
]
Context = Annotated[list[str] | None, _column("Seen before acting. Write a,b or repeat it.")]
Categorical = Annotated[
    list[str] | None, _column("Holds categories, even if they are numbers. Write a,b or repeat it.")
]
MissingRewards = Annotated[
    Literal["drop", "weight"] | None, typer.Option(help="Drop their rows, or weight the others to stand for them.")
]
Encoding = Annotated[str | None, typer.Option(help="Of a CSV file that is not UTF-8, UTF-16 or Windows-1252.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook. Default: the first.")]
Imposed = Annotated[list[str] | None, _column("In a pooled log, whether the action was experimental.")]
Allowed = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CONDITION", help="Which actions could be taken: 'X <= stock'. Of each decision: 'X2=X2 < 2'."
    ),
]
Kind = Annotated[str | None, typer.Option(help="natural or imposed: how all the logged actions were chosen.")]
Bins = Annotated[str | None, typer.Option(help="Cut the action into this many ranges, or at edges: 0,10,20.")]
Episode = Annotated[str | None, _column("The episode, in a sequential log.")]
Step = Annotated[str | None, _column("Orders each episode's rows, if they are not in order.")]
Terminated = Annotated[str | None, _column("Whether the step ended its episode, as a cut-off does not.")]


def collect_command(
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
    assignments: Set = None,
) -> None:
    """Play a policy in a problem or a Gymnasium environment, and save the log."""
    from woulda.envs.external import any_problem, is_gymnasium_id
    from woulda.envs.logs.collect import collect
    from woulda.envs.logs.log import Log
    from woulda.envs.problem import Problem
    from woulda.scm_core.noise import noise_key

    if out is None and minari is None:
        raise WouldaError("Say where the log goes: --out log.csv, or --minari woulda/log-v0.")
    changes = parse_assignments(assignments)
    loaded = any_problem({**changes, "gym": problem}) if is_gymnasium_id(problem) else Problem.load(problem, **changes)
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
    rows = "episodes" if log.decisions else "steps"
    typer.echo(f"Wrote {len(log):,} {rows} to {out or minari}. Its columns: {_as_options(log)}", err=True)


def _as_options(log: "Log") -> str:
    """The options that name a log's columns."""
    given = [("decision", f"{name}={','.join(sees)}".removesuffix("=")) for name, sees in log.decisions.items()]
    for role, named in log.roles.items():
        if isinstance(named, str):
            given.append((role, named))
        elif isinstance(named, Mapping) and role == "imposed" and len(named) > len({*named.values()}) == 1:
            given.append((role, next(iter(named.values()))))
        elif isinstance(named, Mapping) and role != "decisions":
            given += [(role, f"{decision}={column}") for decision, column in named.items()]
    given += [] if log.decisions else [("context", name) for name in log.context]
    return " ".join(f"--{option} {shlex.quote(value)}" for option, value in given)


def read_decisions(action: str | None, decisions: list[str] | None, **own: list[str] | None) -> dict[str, Any]:
    """The roles that `--action` or `--decision` names, and those of which each decision has its `own`."""
    roles: dict[str, Any] = {"action": action} if action else {}
    if not decisions:
        return roles | {role: given[-1] for role, given in own.items() if given}
    roles["decisions"] = {}
    for text in decisions:
        name, _, sees = map(str.strip, text.partition("="))
        if name in roles["decisions"]:
            raise WouldaError(f"--decision names {name} twice. List all that it saw at once, as in {name}=a,b.")
        roles["decisions"][name] = [sees] if sees else []
    for role, given in own.items():
        what = "CONDITION" if role == "allowed" else "COL"
        pairs = [re.split("(?<![<>=!])=(?!=)", text, maxsplit=1) for text in given or ()]
        if all(len(pair) == 2 for pair in pairs):
            roles[role] = {decision.strip(): column.strip() for decision, column in pairs} or None
        elif len(pairs) == 1 and (role == "imposed" or len(decisions) == 1):
            roles[role] = pairs[0][0]
        else:
            raise WouldaError(f"Each decision has its own {role}. Write --{role} DECISION={what} for each.")
    return roles


def evaluate_command(
    log: LogFile,
    reward: Reward,
    policy: Annotated[
        str, typer.Option(help="uniform, always:VALUE, a column, an expression, 'X1 = RULE; X2 = RULE', or a file.")
    ],
    action: Action = None,
    decision: Decision = None,
    against: Annotated[str | None, typer.Option(help="The policy to compare with. Default: the logged one.")] = None,
    among: Annotated[str | None, typer.Option(help="Ask about the rows where this holds, such as 'drug == 1'.")] = None,
    propensity: Propensity = None,
    context: Context = None,
    categorical: Categorical = None,
    missing_rewards: MissingRewards = None,
    episode: Episode = None,
    step: Step = None,
    terminated: Terminated = None,
    intent: Annotated[list[str] | None, _column("The action that would have come naturally.")] = None,
    imposed: Imposed = None,
    allowed: Allowed = None,
    kind: Kind = None,
    discount: Annotated[float | None, typer.Option(help="On later rewards. Default: the model's, or 1.")] = None,
    group: Annotated[str | None, _column("Clusters intervals and folds, such as by user.")] = None,
    bins: Bins = None,
    cap: Annotated[float | None, typer.Option(help="The largest weight allowed.")] = None,
    estimator: Annotated[list[str] | None, typer.Option(help="Only this estimator. Repeat it for more.")] = None,
    graph: Annotated[str | None, typer.Option(help="A causal graph, as text, a text file or a model.")] = None,
    model: Annotated[str | None, typer.Option(help="A problem in which to replay the log.")] = None,
    reward_range: Annotated[tuple[float, float] | None, typer.Option(help="For bounds. Default: as logged.")] = None,
    sensitivity: Annotated[bool, typer.Option("--sensitivity", help="Bounds as hidden confounding grows.")] = False,
    odds_ratio: Annotated[list[float] | None, typer.Option(help="Sensitivity at this odds ratio only.")] = None,
    instrument: Annotated[str | None, _column("Sways the action, and has no other path to the reward.")] = None,
    proxy: Annotated[str | None, _column("A second reading of the hidden state that the context reads.")] = None,
    causation: Annotated[
        bool, typer.Option("--causation", help="Bound PN, PS and PNS of always:VALUE instead.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the result in this PNG, SVG or PDF file.")] = None,
    balance: Annotated[bool, typer.Option("--balance", help="Print the standardised differences too.")] = False,
    plot_propensities: Annotated[Path | None, typer.Option(help="Draw the overlap in this file.")] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="Effects by this column or condition. Write a,b to cross, or repeat it.")
    ] = None,
    by_row: Annotated[Path | None, typer.Option(help="Write each row's effect to this CSV or Parquet file.")] = None,
    plot_uplift: Annotated[Path | None, typer.Option(help="Draw the uplift curve of those effects.")] = None,
    row_learner: Annotated[str, typer.Option(help="Of those effects: dr-learner, dragonnet or cevae.")] = "dr-learner",
    seed: Annotated[int, typer.Option(help="Seed of the folds and of resampling.")] = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Estimate what another policy would have earned, from a log of past decisions."""
    import polars as pl

    from woulda._base import printing
    from woulda._base.tables import write_table
    from woulda.envs.logs.log import Log
    from woulda.offline.offpolicy.api import evaluate
    from woulda.offline.offpolicy.effects import require_learner

    _check_outputs([plot, plot_propensities, plot_uplift], by_row)
    require_learner(row_learner)
    if row_learner != "dr-learner" and not (by_row or plot_uplift):
        raise WouldaError(
            f"--row-learner needs --by-row or --plot-uplift. For the mean, write --estimator {row_learner}."
        )
    require_action(action, decision)
    roles = read_decisions(action, decision, propensity=propensity, imposed=imposed, intent=intent, allowed=allowed)
    roles |= {"episode": episode, "step": step, "terminated": terminated}
    roles |= {"categorical": categorical, "encoding": encoding, "sheet": sheet}
    read = Log(log, reward=reward, context=context, **roles).of_kind(kind)
    if causation:
        from woulda.offline.causation import causation_bounds

        if against or among or missing_rewards:
            raise WouldaError("--causation asks about whole logs. Leave out --against, --among and --missing-rewards.")
        if plot or plot_propensities or plot_uplift or balance or by or by_row:
            raise WouldaError("--causation prints one table. Leave out the plots, --balance, --by and --by-row.")
        if not policy.startswith("always:"):
            raise WouldaError("--causation asks about one action. Name it: --policy always:VALUE.")
        table = causation_bounds(read, policy.removeprefix("always:").strip())
        print(printing.to_json(table) if as_json else printing.to_terminal(table))
        return
    if by or by_row or plot_uplift:
        from woulda.offline.offpolicy.evaluation import require_adjustable

        require_adjustable(
            read.sequential or bool(read.decisions), not read.propensity and bool(model or instrument or proxy)
        )
        policies = None if graph or model else [policy, *filter(None, [against])]
        _check_effects(read, policies, among, by or [], bool(by_row or plot_uplift))
    found = evaluate(
        read,
        policy,
        against=against,
        among=among,
        missing_rewards=missing_rewards,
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
    _draw(found.plot, plot)
    _draw(found.plot_propensities, plot_propensities)
    parts = [found.by_subgroup(each) for each in by or ()]
    if as_json and parts:
        named = [
            part.table().select(pl.lit(part.by).alias("by"), pl.all(), p_value=pl.lit(part.p_value, pl.Float64))
            for part in parts
        ]
        print(printing.to_json(pl.concat(named)))
    else:
        print(printing.to_json(found.table()) if as_json else "\n\n".join(map(str, [found, *parts])))
    if as_json:
        typer.echo("\n".join([found.headline, *found.notes]), err=True)
    if balance:
        typer.echo(f"\nStandardised differences:\n{printing.to_terminal(found.balance())}", err=as_json)
    if by_row or plot_uplift:
        effects = found.by_row(row_learner)
        typer.echo(f"\n{effects}", err=as_json)
        if by_row:
            write_table(effects.table(), by_row)
        _draw(effects.plot, plot_uplift)


def require_action(action: str | None, decisions: list[str] | None) -> None:
    """Refuse a log whose actions have no column."""
    if not (action or decisions):
        raise WouldaError("Name the column of the actions with --action, or each of several with --decision.")


def _check_outputs(figures: Sequence[Path | None], table: Path | None = None) -> None:
    """Refuse, before the work, files that could not be written after it."""
    from woulda._base.tables import writable_suffix

    for path in filter(None, figures):
        from woulda._base import style

        style.require_format(path.suffix.lower())
    if table:
        writable_suffix(table)
    paths = [path.resolve() for path in (*figures, table) if path]
    for path in paths:
        if paths.count(path) > 1 or path.is_dir():
            raise WouldaError(f"{path} is a folder, or is named twice. Give each output a file of its own.")


def _check_effects(log: "Log", policies: list[str] | None, among: str | None, by: list[str], by_row: bool) -> None:
    """Refuse, before the work, effects that the options rule out. With no `policies`, any column may be context."""
    from woulda.offline.offpolicy.condition import Condition
    from woulda.offline.offpolicy.effects import require_by_context
    from woulda.offline.offpolicy.subgroups import columns_by
    from woulda.offline.offpolicy.target import TargetPolicy

    condition = None if among is None else Condition(among, log)
    context = log.table.columns
    if policies:
        context = [*log.context, *filter(None, [log.intent]), *(condition.columns if condition else ())]
        context += [name for policy in policies for name in TargetPolicy(policy, log, None).columns]
    if by_row:
        require_by_context(bool(context), condition is not None and condition.reads_action)
    for each in by:
        columns_by(log, each, context)


def _draw(figure: Callable[[], "Figure"], path: Path | None) -> None:
    if path:
        from woulda._base import style

        style.save(figure(), path)


def read_bins(text: str | None) -> int | list[float] | None:
    """The value of `--bins`: a count, or edges."""
    if text is None:
        return None
    try:
        return [float(edge) for edge in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise WouldaError(f"Cannot read --bins {text}. Give a count, such as 5, or edges, such as 0,10,20.") from None


def replay_command(
    model: Model,
    log: Annotated[Path, typer.Argument(help="A log with the model's names, such as `woulda collect` writes.")],
    at: Annotated[
        list[str] | None, typer.Option(metavar="STEP=ACTION", help="Act so at this step or decision.")
    ] = None,
    policy: Annotated[str, typer.Option(help="At other steps: logged, natural, or any of evaluate's.")] = "logged",
    kind: Kind = None,
    episode: Annotated[str | None, typer.Option(help="Only this episode, or row of a bandit's log (from 0).")] = None,
    draws: Annotated[
        int | None, typer.Option(help="Replays of each. Default: up to 1,000, and 100,000 in all.")
    ] = None,
    transport: Annotated[str | None, typer.Option(help="Add counterfactuals by transport: plan or affine.")] = None,
    assignments: Set = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the first episode in this PNG, SVG or PDF file.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the posterior's draws.")] = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every episode's row as JSON.")] = False,
) -> None:
    """Replay logged episodes on their own noise: what if the action at some step had been another?"""
    import polars as pl

    from woulda._base import printing
    from woulda._base.tables import read_as_written
    from woulda.envs.logs.histories import as_log
    from woulda.envs.problem import Problem
    from woulda.offline.replay import replay

    _check_outputs([plot])
    changes = parse_assignments(at)
    problem = Problem.load(model, **parse_assignments(assignments))
    if not problem.roles.decisions and not all(step.isdecimal() for step in changes):
        raise WouldaError("Write --at STEP=ACTION, with steps counted from 0, such as --at 2=1.")
    read = as_log(problem, read_as_written(log, encoding=encoding, sheet=sheet))
    if draws is None:
        episodes = read.episodes if episode is None else 1
        draws = min(max(100_000 // episodes, 1), 1000)
    actions = {int(step) if step.isdecimal() else step: action for step, action in changes.items()}
    found = replay(
        problem, read, policy, kind=kind, at=actions, episode=episode, draws=draws, transport=transport, seed=seed
    )
    table = found.table()
    replayed = printing.plus_minus(found.value, found.stderr)
    logged = printing.number(found.factual.mean())
    fitted = " in a fitted model" if problem.scm.fitted else ""
    headline = f"Mean return: {logged} as logged, {replayed} replayed{fitted} ({draws:,} draws each; {found.reading})."
    if transport:
        headline += f" By transport: {printing.number(table['transported'].to_numpy().mean())}."
    if as_json:
        print(printing.to_json(table))
    elif len(table) > _EPISODES_SHOWN:
        change = (pl.col("counterfactual") - pl.col("factual")).abs()
        print(f"The {_EPISODES_SHOWN} of {len(table):,} episodes that change most:")
        print(printing.to_terminal(table.sort(change, descending=True, maintain_order=True).head(_EPISODES_SHOWN)))
    else:
        print(printing.to_terminal(table))
    typer.echo(headline, err=as_json)
    _draw(found.plot, plot)


def fit_command(
    data: LogFile,
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write.")],
    graph: Annotated[
        str | None, typer.Option(help="Edges such as 'segment -> price -> margin', or a file. Decisions need none.")
    ] = None,
    action: Annotated[
        str | None, _column("The action. With the reward, it makes the model a decision problem.")
    ] = None,
    decision: Decision = None,
    reward: Annotated[str | None, _column("The reward.")] = None,
    context: Context = None,
    categorical: Categorical = None,
    propensity: Propensity = None,
    imposed: Imposed = None,
    allowed: Allowed = None,
    episode: Episode = None,
    step: Step = None,
    terminated: Terminated = None,
    discount: Annotated[float, typer.Option(help="The discount on later rewards.")] = 1.0,
    known: Annotated[
        list[str] | None, typer.Option(metavar="NAME=EXPRESSION", help="An equation that you know. Repeat it for more.")
    ] = None,
    missing_rewards: MissingRewards = None,
    kind: Annotated[str, typer.Option(help="auto, tables, linear, neural or ncm.")] = "auto",
    bins: Bins = None,
    coupling: Annotated[str, typer.Option(help="For counterfactuals: auto, categorical or gumbel_max.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Seed of the held-out rows.")] = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Fit a model to a table and a causal graph, print each equation's scores, and save it as a model file."""
    from woulda.envs.problem import Problem
    from woulda.offline.fitting.api import fit

    named = read_decisions(action, decision, propensity=propensity, imposed=imposed, allowed=allowed)
    named |= {"reward": reward, "context": context, "episode": episode, "step": step, "terminated": terminated}
    named |= {"categorical": categorical, "encoding": encoding, "sheet": sheet}
    roles: Any = {role: name for role, name in named.items() if name}
    settings: Any = {
        "known": _read_equations(known or []),
        "missing_rewards": missing_rewards,
        "kind": kind,
        "bins": read_bins(bins),
        "coupling": coupling,
        "discount": discount,
        "seed": seed,
    }
    model = fit(data, graph, name=out.stem, **settings, **roles)
    model.save(out)
    print((model.scm if isinstance(model, Problem) else model).fitted)
    typer.echo(f"Wrote {out}. To see it: woulda show {out}", err=True)


def _read_equations(texts: list[str]) -> dict[str, str]:
    """The values of `--known`."""
    equations = {}
    for text in texts:
        name, equals, expression = text.partition("=")
        if not equals:
            raise WouldaError(f"Cannot read --known {text!r:.80}. Write NAME=EXPRESSION, such as 'y = 2 * x'.")
        equations[name.strip().strip("`")] = expression.strip()
    return equations


def discover_command(
    data: Annotated[Path, typer.Argument(help="A CSV, Parquet or .xlsx table, one column a variable.")],
    method: Annotated[
        str | None,
        typer.Option(
            help="pc, fci, ges, lingam, equal-variance, notears, anm, pnl, score, diffan or pcmci. "
            "Default: pc, or ges if any target is known."
        ),
    ] = None,
    column: Annotated[list[str] | None, typer.Option(help="Use these: a,b or repeat it. Default: all.")] = None,
    categorical: Categorical = None,
    require: Annotated[list[str] | None, typer.Option(help="Arrows that the graph has: 'a -> b; b -> c'.")] = None,
    forbid: Annotated[list[str] | None, typer.Option(help="Arrows that it lacks. '* -> a' is all into a.")] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COL[=A,B]", help="A and B were set where COL is true. Alone: its targets are unknown."),
    ] = None,
    problem: Annotated[str | None, typer.Option(help="The problem of a trace, or of arms that are vectors.")] = None,
    episode: Annotated[str | None, _column("For pcmci, what tells episodes apart. Default: episode.")] = None,
    lags: Annotated[int, typer.Option(help="For pcmci, how many steps back a cause may lie.")] = 1,
    alpha: Annotated[float, typer.Option(help="The level of the independence tests.")] = 0.01,
    test: Annotated[
        str | None, typer.Option(help="chisq, fisherz, rcot or kci. By default, chosen from the columns.")
    ] = None,
    depth: Annotated[int, typer.Option(help="The most columns that a test holds fixed.")] = 4,
    truth: Annotated[str | None, typer.Option(help="A model, or a graph's text or file, to compare with.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the rows where not all are used.")] = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Draw to a .png, .svg or .pdf file.")] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Learn a causal graph from a table. Directions that the data cannot settle stay open."""
    from woulda._base.tables import column_names, read_table
    from woulda.offline.discovery import discover
    from woulda.offline.discovery.learned import MEANINGS

    true_graph = None if truth is None else _true_graph(truth)
    rows = read_table(data, encoding=encoding, sheet=sheet, categorical=categorical or ())
    chosen = column_names(column, rows.columns) or None
    learned = discover(
        rows,
        method,
        columns=chosen,
        require=require or (),
        forbid=forbid or (),
        targets=_targets(target or (), rows.columns),
        problem=problem,
        episode=episode,
        lags=lags,
        alpha=alpha,
        test=test,
        depth=depth,
        seed=seed,
    )
    if true_graph is not None and column:
        true_graph = true_graph.project(learned.nodes)
    distances = None if true_graph is None else learned.compare(true_graph)
    if out:
        learned.draw(out)
    if as_json:
        edges, targets = ([edge._asdict() for edge in each] for each in (learned.edges, learned.targets))
        found = {"nodes": learned.nodes, "edges": edges, "notes": learned.notes, "distances": distances}
        print(json.dumps({**found, "targets": targets}))
        return
    print("\n".join(map(str, learned.edges)) or "No edges were found.", end="\n\n")
    for kind in sorted({edge.kind for edge in learned.edges} & MEANINGS.keys()):
        print(f"{kind} means that {MEANINGS[kind]}.")
    print(*learned.notes, sep="\n")
    if distances:
        print("\nSHD {shd}: {missing} missing, {extra} extra, {wrong} wrong, {undetermined} open.".format(**distances))
        print("SID {sid}: of {effects} pairwise effects, that many come out wrong or unknown.".format(**distances))


def _targets(texts: Sequence[str], columns: Sequence[str]) -> dict[str, list[str] | None]:
    given: dict[str, list[str]] = {}
    for text in texts:
        name, _, names = (text, "", "") if text in columns else text.partition("=")
        given.setdefault(name.strip(), []).extend([names.strip()] if names.strip() else [])
    return {name: names or None for name, names in given.items()}


def _true_graph(source: str) -> "Graph":
    from woulda._base.files import read_text
    from woulda.envs.problem import open_model
    from woulda.scm_core.files import is_model_file
    from woulda.scm_core.graphs.graph import Graph

    if os.path.isfile(source):  # noqa: PTH113, since Path.is_file raises on a long text
        if not is_model_file(Path(source)):
            return Graph.parse(read_text(Path(source)))
    elif re.search("->|<-|[→←↔{;]", source):
        return Graph.parse(source)
    scm, _ = open_model(source, {})
    return scm.graph
