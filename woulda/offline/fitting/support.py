"""Where the rows do not show what an action does: gaps in the overlap, and holes in a continuous action's range."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.envs.logs.allowed import LogMask
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing
from woulda.offline.estimation import POSITIVITY_TOLERANCE, effective_size, regression_fits
from woulda.offline.features import Features
from woulda.offline.fitting.assembly import FittedModel
from woulda.offline.fitting.spans import spans_of
from woulda.offline.fitting.terms import TermTable, lines, values_of
from woulda.offline.fitting.variables import FittedVariable
from woulda.offline.inputs import bin_edges, bin_of
from woulda.offline.learners import FOLDS, Learner
from woulda.offline.offpolicy.estimate import rests_on_few
from woulda.offline.overlap import least_chances, supported
from woulda.scm_core.graphs.graph import Graph

_QUARTERS = 4
_EQUAL_RANGES = (2, 4, 8)  # that an amount is also cut into. Few show a gap in fewer rows, and many a narrower one.
_OUTLIERS = 0.001  # of the rows at either end, which do not stretch those ranges
_EDGE_ROWS = 0.02  # of those beside a gap, which show whether they thin out towards it
_ABRUPT_EDGE = 0.15  # of the interquartile range. Those rows span 0.04 of it if it is uniform, and 0.5 if normal.
_ROWS_A_CELL = 20
_MODELLED_VALUES = 10  # of a cause whose propensities are learnt
_CHECKED_ROWS = 100_000
_WIDE_HOLE = 0.2  # of the range that holds all but the outermost rows


class _Gap(NamedTuple):
    """The `share` of the rows in which a variable is never set so, and a sentence that says how."""

    share: float
    text: str


class Overlap(NamedTuple):
    """For some variables, where the rows do not show what setting them does, and a condition for where they do."""

    unsupported: dict[str, str]
    supported: dict[str, str]


def overlap_of(model: FittedModel, graph: Graph, log: Log | None, known: Collection[str], refuses: bool) -> Overlap:
    """What the rows show of the effects of each action. A wide gap may be refused.

    With no action, each finite variable that has causes is checked, if a regression reads it.
    """
    variables = model.variables
    fitted = {name: reads for name, reads in model.inputs.items() if name not in known}
    if log is None:
        regressed = [reads for reads in fitted.values() if not all(variables[other].size for other in reads)]
        causes = [name for name in fitted if variables[name].size and fitted[name]]
        causes = [name for name in causes if any(name in reads for reads in regressed)]
    else:
        causes = list(log.actions)
    found = Overlap({}, {})
    for cause in causes:
        later = graph.descendants(cause) - {cause}
        effects = [name for name in fitted if name in later]
        earlier = {other: None for name in effects for other in fitted[name] if other not in {cause, *later}}
        rows = model.shown([*effects, *earlier])
        if not effects or not rows.any():
            continue
        own, *others = (variables[name] if rows.all() else variables[name][rows] for name in [cause, *earlier])
        allowed = _allowed(log, variables[cause]) if log else None
        gap = _widest_gap(own, others, allowed=None if allowed is None else allowed[rows])
        if log and gap and refuses and gap.share > POSITIVITY_TOLERANCE:
            raise WouldaError(
                f"Unsupported: {gap.text}. So the data do not show what that would do to {listing(effects)}. Leave "
                "those rows out, give those equations as known, extrapolate with the kind 'linear', or get bounds "
                "from `woulda evaluate`."
            )
        if log and _is_fixed_by(own, others):
            raise WouldaError(
                f"The other causes of {listing(effects)} fix the action {cause} in these data, so its effect cannot be "
                "told from theirs. Log other actions, or get bounds from `woulda evaluate`."
            )
        if texts := [*([gap.text] if gap else []), *_wide_holes(own)]:
            found.unsupported[cause] = f"{'; and '.join(texts)}. There the model extrapolates."
        if log and _is_amount(own):
            own, *others = _sample([own, *others], shuffled=True)
            found.supported[cause] = spans_of(own, others)
    if log and log.reward in fitted and refuses:
        _require_rewards(model, log.reward)
    return found


def _allowed(log: Log, action: FittedVariable) -> Array | None:
    """Which of its values each row allows, if some are ruled out."""
    stage = log.stages[log.actions.index(action.name)]
    mask = LogMask.of(stage) if stage.allowed and action.size else None
    return mask.by_row(stage, pl.Series(action.values), action.data) if mask else None


def _require_rewards(model: FittedModel, reward: str) -> None:
    """Refuse rewards that are missing wherever their parents have some values."""
    is_seen = model.shown([reward])
    if is_seen.all():
        return
    seen = FittedVariable(reward, is_seen.astype(int), np.array(["missing", "seen"]))
    gap = _widest_gap(seen, [model.variables[name] for name in model.inputs[reward]], last_only=True)
    if gap and gap.share > POSITIVITY_TOLERANCE:
        raise WouldaError(f"Unsupported: {gap.text}. No other rewards can stand for those. Leave those rows out.")


def _is_amount(cause: FittedVariable) -> bool:
    """Whether it is a number with so many values that they are judged in ranges."""
    return not cause.categorical and not 0 < cause.size <= _MODELLED_VALUES


def _widest_gap(
    cause: FittedVariable, others: Sequence[FittedVariable], last_only: bool = False, allowed: Array | None = None
) -> _Gap | None:
    """The widest, given the `others`: among a finite cause's values, or an amount's quarters or equal ranges.

    A row lacks no value that it is not `allowed`, and is then judged by values alone.
    """
    if not others or cause.size == 1:
        return None
    kept = _sampled_rows(len(cause.data))
    cause, *others = _sample([cause, *others])
    features = Features.of(pl.DataFrame([other.column() for other in others]))
    gaps = []
    if cause.size:
        taken, codes = np.unique(cause.data, return_inverse=True)
        is_tabular = 0 < math.prod(other.size for other in others) <= len(codes) / _ROWS_A_CELL
        by_chances = cause.size <= _MODELLED_VALUES and not is_tabular and len(codes) >= _ROWS_A_CELL * FOLDS
        lacking = _unlikely(features, codes) if by_chances else ~supported(features, codes)
        lacking[:, :-1] &= not last_only
        if allowed is not None:
            lacking &= allowed[kept][:, taken]
        if _is_amount(cause):
            lacking = _but_for_tails(lacking, cause.amounts, cause.levels[taken], cause.levels[taken])
        shares = lacking.mean(axis=0)
        worst = int(shares.argmax())
        gaps.append(_gap(shares[worst], cause, cause.literal(taken[worst]), others, lacking[:, worst]))
    else:
        gaps.append(_gap_in_ranges(cause, others, features, bin_edges(pl.Series(cause.data), _QUARTERS)))
    if _is_amount(cause) and allowed is None:
        least, low, high, most = np.quantile(cause.amounts, [0, _OUTLIERS, 1 - _OUTLIERS, 1])
        for count in _EQUAL_RANGES:
            edges = np.array([least, *np.linspace(low, high, count + 1)[1:-1], most])
            gaps.append(_gap_in_ranges(cause, others, features, edges, spares_tails=True))
    return max(filter(None, gaps), default=None)


def _gap_in_ranges(
    cause: FittedVariable,
    others: Sequence[FittedVariable],
    features: Features,
    edges: Array,
    spares_tails: bool = False,
) -> _Gap | None:
    """Its share is the mean over the ranges, and its sentence names those that the same rows lack."""
    taken, codes = np.unique(bin_of(cause.amounts, edges), return_inverse=True)
    lacking = ~supported(features, codes)
    if spares_tails:
        lacking = _but_for_tails(lacking, cause.amounts, edges[taken], edges[taken + 1])
    worst = int(lacking.sum(axis=0).argmax())
    apart = np.flatnonzero(~lacking[lacking[:, worst]].all(axis=0))
    first, last = apart[apart < worst].max(initial=-1) + 1, apart[apart > worst].min(initial=len(taken)) - 1
    between = f"between {edges[taken[first]]:.4g} and {edges[taken[last] + 1]:.4g}"
    return _gap(lacking.mean(), cause, between, others, lacking[:, worst])


def _but_for_tails(lacking: Array, amounts: Array, lows: Array, highs: Array) -> Array:
    """The gaps in some ranges, less those that lie beyond a tail which thins out. A rule ends the amounts abruptly."""

    def is_tail(own: Array, low: float, high: float) -> bool:
        sides = [side for side in (low - own[own < low], own[own > high] - high) if len(side) >= _ROWS_A_CELL]
        if len(sides) != 1:
            return False
        stray = 2 / len(sides[0])
        near, far, first, third = np.quantile(sides[0], [stray, stray + _EDGE_ROWS, 0.25, 0.75])
        return bool(far - near > _ABRUPT_EDGE * (third - first))

    tails = [is_tail(amounts[rows], low, high) for rows, low, high in zip(lacking.T, lows, highs, strict=True)]
    return np.asarray(lacking & ~np.array(tails))


def _gap(
    share: float, cause: FittedVariable, value: str, others: Sequence[FittedVariable], is_inside: Array
) -> _Gap | None:
    if not share:
        return None
    rows = f"{100 * is_inside.mean():.2g}% of the rows, which differ most in {_telling(others, is_inside)}"
    return _Gap(float(share), f"{cause.name} is all but never {value} in {rows}")


def _unlikely(features: Features, codes: Array) -> Array:
    """Whether each value lies in a gap in each row, or is too unlikely there for the rows to show it.

    So is one whose few rows there would have to stand for nearly all the others.
    """
    rows = len(codes)
    chances = Learner(features, np.random.default_rng(0).permutation(rows) % FOLDS).chances(codes)
    counts = np.bincount(codes)
    least = least_chances(counts / rows, rows)
    for code, count in enumerate(counts):
        effective = effective_size(1 / np.maximum(chances[codes == code, code], least[code]))
        if rests_on_few(effective, count):
            least[code] = count / 20 / rows
    return np.asarray(~supported(features, codes, chances) | (chances <= least))


def _sample(variables: Sequence[FittedVariable], shuffled: bool = False) -> list[FittedVariable]:
    kept = _sampled_rows(len(variables[0].data), shuffled)
    return [variable[kept] for variable in variables]


def _sampled_rows(rows: int, shuffled: bool = False) -> Array | slice:
    if rows <= _CHECKED_ROWS and not shuffled:
        return slice(None)
    return np.random.default_rng(0).choice(rows, min(rows, _CHECKED_ROWS), replace=False)


def _wide_holes(action: FittedVariable) -> list[str]:
    """A sentence on a wide range that a continuous action skips, if there is one."""
    if action.size:
        return []
    ordered = np.sort(action.data)
    ordered = ordered[len(ordered) // 50 : len(ordered) - len(ordered) // 50]
    place = int(np.diff(ordered).argmax())
    low, high = ordered[place : place + 2]
    is_wide = high - low > _WIDE_HOLE * (ordered[-1] - ordered[0])
    return [f"{action.name} is never between {low:.4g} and {high:.4g}"] if is_wide else []


def _is_fixed_by(action: FittedVariable, others: Sequence[FittedVariable]) -> bool:
    """Whether an action is a linear function of the others, so that no regression can tell their effects apart."""
    if not others or action.size == 1:
        return False
    action, *others = _sample([action, *others])
    given = [term for other in others for term in lines(other)]
    own = [term for term in lines(action) if np.ptp(values_of(term, {action.name: action.amounts}))]
    if not regression_fits(len(action.data), len(given) + len(own)):
        return False
    design = TermTable([action, *others], len(action.data)).design([*given, *own])[:, 1:]
    gram = design.T @ design
    before = np.linalg.matrix_rank(gram[: len(given), : len(given)], rtol=1e-10, hermitian=True) if given else 0
    return bool(np.linalg.matrix_rank(gram, rtol=1e-10, hermitian=True) < before + len(own))


def _telling(others: Sequence[FittedVariable], is_inside: Array) -> str:
    """The name of the variable whose distribution in a region is furthest from that in all rows."""

    def distance(other: FittedVariable) -> float:
        groups = other.data if other.size else bin_of(other.data, bin_edges(pl.Series(other.data), 10))
        return float(np.abs(np.bincount(groups, is_inside / is_inside.sum() - 1 / len(groups))).sum())

    return max(others, key=distance).name
