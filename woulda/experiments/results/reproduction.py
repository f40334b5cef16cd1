"""The experiment file that gives some results again, and what else it needs.

Each result is first written as a part of its own. Neighbours that differ in one key are then joined. So the file names
just the results that are there, however many commands added or replaced them.
"""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tomli_w

from woulda.errors import listing, printable
from woulda.experiments.results.cell import Cell
from woulda.experiments.results.manifest import Declaration, Declared, Written
from woulda.experiments.results.measurements import Measurements

FILE = "experiment.toml"
_OF_AN_OLD_FOLDER = (
    "An earlier version of woulda wrote this folder. It kept only the keys of each command, and these are the last. "
    "They lack your own files and code, what earlier commands added, the parameters of a Problem that was made in "
    "Python, and options of None or inf. Where any of those played a part, this file fails or gives other numbers."
)


class Reproduction(NamedTuple):
    """The text of the experiment file and of its model `files`, by name, and a sentence on each thing `missing`."""

    files: dict[str, str]
    missing: list[str]
    is_exact: bool = True  # whether it names just the pairs that have results


class _WrittenAgent(NamedTuple):
    label: str
    form: Written
    sweep: dict[str, list[Written]]
    tune: dict[str, Written]


@dataclass
class _WrittenPart:
    keys: dict[str, Written]
    problems: list[Written]
    sweep: dict[str, list[Written]]
    agents: list[_WrittenAgent]


def reproduction(measured: Measurements) -> Reproduction:
    """The files for the runs that are finished. A cell that failed or was left out has no place in them."""
    notes, declared = measured.notes, measured.manifest.declared or Declared()
    declarations = {titles: part for part in declared.parts for titles in part.cells}
    if not declarations and notes.experiments:
        return _with_notice(_without_none(notes.experiments[-1]), {}, [_OF_AN_OLD_FOLDER])._replace(is_exact=False)
    cells = [cell for cell in measured.summaries if cell.titles in declarations]
    parts = _joined([_part(cell, measured.summaries[cell].runs, declarations[cell.titles]) for cell in cells], cells)
    used: list[Written] = []
    tables = [_table(part, used) for part in parts]
    shared = {
        key: value for key, value in (tables or [{}])[0].items() if all(_same(one.get(key), value) for one in tables)
    }
    rest = [{key: value for key, value in table.items() if key not in shared} for table in tables]
    whole = ({"description": notes.description} if notes.description else {}) | shared
    missing = [sentence for written in used for sentence in written.missing]
    if older := [" on ".join(cell.titles[::-1]) for cell in measured.summaries if cell.titles not in declarations]:
        missing.append(f"An earlier version of woulda did not keep how to repeat {listing(older)}. They are left out.")
    models = {name: declared.models[name] for written in used for name in written.models}
    return _with_notice(whole | ({"parts": rest} if len(rest) > 1 else {}), models, missing)


def _with_notice(table: dict[str, Any], models: dict[str, str], missing: list[str]) -> Reproduction:
    """What is missing is also said in the file, which may travel without the page."""
    missing = list(dict.fromkeys(missing))
    notice = "".join(f"# {printable(sentence)}\n" for sentence in missing)
    return Reproduction({FILE: notice + tomli_w.dumps(table), **models}, missing)


def _same(one: Any, other: Any) -> bool:
    """Unlike ==, it tells 1 from 1.0 and from true."""
    return json.dumps(one) == json.dumps(other)


def _part(cell: Cell, runs: int, declared: Declaration) -> _WrittenPart:
    def swept(values: dict[str, Any]) -> dict[str, list[Written]]:
        return {key: [declared.sweep[key][repr(value)]] for key, value in values.items()}

    tune = {key: values for key, values in declared.tune.items() if key.rpartition(".")[0] == cell.agent}
    agent = _WrittenAgent(cell.agent, declared.agents[cell.agent], swept(cell.varied), tune)
    keys = {"runs": Written(form=str(runs)), **declared.keys}
    return _WrittenPart(keys, [declared.problems[cell.problem]], swept(cell.sweep), [agent])


def _joined(parts: list[_WrittenPart], cells: list[Cell]) -> list[_WrittenPart]:
    """Join in the order in which a grid is spread, from its innermost loop, so that the results keep their order."""
    varied = _innermost_first(cell.varied for cell in cells)
    shared = _innermost_first(cell.sweep for cell in cells)
    joins: list[Callable[[_WrittenPart, _WrittenPart], _WrittenPart | None]] = [
        *(functools.partial(_by_option, key) for key in varied),
        _by_agent,
    ]
    joins += [*(functools.partial(_by_point, key) for key in shared), _by_problem]
    for join in joins:
        fewer = parts[:1]
        for part in parts[1:]:
            both = join(fewer[-1], part)
            fewer[-1:] = [both] if both else [fewer[-1], part]
        parts = fewer
    return parts


def _innermost_first(points: Iterable[dict[str, Any]]) -> list[str]:
    return [key for keys in dict.fromkeys(map(tuple, points)) for key in reversed(keys)]


def _longer(
    one: dict[str, list[Written]], other: dict[str, list[Written]], key: str
) -> dict[str, list[Written]] | None:
    """Two sweeps as one, if they differ only in the values of this key."""
    if key in one and list(one) == list(other) and one | {key: []} == other | {key: []}:
        return one | {key: one[key] + other[key]}
    return None


def _by_option(key: str, one: _WrittenPart, other: _WrittenPart) -> _WrittenPart | None:
    (first,), (second,) = one.agents, other.agents
    sweep = _longer(first.sweep, second.sweep, key)
    if sweep and replace(one, agents=[first._replace(sweep=second.sweep)]) == other:
        return replace(one, agents=[first._replace(sweep=sweep)])
    return None


def _by_agent(one: _WrittenPart, other: _WrittenPart) -> _WrittenPart | None:
    if replace(one, agents=other.agents) == other and all(agent.label != other.agents[0].label for agent in one.agents):
        return replace(one, agents=one.agents + other.agents)
    return None


def _by_point(key: str, one: _WrittenPart, other: _WrittenPart) -> _WrittenPart | None:
    sweep = _longer(one.sweep, other.sweep, key)
    return replace(one, sweep=sweep) if sweep and replace(one, sweep=other.sweep) == other else None


def _by_problem(one: _WrittenPart, other: _WrittenPart) -> _WrittenPart | None:
    return (
        replace(one, problems=one.problems + other.problems) if replace(one, problems=other.problems) == other else None
    )


def _table(part: _WrittenPart, used: list[Written]) -> dict[str, Any]:
    """A part's keys. All that goes into them is added to `used`."""

    def read(written: Written) -> Any:
        used.append(written)
        return json.loads(written.form)

    table: dict[str, Any] = {"problems": list(map(read, part.problems)), "agents": [read(a.form) for a in part.agents]}
    table |= {key: read(written) for key, written in part.keys.items()}
    budget = table.pop("tune", {})
    if sweep := part.sweep | {key: values for agent in part.agents for key, values in agent.sweep.items()}:
        table["sweep"] = {key: list(map(read, values)) for key, values in sweep.items()}
    if tune := {key: read(values) for agent in part.agents for key, values in agent.tune.items()}:
        table["tune"] = budget | tune
    return table


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_none(item) for item in value]
    return "None" if value is None else value
