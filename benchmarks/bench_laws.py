"""Draws from the families of laws, beside SciPy's inverse CDFs and NumPy's own samplers.

Only an inverse CDF keeps a draw's rank in another world. NumPy's samplers mostly reject, so they are a yardstick.
"""

import numpy as np
from harness import Job
from scipy import stats

from woulda import SCM

ROWS = 200_000
LAWS = {  # x is uniform on (1, 2), and another in each row
    "poisson(3)": (lambda x: stats.poisson(3), lambda rng, x: rng.poisson(3, ROWS)),
    "poisson(1e6 * x)": (lambda x: stats.poisson(1e6 * x), lambda rng, x: rng.poisson(1e6 * x)),
    "binomial(20, 0.3)": (lambda x: stats.binom(20, 0.3), lambda rng, x: rng.binomial(20, 0.3, ROWS)),
    "binomial(1e6, x / 3)": (lambda x: stats.binom(10**6, x / 3), lambda rng, x: rng.binomial(10**6, x / 3)),
    "exponential(x)": (lambda x: stats.expon(scale=x), lambda rng, x: rng.exponential(x)),
    "gamma(2.5, x)": (lambda x: stats.gamma(2.5, scale=x), lambda rng, x: rng.gamma(2.5, x)),
    "gamma(x, 1)": (stats.gamma, lambda rng, x: rng.gamma(x)),
    "beta(2, 3)": (lambda x: stats.beta(2, 3), lambda rng, x: rng.beta(2, 3, ROWS)),
    "beta(x, 3)": (lambda x: stats.beta(x, 3), lambda rng, x: rng.beta(x, 3)),
    "lognormal(x, 1)": (lambda x: stats.lognorm(1, scale=np.exp(x)), lambda rng, x: rng.lognormal(x, 1)),
    "laplace(x, 1)": (stats.laplace, lambda rng, x: rng.laplace(x, 1)),
    "student_t(3, x)": (lambda x: stats.t(3, x), lambda rng, x: x + rng.standard_t(3, ROWS)),
    "pareto(3, x)": (lambda x: stats.pareto(3, scale=x), lambda rng, x: x * (1 + rng.pareto(3, ROWS))),
}
SAME_FUNCTION = "With a shape that differs in each row, the kernel calls the function that the peer does."
ANOTHER_METHOD = "The peer is not an inverse CDF of addressable noise, so it could not serve for counterfactuals."


def law_jobs(text, law, sampler, seed):
    scm = SCM(equations={"x": "uniform(1, 2)", "Y": text})
    rng = np.random.default_rng(seed)

    def ours():
        scm.sample(ROWS, seed)

    inverse = {"scipy ppf": lambda: law(rng.uniform(1, 2, ROWS)).ppf(rng.random(ROWS))}
    why = SAME_FUNCTION if text.startswith(("gamma(x", "beta(x")) else ""
    yield Job(f"{ROWS:,} draws of {text}", ours, inverse, once=True, why=why)
    direct = {"numpy": lambda: sampler(rng, rng.uniform(1, 2, ROWS))}
    yield Job(f"{ROWS:,} draws of {text}, by any method", ours, direct, once=True, why=ANOTHER_METHOD)


def jobs(seed):
    for text, (law, sampler) in LAWS.items():
        yield from law_jobs(text, law, sampler, seed)
