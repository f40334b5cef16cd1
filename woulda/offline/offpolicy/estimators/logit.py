"""The logging policy as a multinomial logit of the features."""

from collections.abc import Iterator

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import slices
from woulda.offline.offpolicy.estimators.features import block_length

_LEAST_LOGIT = -40.0  # a chance of 0 could not be divided by, and arithmetic on tiny floats is slow


class Logit:
    """Fitted by Newton's method with step halving. `chances` has the shape (actions, contexts).

    Contexts have `sizes` rows each, and `grams` are the actions' own Gram matrices with the `ridge` added. Passes over
    the contexts are in single precision, whose rounding is far below the error at which the fit stops.
    """

    def __init__(self, features: Array, sizes: Array, grams: Array, ridge: Array) -> None:
        self.observed, self.inverses, self.ridge = grams[:, 0], np.linalg.inv(grams), ridge
        self.chances = np.empty((len(grams), len(sizes)), np.float32)
        blocks = slices(len(sizes), 3 * min(map(block_length, (features, self.chances))))
        self._blocks = [(at, features[:, at], sizes[at].astype(np.float32), self.chances[:, at]) for at in blocks]
        # Start from the actions' frequencies, where Newton's step is the mean of each action's features.
        taken, theta = self.observed[:, :1], np.zeros_like(self.observed)
        theta[:, :1] = np.log(taken / taken.sum())
        loss, step, last = -float(np.vdot(theta, self.observed)), self.observed / (taken + ridge), False
        step[:, 0] = 0
        for _ in range(50):
            while (reached := self._move_to(theta + step))[0] > loss + 1e-5 * taken.sum():
                step /= 2
            if last:
                break
            theta, (loss, slope) = theta + step, reached
            step = self._solve(slope)
            last = float(np.vdot(step, slope)) < 1  # within one standard error, and the next step would be far less

    def _move_to(self, theta: Array) -> tuple[float, Array]:
        """Set the chances by these coefficients, and return the loss and its downhill slope."""
        loss = (self.ridge * theta**2).sum() / 2 - np.vdot(theta, self.observed)
        weights, slope = theta.astype(np.float32), self.observed - self.ridge * theta
        for _, features, sizes, chances in self._blocks:
            odds = weights @ features
            top = odds.max(axis=0)
            odds -= top
            np.exp(odds.clip(_LEAST_LOGIT, 0, out=odds), out=odds)
            total = odds.sum(axis=0)
            np.divide(odds, total, out=chances)
            loss += sizes @ (top + np.log(total))
            slope -= (chances * sizes) @ features.T
        return float(loss), slope

    def explained(self, totals: Array) -> Array:
        """The projection on the score of terms with these totals, at a row of each action and context."""
        unit, right = max(totals.max(), -totals.min()) or 1.0, np.zeros_like(self.observed)  # terms may be of any size
        for cells, features, _, chances in self._blocks:
            own = (totals[:, cells] / unit).astype(np.float32)
            right += (own - chances * own.sum(axis=0)) @ features.T
        return np.asarray(np.hstack(list(self._changes(self._solve(right))), dtype=float) * unit)

    def _changes(self, direction: Array) -> Iterator[Array]:
        """For each block, how fast the logarithms of the chances change as the coefficients move that way."""
        for _, features, _, chances in self._blocks:
            moved = direction.astype(np.float32) @ features
            moved -= np.einsum("ac,ac->c", moved, chances)
            yield moved

    def _solve(self, right: Array) -> Array:
        """The inverse Hessian times `right`, by conjugate gradients.

        Each action's own Gram matrix is close to its block of the Hessian, so with those a few steps are enough.
        """
        from scipy.sparse.linalg import LinearOperator, cg

        def curve(flat: Array) -> Array:
            direction = flat.reshape(right.shape)
            blocks = zip(self._changes(direction), self._blocks, strict=True)
            parts = ((moved * chances * sizes) @ features.T for moved, (_, features, sizes, chances) in blocks)
            return np.ravel(sum(parts, self.ridge * direction))

        shape = right.size, right.size
        scaled = LinearOperator(shape, lambda flat: self.inverses @ flat.reshape(*right.shape, 1), dtype=float)
        found, _ = cg(LinearOperator(shape, curve, dtype=float), right.ravel(), rtol=0.05, maxiter=100, M=scaled)
        return np.asarray(found).reshape(right.shape)
