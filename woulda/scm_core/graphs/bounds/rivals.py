"""What a fitted model's rivals would answer: all those with its graph and its observed distribution."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from woulda.errors import WouldaError, printable
from woulda.scm_core.base import BaseSCM
from woulda.scm_core.graphs.admg import ADMG
from woulda.scm_core.graphs.bounds.records import GraphRecords
from woulda.scm_core.graphs.bounds.solving import bounds
from woulda.scm_core.queries.answer import Answer, outcome_text
from woulda.scm_core.queries.syntax import read_query

_SECONDS = 5.0
_MOST_OUTCOMES = 32  # of a distribution, each of which is bounded
_NARROW = 0.1  # Bounds that span less of the answer's standard error add nothing to it.

_logger = logging.getLogger("woulda")


def with_rivals(answer: Answer, text: str, scm: BaseSCM, graph: ADMG | None) -> Answer:
    """The answer, marked if the data do not determine it. Without the `graph` that was fitted, that is not known."""
    unchecked = replace(answer, method=f"{answer.method}; other models that fit as well may disagree")
    if graph is None or (isinstance(answer.value, dict) and len(answer.value) > _MOST_OUTCOMES):
        return unchecked
    try:
        records = GraphRecords.read(graph, scm)
        queries = list(_each_number(answer, text))
        found = [bounds(query, records, seconds=_SECONDS / len(queries)) for query in queries]
    except WouldaError:  # It asks about a hidden cause, or is too large to bound.
        return unchecked
    outcomes = list(answer.value) if isinstance(answer.value, dict) else [None]
    outcome, widest = max(zip(outcomes, found, strict=True), key=lambda pair: pair[1].high - pair[1].low)
    low, high = widest
    if high - low <= _NARROW * answer.stderr + 1e-9 * max(abs(low), abs(high)):
        return answer
    verdict = "not identified: the data allow" if widest.sharp else "perhaps not identified: the data allow at most"
    said = f"{verdict} {low:z.4g} to {high:z.4g}" + ("" if outcome is None else f" for {outcome_text(outcome)}")
    _logger.warning("%s is %s.", printable(text), printable(said))
    return replace(answer, method=f"{answer.method}; {said}", bounds=(low, high))


def _each_number(answer: Answer, text: str) -> Iterator[str]:
    """The query, or one for each outcome of a distribution."""
    if not isinstance(answer.value, dict):
        yield text
        return
    query = read_query(text)
    given = ", ".join([*(f"do({setting})" for setting in query.settings), *query.conditions])
    for outcome in answer.value:
        values = outcome if isinstance(outcome, tuple) else (outcome,)
        if len(values) != len(query.targets):
            raise WouldaError("The query mixes events with variables.")
        events = ", ".join(f"({target}) == {value!r}" for target, value in zip(query.targets, values, strict=True))
        yield f"P({events} | {given})" if given else f"P({events})"
