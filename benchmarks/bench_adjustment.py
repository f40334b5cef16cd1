"""The average treatment effect with its interval, beside EconML's doubly robust learner.

EconML gets scikit-learn's boosting and five folds, as we have. It is then as accurate on straight lines and thresholds,
and less so on the rest. Its own default of two folds takes 0.4 of the time. Run this file to print how accurate each is
on the same logs, and how we do on the ten ACIC 2016 sets that causallib ships (Dorie and others, 2019).
"""

import warnings
from importlib.metadata import distribution

import numpy as np
import polars as pl
from econml.dr import LinearDRLearner
from harness import Job
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from woulda import evaluate
from woulda.experiments.studies.adjustment import DESIGNS, log_of

COLUMNS = 20


def sample(design, rows, seed):
    """A log whose context is filled up with idle columns, and its true effect."""
    rng = np.random.default_rng(seed)
    population = DESIGNS[design](rng, rows)
    idle = rng.normal(size=(COLUMNS - len(population.context), rows))
    return log_of(population._replace(context=np.vstack([population.context, idle])), rng), np.mean(population.effect)


def ours(log, **options):
    roles = {"action": "action", "reward": "reward", "context": log.columns[:-2]}
    return evaluate(log, "always:1", against="always:0", progress=False, **roles, **options).best.difference


def econml(log, folds=5):
    model = LinearDRLearner(
        model_propensity=HistGradientBoostingClassifier(random_state=0),
        model_regression=HistGradientBoostingRegressor(random_state=0),
        min_propensity=0.02,
        cv=folds,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(log["reward"].to_numpy(), log["action"].to_numpy(), W=log[:, :-2].to_numpy())
    return model.ate_inference().mean_point


def jobs(seed):
    for design, rows, limit in (("linear", 10_000, 3), ("thresholds", 10_000, 3), ("Kang and Schafer", 1_000_000, 60)):
        log, _ = sample(design, rows, seed)
        name = f"average effect, {design}, {rows:,} rows of {COLUMNS} columns"
        repeats = 2 if rows < 1_000_000 else 0
        yield Job(f"{name}, within its limit", lambda log=log: ours(log), limit=limit, repeats=min(repeats + 1, 2))
        peer = {"EconML LinearDRLearner": lambda log=log: econml(log)}
        yield Job(name, lambda log=log: ours(log), peer, repeats=repeats)


def acic_errors():
    """The error of the effect on the treated, in each set."""
    folder = distribution("causallib").locate_file("causallib/datasets/data/acic_challenge_2016")
    context = pl.read_csv(folder / "x.csv", infer_schema_length=None)
    for number in range(1, 11):
        known = pl.read_csv(folder / f"zymu_{number}.csv", infer_schema_length=None)
        treated = known["z"] == 1
        log = context.with_columns(action=known["z"], reward=known["y1"].zip_with(treated, known["y0"]))
        yield ours(log, among="action == 1") - (known["mu1"] - known["mu0"]).filter(treated).mean()


if __name__ == "__main__":
    print(f"ACIC 2016: the effect on the treated is off by {np.mean(np.abs(list(acic_errors()))):.3f} on average")
    methods = {"woulda": ours, "EconML": econml, "EconML, two folds": lambda log: econml(log, 2)}
    for design in DESIGNS:
        samples = [sample(design, 10_000, seed) for seed in range(4)]
        errors = {name: [method(log) - truth for log, truth in samples] for name, method in methods.items()}
        print(f"{design:22}", *(f"{name} {np.sqrt(np.mean(np.square(each))):.3f};" for name, each in errors.items()))
