"""The layout of `manifest.json`, which says what a folder of results holds and how it was made."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

from pydantic import Field

from woulda._base.files import Schema

FORMAT = 2  # Format 1 has no checksums and no stretches.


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

    def identity(self) -> dict[str, Any]:
        """The parts that must not change, under the names that a message gives them."""
        return {
            "problem's model": self.problem_hash,
            "agent's code or options": self.agent_hash,
            "granted model": self.model_hash,
            "logs": {kind: size for kind, size in self.logs.items() if size},
            "steps": self.steps,
            "seed": self.seed,
            "version of woulda": self.woulda,
        }

    def key(self) -> str:
        """The name under which the cell's blocks are filed."""
        parts = json.dumps(list(self.identity().values()), sort_keys=True)
        return hashlib.sha256(parts.encode()).hexdigest()[:20]


@dataclass(eq=False)
class Place:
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

    def place(self) -> dict[str, Any]:
        """These fields alone, by name."""
        return {field.name: getattr(self, field.name) for field in fields(Place)}


@dataclass(eq=False)
class StoredCell(Place):
    """A cell, as far as a file can hold one."""

    recipe: Recipe


class ProblemFacts(Schema):
    """What a report tells of a problem without loading its model. An unavailable optimum is None."""

    name: str
    graph: str
    optima: dict[str, float | None]
    optimum_kind: str
    random_value: float | None


class Mishap(Schema):
    """A pair that was left out, that raised an exception, or whose runs could not be verified."""

    problem: str
    agent: str
    reason: str
    traceback: str = ""

    @property
    def title(self) -> str:
        return f"{self.agent!r} on {self.problem!r}" if self.problem else repr(self.agent)


class Choice(Schema):
    """What tuning tried for one cell, and what it chose."""

    problem: str
    agent: str
    chosen: dict[str, Any]
    metric: str
    seed: int
    runs_each: int
    candidates: list[dict[str, Any]]
    means: list[float]


class Published(Schema):
    """A value from a paper, to be shown beside the measured one."""

    agent: str
    value: float
    source: str
    problem: str | None = None  # None: every problem
    metric: str | None = None  # None: the headline
    sweep: dict[str, Any] = Field(default_factory=dict)
    steps: int | None = None


class Notes(Schema):
    """What is known of an experiment besides its scores."""

    name: str = "experiment"
    description: str = ""
    experiments: list[dict[str, Any]] = Field(default_factory=list)  # as declared, one for each that added cells
    published: list[Published] = Field(default_factory=list)
    tuning: list[Choice] = Field(default_factory=list)
    skipped: list[Mishap] = Field(default_factory=list)
    failures: list[Mishap] = Field(default_factory=list)
    unverified: list[Mishap] = Field(default_factory=list)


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
    seconds: float = 0.0  # wall-clock time of all the commands that finished
