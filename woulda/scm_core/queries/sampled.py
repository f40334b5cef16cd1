"""Answers and samples from weighted draws, with an honest standard error."""

import contextlib
import math
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import positions
from woulda.scm_core.queries.abduction import Abduction, BatchNoise, Draws
from woulda.scm_core.queries.answer import Answer, distribution
from woulda.scm_core.queries.exact import require_few_outcomes
from woulda.scm_core.queries.gaussian import Gaussian, NotLinearError
from woulda.scm_core.queries.posterior import matches
from woulda.scm_core.queries.twin import Twin
from woulda.scm_core.queries.worlds import origin

MIN_EFFECTIVE = 100  # Fewer effective samples give no trustworthy standard error.
MAX_ATTEMPTS = 30  # times the number of samples asked for
_TRIAL_ROWS = 256
_BATCH_CELLS = 2**23
_PATIENCE_CELLS = 2**28  # Attempts past the number asked for stop at this many values.


@np.errstate(over="ignore", invalid="ignore")
def estimate(twin: Twin, samples: int, seed: int) -> Answer:
    """Self-normalised importance sampling (Owen, 2013, chapter 9). It is exact where the evidence fixes the noise."""
    abduction = Abduction(twin)
    if certain := abduction.is_certain():  # A few rows show whether the noise can really be solved for.
        values, weights = _collect(abduction, min(samples, _TRIAL_ROWS), 0, seed)
        certain = abduction.is_certain() and all(matches(column, column[0]).all() for column in values.values())
    if certain:
        values, weights, effective = {name: column[:1] for name, column in values.items()}, np.ones(1), 1.0
    else:
        values, weights = _collect(abduction, samples, samples / 20, seed)
        _require_enough(effective := _effective(weights), MIN_EFFECTIVE, f"more samples than {samples:,}")
    if twin.kind == "P":
        value, stderr = _chances(twin, values, weights, certain)
    else:
        terms = np.sum([values[name] for name in twin.targets], axis=0, dtype=float)
        if twin.kind == "Var":
            terms = (terms - weights @ terms) ** 2
        value = float(weights @ terms)
        stderr = float(np.linalg.norm(weights * (terms - value)))
        if (terms == terms[0]).all():  # Something rare may differ. Its size is unknown, and taken to be 1.
            value, stderr = float(terms[0]), 1.5 / effective
    if not math.isfinite(stderr):
        raise WouldaError("The query's values are too large to average. Rescale them.")
    if certain:
        return Answer(value, 0.0, "inverting the noise" if abduction.solved else "evaluating the equations")
    method = "weighted sampling" if weights.min() < weights.max() else "sampling"
    return Answer(value, stderr, f"{method}, {effective:,.0f} effective samples")


def posterior_rows(twin: Twin, n: int, seed: int) -> list[Array]:
    """`n` rows of each target. Where draws differ in weight they are resampled, so a row can occur twice."""
    with contextlib.suppress(NotLinearError), np.errstate(all="ignore"):
        gaussian, noise = Gaussian(twin), BatchNoise(seed, 0, n)
        means, free = gaussian.posterior([{name: 1.0} for name in twin.targets])
        draws = np.array([noise(site, "normal", ()) for site in gaussian.sites]).reshape(-1, n)
        columns = zip(twin.targets, means[:, None] + free @ draws, strict=True)
        return [np.full(n, twin.observed.get(name, rows), twin.probe[name].dtype) for name, rows in columns]
    wanted = max(n, 20 * MIN_EFFECTIVE)
    values, weights = _collect(Abduction(twin), wanted, wanted, seed)
    rows = np.arange(n)
    if len(weights) < n or weights.min() < weights.max():
        _require_enough(_effective(weights), max(MIN_EFFECTIVE, n / 10), "fewer rows")
        rng = np.random.default_rng(seed)
        rows = rng.permutation(np.searchsorted(np.cumsum(weights)[:-1], (rows + rng.random()) / n))
    return [values[name][rows] for name in twin.targets]


def _collect(abduction: Abduction, samples: int, effective: float, seed: int) -> tuple[dict[str, Array], Array]:
    """At least `samples` attempts, and more while they are worth fewer than `effective` equal ones."""
    twin = abduction.twin
    width = sum(example[0].size for example in twin.scm.probe.values())
    rows = max(1, min(2**15, _BATCH_CELLS // width))
    most = max(samples, min(MAX_ATTEMPTS * max(samples, 100_000), _PATIENCE_CELLS // width))
    batches: list[Draws] = []
    counted: list[Draws] = []
    attempts, weights = 0, np.empty(0)
    while attempts < samples or (attempts < most and _effective(weights) < max(effective, 2 * MIN_EFFECTIVE) - 0.5):
        goal = min(max(samples, 2 * attempts), most)
        while attempts < goal:
            batches.append(abduction.draw(seed, len(batches), min(rows, goal - attempts)))
            attempts += min(rows, goal - attempts)
        fewest = min(batch.densities for batch in batches)
        counted = [batch for batch in batches if batch.densities == fewest]
        weights = _weights(counted)
    if not len(weights):
        raise WouldaError(
            f"None of {attempts:,} samples agrees with the evidence: it has probability zero, or too little to sample. "
            "Check its values, or widen its ranges."
        )
    if effective:
        _require_explained(abduction, counted, attempts)
    kept = weights > 0
    columns = {name: np.concatenate([b.values[name] for b in counted if b.values])[kept] for name in twin.asked}
    return columns, weights[kept]


def _require_explained(abduction: Abduction, batches: list[Draws], attempts: int) -> None:
    strains: dict[str, Array] = {}
    for batch in batches:
        strains |= {name: np.minimum(strain, strains.get(name, np.inf)) for name, strain in batch.strains.items()}
    if abduction.widening and (missed := abduction.widening.missed(strains, attempts)):
        name = next(iter(missed))
        raise WouldaError(
            f"In every sample, the value of {origin(name)} needs noise of {strains[name][0]:.3g} standard deviations "
            "or more, so its cause may be too rare to sample. Check the value, or give that cause as evidence."
        )


def _weights(batches: list[Draws]) -> Array:
    log_weight = np.concatenate([batch.log_weight for batch in batches])
    if not len(log_weight):
        return log_weight
    weights = np.exp(log_weight - log_weight.max())
    return np.asarray(weights / weights.sum())


def _effective(weights: Array) -> float:
    return float(1 / (weights @ weights)) if len(weights) else 0.0


def _require_enough(effective: float, least: float, remedy: str) -> None:
    if effective < least:
        raise WouldaError(
            f"The evidence is so unlikely that the draws are worth only {effective:.0f} samples, too few to trust. "
            f"Give less evidence, or ask for {remedy}."
        )


def _chances(twin: Twin, values: dict[str, Array], weights: Array, certain: bool) -> tuple[Any, float]:
    domains, cell = [], np.zeros(len(weights), np.int64)
    for name, known in zip(twin.targets, twin.domains, strict=True):
        known = twin.network.values.get(name) if known is None or positions(known, values[name]).min() < 0 else known
        if known is None and values[name].dtype.kind == "f" and not certain:
            raise WouldaError(
                "A continuous variable has no table of probabilities. Ask for E[Y], Var[Y] or an event: P(Y > 0)."
            )
        domains.append(np.unique(values[name]) if known is None else known)
        require_few_outcomes(math.prod(map(len, domains)))
        cell = cell * len(domains[-1]) + positions(domains[-1], values[name])
    happens = values[twin.event] != 0 if twin.event else np.ones(len(weights), bool)
    shape, squares = [len(domain) for domain in domains], weights**2
    chances, inside = (np.bincount(cell, each * happens, math.prod(shape)) for each in (weights, squares))
    chances = np.minimum(chances, 1)
    # Two more successes and failures keep the error honest near 0 and 1 (Agresti and Coull, 1998).
    variance = inside * (1 - chances) ** 2 + (squares.sum() - inside) * chances**2 + 2 * squares.sum() ** 2
    return distribution([d.tolist() for d in domains], chances.reshape(shape)), float(np.sqrt(variance.max()))
