"""A cell: one agent on one problem, at one point of a sweep, and the metrics that it can have."""

import functools
import importlib.metadata
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from woulda._base.fingerprint import fingerprint
from woulda.errors import suggest
from woulda.experiments.metric_names import METRICS
from woulda.experiments.results.manifest import FORMAT, CellPosition, Recipe, StoredCell, StoredTask

if TYPE_CHECKING:
    from woulda.experiments.play import Setting

_HEADLINES = ("episode_regret", "counterfactual_regret", "interventional_regret", "episode_return", "reward")
_WHERE_MEASURED = {
    "optimal_actions": "Only a problem with numbered actions has it, where the regret of each is exact.",
    "episode_regret": "Only a problem whose episodes can end early has it.",
    "simple_regret": "Only a bandit has it, for an agent with a method recommend.",
    "episode_return": "Only a sequential problem has it.",
    "final_return": (
        "Only a sequential problem has it, or any with steps = 0 or metric = 'final_return', for an agent with a "
        "method recommend."
    ),
    "success_rate": "Only a sequential problem with the key success has it, for an agent with a method recommend.",
    "cost": "Only a problem with the key costs has it.",
    "model_steps": "Only an agent that simulates a model has it.",
}


@dataclass(eq=False)
class Cell(CellPosition):
    """A position in a grid, and what is played there."""

    setting: "Setting | None" = None  # None in results that were loaded from a folder
    sources: tuple[Any, ...] = (None, False)  # the tables that load the problem, the granted model and other domains
    task_sources: Sequence[Any] = ()  # and those that load its curriculum

    @property
    def problem_title(self) -> str:
        """The problem and the sweep's point. Agents that share it meet the same noise."""
        return titled(self.problem, self.sweep)

    @property
    def agent_title(self) -> str:
        """The agent and its swept options."""
        return titled(self.agent, self.varied)

    @property
    def titles(self) -> tuple[str, str]:
        """The problem's title and the agent's, by which a folder knows the cell."""
        return self.problem_title, self.agent_title

    @property
    def title(self) -> str:
        """What a message calls the cell."""
        return f"{self.agent_title!r} on {self.problem_title!r}"

    @property
    def swept(self) -> dict[str, Any]:
        """All of its swept values: the problem's, and then the agent's."""
        return self.sweep | self.varied

    @property
    def live_setting(self) -> "Setting":
        """The setting of a cell that is being played."""
        assert self.setting is not None
        return self.setting

    @property
    def seed(self) -> int:
        """The seed of its problem's noise."""
        return self.setting.seed if self.setting else self.recipe.seed

    @property
    def lateness(self) -> dict[str, int]:
        """Its `delay` and `batch`."""
        known = self.setting or self.recipe
        return {"delay": known.delay, "batch": known.batch}

    @property
    def source_steps(self) -> int:
        """The steps of its curriculum."""
        return sum(task.steps for task in (self.setting or self.recipe).curriculum)

    @property
    def given(self) -> list[str]:
        """What its agent was given besides its rewards."""
        given = (self.setting or self.recipe).given
        return ["not recorded"] if given is None else given

    def headline(self, metrics: Collection[str]) -> str:
        """The metric that plots and ranks by default: the experiment's if it was measured, or the best that was."""
        return next((name for name in self.headlines if name in metrics), self.headlines[-1])

    @property
    def headlines(self) -> list[str]:
        """The metrics that could be the headline, the most fitting first."""
        preferred = ["simple_regret", *_HEADLINES] if self.objective == "simple" else list(_HEADLINES)
        if not self.steps:
            preferred = ["final_return"]
        return [self.metric, *preferred] if self.metric else preferred

    @functools.cached_property
    def recipe(self) -> Recipe:
        """All that decides the scores. It is worked out only for a folder or a report."""
        setting = self.live_setting
        problem_source, model_source, *domain_sources = self.sources
        logs = setting.logs.recorded() | {"expected": setting.logs.expected}
        if domain_sources:
            logs["sources"] = [
                domain.recorded()
                | {"differs": domain.differs}
                | ({"problem": source, "problem_hash": domain.problem.fingerprint} if domain.problem else {})
                for domain, source in zip(setting.logs.sources, domain_sources, strict=True)
            ]
        return Recipe(
            problem=jsonable(problem_source),
            problem_hash=setting.problem_hash,
            agent=jsonable({"name": setting.agent.name, **setting.agent.options}),
            agent_hash=setting.agent.fingerprint,
            model=jsonable(model_source),
            model_hash=setting.model.fingerprint if setting.model else None,
            logs=jsonable(logs),
            steps=setting.steps,
            seed=setting.seed,
            woulda=version("woulda"),
            delay=setting.delay,
            batch=setting.batch,
            with_return=setting.with_return,
            curriculum=[
                StoredTask(problem=jsonable(source), problem_hash=task.problem.fingerprint, steps=task.steps)
                for task, source in zip(setting.curriculum, self.task_sources, strict=True)
            ],
            given=setting.given,
            instances=setting.instances is not None,
            metrics={name: fingerprint(function) for name, function in setting.metrics.items()},
            evaluate_every=setting.evaluate_every,
            format=FORMAT,
        )

    def stored(self) -> StoredCell:
        """The cell as a manifest holds it."""
        return StoredCell(**jsonable(self.position()), recipe=self.recipe)

    @classmethod
    def restore(cls, stored: StoredCell) -> "Cell":
        """The cell that a manifest describes."""
        cell = cls(**stored.position())
        cell.recipe = stored.recipe
        return cell


def grouped(cells: Iterable[Cell], by: str) -> dict[str, list[Cell]]:
    """Cells by one of their names: "problem", "problem_title", "agent" or "agent_title"."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(getattr(cell, by), []).append(cell)
    return groups


def given_to(*cells: Cell) -> str:
    """All that an agent was given in some cells, as a table says it."""
    return ", ".join(dict.fromkeys(name for cell in cells for name in cell.given)) or "rewards only"


def titled(name: str, values: Mapping[str, Any]) -> str:
    """A name with the values that tell it from its siblings.

    >>> titled("parallel", {"problem.m": 10})
    'parallel (m=10)'
    """
    shown = ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())
    return f"{name} ({shown})" if shown else name


def why_absent(metric: str, reasons: Mapping[str, str], steps: int) -> str:
    """Why a cell of so many steps lacks a metric, given the reasons that were kept with its runs."""
    if metric not in METRICS:
        return reasons.get(metric) or suggest(metric, METRICS)
    if not steps and metric not in ("final_return", "success_rate"):
        return "With steps = 0, only an agent's final policy is scored, by final_return."
    return reasons.get(metric) or _WHERE_MEASURED.get(metric, "The problem's optimum.note says why.")


def sign(metric: str) -> int:
    """-1 for a regret or a cost, which is to be small, 0 for a count or a user's metric, and else 1."""
    if metric == "model_steps" or metric not in METRICS:
        return 0
    return -1 if "regret" in metric or metric == "cost" else 1


def jsonable(value: Any) -> Any:
    """A value as JSON holds it. Arrays become lists; classes, problems and other objects become their names."""

    def described(thing: Any) -> Any:
        if hasattr(thing, "tolist") and not isinstance(thing, type):
            return thing.tolist()
        if hasattr(thing, "__qualname__"):
            return f"{thing.__module__}:{thing.__qualname__}"
        if isinstance(thing, range):
            return list(thing)
        if hasattr(thing, "model_dump"):
            return thing.model_dump()
        return str(thing if hasattr(thing, "__fspath__") else getattr(thing, "name", thing))

    return json.loads(json.dumps(value, default=described), parse_constant=str)


@functools.cache
def version(package: str) -> str:
    """The installed version of a package, or an empty text."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""
