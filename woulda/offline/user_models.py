"""A user's scikit-learn estimator in the place of the default learners. Errors name the keyword that it came by."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.estimation import Classifier, Regressor, quiet_sklearn


@dataclass(frozen=True)
class UserModel:
    """A user's estimator, which is copied before each fit, and the keyword that it came by."""

    model: Regressor | Classifier
    keyword: str
    seed: int

    def mean_predictor(self, values: Array, target: Array) -> Callable[[Array], Array]:
        """From rows to the target's mean. A classifier's probabilities weigh the target's values."""
        if hasattr(self.model, "predict_proba"):
            outcomes, codes = np.unique(target, return_inverse=True)
            if len(outcomes) > max(2, len(target) / 10):
                raise WouldaError(f"The {self.keyword} is a classifier, but few rewards repeat. Pass a regressor.")
            chances = self.chance_predictor(values, codes)
            return lambda rows: chances(rows) @ outcomes
        return self._fitted("predict", values, target)

    def chance_predictor(self, values: Array, classes: Array) -> Callable[[Array], Array]:
        """From rows to the probability of each class that occurs."""
        if classes.min() == classes.max():
            return lambda rows: np.ones((len(rows), 1))
        return self._fitted("predict_proba", values, classes)

    def _fitted(self, method: str, values: Array, target: Array) -> Callable[[Array], Array]:
        from sklearn.base import clone

        with self._blamed():
            model = clone(self.model)
            unseeded = [name for name, value in model.get_params().items() if value is None]
            model.set_params(**{name: self.seed % 2**32 for name in unseeded if name.endswith("random_state")})
            model.fit(_some_columns(values), target)

        def predict(rows: Array) -> Array:
            with self._blamed():
                predicted = np.asarray(getattr(model, method)(_some_columns(rows)), float)
                if not np.isfinite(predicted).all():
                    raise ValueError("It predicted a number that is not finite")
                return predicted.reshape(len(rows)) if method == "predict" else predicted

        return predict

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            with quiet_sklearn():
                yield
        except (ValueError, TypeError) as error:
            cause = str(error).strip().rstrip(".")
            raise WouldaError(f"The {self.keyword} failed: {cause}. Change it, or leave it out.") from error


def require_estimator(model: object, keyword: str, method: str) -> None:
    """Refuse anything but None, or a scikit-learn estimator that has some method of prediction."""
    if model is None:
        return
    if isinstance(model, type) or not all(hasattr(model, name) for name in ("fit", "get_params", method)):
        example = "RandomForestClassifier()" if method == "predict_proba" else "RandomForestRegressor()"
        raise WouldaError(
            f"The {keyword} {model!r:.60} is not a scikit-learn estimator that has `{method}`. Pass one, such as "
            f"{example}, or leave it out."
        )


def _some_columns(values: Array) -> Array:
    """Estimators refuse a table with no columns."""
    return values.astype(float) if values.shape[1] else np.zeros((len(values), 1))
