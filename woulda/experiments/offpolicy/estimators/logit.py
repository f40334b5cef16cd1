"""The logging policy as a multinomial logit of the features."""

import numpy as np

from woulda.arrays import Array
from woulda.experiments.offpolicy.estimate import slices
from woulda.experiments.offpolicy.estimators.features import Features

_TOLERANCE = 0.05
_BLOCK_ENTRIES = 150_000
_LEAST_CHANCE = 1e-25  # the action of a row far out may be less likely than a float can say, and is divided by


class Logit:
    """Fitted by Newton's method with step halving. `chances` has the shape (actions, contexts).

    Passes over the contexts are in single precision, whose rounding is far below the error at which the fit stops.
    """

    def __init__(self, features: Features) -> None:
        self.features, self.sizes, self.ridge = features, features.data.sizes.astype(np.float32), features.ridge
        self.observed, self.inverses = features.grams[:, 0], np.linalg.inv(features.grams)
        self.chances = np.empty((len(self.observed), len(self.sizes)), np.float32)
        blocks = slices(len(self.sizes), max(_BLOCK_ENTRIES // sum(self.observed.shape), 1000))
        self._blocks = [(features.table[:, at], self.sizes[at], self.chances[:, at]) for at in blocks]
        # Start from the actions' frequencies, where Newton's step is the mean of each action's features.
        taken, theta = self.observed[:, :1], np.zeros_like(self.observed)
        theta[:, :1] = np.log(taken / taken.sum())
        loss, step, last = -np.vdot(theta, self.observed), self.observed / (taken + self.ridge), False
        step[:, 0] = 0
        for _ in range(50):
            while (reached := self._move_to(theta + step))[0] > loss + 1e-6 * len(features.data.log):
                step /= 2
            if last:
                break
            theta, (loss, slope) = theta + step, reached
            step = self.solve(slope)
            last = np.vdot(step, slope) < 1  # the step is within one standard error, and the next would be far less

    def _move_to(self, theta: Array) -> tuple[float, Array]:
        """Set the chances by these coefficients, and return the loss and its downhill slope."""
        loss = (self.ridge * theta**2).sum() / 2 - np.vdot(theta, self.observed)
        weights, slope = theta.astype(np.float32), self.observed - self.ridge * theta
        for features, sizes, chances in self._blocks:
            odds = weights @ features
            top = odds.max(axis=0)
            odds -= top
            np.exp(odds, out=odds)
            odds += _LEAST_CHANCE
            total = odds.sum(axis=0)
            np.divide(odds, total, out=chances)
            loss += sizes @ (top + np.log(total))
            slope -= (chances * sizes) @ features.T
        return float(loss), slope

    def _curve(self, direction: Array) -> Array:
        """The Hessian times a direction."""
        weights, total = direction.astype(np.float32), self.ridge * direction
        for features, sizes, chances in self._blocks:
            moved = weights @ features
            moved -= np.einsum("ac,ac->c", moved, chances)
            moved *= chances
            moved *= sizes
            total += moved @ features.T
        return np.asarray(total)

    def solve(self, right: Array) -> Array:
        """The inverse Hessian times `right`, by conjugate gradients.

        Each action's own Gram matrix is close to its block of the Hessian, so with those a few steps are enough.
        """
        solution, direction = np.zeros_like(right), np.zeros_like(right)
        left, sizes = right, list[float]()
        for _ in range(100):
            scaled = np.einsum("afg,ag->af", self.inverses, left)
            sizes.append(float(np.vdot(left, scaled)))
            if sizes[-1] <= _TOLERANCE**2 * sizes[0]:
                break
            direction = scaled + direction * (sizes[-1] / sizes[-2] if len(sizes) > 1 else 0)
            unit = np.abs(direction).max()  # rewards may be of any size
            curved = self._curve(direction / unit) * unit
            length = sizes[-1] / np.vdot(direction, curved)
            solution, left = solution + length * direction, left - length * curved
        return solution
