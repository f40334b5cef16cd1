"""What evaluation and fitting share: scikit-learn's estimators, the size of a regression, empty cells and weights."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_STORED_NUMBERS

POSITIVITY_TOLERANCE = 0.05  # the share of a policy's decisions that may fall where the data have no rows
_NUMBERS_AN_ENTRY = 4  # of a table that is worked on


class Regressor(Protocol):
    """A scikit-learn regressor."""

    def fit(self, features: Array, targets: Array, /) -> Self: ...

    def predict(self, features: Array, /) -> Array: ...


class Classifier(Protocol):
    """A scikit-learn classifier that gives probabilities."""

    def fit(self, features: Array, classes: Array, /, sample_weight: Array | None = None) -> Self: ...

    def predict_proba(self, features: Array, /) -> Array: ...


@contextlib.contextmanager
def quiet_sklearn() -> Iterator[None]:
    """Keep scikit-learn's warnings and global settings from the user, who chose none of its estimators.

    The cells have been checked already, so it need not check them again.
    """
    from sklearn import config_context

    with warnings.catch_warnings(action="ignore"), config_context(assume_finite=True, transform_output="default"):
        yield


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep the loaded libraries to one thread. Small fits gain nothing from more, and crawl when the cores are busy."""
    with _thread_pools(has_sklearn="sklearn" in sys.modules).limit(limits=1):
        yield


@functools.cache
def _thread_pools(has_sklearn: bool) -> ThreadpoolController:
    """The search for libraries is slow, so it is repeated only once scikit-learn has loaded its own."""
    return ThreadpoolController()


def table_fits(rows: int, width: int) -> bool:
    """Whether a table of this size, and the copies made while working on it, are within the budget."""
    return _NUMBERS_AN_ENTRY * rows * width <= MAX_STORED_NUMBERS


def regression_fits(rows: int, features: int) -> bool:
    """Whether a regression's table, and its sums over every pair of features, are within the budgets."""
    return features**2 <= MAX_COMBINATIONS and table_fits(rows, features)


def divide(top: Array, bottom: Array, otherwise: Array | float = 0.0) -> Array:
    """`top / bottom`, and `otherwise` where there is nothing to divide by."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)


def effective_size(weights: Array) -> float:
    """How many equally weighted rows would give the same variance. Kish (1965), "Survey Sampling".

    >>> effective_size(np.array([2.0, 0.0, 2.0]))
    2.0
    """
    squares = float(weights @ weights)
    return float(weights.sum()) ** 2 / squares if squares else 0.0


def mean_unless_one(terms: Array, groups: Array | None) -> float | None:
    """The mean of some weights, if it is clearly not 1."""
    mean = float(terms.mean())
    if abs(mean - 1) <= 0.02:
        return None
    deviations = terms - mean if groups is None else np.bincount(groups, terms - mean)
    stderr = np.sqrt(deviations @ deviations) / len(terms)
    return mean if abs(mean - 1) > 4 * stderr else None
