import numpy as np
import pytest
from evaluated_simulator import EvaluatedSimulator
from hypothesis import given, settings
from hypothesis import strategies as st
from random_equations import mixed_problems, sequential_problems

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.envs.policies import Uniform
from woulda.envs.simulator import Options, Scenario

ENGINES = pytest.mark.parametrize("engine", [Problem.simulate, EvaluatedSimulator])
PROBLEMS = sequential_problems().map(lambda parts: Problem(SCM(**parts[0]), **parts[1]))


def history(engine, problem, runs, seed=0, options=None):
    """Every field of every step, one row for each run, under actions that depend on the run's number alone."""
    simulator, rows = engine(problem, runs, seed, options or Options()), []
    for clock in range(12):
        step = simulator.step((np.array(runs) * 7 + clock) % len(problem.arms))
        rows += [*step[:4], *step[5:], *step.feedback.values(), *simulator.recorded.values(), simulator.situation]
    return np.array([row for row in rows if row is not None]).T.tolist()


def counter(**roles):
    scm = SCM(
        initial={"n": "0"}, equations={"seen": "10 * prev(n)", "X": "bernoulli(0.5)", "n": "prev(n) + 1", "Y": "t"}
    )
    return Problem(scm, action="X", reward="Y", **roles)


@given(PROBLEMS, st.integers(0, 99))
def test_both_simulators_give_the_same_steps(problem, seed):
    options = Options(intent=problem.reveals_intent, record=("V0", "prev(S)", "done"), situation=(("t", "prev(S)"),))
    fast, plain = (history(kind, problem, range(40), seed, options) for kind in (Problem.simulate, EvaluatedSimulator))
    assert fast == plain


@settings(max_examples=150)
@given(mixed_problems(), st.integers(0, 99))
def test_the_kernels_arithmetic_is_the_evaluators(parts, seed):
    def outcome(kind):
        simulator, rows = kind(problem, np.arange(30), seed, options), []
        chooser = problem.simulate(np.arange(30), seed)
        for _ in range(7):
            step = simulator.step(chooser.step(chooser.ask(Uniform()).actions).action)
            fields = [*step[:4], *step[5:], *step.feedback.values(), *simulator.recorded.values()]
            rows += [field.astype(float).ravel() for field in fields if field is not None]
        return np.concatenate(rows)

    problem = Problem(SCM(**parts[0]), **parts[1])
    options = Options(intent=problem.reveals_intent, record=("V0", "V1", "prev(S)", "t"))
    fast, plain = outcome(Problem.simulate), outcome(EvaluatedSimulator)
    assert fast.shape == plain.shape
    differs = fast != plain  # `approx` goes item by item in Python.
    assert fast[differs] == pytest.approx(plain[differs], rel=1e-9, abs=1e-9)


@ENGINES
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log(prev(S)) > 0", r"log\(-.*\) has no finite value"),
        ("bernoulli(prev(S) / 9)", "gets the probability -"),
        ("categorical([0.5, 0.5 + (prev(S) < 0)])", "sum to 2|probability 1.5"),
        ("[1, 2][-(prev(S) < 0)] * prev(S)", "index -1 is outside"),
        ("normal(0, prev(S))", "standard deviation -"),
    ],
)
def test_a_fault_in_arithmetic_is_met_where_it_happens(engine, text, message):
    scm = SCM(
        initial={"S": "uniform(1, 2)"}, equations={"X": "bernoulli(0.5)", "S": "prev(S) - 2", "Y": f"0 * X + ({text})"}
    )
    simulator = engine(Problem(scm, action="X", reward="Y", horizon=5), np.arange(3), 0, Options())
    simulator.step([0, 1, 0])
    with pytest.raises(WouldaError, match=f"In the equation of Y: .*({message})"):
        simulator.step([0, 1, 0])


@given(PROBLEMS, st.integers(0, 99))
def test_both_simulators_read_the_same_given_noise(problem, seed):
    rng, model = np.random.default_rng(seed), problem.intervened
    nodes = [node for network in (model.network, model.start_network) for node in network.nodes.values() if node.site]
    noise = {n.site: rng.random((20, 2, *[len(n.values)] * (n.kind == "gumbel_max"))) for n in nodes}
    for draws in noise.values():
        draws[rng.random(draws.shape) < 0.3] = np.nan
    options = Options(scenario=Scenario(noise, {"S": rng.integers(0, 3, 20)}))
    fast, plain = (history(kind, problem, range(20), seed, options) for kind in (Problem.simulate, EvaluatedSimulator))
    assert fast == plain


@ENGINES
@given(problem=PROBLEMS)
def test_a_run_is_the_same_alone_as_in_a_batch(engine, problem):
    assert history(engine, problem, [17]) == [history(engine, problem, range(30))[17]]


def test_given_noise_decides_the_outcome():
    casino = Problem.load("greedy-casino")
    noise = {"drunk#0": np.zeros((2, 1)), "blinking#0": np.ones((2, 1)), "Y#0": np.array([[0.3], [0.5]])}
    step = casino.simulate(range(2), 0, Options(intent=True, scenario=Scenario(noise))).step([0, 0])
    assert (step.intent.tolist(), step.reward.tolist()) == ([1, 1], [1, 0])  # Drunk only, arm 0 pays 0.4.


@ENGINES
@pytest.mark.parametrize(("limit", "terminated", "truncated"), [("horizon", 1, 0), ("time_limit", 0, 1)])
def test_a_horizon_terminates_and_a_time_limit_truncates(engine, limit, terminated, truncated):
    simulator = engine(counter(**{limit: 2}, observe=["prev(n)"]), np.arange(1), 0, Options())
    steps = [simulator.step([0]) for _ in range(3)]
    seen = [
        (step.t[0], step.obs[0], step.next_obs[0], step.reward[0], step.terminated[0], step.truncated[0])
        for step in steps
    ]
    assert seen == [(0, 0, 1, 0, 0, 0), (1, 1, 2, 1, terminated, truncated), (0, 0, 1, 0, 0, 0)]


@ENGINES
def test_a_truncated_episode_shows_the_observation_that_would_have_come(engine):
    problem = counter(time_limit=1, observe=["seen"])
    step = engine(problem, np.arange(1), 0, Options()).step([0])
    assert problem.observations.decode(step.next_obs)["seen"].tolist() == [10]


@ENGINES
def test_require_conditions_the_start(engine):
    initial = {"S": "categorical([0.5, 0.25, 0.25])", "require": "S > 0"}
    scm = SCM(initial=initial, equations={"X": "bernoulli(0.5)", "S": "prev(S)"})
    simulator = engine(Problem(scm, action="X", reward="S", horizon=2), np.arange(4000), 0, Options())
    assert np.bincount(simulator.peek("prev(S)")) / 4000 == pytest.approx([0, 0.5, 0.5], abs=0.03)


@ENGINES
def test_a_start_that_is_never_allowed_is_an_error(engine):
    scm = SCM(initial={"S": "0", "require": "S > 0"}, equations={"X": "bernoulli(0.5)", "S": "prev(S)"})
    with pytest.raises(WouldaError, match="`require` was false"):
        engine(Problem(scm, action="X", reward="S", horizon=2), np.arange(1), 0, Options())


@ENGINES
def test_a_fault_met_on_the_way_names_its_equation(engine):
    scm = SCM(initial={"n": "0"}, values={"n": [0, 1, 2]}, equations={"X": "bernoulli(0.5)", "n": "prev(n) + X"})
    simulator = engine(Problem(scm, action="X", reward="n", horizon=5), np.arange(3), 0, Options())
    with pytest.raises(WouldaError, match="In the equation of n: 3 is not among the values"):
        for _ in range(3):
            simulator.step([1, 1, 1])


@pytest.mark.parametrize(
    "actions", [[2], [-1], [0.5], [float("nan")], ["left"], [None], [0, 1], [[0], [0, 1]], [2**32]]
)
def test_an_invalid_action_is_refused(actions):
    with pytest.raises(WouldaError, match=r"Invalid action .* from 0 to 1"):
        Problem.load("greedy-casino").simulate(range(1), 0).step(actions)


def test_continuous_interventions_set_only_the_switched_targets():
    scm = SCM(equations={"X": "1.5", "Z": "2 * X", "Y": "X + 10 * Z"})
    problem = Problem(scm, intervene=["X", "Z"], bounds={"X": [0, 5], "Z": [0, 5]}, reward="Y")
    actions = [[-1, -1, 4, 4], [1, -1, 4, 4], [-1, 1, 4, 4], [1, 1, 0.5, 0.25]]
    assert problem.simulate(range(4), 0).step(actions).reward.tolist() == [31.5, 84, 41.5, 3]


@ENGINES
def test_drifting_constants_change_on_schedule(engine):
    scm = SCM(constants={"gain": 0}, equations={"X": "bernoulli(0.5)", "Y": "gain"})
    problem = Problem(scm, action="X", reward="Y", drift={"every": 2, "gain": [5, 6, 7]})
    simulator = engine(problem, np.arange(1), 0, Options())
    assert [simulator.step([0]).reward[0] for _ in range(7)] == [5, 5, 6, 6, 7, 7, 5]


def faltering(error):
    """A problem whose function fails once the clock has gone far."""

    def reward(X, S):
        if S.max() > 5:
            raise error
        return X + S

    equations = {"X": "bernoulli(0.5)", "S": "prev(S) + uniform(0.9, 1)", "Y": reward}
    return Problem(SCM(initial={"S": "0"}, equations=equations), action="X", reward="Y", horizon=20)


@pytest.mark.parametrize(
    ("error", "met", "message"),
    [(KeyError("lost"), WouldaError, "equation of Y: the function raised KeyError"), (KeyboardInterrupt, None, None)],
)
def test_an_exception_in_a_python_equation_passes_through_the_kernels(error, met, message):
    with pytest.raises(met or error, match=message):
        woulda.train(faltering(error), "thompson", steps=50)
    with pytest.raises(met or error, match=message):
        history(Problem.simulate, faltering(error), range(3))


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda S: S * np.nan, "the result is nan when S="),
        (lambda S: np.stack([S, S], axis=1), "others are numbers of shape"),
        (lambda S: np.full(len(S), "text"), "others are numbers of shape"),
    ],
)
def test_a_python_equation_that_goes_wrong_later_is_named(late, message):
    equations = {"X": "bernoulli(0.5)", "S": "prev(S) + uniform(1, 2)", "Y": lambda S: late(S) if S.min() > 3 else S}
    problem = Problem(SCM(initial={"S": "0"}, equations=equations), action="X", reward="Y", horizon=9)
    with pytest.raises(WouldaError, match=f"equation of Y: .*{message}"):
        history(Problem.simulate, problem, range(3))


def test_arrays_and_labels_from_python_last_between_steps_in_their_own_types():
    def grid(prev_grid, U):
        assert prev_grid.dtype == np.int8
        return np.roll(prev_grid, 1, axis=1) + (U > 0.5)[:, None, None]

    equations = {"U": "uniform(0, 1)", "X": "bernoulli(0.5)", "grid": grid, "Y": "X + high"}
    equations |= {"word": lambda U: np.where(U > 0.5, "high", "low"), "high": lambda prev_word: prev_word == "high"}
    initial = {"draws": "normal(0, 3, shape=[70, 90])", "grid": lambda draws: draws.astype(np.int8), "word": "'none'"}
    problem = Problem(SCM(initial=initial, equations=equations), action="X", reward="Y", time_limit=2)
    options = Options(record=("grid", "prev(word)"))
    fast, plain = (kind(problem, np.arange(40), 0, options) for kind in (Problem.simulate, EvaluatedSimulator))
    for _ in range(5):
        assert fast.step([1] * 40).reward.tolist() == plain.step([1] * 40).reward.tolist()
        assert all(np.array_equal(fast.recorded[name], plain.recorded[name]) for name in options.record)


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        ({"S": "prev(S) + normal(0, 1, shape=[3])"}, "S is like 0.0 under .initial., but like"),
        ({"S": "prev(S)", "U": "normal(0, 1)", "L": lambda U: np.where(U > 0, "a", "b")}, "labels are unknown"),
    ],
)
def test_what_a_row_of_numbers_cannot_hold_is_refused(equations, message):
    scm = SCM(initial={"S": "0"}, equations={"X": "bernoulli(0.5)", "Y": "X", **equations})
    with pytest.raises(WouldaError, match=message):
        Problem(scm, action="X", reward="Y", horizon=2, observe=list(equations)[-1])
