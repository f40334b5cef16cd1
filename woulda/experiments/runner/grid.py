"""Spreading an experiment into cells, and finding the pairs that do not suit each other before anything runs."""

import itertools
import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from woulda._base.files import validate
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.registry import AgentSpec
from woulda.envs import catalogue_index
from woulda.envs.external import any_problem, is_gymnasium_id
from woulda.envs.interface import BaseProblem
from woulda.envs.problem import Problem, require_model
from woulda.errors import WouldaError, suggest, whole
from woulda.experiments.play import Setting, check
from woulda.experiments.play.curriculum import SourceTask, require_fit
from woulda.experiments.results import paths
from woulda.experiments.results.cell import Cell, jsonable, titled, with_infinities
from woulda.experiments.results.manifest import CellNote
from woulda.experiments.runner.experiment import (
    RUN_LIMIT,
    STEP_LIMIT,
    WAIT_LIMIT,
    Axes,
    Experiment,
    ExperimentPart,
    WrittenTask,
    axes,
)
from woulda.experiments.runner.logs import loaded_logs, log_sizes, restored_logs
from woulda.scm_core.noise import noise_key

_SWEPT_KEYS = ("steps", "delay", "batch")
_MOST_TASKS = MAX_OBJECTS // 100  # Each has a problem and a simulator of its own.

_log = logging.getLogger("woulda")


@dataclass
class Tuning:
    """The options from which a cell's agent may choose, and how many runs it may spend on choosing."""

    candidates: list[dict[str, Any]]
    budget: int


@dataclass
class SpreadPart:
    """A part of an experiment, with its problems' `forms` and its `agents` by label, and its `cells`."""

    part: ExperimentPart
    forms: dict[str, Any] = field(default_factory=dict)
    agents: dict[str, AgentSpec] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)


@dataclass
class Grid:
    """The cells to play, those of them that are to be tuned first, and the pairs that were left out."""

    root: Path  # the folder in which the experiment's paths start
    cells: list[Cell] = field(default_factory=list)
    tuned: dict[Cell, Tuning] = field(default_factory=dict)
    skipped: list[CellNote] = field(default_factory=list)
    parts: list[SpreadPart] = field(default_factory=list)


class _PartGrid:
    """One part of an experiment, read far enough to know its `size` in cells before any problem is loaded."""

    def __init__(self, part: ExperimentPart, experiment: Experiment) -> None:
        place = experiment.place
        self.part = part
        self.forms = _problem_forms(part, place)
        self.agents, self.missing = _agents(part, experiment)
        self.companions = _companions(self.agents) if experiment.is_race else []
        self.agents += self.companions
        labels = [agent.label for agent in self.agents] + [note.agent for note in self.missing]
        self.sweep = _by_owner(axes(part.sweep, f"{place}, sweep"), [*labels, "problem", "logs"], f"{place}, sweep")
        self.budget, self.tune = _tuning(part, labels, place)
        shared = math.prod(_count(self.sweep[owner]) for owner in ("problem", "logs", ""))
        self.size = len(self.forms) * shared * sum(_count(self.sweep[a]) * _count(self.tune[a]) for a in labels)


def spread(experiment: Experiment) -> Grid:
    """Every cell of an experiment, checked."""
    place = experiment.place
    grid = Grid((experiment.folder or Path()).absolute())
    races = [_PartGrid(part, experiment) for part in experiment.parts]
    size = sum(race.size for race in races)
    if size > MAX_OBJECTS:
        raise WouldaError(f"{place}: the grid has {size:,} cells, and the limit is {MAX_OBJECTS:,}. Sweep less.")
    for race in races:
        _add_cells(grid, race, experiment)
    _drop_spare_companions(grid, races)
    _refuse_ambiguous_names(grid.cells, place)
    if grid.skipped:
        _announce_skipped(grid, experiment)
    _announce_unread_logs(grid.cells)
    return grid


def _add_cells(grid: Grid, race: _PartGrid, experiment: Experiment) -> None:
    place = experiment.place
    part = race.part
    sweep = race.sweep
    grid.skipped += race.missing
    starts_at_none = 0 in sweep[""].get("steps", ())  # Then `final_return` is all that its points can share.
    metric = part.metric or ("final_return" if starts_at_none else None)
    root = grid.root
    labels = {agent: paths.scrubbed(agent.label, root) for agent in race.agents}
    entrants = [
        (agent, varied, _shown_point(varied, root)) for agent in race.agents for varied in _points(sweep[agent.label])
    ]
    own, start = SpreadPart(part, agents={label: agent for agent, label in labels.items()}), len(grid.cells)
    for form, swept in itertools.product(race.forms, _points(sweep["problem"])):
        problem, source = load_problem(form, _options(swept), experiment.folder)
        model, model_source = _granted_model(part.model, problem, experiment.folder)
        curriculum, task_sources = _curriculum(part, problem, source, experiment)
        label = paths.scrubbed(_problem_label(form, race.forms, problem), root)
        own.forms[label] = form
        seed = _problem_seed(part.seed, form, swept, problem)
        for sizes in _points(sweep["logs"] | sweep[""]):
            steps = whole(f"{place}, sweep: steps", sizes.get("steps", part.steps), STEP_LIMIT, least=0)
            delay = whole(f"{place}, sweep: delay", sizes.get("delay", part.delay), WAIT_LIMIT, least=0)
            batch = whole(f"{place}, sweep: batch", sizes.get("batch", part.batch), WAIT_LIMIT)
            logs = log_sizes(part.logs, _options({key: sizes[key] for key in sweep["logs"]}), place)
            load = partial(load_variant, own=source or problem, folder=experiment.folder)
            logs, domains = loaded_logs(logs, problem, load, experiment.folder, place)
            has_return = problem.sequential or not steps
            with_return = (starts_at_none or metric == "final_return") and not (has_return or problem.drift_cycle)
            first = len(grid.cells)
            point = _shown_point(swept | sizes, root)
            for agent, varied, values in entrants:
                if agent in race.companions and not _suits_companion(grid.cells[first:], agent):
                    continue
                spec = agent.with_options(**_options(varied)) if varied else agent
                cell = Cell(label, labels[agent], point, values, part.runs, steps, metric, problem.objective)
                cell.setting = Setting(problem, spec, steps, seed, logs, model, delay, batch, curriculum, with_return)
                cell.task_sources = task_sources
                cell.sources = (source, model_source, *domains)
                candidates = [_options(point) for point in _points(race.tune[agent.label]) if point]
                _admit(grid, cell, cell.setting, Tuning(candidates, race.budget))
    own.cells = grid.cells[start:]
    grid.parts.append(own)


def shown(value: Any, folder: Path) -> Any:
    """A swept value as tables show it, and as a folder gives it back."""
    return with_infinities(paths.in_texts(jsonable(value), lambda text: paths.short(text, folder)))


def _shown_point(point: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {paths.scrubbed(key, folder): shown(value, folder) for key, value in point.items()}


def _drop_spare_companions(grid: Grid, races: list[_PartGrid]) -> None:
    """An agent that nobody asked for does not play where another part has it already."""
    brought = {companion for race in races for companion in race.companions}
    if brought:
        holders = {cell.titles: cell for cell in reversed(grid.cells)}
        holders |= {cell.titles: cell for cell in grid.cells if cell.live_setting.agent not in brought}
        for cells in (grid.cells, *(part.cells for part in grid.parts)):
            cells[:] = [c for c in cells if holders[c.titles] is c or c.live_setting.agent not in brought]


def _suits_companion(cells: list[Cell], companion: AgentSpec) -> bool:
    """Whether an agent that nobody asked for can play beside one of these cells, whose agent brings it."""
    for setting in (cell.live_setting for cell in cells):
        if (setting.agent.entry.beside or {}).get("name") == companion.name:
            with suppress(WouldaError):
                check(replace(setting, agent=companion))
                return True
    return False


def _admit(grid: Grid, cell: Cell, setting: Setting, tuning: Tuning) -> None:
    specs = [setting.agent.with_options(**options) for options in tuning.candidates]
    try:
        for spec in specs or [setting.agent]:
            check(replace(setting, agent=spec))
    except WouldaError as error:
        grid.skipped.append(cell.note(str(error)))
        return
    except (Exception, SystemExit):
        pass  # The agent's own code failed. Playing it reports that, at the cost of this cell alone.
    grid.cells.append(cell)
    if specs:
        grid.tuned[cell] = tuning


def _announce_skipped(grid: Grid, experiment: Experiment) -> None:
    """An agent that suits none of the problems is a mistake. One that suits only some is a grid with gaps."""
    playing = {cell.agent_title for cell in grid.cells}
    hopeless = {mishap.reason: None for mishap in grid.skipped if mishap.agent not in playing}
    if hopeless and not (experiment.lenient and playing):
        raise WouldaError("\n".join(list(hopeless)[:5]))
    for line in dict.fromkeys(f"Left out {mishap.title}: {mishap.reason}" for mishap in grid.skipped):
        _log.warning(line)


def _announce_unread_logs(cells: list[Cell]) -> None:
    granted = [cell.live_setting for cell in cells if cell.live_setting.logs.granted()]
    if granted and not any(setting.has_logs for setting in granted):
        _log.warning(
            "No agent reads the logs that are granted. Give one the option logs = true, as in "
            '{ name = "thompson", logs = true }, or add one that reads them by itself, such as "auto".'
        )


def _refuse_ambiguous_names(cells: list[Cell], place: str) -> None:
    seen: set[tuple[str, str]] = set()
    problems: dict[str, BaseProblem] = {}
    for cell in cells:
        assert cell.setting is not None
        problem = cell.setting.problem
        first = problems.setdefault(cell.problem_title, problem)
        if first is not problem and first.fingerprint != problem.fingerprint:
            raise WouldaError(f"{place}: two different problems are called {cell.problem_title!r}. Give one a label.")
        if (cell.problem_title, cell.agent_title) in seen:
            raise WouldaError(
                f"{place}: {cell.agent_title!r} plays {cell.problem_title!r} twice. Remove one, or tell them "
                'apart with a label, as in { name = "thompson", intent = true, label = "thompson with intent" }.'
            )
        seen.add((cell.problem_title, cell.agent_title))


def _problem_forms(part: ExperimentPart, place: str) -> list[Any]:
    forms = [*part.problems]
    if part.problem is not None:
        forms += part.problem if isinstance(part.problem, list | tuple) else [part.problem]
    if not forms:
        raise WouldaError(f"{place}: the key 'problem' is missing. Give a model file or a name from `woulda list`.")
    return forms


def load_problem(
    form: Any, changes: Mapping[str, Any], folder: Path | None
) -> tuple[BaseProblem, dict[str, Any] | None]:
    """A problem in any of its forms, and the table that would load it again (None for an object)."""
    table = {**form, **changes} if isinstance(form, Mapping) else {"name": form, **changes}
    table.pop("label", None)
    table.pop("seeded_as", None)
    if "gym" in table:
        return any_problem(table, folder), table
    name = table.pop("name", None)
    if isinstance(name, BaseProblem):
        return require_model(name, "whose parameters could be set").with_parameters(**table) if table else name, None
    if is_gymnasium_id(name, folder) or isinstance(name, gymnasium.Env):
        return load_problem({"gym": name, **table}, {}, folder)
    if not isinstance(name, str | os.PathLike):
        raise WouldaError(
            f'{form!r:.80} is not a problem. Give a path, a catalogue name, or {{ name = "parallel", m = 10 }}. '
            'A function that makes a Gymnasium environment goes in as {"gym": function}.'
        )
    path = (folder or Path()) / name
    source = (
        str(path.resolve()) if name not in catalogue_index.files() and (path.suffix or path.is_file()) else str(name)
    )
    return Problem.load(source, **table), {"name": source, **table}


def _granted_model(form: Any, problem: BaseProblem, folder: Path | None) -> tuple[Problem | None, Any]:
    if form is None or form is False:
        return None, False
    if form == "learned":
        raise WouldaError(
            '"learned" is an agent\'s option. Write { name = "cf-gps", model = "learned" } among the agents.'
        )
    if form is True:
        return require_model(problem, "to grant").granted_model, True
    model, source = load_problem(form, {}, folder)
    return require_model(model, "to grant"), source


def _curriculum(
    part: ExperimentPart, target: BaseProblem, source: Any, experiment: Experiment
) -> tuple[tuple[SourceTask, ...], list[Any]]:
    """The source tasks, loaded and checked, and the tables that would load them again."""
    tasks = []
    tables = []
    if len(part.curriculum) > _MOST_TASKS:
        raise WouldaError(f"{experiment.place}: a curriculum has at most {_MOST_TASKS:,} source tasks. Join some.")
    for number, entry in enumerate(part.curriculum, 1):
        place = f"{experiment.place}, curriculum, source {number}"
        if not isinstance(entry, Mapping):
            raise WouldaError(f'{place}: write {{ problem = "easy.toml", steps = 1000 }}, not {entry!r:.60}.')
        written = validate(WrittenTask, entry, place)
        try:
            problem, table = load_variant(written.problem, source or target, experiment.folder)
            require_fit(problem, target)
        except WouldaError as error:
            raise WouldaError(f"{place}: {error}") from None
        tasks.append(SourceTask(problem, SourceTask(problem, written.steps).rounded()))
        tables.append(table)
    return tuple(tasks), tables


def load_variant(form: Any, own: Any, folder: Path | None) -> tuple[BaseProblem, dict[str, Any] | None]:
    """`load_problem`, where a table with no name stands for one's `own` problem with other parameters."""
    if isinstance(form, Mapping) and not form.keys() & {"name", "gym"}:
        return load_problem(own, form, folder)
    return load_problem(form, {}, folder)


def _problem_label(form: Any, forms: list[Any], problem: BaseProblem) -> str:
    """Its label, or else its name, with its parameters where only those tell it from another."""
    if not isinstance(form, Mapping):
        return problem.name
    if "label" in form:
        return str(form["label"])
    key = "gym" if "gym" in form else "name"
    names = [other.get(key) if isinstance(other, Mapping) else other for other in forms]
    parameters = {name: value for name, value in form.items() if name not in (key, "seeded_as")}
    return titled(problem.name, parameters) if names.count(form[key]) > 1 else problem.name


def _problem_seed(seed: int, form: Any, swept: Mapping[str, Any], problem: BaseProblem) -> int:
    """The seed of one problem's noise, from its label and parameters, so that it is the same in any company."""
    parameters = seeding(form, problem) | _parameters(_options(swept))
    names = json.dumps([parameters.pop("label"), parameters], sort_keys=True)
    return int(noise_key(seed, "problem", names)) % 2**53  # which any reader of JSON keeps whole


def seeding(form: Any, problem: BaseProblem) -> dict[str, Any]:
    """The label and the parameters that decide a problem's noise: its `seeded_as`, or else those that are written."""
    table = form.get("seeded_as", form) if isinstance(form, Mapping) else {}
    if not isinstance(table, Mapping):
        raise WouldaError(f'seeded_as of {problem.name!r} must be a table, such as {{ label = "easy", m = 2 }}.')
    return {"label": problem.name} | _parameters(table)


def _parameters(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: jsonable(value) for key, value in table.items() if key not in ("name", "gym")}


def _agents(part: ExperimentPart, experiment: Experiment) -> tuple[list[AgentSpec], list[CellNote]]:
    agents, missing = [], []
    for form in part.agents:
        try:
            agents.append(AgentSpec.parse(form, experiment.folder))
        except WouldaError as error:
            if not (experiment.lenient and isinstance(error.__cause__, ImportError)):
                raise
            label = form.get("label", form["name"]) if isinstance(form, Mapping) else form
            missing.append(CellNote(problem="", agent=label, reason=str(error)))
    return agents, missing


def _companions(agents: list[AgentSpec]) -> list[AgentSpec]:
    """Those that some agents bring beside them, and that are not there yet."""
    brought: list[AgentSpec] = []
    for agent in agents:
        rival = agent.entry.beside
        if rival and all(each.name != rival["name"] for each in (*agents, *brought)):
            brought.append(AgentSpec.parse({**rival, **({} if agent.access.observe else {"observe": False})}))
    return brought


def _tuning(part: ExperimentPart, labels: list[str], place: str) -> tuple[int, dict[str, Axes]]:
    lists = dict(part.tune)
    budget = lists.pop("budget", 200)
    tune = _by_owner(axes(lists, f"{place}, tune"), labels, f"{place}, tune", bare=())
    most = max(map(_count, tune.values()), default=1)
    if not isinstance(budget, int) or budget < most:
        raise WouldaError(f"{place}, tune: a budget of {budget!r} runs cannot try {most} candidates. Raise it.")
    if budget > RUN_LIMIT:
        raise WouldaError(f"{place}, tune: the budget is {budget:,} runs, and the limit is {RUN_LIMIT:,}. Lower it.")
    if both := set(axes(lists, place)) & set(axes(part.sweep, place)):
        raise WouldaError(f"{place}: {min(both)!r} is both swept and tuned. Keep one of the two.")
    return budget, tune


def _by_owner(lists: Axes, owners: list[str], place: str, bare: tuple[str, ...] = _SWEPT_KEYS) -> dict[str, Axes]:
    """Group dotted names by what comes before the last dot."""
    grouped: dict[str, Axes] = defaultdict(dict)
    for key, values in lists.items():
        owner = key.rpartition(".")[0]
        if owner not in owners and key not in bare:
            raise WouldaError(f"{place}: {key!r} must read OWNER.PARAMETER. For the owner: {suggest(owner, owners)}")
        grouped[owner][key] = values
    return grouped


def _count(lists: Axes) -> int:
    return math.prod(map(len, lists.values()))


def _points(lists: Axes) -> Iterator[dict[str, Any]]:
    return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))


def _options(point: Mapping[str, Any]) -> dict[str, Any]:
    return {key.rpartition(".")[2]: value for key, value in point.items()}


def rebuild(cell: Cell) -> Setting:
    """The setting of a cell that was loaded from a folder. A folder's word is never enough to import a user's code."""
    recipe = cell.recipe
    domains = [dict(each) for each in recipe.logs.get("sources", ())]
    tables = [recipe.problem, recipe.model or {}, *(each.get("problem") for each in domains if "problem_hash" in each)]
    tables += [task.problem for task in recipe.curriculum]
    is_foreign = any(not isinstance(table, Mapping) or "gym" in table for table in tables if table is not True)
    if is_foreign or recipe.model is None or ":" in recipe.agent["name"]:
        raise WouldaError(
            f"{cell.title} was made from your own code, which a folder does not hold. "
            "Call woulda.run again with the same `out`: it computes nothing twice, and its results can be traced."
        )
    problem = _unchanged(recipe.problem, recipe.problem_hash)
    for each in domains:
        if "problem_hash" in each:
            each["problem"] = _unchanged(each["problem"], each.pop("problem_hash"))
    model, _ = _granted_model(recipe.model, problem, None)
    logs = restored_logs(recipe.logs | {"sources": domains}, problem)
    agent = AgentSpec.parse(recipe.agent)
    tasks = (SourceTask(_unchanged(task.problem, task.problem_hash), task.steps) for task in recipe.curriculum)
    rest = recipe.delay, recipe.batch, tuple(tasks), recipe.with_return
    return Setting(problem, agent, recipe.steps, recipe.seed, logs, model, *rest)


def _unchanged(table: Any, fingerprint: str) -> BaseProblem:
    problem, _ = load_problem(table, {}, None)
    if problem.fingerprint != fingerprint:
        raise WouldaError(f"{table['name']} has changed since these results were made. Restore it.")
    return problem
