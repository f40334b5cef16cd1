"""The layout of `manifest.json`, which says what a folder of results holds and how it was made."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

from pydantic import Field

from woulda._base.files import Schema

FORMAT = 3  # Format 1 has no checksums and no stretches. Format 2 has other checkpoints, and no curves of single runs.


class StoredTask(Schema):
    """A source task of a curriculum."""

    problem: dict[str, Any] | None
    problem_hash: str
    steps: int = Field(ge=1)


class Recipe(Schema):
    """What a cell's scores depend on. The forms are for reading; the hashes decide whether two cells are the same."""

    problem: dict[str, Any] | None
    problem_hash: str
    agent: dict[str, Any]
    agent_hash: str
    model: dict[str, Any] | bool | None
    model_hash: str | None
    logs: dict[str, Any]
    steps: int
    seed: int
    woulda: str
    delay: int = 0
    batch: int = 1
    curriculum: list[StoredTask] = Field(default_factory=list)
    with_return: bool = False
    given: list[str] | None = None  # Older folders do not say.
    instances: bool = False  # whether each run has its own
    metrics: dict[str, str] = Field(default_factory=dict)  # the hash of each function of a step
    evaluate_every: int | None = None
    format: int = 2  # of its blocks, or the last before recipes said so

    def identity(self) -> dict[str, Any]:
        """The parts that must not change, under the names that a message gives them."""
        sources = [_by_content(source) | {"problem": None} for source in self.logs.get("sources", ())]
        return {
            "problem's model": self.problem_hash,
            "agent's code or options": self.agent_hash,
            "granted model": self.model_hash,
            "logs": {kind: size for kind, size in (_by_content(self.logs) | {"sources": sources}).items() if size},
            "steps": self.steps,
            "seed": self.seed,
            "version of woulda": self.woulda if self.format < 3 else [self.woulda, self.format],
            "delay": self.delay,
            "batch": self.batch,
            "curriculum": [[task.problem_hash, task.steps] for task in self.curriculum],
            "scoring by final_return": self.with_return,
            "metrics": self.metrics,
            "steps between evaluations": self.evaluate_every,
        }

    def key(self) -> str:
        """The name under which the cell's blocks are filed. Defaults that old files lack are no part of it."""
        identity = self.identity()
        if (self.delay, self.batch) == (0, 1):
            del identity["delay"], identity["batch"]
        for part in ("curriculum", "scoring by final_return", "metrics", "steps between evaluations"):
            if not identity[part]:
                del identity[part]
        parts = json.dumps(list(identity.values()), sort_keys=True)
        return hashlib.sha256(parts.encode()).hexdigest()[:20]

    def key_of_any_length(self) -> str:
        """The same for its checkpoints, which also serve runs of more steps."""
        return self.model_copy(update={"steps": -1}).key()


def _by_content(logs: dict[str, Any]) -> dict[str, Any]:
    """The keys of some logs, with a user's rows known by their hash, wherever they lie and however they are read."""
    kept = {key: value for key, value in logs.items() if key not in ("columns", "encoding", "sheet")}
    return {key: value.get("hash") if isinstance(value, dict) else value for key, value in kept.items()}


@dataclass(eq=False)
class CellPosition:
    """Where a cell lies in its grid, and its size.

    `sweep` holds the swept values that all of a problem's agents share, and `varied` those of this agent alone.
    """

    problem: str
    agent: str
    sweep: dict[str, Any]
    varied: dict[str, Any]
    runs: int
    steps: int
    metric: str | None  # the experiment's choice of a headline
    objective: str

    def position(self) -> dict[str, Any]:
        """These fields alone, by name."""
        return {field.name: getattr(self, field.name) for field in fields(CellPosition)}


@dataclass(eq=False)
class StoredCell(CellPosition):
    """A cell, as far as a file can hold one."""

    recipe: Recipe


class ProblemFacts(Schema):
    """What a report tells of a problem without loading its model. An unavailable optimum is None."""

    name: str
    graph: str
    optima: dict[str, float | None]
    optimum_kind: str
    random_value: float | None
    fitted_rows: int | None = None
    optimum_stderr: float | None = None  # of a fitted model


class CellNote(Schema):
    """An `agent` on a `problem` that was left out, failed or could not be verified: the `reason`, any `traceback`.

    In a sweep, `problem_label` and `agent_label` are their names without the swept values.
    """

    problem: str
    agent: str
    reason: str
    traceback: str = ""
    problem_label: str = ""
    agent_label: str = ""

    @property
    def title(self) -> str:
        """What a message calls the pair."""
        return f"{self.agent!r} on {self.problem!r}" if self.problem else repr(self.agent)


class TuningChoice(Schema):
    """The `candidates` that tuning tried for one cell, their `means` in its `metric`, and the options `chosen`."""

    problem: str
    agent: str
    chosen: dict[str, object]
    metric: str
    seed: int
    runs_each: int
    candidates: list[dict[str, object]]
    means: list[float]


class Published(Schema):
    """A value from a paper, to be shown beside the measured one."""

    agent: str
    value: float
    source: str
    problem: str | None = None  # None: every problem
    metric: str | None = None  # None: the headline
    sweep: dict[str, object] = Field(default_factory=dict)
    steps: int | None = None
    delay: int = 0
    batch: int = 1


class Written(Schema):
    """A value of an experiment file, a sentence on each thing that is `missing` from it, and the `models` it names."""

    form: str  # JSON, which keeps inf here
    missing: list[str] = Field(default_factory=list)
    models: list[str] = Field(default_factory=list)


class Declaration(Schema):
    """A part of an experiment as a file would give it, and the titles of the `cells` that still come from it."""

    cells: list[tuple[str, str]]
    keys: dict[str, Written]
    problems: dict[str, Written]  # by label, as are the agents
    agents: dict[str, Written]
    sweep: dict[str, dict[str, Written]]  # by name, and by the `repr` of a cell's value
    tune: dict[str, Written]

    @property
    def models(self) -> list[str]:
        """The names of the model files that it needs."""
        return [name for written in (*self.keys.values(), *self.problems.values()) for name in written.models]


class Declared(Schema):
    """What the report writes an experiment file from: its `parts`, and the text of their `models` by name."""

    parts: list[Declaration] = Field(default_factory=list)
    models: dict[str, str] = Field(default_factory=dict)


class Notes(Schema):
    """What is known of an experiment besides its scores.

    Attributes:
        name: What its report is called.
        description: The line that its file gives.
        experiments: The keys of each command that added cells, in folders of formats 1 and 2 only.
        baselines: The agent that was named first for each problem.
        capabilities: For `woulda bench`, the problems that test each capability.
        published: The values from papers that are shown beside the measured ones.
        tuning: What tuning tried and chose, for each tuned cell.
        skipped: The pairs of a problem and an agent that do not suit each other.
        failures: The cells that raised an exception.
        unverified: The cells whose stored runs were reused, but could not be checked against the present code.
    """

    name: str = "experiment"
    description: str = ""
    experiments: list[dict[str, object]] = Field(default_factory=list)
    baselines: dict[str, str] = Field(default_factory=dict)
    capabilities: dict[str, list[str]] = Field(default_factory=dict)
    published: list[Published] = Field(default_factory=list)
    tuning: list[TuningChoice] = Field(default_factory=list)
    skipped: list[CellNote] = Field(default_factory=list)
    failures: list[CellNote] = Field(default_factory=list)
    unverified: list[CellNote] = Field(default_factory=list)


class Stretch(Schema):
    """A few runs of a cell, played on their own, and a hash of their scores. Each has a file beside the manifest."""

    runs: int
    steps: int
    digest: str


class Manifest(Schema):
    """The whole file, but for its checksum."""

    format: int
    notes: Notes
    cells: list[StoredCell]
    problems: dict[str, ProblemFacts]  # by hash
    versions: dict[str, str]
    declared: Declared | None = None  # Formats 1 and 2 have none.
    seconds: float = 0.0  # wall-clock time of all the commands that finished
