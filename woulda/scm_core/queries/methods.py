"""From the text of a query to its answer, by the best method that applies."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, whole
from woulda.scm_core.base import BaseSCM, ObservedValues, require_one_step
from woulda.scm_core.fitted import spread
from woulda.scm_core.language.parser import quoted
from woulda.scm_core.noise import resolve_seed
from woulda.scm_core.queries import exact, gaussian, importance, means
from woulda.scm_core.queries.answer import Answer
from woulda.scm_core.queries.syntax import Query, read_query
from woulda.scm_core.queries.twin import TwinNetwork
from woulda.scm_core.transforms import intervene, setting

_NUMBERS_A_SAMPLE = 6  # its value, its weight, and copies of both
_REFIT_SAMPLES = 10_000  # Refitted models share their draws, so few show how they differ.
_REFIT_SEEDS = 5  # One set of draws can lack the rare, large values on which an answer rests.


def ask(scm: BaseSCM, text: str, samples: int, seed: int | None, once: bool = False) -> Answer:
    """`answer_as_written`. The error of a fitted model's answer includes how it varies among refitted models."""
    answer = answer_as_written(scm, text, samples, seed, once)
    if scm.fitted is None:
        return answer
    caution(scm, TwinNetwork(scm, read_query(text)).settings)
    first_seed = resolve_seed(seed)

    def rough(model: BaseSCM, offset: int) -> dict[object, float]:
        value = answer_as_written(model, text, min(samples, _REFIT_SAMPLES), first_seed ^ offset, once).value
        return value if isinstance(value, dict) else {None: value}

    own = functools.cache(functools.partial(rough, scm))
    found: list[tuple[dict[object, float], dict[object, float]]] = []
    for place, refit in enumerate(scm.refits):
        offset = place % _REFIT_SEEDS if answer.stderr else 0
        with contextlib.suppress(WouldaError):  # Rare evidence may not come up in one of them.
            found.append((rough(refit, offset), own(offset)))
    outcomes = list(answer.value) if isinstance(answer.value, dict) else [None]
    error = max(spread([one.get(each, 0.0) - other.get(each, 0.0) for one, other in found]) for each in outcomes)
    method = f"{answer.method}, in a model fitted to {scm.fitted.rows:,} rows"
    return Answer(answer.value, math.hypot(answer.stderr, error), method, error)


def caution(scm: BaseSCM, settings: Iterable[tuple[str, object]]) -> None:
    """Warn where settings take a fitted model beyond its rows."""

    def chance(name: str, to: object, condition: str) -> float:
        try:
            changed = intervene(scm, {name: to})
            return float(answer_as_written(changed, f"E[{condition}]", _REFIT_SAMPLES, 0, once=True))
        except WouldaError:  # The model is sequential, or the setting reads another world.
            return math.nan

    if scm.fitted:
        scm.fitted.caution([(name, setting(scm, name, to)) for name, to in settings], chance)


def answer_as_written(scm: BaseSCM, text: str, samples: int, seed: int | None, once: bool = False) -> Answer:
    """Answer exactly where that is possible, and otherwise from `samples` weighted draws.

    A process that asks only `once` skips the fast path, since it is not repaid for loading a kernel.
    """
    require_one_step(scm, "Query")
    samples = whole("samples", samples, MAX_TABLE_NUMBERS // _NUMBERS_A_SAMPLE)
    query = read_query(text)
    if not once and not scm.evidence:
        answer = exact.answer_in_one_world(scm.network, query)
        if answer:
            return answer
    twin = TwinNetwork(scm, query)
    return exact.eliminate(twin) or gaussian.closed_form(twin) or means.answer(twin, samples, resolve_seed(seed))


def posterior_rows(scm: BaseSCM, names: Sequence[str], n: int, seed: int) -> list[Array]:
    """`n` rows of each named variable, given the model's evidence."""
    twin = TwinNetwork(scm, Query("rows", targets=[quoted(name) for name in names]))
    try:
        return gaussian.sample(twin, n, importance.BatchNoise(seed, 0, n))
    except gaussian.NotLinearError:
        return importance.resample(twin, n, seed)


def check_evidence(scm: BaseSCM) -> None:
    """Refuse a model whose evidence or interventions cannot be read."""
    require_one_step(scm, "Give evidence to")
    if not scm.evidence or not all(isinstance(each, str | ObservedValues) for each in scm.evidence):
        raise WouldaError('evidence must list conditions, such as "X=1". With none, put interventions in [equations].')
    TwinNetwork(scm, Query("rows", targets=()))
