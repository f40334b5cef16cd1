"""Spreading an experiment into cells, and finding the pairs that do not suit each other before anything runs."""

import itertools
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from woulda._base.files import validate
from woulda._base.importing import function_name
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.registry import AgentSpec
from woulda.envs.interface import BaseProblem
from woulda.envs.offline_data import DATA_KEYS, LogSizes, is_size
from woulda.envs.problem import Problem, require_model
from woulda.errors import WouldaError, suggest, whole
from woulda.experiments.play import Setting, check
from woulda.experiments.play.boards import board_folder
from woulda.experiments.play.curriculum import SourceTask, require_fit
from woulda.experiments.play.instances import Instances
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
from woulda.experiments.runner.problems import (
    as_table,
    first_instance,
    has_function,
    is_drawn,
    is_variant,
    load_instances,
    load_problem,
    load_variant,
)
from woulda.experiments.runner.step_functions import load_metrics
from woulda.scm_core.noise import noise_key

_SWEPT_KEYS = ("steps", "delay", "batch")
_NAMING = ("name", "gym")  # the keys of a problem that are no parameters
_MOST_EVALUATIONS = 1000  # in a run
_MOST_TASKS = MAX_OBJECTS // 100  # Each has a problem and a simulator of its own.

_log = logging.getLogger("woulda")


@dataclass
class Tuning:
    """The options from which a cell's agent may choose, and how many runs it may spend on choosing."""

    candidates: list[dict[str, Any]]
    budget: int


@dataclass
class SpreadPart:
    """A part of an experiment, with its `cells`. By label, it has its `agents`, and its problems' `forms` and names.

    Its tables, lists and arrays are copies, since a report may be written after the user has changed them.
    """

    part: ExperimentPart
    forms: dict[str, tuple[Any, str]] = field(default_factory=dict)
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
    metrics = load_metrics(part.metrics, experiment.folder, place)
    root = grid.root
    labels = {agent: paths.scrubbed(agent.label, root) for agent in race.agents}
    entrants = [
        (agent, varied, _shown_point(varied, root)) for agent in race.agents for varied in _points(sweep[agent.label])
    ]
    declared = {label: agent.with_options(**_copied(agent.options)) for agent, label in labels.items()}
    spread_part, start = SpreadPart(part.model_copy(update=_copied(dict(part))), agents=declared), len(grid.cells)
    for form, swept in itertools.product(race.forms, _points(sweep["problem"])):
        problem, instances, source, seed, name = _load(form, _options(swept), part.seed, experiment.folder)
        own = problem if instances else source or problem
        model, model_source = _granted_model(part.model, problem, experiment.folder)
        curriculum, task_sources = _curriculum(part, problem, own, experiment)
        label = paths.scrubbed(_problem_label(form, race.forms, problem), root)
        spread_part.forms[label] = _copied(form), name
        for sizes in _points(sweep["logs"] | sweep[""]):
            steps = whole(f"{place}, sweep: steps", sizes.get("steps", part.steps), STEP_LIMIT, least=0)
            delay = whole(f"{place}, sweep: delay", sizes.get("delay", part.delay), WAIT_LIMIT, least=0)
            batch = whole(f"{place}, sweep: batch", sizes.get("batch", part.batch), WAIT_LIMIT)
            logs = log_sizes(part.logs, _options({key: sizes[key] for key in sweep["logs"]}), place)
            variants = _variants(logs, part, place) if instances else {}
            _check_evaluations(part.evaluate_every, steps, place)
            load = partial(load_variant, own=own, folder=experiment.folder)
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
                cell.setting = Setting(
                    problem=problem,
                    agent=spec,
                    steps=steps,
                    seed=seed,
                    logs=logs,
                    model=model,
                    delay=delay,
                    batch=batch,
                    curriculum=curriculum,
                    with_return=with_return,
                    metrics=metrics,
                    evaluate_every=part.evaluate_every,
                    board=_board(part, experiment, cell),
                    instances=instances,
                    variants=variants,
                )
                cell.task_sources = task_sources
                cell.sources = (source, model_source, *domains)
                candidates = [_options(point) for point in _points(race.tune[agent.label]) if point]
                _admit(grid, cell, cell.setting, Tuning(candidates, race.budget))
    spread_part.cells = grid.cells[start:]
    grid.parts.append(spread_part)


def _copied(value: Any) -> Any:
    """Plain data anew, around the same objects."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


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


def _load(
    form: Any, changes: Mapping[str, Any], seed: int, folder: Path | None
) -> tuple[BaseProblem, Instances | None, dict[str, Any] | None, int, str]:
    """A problem or its first instance, any instances, the table that loads them, their seed, and the name in that."""
    bare = {key: value for key, value in form.items() if key != "seeded_as"} if isinstance(form, Mapping) else form
    table = as_table(bare, changes)
    if not is_drawn(table):
        problem, source = load_problem(bare, changes, folder)
        return problem, None, source, _problem_seed(seed, form, changes, problem.name), problem.name
    instances = load_instances(table, folder)
    name = instances.get(0, 0).name  # Their seed depends on it, so it comes from an instance that no seed decides.
    seed = _problem_seed(seed, form, changes, name)
    source = {key: value for key, value in table.items() if key != "label"}
    return first_instance(instances, seed), instances, source, seed, name


def _variants(logs: LogSizes, part: ExperimentPart, place: str) -> dict[int, Mapping[str, object]]:
    """See `Setting.variants`."""
    if not all(is_size(getattr(keys, key)) for keys in (logs, *logs.sources) for key in DATA_KEYS):
        raise WouldaError(
            f"{place}: a table of logs comes from one problem, but each run has an instance of its own. Have the logs "
            "drawn, as with logs = { observational = 200 }."
        )
    forms = [*(domain.problem for domain in logs.sources), *(task["problem"] for task in part.curriculum)]
    return {number: form for number, form in enumerate(forms) if is_variant(form)}


def _check_evaluations(every: int | None, steps: int, place: str) -> None:
    if every and steps > every * _MOST_EVALUATIONS:
        raise WouldaError(
            f"{place}: evaluate_every = {every:,} asks for {steps // every:,} evaluations in a run, and the limit is "
            f"{_MOST_EVALUATIONS:,}. Raise it to {math.ceil(steps / _MOST_EVALUATIONS):,} or more."
        )


def _board(part: ExperimentPart, experiment: Experiment, cell: Cell) -> Path | None:
    if part.tensorboard is None:
        return None
    return board_folder((experiment.folder or Path()) / part.tensorboard, *cell.titles)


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
    settings: dict[str, Setting] = {}
    for cell in cells:
        setting = cell.live_setting
        first = settings.setdefault(cell.problem_title, setting)
        if first.problem is not setting.problem and first.problem_hash != setting.problem_hash:
            raise WouldaError(
                f"{place}: two different problems are called {cell.problem_title!r}. Give one a label, as in "
                '{"name": problem, "label": "hard"}.'
            )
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
    part: ExperimentPart, target: BaseProblem, own: Any, experiment: Experiment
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
            problem, table = load_variant(written.problem, own, experiment.folder)
            require_fit(problem, target)
        except WouldaError as error:
            raise WouldaError(f"{place}: {error}") from None
        tasks.append(SourceTask(problem, SourceTask(problem, written.steps).rounded()))
        tables.append(table)
    return tuple(tasks), tables


def _problem_label(form: Any, forms: list[Any], problem: BaseProblem) -> str:
    """Its label, or else its name, with its parameters where only those tell it from another."""
    table = as_table(form, {})
    if "label" in table:
        return str(table["label"])
    key = "gym" if "gym" in table else "instances" if has_function(table) else "name"
    name = function_name(table[key]) if key == "instances" else problem.name
    name = problem.name if name == "<lambda>" else name
    if not isinstance(form, Mapping):
        return name
    is_repeated = [other.get(key) if isinstance(other, Mapping) else other for other in forms].count(table[key]) > 1
    return (
        titled(name, {each: value for each, value in table.items() if each not in (key, "seeded_as")})
        if is_repeated
        else name
    )


def _problem_seed(seed: int, form: Any, swept: Mapping[str, Any], name: str) -> int:
    """The seed of one problem's noise, from its label and parameters, so that it is the same in any company."""
    parameters = seeding(form, name) | {key: jsonable(value) for key, value in swept.items() if key not in _NAMING}
    names = json.dumps([parameters.pop("label"), parameters], sort_keys=True)
    return int(noise_key(seed, "problem", names)) % 2**53  # which any reader of JSON keeps whole


def seeding(form: Any, name: str) -> dict[str, Any]:
    """The label and the parameters that decide a problem's noise: its `seeded_as`, or else those that are written."""
    table = as_table(form, {})
    naming = ("instances",) if has_function(table) else _NAMING
    written = table.get("seeded_as", {key: value for key, value in table.items() if key not in naming})
    if not isinstance(written, Mapping):
        raise WouldaError(f'seeded_as of {name!r} must be a table, such as {{ label = "easy", m = 2 }}.')
    return {"label": name, **jsonable(dict(written))}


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
    is_foreign = any(
        not isinstance(table, Mapping) or "gym" in table or has_function(table) for table in tables if table is not True
    )
    if is_foreign or recipe.model is None or ":" in recipe.agent["name"]:
        raise WouldaError(
            f"{cell.title} was made from your own code, which a folder does not hold. "
            "Call woulda.run again with the same `out`: it computes nothing twice, and its results can be traced."
        )
    instances = load_instances(recipe.problem or {}, None) if recipe.instances else None
    problem = instances.get(recipe.seed, 0) if instances else _unchanged(recipe.problem, recipe.problem_hash)
    for each in domains:
        if "problem_hash" in each:
            each["problem"] = _unchanged(each["problem"], each.pop("problem_hash"))
    model, _ = _granted_model(recipe.model, problem, None)
    logs = restored_logs(recipe.logs | {"sources": domains}, problem)
    agent = AgentSpec.parse(recipe.agent)
    tasks = (SourceTask(_unchanged(task.problem, task.problem_hash), task.steps) for task in recipe.curriculum)
    rest = recipe.delay, recipe.batch, tuple(tasks), recipe.with_return
    return Setting(problem, agent, recipe.steps, recipe.seed, logs, model, *rest, instances=instances)


def _unchanged(table: Any, fingerprint: str) -> BaseProblem:
    problem, _ = load_problem(table, {}, None)
    if problem.fingerprint != fingerprint:
        raise WouldaError(f"{table['name']} has changed since these results were made. Restore it.")
    return problem
