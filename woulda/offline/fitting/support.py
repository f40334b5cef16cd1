"""Where the rows do not show what an action does: gaps in the overlap, and holes in a continuous action's range."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base import dtypes
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing
from woulda.offline.estimation import POSITIVITY_TOLERANCE, regression_fits
from woulda.offline.features import Features
from woulda.offline.fitting.assembly import FittedModel
from woulda.offline.fitting.terms import TermTable, lines, values_of
from woulda.offline.fitting.variables import FittedVariable
from woulda.offline.inputs import bin_edges, bin_of
from woulda.offline.learners import FOLDS, Learner
from woulda.offline.offpolicy.estimate import FEWEST_EFFECTIVE_ROWS, effective_size
from woulda.offline.overlap import supported
from woulda.scm_core.graphs.graph import Graph

_RANGES = 4  # that a continuous action is cut into
_ROWS_A_CELL = 20
_MODELLED_VALUES = 10  # of a cause whose propensities are learnt
_CHECKED_ROWS = 100_000
_ROWS_AN_EFFECTIVE_ONE = 4
_WIDE_HOLE = 0.2  # of the range that holds all but the outermost rows


class _Gap(NamedTuple):
    """The `share` of the rows in which a variable is never set so, and a sentence that says how."""

    share: float
    text: str


def overlap_of(
    model: FittedModel, graph: Graph, log: Log | None, known: Collection[str], refuses: bool
) -> dict[str, str]:
    """For some variables, where the rows do not show what setting them does. A wide gap of an action may be refused.

    With no action, each finite variable that has causes is checked, if a regression reads it.
    """
    variables = model.variables
    fitted = {name: reads for name, reads in model.inputs.items() if name not in known}
    if log is None:
        regressed = [reads for reads in fitted.values() if not all(variables[other].size for other in reads)]
        causes = [name for name in fitted if variables[name].size and fitted[name]]
        causes = [name for name in causes if any(name in reads for reads in regressed)]
    else:
        causes = [log.action]
    found = {}
    for cause in causes:
        later = graph.descendants(cause) - {cause}
        effects = [name for name in fitted if name in later]
        earlier = {other: None for name in effects for other in fitted[name] if other not in {cause, *later}}
        rows = model.shown([*effects, *earlier])
        if not effects or not rows.any():
            continue
        own, *others = (variables[name] if rows.all() else variables[name][rows] for name in [cause, *earlier])
        gap = _widest_gap(own, others)
        if log and gap and refuses and gap.share > POSITIVITY_TOLERANCE:
            raise WouldaError(
                f"Unsupported: {gap.text}. So the data do not show what that would do to {listing(effects)}. Leave "
                "those rows out, give those equations as known, extrapolate with the kind 'linear', or get bounds "
                "from `woulda evaluate`."
            )
        if log and _is_fixed_by(own, others):
            raise WouldaError(
                f"The other causes of {listing(effects)} fix the action in these data, so its effect cannot be told "
                "from theirs. Log other actions, or get bounds from `woulda evaluate`."
            )
        if texts := [*([gap.text] if gap else []), *_wide_holes(own)]:
            found[cause] = f"{'; and '.join(texts)}. There the model extrapolates."
    if log and log.reward in fitted and refuses:
        _require_rewards(model, log.reward)
    return found


def _require_rewards(model: FittedModel, reward: str) -> None:
    """Refuse rewards that are missing wherever their parents have some values."""
    is_seen = model.shown([reward])
    if is_seen.all():
        return
    seen = FittedVariable(reward, is_seen.astype(int), np.array(["missing", "seen"]))
    gap = _widest_gap(seen, [model.variables[name] for name in model.inputs[reward]], last_only=True)
    if gap and gap.share > POSITIVITY_TOLERANCE:
        raise WouldaError(f"Unsupported: {gap.text}. No other rewards can stand for those. Leave those rows out.")


def _widest_gap(cause: FittedVariable, others: Sequence[FittedVariable], last_only: bool = False) -> _Gap | None:
    """That of the value which most rows lack, given the `others`. A continuous cause is cut into quarters."""
    if not others or cause.size == 1:
        return None
    cause, *others = _sample([cause, *others])
    edges = None if cause.size else bin_edges(pl.Series(cause.data), _RANGES)
    taken, codes = np.unique(cause.data if edges is None else bin_of(cause.data, edges), return_inverse=True)
    features = Features.of(pl.DataFrame([_column(other) for other in others]))
    is_tabular = 0 < math.prod(other.size for other in others) <= len(codes) / _ROWS_A_CELL
    by_chances = 0 < cause.size <= _MODELLED_VALUES and not is_tabular and len(codes) >= _ROWS_A_CELL * FOLDS
    lacking = _unlikely(features, codes) if by_chances else ~supported(features, codes)
    lacking[:, :-1] &= not last_only
    shares = lacking.mean(axis=0)
    if not shares.any():
        return None
    worst = int(shares.argmax())
    place = taken[worst]
    value = cause.literal(place) if edges is None else f"between {edges[place]:.4g} and {edges[place + 1]:.4g}"
    rows = f"{100 * shares[worst]:.2g}% of the rows, which differ most in {_telling(others, lacking[:, worst])}"
    return _Gap(
        float(shares.max() if edges is None else shares.mean()), f"{cause.name} is all but never {value} in {rows}"
    )


def _unlikely(features: Features, codes: Array) -> Array:
    """Whether each value lies in a gap in each row, or is too unlikely there for the rows to show it.

    So is one whose few rows there would have to stand for nearly all the others.
    """
    rows = len(codes)
    chances = Learner(features, np.random.default_rng(0).permutation(rows) % FOLDS).chances(codes)
    counts = np.bincount(codes)
    least = np.minimum(1, counts / 20) / rows
    for code, count in enumerate(counts):
        effective = effective_size(1 / np.maximum(chances[codes == code, code], least[code]))
        if effective < min(FEWEST_EFFECTIVE_ROWS, count / _ROWS_AN_EFFECTIVE_ONE):
            least[code] = count / 20 / rows
    return np.asarray(~supported(features, codes, chances) | (chances <= least))


def _sample(variables: Sequence[FittedVariable]) -> list[FittedVariable]:
    rows = len(variables[0].data)
    kept = np.random.default_rng(0).choice(rows, _CHECKED_ROWS, replace=False) if rows > _CHECKED_ROWS else slice(None)
    return [variable[kept] for variable in variables]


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


def _column(variable: FittedVariable) -> pl.Series:
    column = pl.Series(variable.name, variable.amounts)
    return dtypes.categorical(column) if variable.categorical else column


def _telling(others: Sequence[FittedVariable], is_inside: Array) -> str:
    """The name of the variable whose distribution in a region is furthest from that in all rows."""

    def distance(other: FittedVariable) -> float:
        groups = other.data if other.size else bin_of(other.data, bin_edges(pl.Series(other.data), 10))
        return float(np.abs(np.bincount(groups, is_inside / is_inside.sum() - 1 / len(groups))).sum())

    return max(others, key=distance).name
