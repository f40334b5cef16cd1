"""What `Graph.bounds` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from woulda.scm_core.model import SCM


class NeuralTest(NamedTuple):
    """The test of identifiability of Xia et al. (2021), "The Causal-Neural Connection".

    Attributes:
        low: The least value of the query among the networks that fit the data. It is no guaranteed bound.
        high: The greatest.
        gap: The mean gap between a minimised and a maximised network, plus 1.65 standard errors.
        identifiable: Whether that is at most 1.5% of the query's range. Both are None if under two pairs fit the data.
    """

    low: float
    high: float
    gap: float | None
    identifiable: bool | None

    def __str__(self) -> str:
        verdict = {True: "identifiable", False: "not identifiable", None: "no verdict"}[self.identifiable]
        return f"Neural causal models reach [{self.low:z.4f}, {self.high:z.4f}]: {verdict}."


@dataclass(frozen=True)
class QueryBounds:
    """The least and the greatest value of a query. It unpacks as `low, high`.

    Attributes:
        low: No model with the graph that gives the data's frequencies has a smaller value.
        high: None has a greater one.
        sharp: Whether it is proven that such models attain both.
        method: "identification", "linear programming" or "polynomial programming".
        interval: For sampled rows, ends that add sampling error, so that they hold the true value with the
            probability `confidence`. Otherwise None.
        confidence: The level of the interval.
        note: Why the bounds may not be sharp, and the remedy.
        neural: What neural causal models say, if they were asked for.
    """

    low: float
    high: float
    sharp: bool
    method: str
    interval: tuple[float, float] | None
    confidence: float
    note: str
    neural: NeuralTest | None
    _fields: Callable[[], list[dict[str, Any]]] = field(compare=False)

    def models(self) -> tuple[SCM, SCM]:
        """Build two models with the graph that give the data, and in which the query is `low` and `high`.

        Returns:
            The two models. It is an error if a bound is not known to be attained.
        """
        lowest, highest = self._fields()
        return SCM(**lowest, name="lowest"), SCM(**highest, name="highest")

    def __iter__(self) -> Iterator[float]:
        return iter((self.low, self.high))

    def __repr__(self) -> str:
        kind = "sharp" if self.sharp else "valid, but perhaps not sharp"
        lines = [f"[{self.low:z.6g}, {self.high:z.6g}] ({kind}, by {self.method})"]
        if self.interval:
            low, high = self.interval
            lines.append(f"With sampling error, at {100 * self.confidence:g}%: [{low:z.4g}, {high:z.4g}]")
        return "\n".join(filter(None, [*lines, self.note, str(self.neural or "")]))
