"""Whether heavy tails leave a query its mean or variance, and an estimate of it a standard error."""

import math
from collections.abc import Collection

import numpy as np

from woulda.errors import WouldaError
from woulda.scm_core.language.expression import Expr, variable
from woulda.scm_core.queries.twin import TwinNetwork
from woulda.scm_core.spans import Span, Spans, has_heavy_draw


def moments(twin: TwinNetwork, settled: Collection[str] = ()) -> float:
    """The order from which the moments of the targets' sum may be infinite, given the evidence and `settled` draws."""
    if not has_heavy_draw(twin.system):
        return math.inf
    values = {name: each for name, each in twin.network.values.items() if name in twin.system.equations}
    values |= {name: np.array([value]) for name, value in twin.observed.items()}
    spans = Spans(twin.system, values, _limits(twin), settled)
    return min(spans.of(variable(name)).moments for name in twin.targets)


def require_error_bar(twin: TwinNetwork, settled: Collection[str]) -> None:
    """Refuse to estimate a mean or variance that may not exist, or whose estimate may have no variance."""
    order, what = (1, "mean") if twin.kind == "E" else (2, "variance")
    found = moments(twin, settled)
    if found <= 2 * order:
        lack = "may not exist" if found <= order else "has no closed form here, and samples give it no standard error"
        raise WouldaError(
            f"This {what} {lack}: behind it is a pareto or student_t draw, which can leave no finite moment of order "
            f"{found:.3g} or more. Ask for a probability, as in P(Y > 10), or bound the value with clip."
        )


def _limits(twin: TwinNetwork) -> dict[str, Span]:
    """What conditions such as `Y < 10` say of their variables."""
    limits: dict[str, Span] = {}
    for name, value in twin.observed.items():
        fails = twin.system.equations[name]
        test = fails.args[0] if fails.op == "not" and value == 0 else Expr("constant")
        if test.op in ("<", "<=", ">", ">="):
            less, more = test.args if test.op in ("<", "<=") else test.args[::-1]
            if less.op == "name" and more.op == "constant":
                limits[less.value] = limits.get(less.value, Span()).within(high=Span.of(more.value).high)
            elif more.op == "name" and less.op == "constant":
                limits[more.value] = limits.get(more.value, Span()).within(low=Span.of(less.value).low)
    return limits
