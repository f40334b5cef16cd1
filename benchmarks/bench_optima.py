"""The optima of users' own problems: many contexts, arms, states and steps, and continuous ones."""

import numpy as np
from harness import Growth, Job
from scipy import sparse

import woulda
from woulda import SCM, Problem


def optimum(make, kind="exact", expected=None):
    """From the equations to the optima, with nothing kept between calls."""

    def work():
        found = make().optimum
        assert found.kind == kind, found.note
        assert expected is None or np.isclose(found.interventional, expected, atol=4 * found.stderr)

    return work


def contexts(rng, count, reward="bernoulli({})", kind="exact", arms=4):
    """Two features of a context pick a row of a table of payoffs, and a hidden coin scales it and sways the intent."""
    side = round(count**0.5)
    shares, payoff = rng.dirichlet(np.ones(side)), rng.random((side, side, arms))
    equations = {
        "A": "categorical(shares)",
        "B": "categorical(shares)",
        "X": f"categorical({rng.dirichlet(np.ones(arms), 2).tolist()}[U])",
        "Y": reward.format("payoff[A][B][X] * (0.5 + 0.5 * U)"),
    }
    fields = {"constants": {"shares": shares, "payoff": payoff}, "noise": {"U": "bernoulli(0.5)"}}
    best = 0.75 * shares @ payoff.max(axis=2) @ shares
    return optimum(
        lambda: Problem(SCM(equations=equations, **fields), action="X", reward="Y", observe=["A", "B"]), kind, best
    )


def arms(rng, count):
    constants = {"habit": np.full(count, 1 / count), "payoff": rng.random(count)}
    equations = {"X": "categorical(habit)", "Y": "bernoulli(payoff[X])"}
    return optimum(
        lambda: Problem(SCM(constants=constants, equations=equations), action="X", reward="Y"),
        expected=constants["payoff"].max(),
    )


def states(rng, count, actions=4, **roles):
    """Each action leads to one of two states, by a coin. Value iteration checks the answer."""
    side = round(count**0.5)
    rows, columns = rng.integers(side, size=(2, side, side, actions, 2))
    pay, even = rng.random((side, side, actions)), np.full(side, 1 / side)
    fields = {
        "constants": {"rows": rows, "columns": columns, "pay": pay, "even": even},
        "values": {"A": list(range(side)), "B": list(range(side))},
        "initial": {"A": "categorical(even)", "B": "categorical(even)"},
        "noise": {"U": "bernoulli(0.5)"},
        "equations": {
            "X": f"categorical({[1 / actions] * actions})",
            "A": "rows[prev(A)][prev(B)][X][U]",
            "B": "columns[prev(A)][prev(B)][X][U]",
            "R": "bernoulli(pay[prev(A)][prev(B)][X])",
        },
    }
    moves = sparse.csr_array(
        (np.full(rows.size, 0.5), (rows * side + columns).ravel(), np.arange(0, rows.size + 1, 2)), (pay.size, side**2)
    )
    values = np.zeros(side**2)
    for _ in range(roles.get("horizon", 200)):
        values = (pay.ravel() + roles.get("discount", 1) * (moves @ values)).reshape(-1, actions).max(axis=1)
    return optimum(
        lambda: Problem(SCM(**fields), action="X", reward="R", observe=["prev(A)", "prev(B)"], **roles),
        expected=values.mean(),
    )


def features(rng, count, arms=5):
    equations = {
        "F": f"normal(0, 1, shape=[{count}])",
        "X": f"categorical({[1 / arms] * arms})",
        "Y": f"normal({' + '.join(f'w[X][{k}] * F[{k}]' for k in range(count))}, 1)",
    }
    constants = {"w": rng.normal(size=(arms, count))}
    return optimum(
        lambda: Problem(SCM(constants=constants, equations=equations), action="X", reward="Y", observe=["F"]),
        "estimate",
    )


def jobs(seed):
    rng = np.random.default_rng(seed)
    for name in ("contextual", "cbo-toy", "cbo-synthetic", "cbo-healthcare"):
        yield Job(f"optima of {name}", lambda name=name: woulda.Problem.load(name).optimum, repeats=2)
    yield Job("optima of 1,000,000 contexts, past the tables", contexts(rng, 10**6, kind="upper bound"), repeats=0)
    yield Growth("optima, 10,000 and 100,000 contexts", lambda times: contexts(rng, 10_000 * times))
    yield Growth(
        "optima, 10,000 and 100,000 contexts, normal rewards",
        lambda times: contexts(rng, 10_000 * times, "normal({}, 1)"),
    )
    yield Growth("optima, 3,000 and 30,000 arms", lambda times: arms(rng, 3000 * times))
    yield Growth("optima, 10,000 and 100,000 states", lambda times: states(rng, 10_000 * times, horizon=10))
    yield Growth(
        "optima, 1,000 and 10,000 states with no horizon",
        lambda times: states(rng, 1000 * times, discount=0.9, time_limit=100),
    )
    yield Growth("optima, horizons of 100 and 1,000", lambda times: states(rng, 400, horizon=100 * times))
    yield Growth("optima, 5 and 50 continuous features", lambda times: features(rng, 5 * times))
    yield Growth("optima, 5 and 50 arms with continuous features", lambda times: features(rng, 5, 5 * times))
