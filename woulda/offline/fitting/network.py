"""The hidden units of a small neural network, as terms of a regression."""

from collections.abc import Mapping, Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError
from woulda.offline.estimation import one_thread, quiet_sklearn
from woulda.offline.fitting.regression import Target, solve
from woulda.offline.fitting.terms import Factor, Term, TermTable, values_of, written
from woulda.scm_core.fitted import written_sum

_UNITS = 16
_OBJECTS_A_WEIGHT = 30  # about its characters in an expression
_FEWEST_ROWS = 40
_MOST_ROWS = 20_000  # More would not improve so small a network.
_WEIGHT_DECAY = 0.2
_ITERATIONS = 150


def units(basis: TermTable, target: Target, used: Array, lines: Sequence[Term], rng: np.random.Generator) -> list[Term]:
    """Those of a network of one hidden layer, trained on what the `lines` leave unexplained in the `used` rows."""
    from sklearn.neural_network import MLPRegressor

    widest = MAX_OBJECTS // (_OBJECTS_A_WEIGHT * _UNITS)
    if len(lines) > widest or used.sum() < _FEWEST_ROWS:
        raise WouldaError(f"A network needs at least 50 rows and at most {widest} inputs. Use the kind 'auto'.")
    design = basis.design(lines)
    rest = target.values - target.means(design @ solve(design, target, used))
    rows = rng.permutation(np.flatnonzero(used))[:_MOST_ROWS]
    network = MLPRegressor(
        hidden_layer_sizes=(_UNITS,),
        activation="tanh",
        solver="lbfgs",
        alpha=_WEIGHT_DECAY,
        max_iter=_ITERATIONS,
        random_state=int(rng.integers(2**32)),
    )
    with quiet_sklearn(), one_thread():
        network.fit(design[rows, 1:].astype(np.float32), (rest[rows] / (rest.std() or 1.0)).astype(np.float32))
    middles, spreads = np.transpose([basis.scale(term) for term in lines])
    slopes = network.coefs_[0].T / spreads
    weights = np.column_stack([network.intercepts_[0] - slopes @ middles, slopes])
    return [_unit(lines, [float(f"{weight:.9g}") for weight in own]) for own in weights]


def _unit(lines: Sequence[Term], weights: Sequence[float]) -> Term:
    def of(amounts: Mapping[str, Array]) -> Array:
        parts = (weight * values_of(term, amounts) for weight, term in zip(weights[1:], lines, strict=True))
        return np.asarray(np.tanh(sum(parts, np.float64(weights[0]))))

    return (Factor("", f"tanh({written_sum(list(map(written, lines)), weights)})", of),)
