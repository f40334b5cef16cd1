"""Which results a figure or a table for print shows, what it calls them, and which way is better."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

from woulda.errors import WouldaError, listing, suggest
from woulda.experiments.results.cell import Cell, sign
from woulda.experiments.results.measurements import Measurements

Names: TypeAlias = str | Sequence[str] | None
Better: TypeAlias = Literal["higher", "lower"] | None
Value = TypeVar("Value")


def chosen(measured: Measurements, agents: Names, problems: Names) -> list[Cell]:
    """The cells of some agents on some problems, in the order given. None names them all."""
    cells = [cell for problem in _each("problem", problems) for cell in measured.matching(None, problem)]
    if agents is not None:
        named = [cell for agent in _each("agent", agents) for cell in measured.matching(agent, None)]
        place = {cell: index for index, cell in enumerate(dict.fromkeys(named))}
        order = {name: index for index, name in enumerate(dict.fromkeys(cell.problem_title for cell in cells))}
        cells = sorted(place.keys() & cells, key=lambda cell: (order[cell.problem_title], place[cell]))
    if not cells:
        raise WouldaError("None of those agents played any of those problems. Name others.")
    return list(dict.fromkeys(cells))


def _each(kind: str, names: Names) -> Sequence[str | None]:
    if names is None or isinstance(names, str):
        return [names]
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise WouldaError(f"Name one {kind}, or give a list of names, not {names!r:.60}.")
    return list(names)


def one_of(option: str, given: object, choices: Sequence[object]) -> None:
    """Refuse an option's value that is none of its choices."""
    if given not in choices:
        raise WouldaError(f"{option} cannot be {given!r:.60}. {suggest(given, filter(None, choices))}")


def direction(metric: str, better: Better) -> int:
    """1 where more is better, -1 where less is, and 0 where neither the metric nor the user says."""
    one_of("better", better, [None, "higher", "lower"])
    return sign(metric) if better is None else 1 if better == "higher" else -1


def by_name(measured: Measurements, option: str, given: Mapping[str, Value] | None) -> Mapping[str, Value]:
    """A user's dict by the names in some results. It may have further keys, so that it can serve a whole paper."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise WouldaError(f"{option} must be a dict whose keys are names in the results, not {given!r:.60}.")
    known: dict[str, None] = {}
    for cell, own in measured.summaries.items():
        known |= dict.fromkeys([cell.agent, cell.problem, *cell.titles, *cell.swept, *own.means, "step", "episode"])
    if given and not known.keys() & given.keys():
        raise WouldaError(f"No key of {option} is a name in these results. {suggest(next(iter(given)), known)}")
    return given


def renamed(labels: Mapping[str, str], title: str, label: str) -> str:
    """What to show for a `title`, which is a `label` and perhaps some swept values."""
    return str(labels.get(title, f"{labels.get(label, label)}{title.removeprefix(label)}"))


def require_distinct(names: Iterable[str]) -> None:
    """Refuse labels that make two agents look alike."""
    listed = list(names)
    if twice := [name for name in dict.fromkeys(listed) if listed.count(name) > 1]:
        raise WouldaError(f"{listing(twice)} would name two lines or columns. Give each its own under `labels`.")
