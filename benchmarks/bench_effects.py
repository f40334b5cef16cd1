"""Effects by row and learned rules, from arrays in memory, beside EconML.

EconML gets scikit-learn's boosting at its defaults. Smaller boosters are faster and less accurate, and its own
choice of models takes over ten times as long. Run this file to print how accurate each method is on the same logs.
"""

import warnings

import numpy as np
from econml.dml import CausalForestDML
from econml.dr import DRLearner
from econml.policy import DRPolicyTree
from harness import Growth, Job, timed
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from woulda import evaluate, learn_policy
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.parser import parse

ROWS, COLUMNS = 10_000, 20
EFFECTS = {
    "step": lambda x: np.where((x[:, 0] > -0.3) & (x[:, 1] > 0.2), 2.0, -0.5),
    "smooth": lambda x: x[:, 0] + np.sin(2 * x[:, 1]) + 0.5 * x[:, 2] * x[:, 3],
    "constant": lambda x: np.full(len(x), 0.3),
    "heavy tails": lambda x: x[:, 0],
}


class Sample:
    """A log with nonlinear confounding, and each row's true effect."""

    def __init__(self, seed, effect="step", rows=ROWS):
        rng = np.random.default_rng(seed)
        self.x = x = rng.normal(size=(rows, COLUMNS))
        self.effect = EFFECTS[effect](x)
        self.action = rng.binomial(1, 0.5 + 0.35 * np.tanh(x[:, 0] * x[:, 2] + x[:, 1]))
        noise = rng.standard_t(3, rows) * np.exp(x[:, 0] / 2) if effect == "heavy tails" else rng.normal(size=rows)
        self.reward = x[:, 0] * x[:, 2] + np.abs(x[:, 1]) + self.action * self.effect + noise
        self.context = {f"x{i}": column for i, column in enumerate(x.T)}
        self.table = {"a": self.action, "y": self.reward} | self.context
        self.roles = {"action": "a", "reward": "y", "context": list(self.context), "progress": False}

    def ours_by_row(self):
        found = evaluate(self.table, "always:1", against="always:0", estimators=["doubly-robust"], **self.roles)
        return found.by_row().effects

    def our_rule(self):
        return learn_policy(self.table, **self.roles).policy

    def dr_learner(self):
        final = HistGradientBoostingRegressor(max_leaf_nodes=8, early_stopping=True, min_samples_leaf=50)
        return self._fitted(DRLearner(**_doubly_robust(), model_final=final)).effect(self.x)

    def causal_forest(self):
        models = _doubly_robust()
        forest = CausalForestDML(
            model_y=models["model_regression"],
            model_t=models["model_propensity"],
            discrete_treatment=True,
            cv=5,
            n_jobs=1,
            random_state=0,
        )
        return self._fitted(forest).effect(self.x)

    def policy_tree(self):
        return self._fitted(DRPolicyTree(**_doubly_robust(), max_depth=2)).predict(self.x)

    def _fitted(self, model):
        with warnings.catch_warnings(action="ignore"):
            return model.fit(self.reward, self.action, X=self.x)


def _doubly_robust():
    return {
        "model_propensity": HistGradientBoostingClassifier(),
        "model_regression": HistGradientBoostingRegressor(),
        "min_propensity": 0.05,
        "cv": 5,
        "random_state": 0,
    }


def jobs(seed):
    sample = Sample(seed)
    size = f"{ROWS:,} rows of {COLUMNS} columns"
    peers = {"EconML DRLearner": sample.dr_learner, "EconML CausalForestDML": sample.causal_forest}
    why = "It is three fits of the learners: propensities, rewards and effects. Choosing terms takes over half of each."
    yield Job(f"effects by row, {size}", sample.ours_by_row, peers, why=why)
    yield Job(f"learn_policy, {size}", sample.our_rule, {"EconML DRPolicyTree": sample.policy_tree})
    yield Growth("effects by row", lambda scale: Sample(seed, rows=ROWS * scale).ours_by_row)
    yield Growth("learn_policy", lambda scale: Sample(seed, rows=ROWS * scale).our_rule)


def error(sample, method):
    """The root mean squared error of effects, or the regret of actions, and the CPU seconds."""
    results = []
    seconds = timed(lambda: results.append(getattr(sample, method)()))
    (found,) = results
    if method == "our_rule":
        found = actions_of(found, sample)
    if method in ("our_rule", "policy_tree"):
        return np.mean(np.maximum(sample.effect, 0) - found * sample.effect), seconds
    return np.sqrt(np.nanmean((found - sample.effect) ** 2)), seconds


def actions_of(policy, sample):
    if policy.startswith("always:"):
        return int(policy.removeprefix("always:"))
    return Evaluator(sample.context, len(sample.x)).result(parse(policy))


if __name__ == "__main__":
    for effect in EFFECTS:
        samples = [Sample(seed, effect) for seed in range(3)]
        for method in ("ours_by_row", "dr_learner", "causal_forest", "our_rule", "policy_tree"):
            mean, seconds = np.mean([error(sample, method) for sample in samples], axis=0)
            print(f"{effect:12} {method:14} error {mean:.3f} in {seconds:.2f} s", flush=True)
