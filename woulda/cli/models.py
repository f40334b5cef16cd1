"""The commands about models: `list`, `show`, `query`, `bounds` and `sample`."""

import dataclasses
import json
import math
import re
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from woulda.cli.options import Json, Model, Set, parse_assignments
from woulda.errors import WouldaError, printable

if TYPE_CHECKING:
    from woulda.envs.problem import Problem
    from woulda.scm_core.model import SCM

Unroll = Annotated[int | None, typer.Option(help="Unroll a sequential model: V becomes V_0, V_1...")]

_LINE_WIDTH = 400
_RULE_WIDTH = 118
_LINES_IN_A_SECTION = 60
_OPTIMA = {
    "observational": "acting on intent",
    "interventional": "the best policy that is blind to intent",
    "counterfactual": "the best policy that sees its intent",
}


def list_command(as_json: Json = False) -> None:
    """List the problems, textbook models, agents and studies."""
    from woulda.agents.registry import built_in
    from woulda.envs import catalogue_index
    from woulda.experiments import studies
    from woulda.scm_core import textbook

    sections = {
        "problems": {name: catalogue_index.description(name) for name in catalogue_index.names()},
        "models": textbook.names(),
        "agents": {name: entry.factory.__doc__ or "" for name, entry in built_in().items()},
        "studies": studies.names(),
    }
    firsts = {
        title: {name: " ".join(text.split("\n\n")[0].split()) for name, text in entries.items()}
        for title, entries in sections.items()
    }
    if as_json:
        print(json.dumps(firsts, indent=1))
        return
    for title, entries in firsts.items():
        print(title.capitalize())
        for name, text in entries.items():
            print(f"  {name:<28}{textwrap.shorten(text, 88, placeholder='...')}")
        print()


def show_command(
    model: Model,
    assignments: Set = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Draw the graph to a .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with nothing cut short.")] = False,
) -> None:
    """Print a model's equations and graph and, if it is a problem, its roles, three optima and best policy."""
    from woulda.envs.problem import open_model

    scm, problem = open_model(model, parse_assignments(assignments))
    if out:
        scm.graph.draw(out, highlight={problem.roles.reward} & {*scm.graph.nodes} if problem else ())
        typer.echo(f"Drew the graph in {out}.", err=True)
    facts = _model_facts(scm) | (_problem_facts(problem) if problem else {})
    print(_json(facts) if as_json else _readable(facts))


def _model_facts(scm: "SCM") -> dict[str, Any]:
    from woulda.scm_core.base import TABLES

    tables = {table: dict(getattr(scm, table)) for table in TABLES}
    lists = {"evidence": list(scm.evidence), "hidden": list(scm.hidden), "graph": scm.graph.statements()}
    fitted = {"fitted": str(scm.fitted).splitlines()} if scm.fitted else {}
    return {"name": scm.name, "description": scm.description.splitlines(), **fitted, **tables, **lists}


def _problem_facts(problem: "Problem") -> dict[str, Any]:
    from woulda.envs.truth.best_policy import best_policy

    roles = problem.roles.model_dump(exclude_defaults=True) | {
        "arms": len(problem.arms) or problem.arms.unlisted or str(problem.arms).removesuffix(" actions")
    }
    optimum = dataclasses.asdict(problem.optimum)
    optimum |= {key: None for key in _OPTIMA if not math.isfinite(optimum[key])}
    facts: dict[str, Any] = {"problem": roles, "optimum": optimum}
    blind = best_policy(problem.truth, problem.intervened, sees_intent=False)
    gains = problem.reveals_intent and not math.isclose(problem.optimum.counterfactual, problem.optimum.interventional)
    aware = best_policy(problem.truth, problem.intervened, sees_intent=True) if gains else []
    if problem.optimum.kind != "unavailable":
        facts["best_policy"] = blind or ["No rule is known: it must remember its episode, or infer a hidden cause."]
    if aware and aware != blind:
        facts["best_policy_with_intent"] = aware
    return facts


def _json(value: Any) -> str:
    from woulda.scm_core.language.parser import shown

    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else shown(other))


def _readable(facts: dict[str, Any]) -> str:
    sections = [_cut(facts.pop("name"))]
    for title, content in facts.items():
        if title == "optimum":
            lines = _optima(content)
        elif title.startswith("best_policy"):
            wrapped = (
                textwrap.wrap(line, _RULE_WIDTH, subsequent_indent="    ", break_on_hyphens=False) for line in content
            )
            lines = [part for parts in wrapped for part in parts]
        elif isinstance(content, dict):
            lines = [f"{key} = {value if isinstance(value, str) else _json(value)}" for key, value in content.items()]
        else:
            lines = content
        if len(lines) > _LINES_IN_A_SECTION:
            left_out = len(lines) - _LINES_IN_A_SECTION
            lines = [*lines[:_LINES_IN_A_SECTION], f"... and {left_out:,} more, which --json prints"]
        if lines:
            sections.append("\n".join([title.replace("_", " ").capitalize(), *(f"  {_cut(line)}" for line in lines)]))
    return "\n\n".join(sections)


def _optima(optimum: dict[str, Any]) -> list[str]:
    error = f", standard error {optimum['stderr']:.2g}" if optimum["stderr"] else ""
    lines = [f"{key:<16}{optimum[key]:<12.6g}{how}" for key, how in _OPTIMA.items() if optimum[key] is not None]
    return [*lines, *textwrap.wrap(f"({optimum['kind']}{error}) {optimum['note']}", _LINE_WIDTH)]


def _cut(line: str) -> str:
    """One line of bounded length, with nothing in it that a terminal would obey."""
    shown = " ".join(line.split()) if "\n" in line else line.rstrip()
    if len(shown) > _LINE_WIDTH:
        shown = f"{shown[:_LINE_WIDTH]} ..."
    return printable(shown)


def query_command(
    model: Model,
    query: Annotated[str, typer.Argument(help='Such as "P(Y=1 | do(X=0))" or "E[Y[X=1] - Y[X=0] | X=1]".')],
    assignments: Set = None,
    steps: Unroll = None,
    samples: Annotated[int, typer.Option(help="How many draws, where no exact method applies.")] = 100_000,
    seed: Annotated[int, typer.Option(min=0, help="Of those draws.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: value, stderr and method.")] = False,
) -> None:
    """Ask a model for a probability, a distribution, a mean or a variance."""
    from woulda.envs.problem import open_model
    from woulda.scm_core.model import answer_of
    from woulda.scm_core.queries.answer import outcome_text

    scm, _ = open_model(model, parse_assignments(assignments))
    answer = answer_of(scm if steps is None else scm.unroll(steps), query, samples, seed, once=True)
    value = answer.value
    if isinstance(value, dict):
        value = {outcome_text(outcome): probability for outcome, probability in value.items()}
    facts = {"value": value, "stderr": answer.stderr, "method": answer.method}
    print(json.dumps(facts | ({"bounds": answer.bounds} if answer.bounds else {})) if as_json else answer)


def bounds_command(
    query: Annotated[str, typer.Argument(help='Such as "E[Y[X=1] - Y[X=0]]" or "P(Y[X=0]=0 | X=1, Y=1)".')],
    data: Annotated[str | None, typer.Argument(help="Observations: a table, or a model's file or name.")] = None,
    graph: Annotated[
        str | None, typer.Option(help="Edges such as 'X -> Y; X <-> Y', or a file. By default, the model's.")
    ] = None,
    experiment: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES=DATA", help="A table or model in which X, or X,Z, was set. Repeat it for more."),
    ] = None,
    weight: Annotated[str | None, typer.Option(help="The column of counts, or of exact probabilities.")] = None,
    values: Annotated[
        list[str] | None, typer.Option(metavar="NAME=[A,B]", help="All values of a variable, if the data lack some.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="The level of the interval, for sampled rows.")] = 0.95,
    seconds: Annotated[float, typer.Option(help="The most time for the solvers.")] = 20.0,
    neural: Annotated[bool, typer.Option("--neural", help="Add the test by neural causal models.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Of those models' first weights.")] = 0,
    lowest: Annotated[Path | None, typer.Option(help="Write the model that attains the lower bound.")] = None,
    highest: Annotated[Path | None, typer.Option(help="Write the model that attains the upper bound.")] = None,
    as_json: Json = False,
) -> None:
    """Bound a query, over all models with a graph that give some observations and experiments."""
    from woulda.offline.inputs import as_graph

    if lowest and highest and lowest.resolve() == highest.resolve():
        raise WouldaError(f"--lowest and --highest both name {lowest}. Give each model a file of its own.")
    observed = None if data is None else _table_or_model(data)
    experiments: dict[tuple[str, ...], Path | SCM] = {}
    for text in experiment or ():
        names, equals, source = text.partition("=")
        key = tuple(name.strip() for name in names.split(","))
        if not equals or key in experiments:
            raise WouldaError(f"Cannot use --experiment {text!r:.80}. Write NAMES=FILE, once for each set of names.")
        experiments[key] = _table_or_model(source)
    if graph is None and (observed is None or isinstance(observed, Path)):
        raise WouldaError("Bounds from tables need a causal graph. Give one, such as --graph 'X -> Y; X <-> Y'.")
    options: dict[str, Any] = {"confidence": confidence, "seconds": seconds, "neural": neural, "seed": seed}
    options |= {"experiments": experiments, "weight": weight, "values": parse_assignments(values)}
    found = as_graph(graph or observed or "").bounds(query, observed, **options)
    facts = {key: getattr(found, key) for key in ("low", "high", "sharp", "method", "interval", "confidence", "note")}
    if found.neural:
        facts["neural"] = found.neural._asdict()
    print(json.dumps(facts) if as_json else "\n".join(map(printable, str(found).splitlines())))
    for model, path in zip(found.models() if lowest or highest else (), (lowest, highest), strict=False):
        if path:
            model.save(path)
            typer.echo(f"Wrote {path}.", err=True)


def _table_or_model(source: str) -> "Path | SCM":
    from woulda.envs.problem import open_model
    from woulda.scm_core.files import is_model_file

    path = Path(source)
    is_table = not is_model_file(path) and (path.suffix or path.exists())
    return path if is_table else open_model(source, {})[0]


def sample_command(
    model: Model,
    rows: Annotated[int, typer.Option("--rows", "-n", help="How many rows.")] = 1000,
    do: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable to a value or an expression.")
    ] = None,
    given: Annotated[str | None, typer.Option(help='Evidence such as "X=1, Y=0", which holds before any --do.')] = None,
    assignments: Set = None,
    steps: Unroll = None,
    hidden: Annotated[bool, typer.Option("--hidden", help="Add the noise and the hidden variables.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same rows.")] = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A .csv, .csv.gz or .parquet file.")] = None,
) -> None:
    """Draw rows from a model. Without --out, they are printed as CSV."""
    from woulda._base.spreadsheets import guarded
    from woulda._base.tables import write_table
    from woulda.envs.problem import open_model
    from woulda.scm_core.queries.syntax import read_settings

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
