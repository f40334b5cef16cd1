"""The key `metrics`: users' functions of a step, by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from woulda._base.importing import import_named
from woulda.errors import WouldaError
from woulda.experiments.metric_names import MOST_OWN_METRICS, RESERVED
from woulda.experiments.play.own_metrics import StepFunction


def load_metrics(written: Mapping[str, Any], folder: Path | None, place: str) -> dict[str, StepFunction]:
    """The functions, of which any may have been given as `"module:function"`."""
    if len(written) > MOST_OWN_METRICS:
        raise WouldaError(
            f"{place}: there are {len(written):,} metrics, and the limit is {MOST_OWN_METRICS}. Drop some."
        )
    functions = {}
    for name, form in written.items():
        if not name or name in RESERVED:
            raise WouldaError(f"{place}: a metric of your own cannot be called {name!r}. Give it another name.")
        function = import_named(form, folder, "metric", "function") if isinstance(form, str) else form
        if not callable(function):
            raise WouldaError(f"{place}: the metric {name!r} is {form!r:.60}. Give a function of a step.")
        functions[name] = function
    return functions
