"""Several decisions in one model: the simulator against the model's own samples, views, policies and slips."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from woulda import SCM, Problem, WouldaError
from woulda.envs.simulator import Options
from woulda.scm_core.noise import AddressedNoise

FINITE = SCM(
    noise={"U": "bernoulli(0.4)"},
    values={"A": ["low", "mid", "high"], "B": [5, 7], "C": [0, 1, 2, 3]},
    equations={
        "S": "categorical([0.2, 0.3, 0.5])",
        "A": "'high' if U else categorical([0.5, 0.5, 0])",
        "M": "bernoulli(0.2 + 0.5 * (A == 'mid') + 0.1 * S)",
        "B": "7 if M ^ U else 5",
        "N": "bernoulli(B / 10)",
        "C": "N + 2 * U",
        "Y": "B * N - C * M + (A == 'low') + bernoulli(0.3 + 0.4 * U)",
    },
)
REAL = SCM(
    noise={"U": "normal(0, 1)"},
    values=FINITE.values,
    equations={
        "S": "normal([0, 1], 1)",
        "A": "'high' if U > 0 else 'low'",
        "M": "S[0] + (A == 'mid') + normal(0, 1)",
        "B": "7 if M > U else 5",
        "N": "tanh(B * M) + uniform(0, 1)",
        "C": "2 * (N > 0.5)",
        "Y": "B * N - C * M * S[1] + normal(U, 1)",
    },
)
SEES = {"A": ["S"], "B": ["M", "A"], "C": ["N"]}


def row_of(scm, run, episode, chosen):
    """The model's variables on one episode's noise, with some of them set."""
    model = scm.do(**{name: repr(value) for name, value in chosen.items()}) if chosen else scm
    values = {}
    model.system.run(values, 1, AddressedNoise(3, "world", np.array([[run], [episode], [0]], np.int32)))
    return {name: value[0] for name, value in values.items()}


@pytest.mark.parametrize("scm", [FINITE, REAL], ids=["finite", "real"])
@given(st.integers(0, 2**32 - 1))
def test_an_episode_is_one_row_of_the_model_even_where_runs_are_out_of_step(scm, seed):
    rng = np.random.default_rng(seed)
    problem = problem_of(scm)
    runs = [4, 9]
    simulator = problem.simulate(runs, 3, Options(intent=True))
    episodes, chosen = [0, 0], [{}, {}]
    for clock in range(5):
        if clock == seed % 5:
            simulator.restart(np.array([True, False]), skip=1)
            episodes[0], chosen[0] = episodes[0] + 1, {}
        step = simulator.step(rng.integers(4, size=2))
        for lane, run in enumerate(runs):
            t = len(chosen[lane])
            name = list(SEES)[t]
            values = list(scm.values[name])
            before = row_of(scm, run, episodes[lane], chosen[lane])
            seen = problem.observations.decode(step.obs[lane])
            assert set(seen) == {"t", *SEES[name]}
            assert (seen["t"], step.t[lane], values[step.intent[lane]]) == (t, t, before[name])
            for each in SEES[name]:
                assert seen[each].tolist() == pytest.approx(before[each].tolist())
            chosen[lane][name] = values[min(step.action[lane], len(values) - 1)]
            assert step.terminated[lane] == (t == 2)
            after = row_of(scm, run, episodes[lane], chosen[lane]) if t == 2 else {"Y": 0, "M": 0}
            assert (step.reward[lane], step.feedback["M"][lane]) == pytest.approx((after["Y"], after["M"]))
            if t == 2:
                episodes[lane], chosen[lane] = episodes[lane] + 1, {}
            else:
                assert np.array_equal(step.next_obs[lane], simulator.obs[lane])
                assert step.next_intent[lane] == simulator.natural[lane]


PROBLEMS = {}


def problem_of(scm):
    if id(scm) not in PROBLEMS:
        PROBLEMS[id(scm)] = Problem(scm, decisions=SEES, reward="Y", feedback=["M"])
    return PROBLEMS[id(scm)]


@pytest.mark.parametrize("scm", [FINITE, REAL], ids=["finite", "real"])
def test_observations_hold_nothing_but_the_view_and_survive_a_copy(scm):
    problem = problem_of(scm)
    simulator = problem.simulate(range(50), 0)
    for t, name in enumerate(SEES):
        seen = problem.observations.decode(simulator.obs)
        assert list(seen) == ["t", *(each for each in problem.observations.shapes if each in SEES[name])]
        assert np.array_equal(problem.observations.encode(seen, 50), simulator.obs)
        assert simulator.mask.sum(axis=1).tolist() == [len(scm.values[name])] * 50
        twin = pickle.loads(pickle.dumps(simulator))
        actions = np.full(50, t)
        assert np.array_equal(twin.step(actions).next_obs, simulator.step(actions).next_obs)


def test_every_form_of_a_regime_has_the_value_of_the_same_intervention(tmp_path):
    problem = problem_of(FINITE)
    rules = {"A": "'mid' if S == 2 else 'low'", "B": "7 if M else 5", "C": "3"}
    expected = FINITE.do(**rules).query("E[Y]").value
    text = "\n".join(f"{name} = {rule}" for name, rule in rules.items())
    (tmp_path / "rules.txt").write_text(text)
    others = {"A": [0, 0, 1], "B": lambda M: 5 + 2 * M, "C": 3}
    for policy in (rules, text, text.replace("\n", "; "), tmp_path / "rules.txt", others):
        assert problem.value(policy) == pytest.approx(expected)
    assert problem.value("natural") == problem.value("intent") == pytest.approx(FINITE.query("E[Y]").value)
    mixed = problem.value({"A": "natural", "B": 7, "C": "uniform"})
    assert mixed == pytest.approx(FINITE.do(B="7", C="categorical([0.25, 0.25, 0.25, 0.25])").query("E[Y]").value)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"A": "'low'", "B": 5}, "no rule for the decision C"),
        ("A = 'low'; B = 5; D = 1", "'D', which is no decision"),
        ({"A": "'low'", "B": 5, "C": "M"}, "For the decision C: .* 'M' is known before acting"),
        ({"A": "'low'", "B": 6, "C": 0}, "action 6, which is none"),
        ("S", "Give each decision its own rule"),
    ],
)
def test_a_slip_in_a_regime_names_its_decision(policy, message):
    with pytest.raises(WouldaError, match=message):
        problem_of(FINITE).value(policy)


def test_finite_and_continuous_decisions_mix():
    scm = SCM(
        values={"keep": ["no", "yes"]},
        equations={
            "S": "normal(0, 1)",
            "dose": "S",
            "level": "S + dose",
            "keep": "'yes' if level > 0 else 'no'",
            "Y": "(keep == 'yes') * level - dose ** 2",
        },
    )
    problem = Problem(scm, decisions={"dose": ["S"], "keep": ["level"]}, reward="Y", bounds={"dose": [-1, 1]})
    value = problem.value("dose = 0; keep = 'yes' if level > 0 else 'no'")
    assert abs(value - (2 * np.pi) ** -0.5) < 4 * value.stderr
    natural = problem.value("natural")
    clipped = scm.do(dose="clip(S, -1, 1)").query("E[Y]")
    assert abs(natural - clipped.value) < 4 * np.hypot(natural.stderr, clipped.stderr)


def test_a_lone_decision_is_an_action_and_a_file_keeps_the_order(tmp_path):
    lone = Problem(FINITE, decisions={"A": ["S"]}, reward="Y")
    assert lone.optimum == Problem(FINITE, action="A", observe=["S"], reward="Y").optimum
    assert lone.value({"A": "'mid'"}) == lone.value("A = 'mid'") == lone.value("always:mid")
    problem_of(FINITE).save(tmp_path / "three.toml")
    again = Problem.load(tmp_path / "three.toml")
    assert again.decisions == problem_of(FINITE).decisions
    assert again.with_parameters(action="B").decisions[0].variables == ("B",)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"decisions": {"A": ["M"], "B": []}}, "A cannot see M, which is its own effect"),
        ({"decisions": {"A": ["M"]}}, "A cannot see M, which is its own effect"),
        ({"decisions": {"A": ["A"], "B": []}}, "A cannot see itself"),
        ({"decisions": {"A": ["N"], "B": []}}, "A cannot see N, an effect of B, which is decided after it"),
        ({"decisions": {"B": [], "A": []}}, "lists B before A, but in the model A is a cause of B"),
        ({"decisions": {"A": ["U"], "B": []}}, "what A sees names U, which is hidden"),
        ({"decisions": {"A": [], "b": []}}, "decisions cannot be 'b'"),
        ({"decisions": {"A": [], "Y": []}}, "Y is the reward"),
        ({"decisions": SEES, "action": "A"}, "exactly one of"),
        ({"decisions": SEES, "observe": ["S"]}, "Move `observe` into those lists"),
        ({"decisions": SEES, "horizon": 3}, "horizon does not go with decisions"),
        ({"decisions": SEES, "discount": 0.9}, "discount does not go with decisions"),
    ],
)
def test_a_slip_in_the_roles_is_named(roles, message):
    with pytest.raises(WouldaError, match=message):
        Problem(FINITE, reward="Y", **roles)


def test_a_sequential_model_takes_decisions_once_it_is_unrolled():
    machine = Problem.load("medical", horizon=2)
    with pytest.raises(WouldaError, match=r"scm.unroll\(steps\)"):
        Problem(machine.scm, decisions={"X": [], "S": []}, reward=machine.reward)
