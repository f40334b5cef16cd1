"""The logging policy as a multinomial logit of the features."""

import numpy as np

from woulda.arrays import Array
from woulda.experiments.offpolicy.estimators.features import Features

_TOLERANCE = 0.05


class Logit:
    """Fitted by Newton's method with step halving, to contexts with `sizes` rows each.

    `chances` has the shape (actions, contexts).
    """

    def __init__(self, features: Features, sizes: Array) -> None:
        self.features, self.sizes, self.ridge = features, sizes.astype(float), features.ridge
        self.observed, self.inverses = features.grams[:, 0], np.linalg.inv(features.grams)
        self.chances = np.empty((len(self.observed), len(sizes)))
        # Start from the actions' frequencies, where Newton's step is the mean of each action's features.
        taken, theta = self.observed[:, :1], np.zeros_like(self.observed)
        theta[:, :1] = np.log(taken / taken.sum())
        loss, step, last = -np.vdot(theta, self.observed), self.observed / (taken + self.ridge), False
        step[:, 0] = 0
        for _ in range(50):
            while (reached := self._move_to(theta + step))[0] > loss + 1e-9 * (1 + abs(loss)):
                step /= 2
            if last:
                break
            theta, (loss, slope) = theta + step, reached
            step = self.solve(slope)
            last = np.vdot(step, slope) < 1  # the step is within one standard error, and the next would be far less

    def _move_to(self, theta: Array) -> tuple[float, Array]:
        """Set the chances by these coefficients, and return the loss and its downhill slope."""
        weights, expected = theta @ self.features.mixing, 0
        loss = (self.ridge * theta**2).sum() / 2 - np.vdot(theta, self.observed)
        for cells, raw in self.features.blocks():
            odds = weights @ raw
            top = odds.max(axis=0)
            odds -= top
            total = np.exp(odds, out=odds).sum(axis=0)
            loss += self.sizes[cells] @ (top + np.log(total))
            np.divide(odds, total, out=self.chances[:, cells])
            expected += (self.chances[:, cells] * self.sizes[cells]) @ raw.T
        return float(loss), self.observed - expected @ self.features.mixing.T - self.ridge * theta

    def _curve(self, direction: Array) -> Array:
        """The Hessian times a direction."""
        weights, total = direction @ self.features.mixing, 0
        for cells, raw in self.features.blocks():
            moved, chances = weights @ raw, self.chances[:, cells]
            moved -= np.einsum("ac,ac->c", moved, chances)
            moved *= chances
            moved *= self.sizes[cells]
            total += moved @ raw.T
        return np.asarray(total @ self.features.mixing.T + self.ridge * direction)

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
            curved = self._curve(direction)
            length = sizes[-1] / np.vdot(direction, curved)
            solution, left = solution + length * direction, left - length * curved
        return solution
