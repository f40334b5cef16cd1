"""The keys of an experiment file, which are also the keywords of `woulda.run`. See docs/experiments.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from woulda._base.files import Schema, read_toml, validate
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, suggest
from woulda.experiments.metric_names import METRICS
from woulda.experiments.results.cell import sign
from woulda.experiments.results.manifest import Published

RUN_LIMIT = MAX_TABLE_NUMBERS // 10  # A cell's table has about so many metrics for each run.
STEP_LIMIT = 2_000_000_000  # A run's clock has 32 bits.
WAIT_LIMIT = MAX_OBJECTS  # of a delay or a batch, since each step that waits is an object
NONE = {"none": True}  # TOML has no null
MISSING = "MISSING: "  # starts what a report writes in place of a value that only Python can give
_LARGEST_SEED = 2**63 - 1
_OBJECTS_A_PART = 10  # Each loads its own problems and agents.
_DEFAULT_STEPS = 1000
_NoTruthValue = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)

Axes = dict[str, Sequence[Any]]


class WrittenTask(Schema):
    """An entry of `curriculum`: a source problem in any form, and its steps."""

    problem: Any
    steps: Annotated[int, Field(ge=1, le=STEP_LIMIT), _NoTruthValue]


class ExperimentPart(Schema):
    """One race: every agent on every problem, at every point of the sweep."""

    problem: Any = None
    problems: list[Any] = Field(default_factory=list)
    agents: list[Any] = Field(min_length=1)
    logs: Any = None
    model: Any = None
    curriculum: list[Any] = Field(default_factory=list)
    runs: Annotated[int, Field(ge=1, le=RUN_LIMIT), _NoTruthValue] = 100
    steps: Annotated[int, Field(ge=0, le=STEP_LIMIT), _NoTruthValue] = _DEFAULT_STEPS
    seed: Annotated[int, Field(ge=0, le=_LARGEST_SEED), _NoTruthValue] = 0
    delay: Annotated[int, Field(ge=0, le=WAIT_LIMIT), _NoTruthValue] = 0
    batch: Annotated[int, Field(ge=1, le=WAIT_LIMIT), _NoTruthValue] = 1
    metric: str | None = None
    metrics: dict[str, Any] = Field(default_factory=dict)
    evaluate_every: Annotated[int | None, Field(ge=1, le=STEP_LIMIT), _NoTruthValue] = None
    tensorboard: str | None = None
    sweep: dict[str, Any] = Field(default_factory=dict)
    tune: dict[str, Any] = Field(default_factory=dict)
    description: str = ""
    source: str | None = None
    published: list[Any] = Field(default_factory=list)
    parts: list[dict[str, Any]] = Field(default_factory=list)


@dataclass(frozen=True)
class Experiment:
    """A checked experiment. Paths and users' agents are looked up in `folder`; `place` names it in messages."""

    parts: list[ExperimentPart]
    published: list[Published]
    name: str
    description: str
    place: str
    folder: Path | None = None
    lenient: bool = False  # leave out an agent that suits no problem, or lacks its extra, instead of refusing
    is_race: bool = True  # whether agents bring those that are always shown `beside` them
    capabilities: dict[str, list[str]] = field(default_factory=dict)  # the suite's, with their problems' labels

    @classmethod
    def parse(
        cls,
        table: Mapping[str, Any],
        name: str = "experiment",
        place: str = "woulda.run",
        folder: Path | None = None,
        lenient: bool = False,
        **overrides: object,
    ) -> "Experiment":
        """Check a file's table. Each of its `parts` inherits the top-level keys; `overrides` beat both."""
        given = {key: value for key, value in overrides.items() if value is not None}
        validate(ExperimentPart, {"agents": [None], **given}, "On the command line")
        shared = {key: value for key, value in table.items() if key != "parts"}
        parts = []
        published = []
        for number, own in enumerate(_part_tables(table, place), 1):
            where = f"{place}, part {number}" if own else place
            inherited = _inherit(shared, own)
            keys = _override(inherited, given)
            parts.append(_checked_part(keys, where))
            published += [] if "logs" in given else _published(inherited, where)
        return cls(parts, published, name, str(table.get("description", "")), place, folder, lenient)


def read_experiment(path: Path) -> dict[str, Any]:
    """The table of an experiment file, in which `{ none = true }` stands for None."""

    def read(value: Any) -> Any:
        if isinstance(value, dict):
            return None if value == NONE else {key: read(item) for key, item in value.items()}
        if isinstance(value, str) and value.startswith(MISSING):
            raise WouldaError(
                f"{path} comes from a report, and lacks a value: {value!r:.80}. Its first lines say which. Write one "
                "in its place, or give it and the other keys to woulda.run."
            )
        return [read(item) for item in value] if isinstance(value, list) else value

    return {key: read(value) for key, value in read_toml(path).items()}


def _part_tables(table: Mapping[str, Any], place: str) -> list[dict[str, Any]]:
    """The keys that each part sets for itself. A file without parts has one that sets none."""
    tables = table.get("parts") or [{}]
    if not isinstance(tables, list) or not all(isinstance(own, dict) for own in tables):
        raise WouldaError(f"{place}: 'parts' must be a list of tables. Open each one with [[parts]].")
    limit = MAX_OBJECTS // _OBJECTS_A_PART
    if len(tables) > limit:
        raise WouldaError(f"{place}: it has {len(tables):,} parts, and the limit is {limit:,}. Use a sweep.")
    return tables


def _checked_part(keys: dict[str, Any], place: str) -> ExperimentPart:
    part = validate(ExperimentPart, keys, place)
    if part.parts:
        raise WouldaError(f"{place}: a part cannot have parts. Move them to the top level.")
    if part.metric in part.metrics:
        raise WouldaError(
            f"{place}: {part.metric!r} is your own metric, so woulda cannot tell whether more is better. Leave out "
            "`metric`, and name it in plot, table or compare."
        )
    if part.metric is not None and part.metric not in METRICS:
        raise WouldaError(f"{place}: there is no metric {part.metric!r}. {suggest(part.metric, METRICS)}")
    if part.metric is not None and not sign(part.metric):
        raise WouldaError(f"{place}: {part.metric!r} is a count, which cannot rank agents. Choose another.")
    return part


def _inherit(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if "problem" in own or "problems" in own:
        shared = {key: value for key, value in shared.items() if key not in ("problem", "problems")}
    return shared | own


def _override(keys: dict[str, Any], given: dict[str, object]) -> dict[str, Any]:
    if isinstance(keys.get("sweep"), dict):
        keys = keys | {"sweep": {key: values for key, values in keys["sweep"].items() if key not in given}}
    return keys | given


def _published(keys: Mapping[str, Any], place: str) -> list[Published]:
    """A published value holds for the file's own steps, delay and batch, so it remembers them."""
    entries = keys.get("published", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise WouldaError(f"{place}: 'published' must be a list of tables. Open each one with [[published]].")
    defaults = {"steps": _DEFAULT_STEPS} | {
        key: keys[key] for key in ("steps", "delay", "batch", "source") if key in keys
    }
    return [validate(Published, defaults | entry, f"{place}, published") for entry in entries]


def axes(table: Mapping[str, Any], place: str) -> Axes:
    """The lists of a `sweep` or `tune` table by dotted name, whether or not the file quoted the dots."""
    flat: Axes = {}
    for key, values in table.items():
        if isinstance(values, Mapping):
            flat |= {f"{key}.{inner}": listed for inner, listed in axes(values, place).items()}
            continue
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple | range) or not values:
            raise WouldaError(f"{place}: {key!r} needs a list of values, such as [1, 2, 4], not {values!r:.60}.")
        flat[key] = values
    return flat
