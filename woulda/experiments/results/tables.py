"""The tables of an experiment. `woulda.Results` describes their rows and columns."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.printing import frame, plus_minus, to_terminal
from woulda._base.statistics import IntervalEstimate
from woulda.errors import WouldaError, listing, printable
from woulda.experiments.metric_names import METRICS
from woulda.experiments.results import statistics
from woulda.experiments.results.cell import Cell, given_to, grouped, sign, why_absent
from woulda.experiments.results.measurements import Measurements

_ALSO_SHOWN = ("reward", "final_return", "success_rate")
_FUNCTIONS_SHOWN = 3  # of the user's functions of a step
_TRUTHS = {"true model", "true parent laws"}
_PROMPT = {"delay": 0, "batch": 1}
_CONCLUSIONS_SHOWN = 3  # for each cell
_PAIRED = [f"{name}{end}" for name in ("difference", "improvement") for end in ("", "_low", "_high")]
_PAIRED += ["p_value", "p_holm"]


def summary(measured: Measurements) -> pl.DataFrame:
    """Each metric's mean and standard error. Where any feedback was late, also each cell's delay and batch."""
    rows: list[tuple[Cell, dict[str, Any]]] = [
        (cell, {"metric": metric, "mean": mean, "stderr": own.errors[metric], "runs": own.runs, "steps": cell.steps})
        for cell, own in measured.summaries.items()
        for metric, mean in own.means.items()
    ]
    if any(cell.lateness != _PROMPT for cell in measured.summaries):
        rows = [(cell, row | cell.lateness) for cell, row in rows]
    return _labelled(rows, ["metric", "mean", "stderr", "runs", "steps"])


def per_run(measured: Measurements) -> pl.DataFrame:
    """Each metric's final value in each run."""
    return stacked(
        (cell, metric, {"run": np.arange(len(values)), "value": values})
        for cell, block in measured.scores()
        for metric, values in block.finals.items()
    )


def curves(measured: Measurements, per_run: bool = False, by: str = "step") -> pl.DataFrame:
    """Each metric's mean and standard error, or each run's value, at the checkpoints where it is known."""
    pieces = []
    for cell, block in measured.curves(by, per_run):
        for metric in block.kept if per_run else block.curves:
            if per_run:
                values = block.each_run(metric)
                run, checkpoint = np.nonzero(~np.isnan(values))
                columns = {"run": run, by: block.checkpoints[checkpoint], "value": values[run, checkpoint]}
            else:
                mean, error = block.curve(metric)
                known = ~np.isnan(mean)
                columns = {by: block.checkpoints[known], "mean": mean[known], "stderr": error[known]}
            pieces.append((cell, metric, columns))
    return stacked(pieces)


def conclusions(measured: Measurements) -> pl.DataFrame:
    """All that each cell's agent concluded, and in how many runs."""
    rows = [
        (cell, {"conclusion": text, "runs": count, "share": count / own.runs})
        for cell, own in measured.summaries.items()
        for text, count in _commonest_first(own.concluded)
    ]
    return _labelled(rows, ["conclusion", "runs", "share"])


def _commonest_first(concluded: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(concluded.items(), key=lambda item: (-item[1], item[0]))


def spread(measured: Measurements, metric: str | None) -> pl.DataFrame:
    """How each cell's runs differ. One that lacks the headline of its rivals has a row of nulls."""
    rivals = grouped(measured.summaries, "problem_title").values()
    return _labelled(
        [
            (cell, {"metric": name, **(statistics.spread(finals[cell]) if cell in finals else {})})
            for cells, (name, finals) in zip(rivals, measured.finals_by_problem(metric), strict=True)
            for cell in (finals if metric else cells)
        ]
    )


def comparison(measured: Measurements, baseline: str, metric: str | None) -> pl.DataFrame:
    """Each agent against a baseline on the same problem."""
    baselines = measured.matching(baseline, None)
    titles = grouped(baselines, "agent_title")
    if len(titles) > 1:
        raise WouldaError(f"Several results match. Name the baseline as one of {listing(titles)}.")
    rivals = grouped(measured.summaries, "problem_title")
    pairs = []
    for base in baselines:
        name = measured.shared_metric(rivals[base.problem_title], metric)
        pairs.append((base, name if name in measured.summaries[base].means else measured.shared_metric([base], metric)))
    rows = differences(measured, [(base, rivals[base.problem_title], name) for base, name in pairs])
    if rows and not any(row["runs"] for row in rows.values()):
        base, name = pairs[0]
        lacking = base if name not in measured.summaries[base].means else next(iter(rows))
        reason = why_absent(name, measured.summaries[lacking].absent, lacking.steps)
        raise WouldaError(f"Cannot compare by {name!r}, which {lacking.title} lacks. {reason} Give another metric.")
    return _labelled(list(rows.items()))


def differences(measured: Measurements, races: Iterable[tuple[Cell, list[Cell], str]]) -> dict[Cell, dict[str, Any]]:
    """Each rival against the baseline of its race, in the race's metric. `p_holm` allows for all of these tests."""
    rows: dict[Cell, dict[str, Any]] = {}
    for base, rivals, name in races:
        finals = {cell: block.finals[name] for cell, block in measured.scores(rivals) if name in block.finals}
        for cell in (cell for cell in rivals if cell is not base):
            rows[cell] = {"baseline": base.agent_title, "metric": name, **dict.fromkeys(_PAIRED, math.nan), "runs": 0}
            if cell in finals and base in finals:
                error = measured.shared_error(name, cell, base)
                rows[cell] |= statistics.paired(finals[cell], finals[base], sign(name), error)
    adjusted = statistics.holm(np.array([row["p_value"] for row in rows.values()]))
    return {cell: row | {"p_holm": p} for (cell, row), p in zip(rows.items(), adjusted.tolist(), strict=True)}


def ranking(measured: Measurements, metric: str | None) -> pl.DataFrame:
    """Agents by the share of their rivals that they beat. Those that have rivals but lack the metric come last."""
    rivals = grouped(measured.summaries, "problem_title")
    metrics: dict[str, dict[str, None]] = defaultdict(dict)  # by agent

    def contests() -> Iterator[statistics.ProblemScores]:
        for cells, (name, finals) in zip(rivals.values(), measured.finals_by_problem(metric), strict=True):
            if sign(name) and len(cells) > 1:
                for cell in cells:
                    metrics[cell.agent_title][name] = None
            if sign(name) and len(finals) > 1:
                scores = {cell.agent_title: sign(name) * values for cell, values in finals.items()}
                errors = [measured.shared_error(name, cell) for cell in finals]
                yield statistics.ProblemScores(scores, errors, cells[0].seed)

    shares = statistics.win_shares(contests())
    beats = {agent: round(share.value, 12) for agent, (share, _) in shares.items()}
    ordered = sorted(beats.values())
    cells = grouped(measured.summaries, "agent_title")
    rows = []
    for agent in sorted(metrics, key=lambda agent: -beats.get(agent, -1)):
        share, problems = shares.get(agent, (IntervalEstimate(math.nan, math.nan, math.nan), 0))
        rank = 1 + len(ordered) - bisect.bisect_right(ordered, beats[agent]) if problems else None
        row = {"agent": agent, **share.columns("beats"), "rank": rank, "problems": problems}
        rows.append(row | {"metric": ", ".join(metrics[agent]), "given": given_to(*cells[agent])})
    return frame(rows, ["agent", "beats", "beats_low", "beats_high"])


def readable(measured: Measurements, metric: str | None = None, cells: list[Cell] | None = None) -> pl.DataFrame:
    """One row a cell, with mean ± standard error as text, and any published value beside it.

    A row also has its rivals' headlines, so that agents that lack each other's can be compared.
    """
    headlines = {cell: measured.shared_metric([cell], metric) for cell in cells or measured.summaries}
    shown = {cell: name for cell, name in headlines.items() if name in measured.summaries[cell].means}
    also = {
        title: [*dict.fromkeys(map(shown.__getitem__, own))] for title, own in grouped(shown, "problem_title").items()
    }
    rows = [_readable_row(measured, cell, name, also[cell.problem_title]) for cell, name in shown.items()]
    leading = ["problem", "agent", *shown.values()]
    if any("published" in row for row in rows):
        leading.append("published")
    return frame(rows, [*leading, *(name for row in rows for name in row if name != "given")])


def _readable_row(measured: Measurements, cell: Cell, headline: str, also: list[str]) -> dict[str, object]:
    own = measured.summaries[cell]
    texts = {name: plus_minus(mean, own.errors[name]) for name, mean in own.means.items()}
    row: dict[str, object] = {"problem": cell.problem_title, "agent": cell.agent_title, headline: texts[headline]}
    for entry in measured.published(cell):
        name = entry.metric or cell.headline(texts)
        if name in texts:
            row[name] = texts[name]
            row["published" if name == headline else f"published {name}"] = entry.value
    shown = [*also, *_ALSO_SHOWN, *list(cell.recipe.metrics)[:_FUNCTIONS_SHOWN]]
    return row | {name: texts[name] for name in shown if name in texts} | {"given": given_to(cell)}


def footnotes(measured: Measurements, cells: list[Cell] | None = None) -> list[str]:
    """What the readable table leaves unsaid: what it lacks, what was late, told or fitted, and what agents found."""
    notes = _absences(measured, cells) + _lateness(cells or list(measured.summaries))
    notes += _yardsticks(cells or list(measured.summaries))
    notes += measured.beaten_optima({cell: measured.summaries[cell] for cell in cells or measured.summaries}).values()
    for problem, own in grouped(cells or list(measured.summaries), "problem").items():
        facts = measured.problems[own[0].recipe.problem_hash]
        if taught := max(cell.source_steps for cell in own):
            notes.append(f"Before {problem!r}, agents played a curriculum of {taught:,} steps, which are not scored.")
        if own[0].recipe.instances:
            notes.append(f"Each run had a fresh instance of {problem!r}, so a mean regret there is a Bayesian regret.")
        if facts.optimum_kind == "local optimum":
            notes.append(f"{problem!r} has only a local optimum. Regret against that may be too low, or negative.")
        if facts.fitted_rows:
            error = "" if facts.optimum_stderr is None else f", which leaves ± {facts.optimum_stderr:.2g} in its optima"
            notes.append(
                f"{problem!r} is a model fitted to {facts.fitted_rows:,} rows{error}. Rewards and regret are those in "
                "that model, and their ± is only that of the simulation."
            )
    return notes + _conclusions(measured, cells or list(measured.summaries))


def _conclusions(measured: Measurements, cells: list[Cell]) -> list[str]:
    """The commonest conclusions of each cell's agent, with the share of runs that came to them."""
    notes = []
    for cell in cells:
        own = measured.summaries[cell]
        ranked = _commonest_first(own.concluded)
        notes += [
            f"{cell.title}, in {count:,} of {own.runs:,} runs: {text}" for text, count in ranked[:_CONCLUSIONS_SHOWN]
        ]
        if len(ranked) > _CONCLUSIONS_SHOWN:
            notes[-1] += f" Conclusions left out, none more common: {len(ranked) - _CONCLUSIONS_SHOWN}."
    return notes


def _yardsticks(cells: list[Cell]) -> list[str]:
    """A sentence on the agents that were told the truth, if there are any."""
    told = dict.fromkeys(cell.agent_title for cell in cells if _TRUTHS.intersection(cell.given))
    return [f"Told the truth, and so no fair rival of agents that must learn it: {listing(told)}."] if told else []


def _lateness(cells: list[Cell]) -> list[str]:
    """A sentence for each delay and batch that the rows' titles do not show."""
    late: dict[str, list[Cell]] = {}
    for cell in cells:
        keys = [f"{key} = {n}" for key, n in cell.lateness.items() if n != _PROMPT[key] and key not in cell.sweep]
        if keys:
            late.setdefault(" and ".join(keys), []).append(cell)
    return [f"Feedback came with {keys} on {listing(grouped(group, 'problem'))}." for keys, group in late.items()]


def _absences(measured: Measurements, cells: list[Cell] | None) -> list[str]:
    """A sentence for each reason why the readable table lacks a metric that it would show."""
    lacking: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells or measured.summaries:
        own = measured.summaries[cell]
        preferred = cell.headlines[: cell.headlines.index(cell.headline(own.means))]
        missed = [name for name in preferred if name in own.absent or name == cell.metric]
        missed += [name for name in _ALSO_SHOWN if name in own.absent]
        missed += [name for name in own.absent if name not in METRICS]  # such as a loss that diverged
        first_of_each: dict[str, str] = {}
        for name in missed:
            first_of_each.setdefault(why_absent(name, own.absent, cell.steps), name)
        for reason, name in first_of_each.items():
            lacking.setdefault((name, reason), []).append(cell)
    return [
        f"No {name} for {listing(grouped(group, 'agent'))} on {listing(grouped(group, 'problem'))}. {reason}"
        for (name, reason), group in lacking.items()
    ]


def as_text(measured: Measurements) -> str:
    """The readable table for a terminal, and its footnotes."""
    return "\n".join([to_terminal(readable(measured)), *map(printable, footnotes(measured))])


def _labelled(rows: list[tuple[Cell, dict[str, Any]]], columns: Collection[str] = ()) -> pl.DataFrame:
    """Each row after its cell's labels, and then its swept values and `given`. The `columns` are always there."""
    names = dict.fromkeys([*columns, *(name for _, row in rows for name in row)])
    whole_rows = [{"problem": cell.problem, "agent": cell.agent, **row, **cell.swept} for cell, row in rows]
    given = {cell: given_to(cell) for cell in dict.fromkeys(cell for cell, _ in rows)}
    table = frame(whole_rows, ["problem", "agent", *names])
    return table.with_columns(pl.Series("given", [given[cell] for cell, _ in rows], pl.String))


def stacked(pieces: Iterable[tuple[Cell, str, dict[str, Array]]]) -> pl.DataFrame:
    """Pieces one below another. Each is a cell, a metric, and the same named columns of one length."""
    labels, parts = [], []
    for cell, metric, columns in pieces:
        labels.append((cell, {"metric": metric}))
        parts.append(columns)
    table = _labelled(labels, ["metric"])
    if not parts:
        return table
    numbers = [pl.Series(name, np.concatenate([part[name] for part in parts]), nan_to_null=True) for name in parts[0]]
    lengths = [len(part[numbers[0].name]) for part in parts]
    table = table[np.repeat(np.arange(len(parts)), lengths)]
    named = ["problem", "agent", "metric"]
    return table.select(named).hstack(numbers).hstack(table.drop(named).get_columns())
