"""Invariant causal prediction beside causalicp, and the other methods of invariance and abstraction.

causalicp fits only linear regressions. It is timed against woulda's linear search, and against the default, which also
fits curves and products. Run this file to print how often each names a false cause, and how many true ones it finds.
"""

import causalicp
import numpy as np
from harness import Growth, Job

from woulda import SCM, Abstraction, invariant_prediction

CAUSES = 2  # of the target, which is the last column. Its causes are the first.
FORMS = {  # the target, from its causes `[row, cause]`
    "linear": lambda rng, x: x.sum(axis=1) + rng.normal(size=len(x)),
    "heavy tails": lambda rng, x: x.sum(axis=1) + rng.standard_t(3, len(x)),
    "square": lambda rng, x: np.square(x).sum(axis=1) + rng.normal(size=len(x)),
    "sine": lambda rng, x: 2 * np.sin(x).sum(axis=1) + rng.normal(size=len(x)),
    "0 or 1": lambda rng, x: 1.0 * (x.sum(axis=1) + rng.logistic(size=len(x)) > 0),
    "count": lambda rng, x: 1.0 * rng.poisson(np.exp(x.sum(axis=1) / 4)),
}


def domains(rng, inputs, rows, count=3, form="linear"):
    """Every input but the causes is a noisy copy of the target. A domain shifts the causes, and scales their noise."""
    found = []
    for _ in range(count):
        causes = rng.normal(rng.normal(0, 0.5, CAUSES), rng.uniform(1, 2, CAUSES), (rows, CAUSES))
        target = FORMS[form](rng, causes)
        copies = target[:, None] + rng.uniform(0.3, 0.5, inputs - CAUSES) * rng.normal(size=(rows, inputs - CAUSES))
        found.append(np.column_stack([causes, copies, target]))
    return found


def ours(arrays, method="icp", **options):
    tables = [{str(place): column for place, column in enumerate(each.T)} for each in arrays]
    found = invariant_prediction(tables, str(arrays[0].shape[1] - 1), method, progress=False, **options)
    return set(map(int, found.causes))


def theirs(arrays):
    return causalicp.fit(arrays, arrays[0].shape[1] - 1).estimate or set()


def chain(rng, sizes):
    """A chain of finite variables with random tables."""
    equations = {"V0": f"categorical({rng.dirichlet(np.ones(sizes[0])).tolist()})"}
    for place, size in enumerate(sizes[1:]):
        equations[f"V{place + 1}"] = f"categorical({rng.dirichlet(np.ones(size), sizes[place]).tolist()}[V{place}])"
    return SCM(equations=equations)


def mixtures(rng, count, rows):
    """An observed table, and one for each intervention on a chain."""
    mixing, tables = rng.normal(size=(count, count)), []
    for target in range(-1, count):
        latents = rng.normal(size=(count, rows))
        for place in range(count):
            latents[place] = (
                0.5 * latents[place] if place == target else latents[place] + 0.7 * latents[place - 1] * (place > 0)
            )
        tables.append({str(place): column for place, column in enumerate(mixing @ latents)})
    return tables[0], tables[1:]


def jobs(seed):
    rng = np.random.default_rng(seed)
    for inputs, rows in [(3, 1000), (6, 1000), (10, 1000), (6, 30_000)]:
        arrays = domains(rng, inputs, rows)
        for form, linear in [("linear", True), ("with curves", False)]:
            yield Job(
                f"ICP, {form}: {inputs} inputs, 3 domains of {rows:,} rows",
                lambda arrays=arrays, linear=linear: ours(arrays, linear=linear),
                {"causalicp": lambda arrays=arrays: theirs(arrays)},
                repeats=2,
            )
    wide, long = domains(rng, 14, 1000), domains(rng, 20, 10_000)
    yield Job("ICP, with curves: 14 inputs, 3 domains of 1,000 rows", lambda: ours(wide), limit=30, repeats=0)
    yield Job("IRM: 20 inputs, 3 domains of 10,000 rows", lambda: ours(long, "irm"), limit=30, repeats=0)
    models = chain(rng, [6, 6, 3]), chain(rng, [3, 3, 2])
    yield Job("Search of 1,749,600 maps", lambda: Abstraction.search(*models, progress=False), limit=30, repeats=0)
    tables = mixtures(rng, 10, 20_000)
    yield Job("10 latent causes, 20,000 rows each", lambda: Abstraction.latent_causes(*tables), limit=30, repeats=0)

    def by_rows(factor):
        arrays = domains(rng, 6, 5000 * factor)
        return lambda: ours(arrays)

    yield Growth("ICP by rows", by_rows)


if __name__ == "__main__":
    RUNS = 200
    methods = {"woulda": ours, "woulda, linear": lambda arrays: ours(arrays, linear=True), "causalicp": theirs}
    print("form, method: share of runs with a false cause, share of the causes found")
    for form in FORMS:
        samples = [domains(np.random.default_rng([2, run]), 3, 1000, form=form) for run in range(RUNS)]
        for name, method in methods.items():
            found = list(map(method, samples))
            false = np.mean([max(each, default=0) >= CAUSES for each in found])
            true = np.mean([len(each & set(range(CAUSES))) / CAUSES for each in found])
            print(f"{form}, {name}: {false:.3f}, {true:.2f}")
