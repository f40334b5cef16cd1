"""Users' metrics: functions of a step, and the numbers that an agent reports."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.adapters import single_steps
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.metric_names import MOST_OWN_METRICS, RESERVED

StepFunction: TypeAlias = Callable[[Step], Any]


class StepMeans:
    """The mean so far of functions of a step, as `curves[name][run, checkpoint]`. Steps that give None are left out."""

    def __init__(self, functions: Mapping[str, StepFunction], runs: int, checkpoints: Array) -> None:
        self.curves = {name: np.full((runs, len(checkpoints)), np.nan) for name in functions}
        self._functions = functions
        self._checkpoints = checkpoints
        self.totals = np.zeros((2, len(functions), runs))  # sums, and how many values are in them
        self.reached = 0

    def add(self, step: Step, clock: int) -> None:
        """Count one step of each copy of each run, which brings the runs to `clock`."""
        values = np.array([self._values(name, step) for name in self._functions])
        is_known = ~np.isnan(values)
        values[np.isinf(values)] = np.nan  # It counts, and leaves the run with no mean.
        added = np.array([np.where(is_known, values, 0), is_known]).reshape(*self.totals.shape, -1)
        by_copy = self.totals[..., None] + added.cumsum(axis=-1)
        self.totals = by_copy[..., -1]
        while self.reached < len(self._checkpoints) and self._checkpoints[self.reached] <= clock:
            sums, counts = by_copy[..., self._checkpoints[self.reached] - clock - 1]
            for curve, total, count in zip(self.curves.values(), sums, counts, strict=True):
                np.divide(total, count, out=curve[:, self.reached], where=count > 0)
            self.reached += 1

    def _values(self, name: str, step: Step) -> Array:
        function = self._functions[name]
        is_batched = getattr(function, "batched", False)
        try:
            given = function(_copied(step)) if is_batched else list(map(function, single_steps(step)))
        except Exception as error:
            raise WouldaError(f"The metric {name!r} raised {type(error).__name__}: {error}") from error
        return _numbers(f"The metric {name!r}", given, len(step.t))


class Reports:
    """What an agent has reported, as `curves[name][run, checkpoint]`, and the `latest` value of each in each run."""

    def __init__(self, runs: int, checkpoints: int, taken: Mapping[str, object]) -> None:
        self.curves: dict[str, Array] = {}
        self.latest: dict[str, Array] = {}
        self._shape = runs, checkpoints
        self._taken = taken

    def add(self, reported: Mapping[str, Any], checkpoints: slice) -> None:
        """Keep one number for all runs, or a list with one for each. None stands for a run with no report."""
        runs, _ = self._shape
        for name, value in reported.items():
            given = value.tolist() if hasattr(value, "tolist") else value
            if name not in self.curves:
                self._admit(name)
            each = given if isinstance(given, list) else [given] * runs
            values = _numbers(f"The agent's metric {name!r}", each, runs)
            values[np.isinf(values)] = np.nan
            self.curves[name][:, checkpoints] = values[:, None]
            self.latest[name] = np.where([value is None for value in each], self.latest[name], values)

    def _admit(self, name: object) -> None:
        if not isinstance(name, str) or not name or name in RESERVED or name in self._taken:
            raise WouldaError(f"The agent cannot report a metric called {name!r}. Give it a name that is not in use.")
        if len(self.curves) == MOST_OWN_METRICS:
            raise WouldaError(f"The agent reports over {MOST_OWN_METRICS} metrics. Use the same names at every step.")
        self.curves[name] = np.full(self._shape, np.nan)
        self.latest[name] = np.full(self._shape[0], np.nan)


def _copied(step: Step) -> Step:
    """A step that a function may write to, with no effect on the agent."""
    arrays = (field.copy() if isinstance(field, np.ndarray) else field for field in step)
    return Step._make(arrays)._replace(feedback={name: values.copy() for name, values in step.feedback.items()})


def _numbers(source: str, given: Any, count: int) -> Array:
    """So many numbers, with NaN for any that is missing. Each may be an array or a tensor of one element."""
    try:
        values = np.array(given, float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape[:1] != (count,) or values.size != count:
        shown = given[0] if isinstance(given, list) and given else given
        raise WouldaError(f"{source} gives {shown!r:.60}. Give one number for each run, or None.")
    return values.reshape(count)
