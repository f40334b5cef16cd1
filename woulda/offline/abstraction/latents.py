"""The variables of a linear model, recovered from linear mixtures of them and one hard intervention on each.

Squires, Seigal, Bhate and Uhler (2023), "Linear Causal Disentanglement via Interventions". An intervention changes
the precision matrix only along its target and that target's causes. So once those causes are known, and projected
away, the change has rank one and shows the target.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import polars as pl

from woulda._base import columns as cells
from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda._base.tables import TableLike, column_names
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing
from woulda.offline.invariance.domains import as_numbers, table_of

MAX_LATENTS = 50
MAX_MIXTURES = 1000
_ROWS_A_LATENT = 20
_GROUPS = 100  # of rows, which the bootstrap draws
_DRAWS = 30
_CLEAR = 2.5  # times its sampling error, at which a change is real
_FLAT = 1e-8  # of the largest variance: what rounding leaves in a direction that does not vary


@dataclass(frozen=True, eq=False, repr=False)
class LatentCauses:
    """What `Abstraction.latent_causes` found. `Zk` has mean 0 and variance 1 in the observed rows, and either sign.

    Attributes:
        columns: The mixtures.
        means: Their means in the observed rows.
        unmixing: The weights `[k, column]` that give `Zk` from the centred columns.
        order: The names, with each cause before its effects.
        weights: The slope `[effect, cause]` of each latent variable on each earlier one.
    """

    columns: tuple[str, ...]
    means: Array
    unmixing: Array
    order: tuple[str, ...]
    weights: Array

    def transform(self, data: Log | TableLike) -> pl.DataFrame:
        """Work out the latent causes.

        Args:
            data: Rows with the same `columns`.

        Returns:
            A column for each latent cause.
        """
        latents = self.unmixing @ (as_numbers(table_of(data), self.columns, {}) - self.means).T
        return pl.DataFrame({f"Z{k}": values for k, values in enumerate(latents)})

    def __repr__(self) -> str:
        return f"<LatentCauses of {len(self.columns)} columns, in the order {', '.join(self.order)}>"


def recover(
    observed: Log | TableLike, intervened: Sequence[Log | TableLike], columns: Sequence[str] | None, progress: bool
) -> LatentCauses:
    """Whiten the columns, so that neither their units nor the mixing can matter, and then find each latent."""
    if not isinstance(intervened, list | tuple) or not 1 <= len(intervened) <= MAX_LATENTS:
        raise WouldaError(
            f"`intervened` must list a table for each latent cause, of which there are 1 to {MAX_LATENTS}."
        )
    tables, count = [table_of(each) for each in (observed, *intervened)], len(intervened)
    listed = tables[0].columns if columns is None else column_names(columns, tables[0].columns)
    names = tuple(cells.named(tables[0], name, "mixtures").name for name in listed)
    if not count <= len(names) <= MAX_MIXTURES:
        raise WouldaError(f"{count} latent causes need {count} to {MAX_MIXTURES:,} columns, not {len(names):,}.")
    if (fewest := min(table.height for table in tables)) < (least := max(_ROWS_A_LATENT * count, _GROUPS)):
        raise WouldaError(f"Each table needs at least {least} rows, but one has {fewest}. Gather more.")
    rows = [as_numbers(table, names, {}) for table in tables]
    whitening = _whitening(rows[0], count)
    groups = np.array([_group_moments(each, whitening) for each in rows])
    precisions = _precisions(groups.mean(axis=1))
    order, directions, changes = _directions(precisions)
    _require_clear(groups, order, changes, progress)
    white = np.empty((count, count))
    for place, target in enumerate(order):
        basis = directions[place::-1]  # The latent is a mixture of its own direction and the earlier ones.
        later = directions[::-1]
        factor = np.linalg.cholesky(later @ precisions[1 + target] @ later.T).T
        white[target] = factor[-1 - place, -1 - place :] @ basis
    white /= np.linalg.norm(white, axis=1, keepdims=True)
    unmixing = white @ whitening
    signs = np.sign(unmixing[np.arange(count), abs(unmixing * rows[0].std(axis=0)).argmax(axis=1)])[:, None]
    weights = _slopes((signs * white) @ (signs * white).T, order)
    return LatentCauses(names, rows[0].mean(axis=0), signs * unmixing, tuple(f"Z{k}" for k in order), weights)


def _whitening(rows: Array, count: int) -> Array:
    """The weights `[direction, column]` of uncorrelated mixtures of variance 1, of which there must be `count`."""
    scales = np.where(np.ptp(rows, axis=0), rows.std(axis=0), np.inf)
    standard = (rows - rows.mean(axis=0)) / scales
    spreads, directions = np.linalg.eigh(standard.T @ standard / len(rows))
    found = int((spreads > _FLAT * spreads[-1]).sum())
    if found != count:
        raise WouldaError(
            f"The columns vary in {found} directions, but there are {count} interventions. Give one for each latent "
            "cause, and columns that are mixtures of those with no noise of their own."
        )
    return np.asarray((directions[:, -count:] / np.sqrt(spreads[-count:])).T / scales)


def _group_moments(rows: Array, whitening: Array) -> Array:
    """Each group's share of the covariance matrix, times the number of groups."""
    white = (rows - rows.mean(axis=0)) @ whitening.T
    return np.asarray(np.array([own.T @ own for own in np.array_split(white, _GROUPS)]) * _GROUPS / len(white))


def _precisions(covariances: Array) -> Array:
    spreads = np.linalg.eigvalsh(covariances)
    if flat := np.flatnonzero(spreads[:, 0] <= _FLAT * spreads[:, -1]).tolist():
        raise WouldaError(
            f"In intervention {flat[0] - 1}, some mixture never varies. Draw the target afresh, and not as a constant."
        )
    return np.asarray(np.linalg.inv(covariances))


def _directions(precisions: Array, fixed: Sequence[int] = ()) -> tuple[list[int], Array, Array]:
    """The interventions from the roots down, or in a `fixed` order, with the direction and the change of each.

    The observed precision is the identity. A precision's square root less its inverse root spans what its difference
    from that does, but has the same sampling error in every direction. So the change that leaves least beyond rank one
    is next. To rank by the share of the first rank would favour late variables, whose changes are large.
    """
    sizes, axes = np.linalg.eigh(precisions[1:])
    whole = (axes * (sizes**0.5 - sizes**-0.5)[:, None]) @ axes.swapaxes(1, 2)
    count = precisions.shape[1]
    order: list[int] = []
    directions, changes = np.zeros((count, count)), np.empty((count, count, count))
    for place in range(count):
        left = [fixed[place]] if fixed else [each for each in range(count) if each not in order]
        projected = (np.eye(count) - directions.T @ directions) @ whole[left]
        spreads, vectors = np.linalg.eigh(projected @ projected.swapaxes(1, 2))
        best = int(spreads[:, :-1].sum(axis=1).argmin())
        order.append(left[best])
        directions[place], changes[place] = vectors[best, :, -1], projected[best]
    return order, directions, changes


def _require_clear(groups: Array, order: Sequence[int], changes: Array, progress: bool) -> None:
    """Refuse changes that are not of rank one, as far as a bootstrap of their sampling error can tell."""
    rng, squares = np.random.default_rng(0), np.zeros(len(order))
    with closing(ProgressBar(_DRAWS, "Checking the interventions", progress)) as bar:
        for _ in range(_DRAWS):
            shares = rng.dirichlet(np.ones(_GROUPS), len(groups))
            redrawn = _directions(np.linalg.inv(np.einsum("tg,tgij->tij", shares, groups)), order)[2]
            squares += ((redrawn - changes) ** 2).sum(axis=(1, 2))
            bar.advance(1)
    noise = np.maximum(_CLEAR * np.sqrt(squares / _DRAWS), _FLAT)
    sizes = np.linalg.svd(changes, compute_uv=False)
    if weak := np.array(order)[np.linalg.norm(sizes, axis=1) < noise].tolist():
        raise WouldaError(
            f"Intervention {listing(weak)} changes no covariance in a way of its own. It may only shift a mean, repeat "
            "another's target, or have too few rows. Draw each target afresh, with another variance."
        )
    if wide := np.array(order)[np.linalg.norm(sizes[:, 1:], axis=1) > noise].tolist():
        raise WouldaError(
            f"Intervention {listing(wide)} changes more than one latent cause of a linear model would. Give one "
            "intervention for each, and columns that are linear mixtures."
        )


def _slopes(covariance: Array, order: Sequence[int]) -> Array:
    weights = np.zeros(covariance.shape)
    for place, target in enumerate(order):
        earlier = list(order[:place])
        weights[target, earlier] = np.linalg.solve(covariance[np.ix_(earlier, earlier)], covariance[earlier, target])
    return weights
