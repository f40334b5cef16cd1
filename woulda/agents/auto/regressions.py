"""A linear mean reward for each arm: slopes that all arms share, plus its own, shrunk by as much as the rounds bear.

The prior variance of each slope is learned by MacKay's updates (1992, "Bayesian Interpolation"). With no sign that arms
differ in their slopes, the contexts only take noise out of the comparison of their means.
"""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array

LEVEL, STRAIGHT, BENT, INTENT = range(4)  # kinds of feature
_OWN = np.array([1.0, 0.02, 0.002, 0.3])  # by kind: the prior variance of an arm's own part, as a share of the reward's
_SHARED = np.array([1.0, 0.3, 0.1, 0.0])  # and that of the part that all arms share
_KIND_WEIGHT, _FEATURE_WEIGHT = 0.3, 4.0  # in slopes: what those priors are worth to a kind, and a kind's to a feature
_BORROWED_PLAYS = 5.0  # what the pooled noise is worth to an arm's own
_PASSES = 2


class LineFits(NamedTuple):
    """The regressions of a batch of runs, and the priors that they rest on."""

    slopes: Array  # [run, arm, feature]
    covariance: Array  # [run, arm, feature, feature], given the shared slopes, whose error is the same for all arms
    noise: Array  # [run, arm]: the variance of a reward about its line
    freedom: Array  # [run, arm]: how many of its own slopes the rounds have settled
    own_prior: Array  # [run, feature]: a variance, as a share of that of all rewards
    shared_prior: Array

    @classmethod
    def of(cls, runs: int, arms: int, kinds: Array) -> "LineFits":
        """Before any round."""
        width = len(kinds)
        own, shared = (np.tile(each, (runs, 1)) for each in _first_priors(kinds))
        slopes, covariance = np.zeros((runs, arms, width)), np.zeros((runs, arms, width, width))
        return cls(slopes, covariance, np.zeros((runs, arms)), np.ones((runs, arms)), own, shared)


def _first_priors(kinds: Array) -> tuple[Array, Array]:
    """The variance of each own slope and each shared one. The features of a kind split a share of the reward's."""
    counts = np.bincount(kinds)[kinds]
    own = _OWN[kinds] / np.where(kinds == INTENT, 1, counts)
    return own, _SHARED[kinds] / counts


def refit(fit: LineFits, moments: Array, kinds: Array, reach: Array) -> None:
    """Fit again to `moments[run, arm]`, the sums of products of the features and, last, the reward.

    The first feature is 1, and the rewards' mean is 0. One made-up reward lies `reach[run]` from its line.
    """
    plays = moments[..., 0, 0]
    rounds = plays.sum(axis=1)
    overall = (moments[..., -1, -1].sum(axis=1) + reach**2) / (rounds + 1)
    fit.noise[:] = np.where(fit.noise > 0, fit.noise, overall[:, None])
    for _ in range(_PASSES):
        priors = (each * overall[:, None] for each in (fit.own_prior, fit.shared_prior))
        shared, own = posterior(moments / fit.noise[..., None, None], *priors)
        fit.slopes[:] = shared.mean + own.mean
        fit.covariance[:] = own.covariance
        fit.freedom[:] = own.settled.sum(axis=2)
        left = np.maximum(residual_products(moments, fit.slopes)[1], 0)
        spare = np.maximum(rounds - fit.freedom.sum(axis=1) - shared.settled.sum(axis=(1, 2)), 0)
        pooled = (left.sum(axis=1) + reach**2) / (spare + 1)
        spare_plays = plays * (spare / np.maximum(rounds, 1))[:, None]
        fit.noise[:] = (left + _BORROWED_PLAYS * pooled[:, None]) / (spare_plays + _BORROWED_PLAYS)
        for prior, first, part in zip(
            (fit.own_prior, fit.shared_prior), _first_priors(kinds), (own, shared), strict=True
        ):
            prior[:, 1:] = _revised(part, first * (pooled / overall)[:, None], kinds, overall)[:, 1:]


class Slopes(NamedTuple):
    """A posterior, by `[run, arm, feature]`. Shared slopes have one arm."""

    mean: Array
    covariance: Array
    settled: Array  # the share of each prior variance that the rounds have removed


def posterior(moments: Array, own_prior: Array, shared_prior: Array) -> tuple[Slopes, Slopes]:
    """The shared slopes and the arms' own, for noise 1. Eliminating each arm's own leaves a small system."""
    gram, along = moments[..., :-1, :-1], moments[..., :-1, -1:]
    apart = _covariance(gram, own_prior)
    absorbed = apart @ gram
    together = _covariance((gram - gram @ absorbed).sum(axis=1, keepdims=True), shared_prior)
    shared = together @ (along - gram @ (apart @ along)).sum(axis=1, keepdims=True)
    own = apart @ (along - gram @ shared)
    variance = np.diagonal(apart, axis1=2, axis2=3) + (absorbed @ together * absorbed).sum(axis=3)
    return (
        Slopes(shared[..., 0], together, _settled(np.diagonal(together, axis1=2, axis2=3), shared_prior)),
        Slopes(own[..., 0], apart, _settled(variance, own_prior)),
    )


def residual_products(moments: Array, slopes: Array) -> tuple[Array, Array]:
    """The sums of each feature times the residual, and the sum of squared residuals."""
    line = np.concatenate([-slopes, np.ones_like(slopes[..., :1])], axis=-1)
    products = (moments * line[..., None, :]).sum(axis=-1)
    return products[..., :-1], (products * line).sum(axis=-1)


def _covariance(gram: Array, prior: Array) -> Array:
    """The inverse of `gram` plus the prior's precision, in a form that allows a prior variance of 0."""
    both = np.sqrt(prior[:, None, :, None] * prior[:, None, None, :])
    return np.asarray(np.linalg.inv(gram * both + np.eye(prior.shape[1])) * both)


def _settled(variance: Array, prior: Array) -> Array:
    return np.asarray(np.clip((prior[:, None] - variance) / np.where(prior > 0, prior, 1)[:, None], 0, 1))


def _revised(slopes: Slopes, first: Array, kinds: Array, overall: Array) -> Array:
    """Each feature's prior leans on that of its kind, and that on the `first`."""
    energy, settled = (slopes.mean**2).sum(axis=1) / overall[:, None], slopes.settled.sum(axis=1)
    alike = kinds == kinds[:, None]
    kind_energy, kind_settled = ((each[:, None] * alike).sum(axis=2) for each in (energy, settled))
    of_kind = (kind_energy + _KIND_WEIGHT * first) / (kind_settled + _KIND_WEIGHT)
    return np.asarray((energy + _FEATURE_WEIGHT * of_kind) / (settled + _FEATURE_WEIGHT))
