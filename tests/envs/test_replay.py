import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import woulda
from woulda import SCM, Problem, WouldaError, replay
from woulda._base.rows import grouped
from woulda.envs.logs.histories import history_of
from woulda.envs.replay import stage, weighted
from woulda.envs.replay.history import History
from woulda.envs.rollout import rollout
from woulda.envs.scenarios import AsLogged, abduct, again
from woulda.envs.simulator import Options


def random_pomdp(seed, draw="categorical", observe=("prev(S)",), **roles):
    """A hidden H that lasts, and a fresh U, both sway the action, the reward and the next state."""
    rng = np.random.default_rng(seed)

    def chances(*shape):
        return rng.dirichlet([0.5] * shape[-1], shape[:-1])

    scm = SCM(
        constants={"h": chances(3, 2, 3), "s": chances(3, 2, 2, 2), "o": chances(3, 2), "x": chances(3, 2, 2)}
        | {"y": rng.random((3, 2, 2, 2))},
        noise={"U": "bernoulli(0.4)"},
        hidden=["H"],
        initial={"H": "categorical([0.2, 0.3, 0.5])", "S": "bernoulli(0.3 + 0.2 * H)", "require": "H + S > 0"},
        equations={
            "O": f"{draw}(o[prev(H)])",
            "X": f"{draw}(x[prev(H)][U])",
            "Y": "bernoulli(y[prev(H)][prev(S)][U][X])",
            "H": f"{draw}(h[prev(H)][X])",
            "S": f"{draw}(s[H][U][X])",
            "over": "H == 2 and Y",
        },
    )
    return Problem(scm, action="X", reward="Y", observe=observe, terminal="over", **roles or {"horizon": 3})


def reproduces(problem, history):
    runs = np.arange(len(history))
    scenario = abduct(problem, history, runs, 5)
    found = History.of(problem, again(problem, scenario, AsLogged(history), runs, 5))
    assert np.array_equal(found.lengths, history.lengths)
    np.testing.assert_allclose(found.action, history.action, atol=1e-9)
    for ours, theirs in ((found.seen, history.seen), (found.last, history.last)):
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-7, err_msg=name)


SIGHTS = [{"observe": ["prev(S)"]}, {"observe": ["O"]}, {"observe": ["O", "prev(S)", "t"]}, {"observe": []}]


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    draw=st.sampled_from(["categorical", "gumbel_max"]),
    sight=st.sampled_from(SIGHTS),
    ends=st.sampled_from([{"horizon": 4}, {"time_limit": 4}, {"horizon": 4, "feedback": ["S"]}]),
    logger=st.sampled_from(["natural", "uniform"]),
)
def test_replaying_the_logged_actions_reproduces_every_observation(seed, draw, sight, ends, logger):
    problem = random_pomdp(seed, draw, **sight, **ends)
    reproduces(problem, history_of(problem, woulda.collect(problem, logger, 300, seed=seed)))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sepsis", {"hide": ["diabetes", "glucose"], "coupling": "gumbel_max"}),
        ("pomis-1", {}),
        ("contextual", {}),
        ("drifting-casino", {}),
        ("windy-cartpole", {"time_limit": 15}),
    ],
)
def test_catalogue_problems_reproduce_their_logs(name, parameters):
    problem = Problem.load(name, **parameters)
    for logger in ("natural", "uniform"):
        reproduces(problem, History.of(problem, rollout(problem, logger, range(200), 0)))


@pytest.mark.parametrize("seed", range(6))
def test_counterfactual_evaluation_is_unbiased_even_from_confounded_logs(seed):
    """The lemma of Buesing et al. (2018), against exact values."""
    problem = random_pomdp(seed, ["categorical", "gumbel_max"][seed % 2], **SIGHTS[seed % 4])
    log = woulda.collect(problem, "natural" if seed < 4 else "uniform", 30_000, seed=seed, intent=seed == 5)

    def policy(obs, intent, t):
        return (obs + intent + t) % 2

    for observations in (None, 1):
        found = replay(problem, log, policy, observations=observations, seed=1)
        assert abs(found.value - problem.value(policy)) < 4 * found.stderr


def test_the_posterior_matches_rejection_from_the_simulator():
    """The oracle: of many simulated lives, keep those that match the log, and play their own noise again."""
    problem, runs = random_pomdp(3, observe=["O"], horizon=2), np.arange(200_000)
    lived = rollout(problem, "natural", runs, 0)
    steps = lived.steps
    story = np.bincount(lived.episode, (1 + steps.obs + 2 * steps.action + 4 * steps.reward) * 9**steps.t)
    otherwise = rollout(problem, lambda obs, intent, t: 1 - intent, runs, 0, Options(intent=True)).returns(1)
    history, (stories, counts) = History.of(problem, lived), np.unique(story, return_counts=True)
    for common in stories[np.argsort(counts)[-5:]]:
        alike = np.flatnonzero(story == common)
        found = replay(problem, history.take(alike[:1]), "1 - intent", draws=20_000, seed=0).returns[0]
        for total in range(3):
            assert abs((found == total).mean() - (otherwise[alike] == total).mean()) < 0.025


@pytest.mark.parametrize("sight", [{}, {"feedback": ["H"]}, {"feedback": ["L"]}, {"observe": ["O"]}])
def test_lasting_copied_and_reversed_state_is_replayed_without_bias(sight):
    """L lasts, K is the H before, A and B swap, and O gives the last H away in the reverse order."""
    initial = {"L": "categorical([0.2, 0.3, 0.5])", "H": "L", "K": "L", "A": "bernoulli(0.2)", "B": "bernoulli(0.7)"}
    equations = {"L": "prev(L)", "K": "prev(H)", "A": "prev(B)", "B": "prev(A)", "O": "2 - prev(H)"}
    equations |= {
        "X": "bernoulli(0.1 + 0.2 * L + 0.4 * A)",
        "H": "(prev(H) + X * bernoulli(0.3 + 0.1 * (L + prev(L)))) % 3",
        "Y": "bernoulli(0.1 + 0.4 * (X == B) + 0.4 * (H == prev(K)))",
    }
    problem = Problem(SCM(initial=initial, equations=equations), action="X", reward="Y", time_limit=3, **sight)
    log, runs = woulda.collect(problem, "natural", 20_000, seed=0), range(100_000)
    reproduces(problem, history_of(problem, log))
    truth = rollout(problem, lambda obs, intent, t: 1 - intent, runs, 1, Options(intent=True)).returns(1).mean()
    for observations in (None, 1, 2):
        found = replay(problem, log, "1 - intent", observations=observations, seed=1)
        assert found.value == pytest.approx(truth, abs=4 * found.stderr)


def test_a_natural_action_is_evidence_and_an_imposed_one_is_not():
    log = woulda.collect("greedy-casino", "natural", 100_000, seed=0)
    mislabelled = log.replace(table=log.table.with_columns(imposed=True), imposed="imposed")
    assert replay("greedy-casino", log, "always:1", seed=0).value == pytest.approx(0.30, abs=0.006)
    assert replay("greedy-casino", mislabelled, "always:1", seed=0).value == pytest.approx(0.20, abs=0.02)


@pytest.mark.parametrize(("draw", "expected"), [("categorical", [0, 0, 1, 0]), ("gumbel_max", [0, 10 / 13, 0, 3 / 13])])
def test_couplings_give_their_known_counterfactuals(draw, expected):
    chances = [[0.25, 0.25, 0.3, 0.2], [0, 0.25, 0.25, 0.5]]
    scm = SCM(constants={"p": chances}, equations={"X": "bernoulli(0.5)", "Y": f"{draw}(p[X])"})
    found = replay(Problem(scm, action="X", reward="Y"), {"X": [0], "Y": [1]}, at={0: 1}, draws=20_000, seed=0)
    np.testing.assert_allclose((found.returns[0, :, None] == np.arange(4)).mean(axis=0), expected, atol=0.012)


def test_a_draw_is_the_same_alone_as_in_any_batch(monkeypatch):
    problem = random_pomdp(0, horizon=5)
    log = woulda.collect(problem, "natural", 60, seed=0)
    whole = replay(problem, log, "uniform", draws=3, seed=2).returns
    assert np.array_equal(replay(problem, log, "uniform", episode=17, draws=3, seed=2).returns[0], whole[17])
    monkeypatch.setattr(stage, "MAX_TABLE_NUMBERS", 8 * 200)
    problem = random_pomdp(0, horizon=5)  # It has kept no tables.
    assert np.array_equal(replay(problem, log, "uniform", draws=3, seed=2).returns, whole)
    monkeypatch.setattr(stage, "MAX_TABLE_NUMBERS", 8 * 2)
    by_particles = replay(random_pomdp(0, horizon=5), log, seed=2)
    assert by_particles.returns[:, 0] == pytest.approx(by_particles.factual)


def test_a_long_episode_with_many_observations_does_not_underflow():
    sensors = {f"O{i}": "bernoulli(0.4 + 0.2 * prev(H))" for i in range(70)}
    equations = {"H": "prev(H)", "X": "bernoulli(0.5)", "Y": "H * X", **sensors}
    scm = SCM(initial={"H": "bernoulli(0.5)"}, hidden=["H"], equations=equations)
    problem = Problem(scm, action="X", reward="Y", feedback=list(sensors), horizon=60)
    log = woulda.collect(problem, "always:0", 8, seed=0)
    hidden = log.table.select(pl.mean_horizontal(*sensors)).to_numpy().reshape(8, -1).mean(axis=1) > 0.5
    assert np.array_equal(replay(problem, log, "always:1", seed=0).returns[:, 0], 60 * hidden)


def test_an_impossible_episode_is_named_with_its_step():
    scm = SCM(initial={"S": "0"}, equations={"X": "bernoulli(0.5)", "S": "min(prev(S) + X * bernoulli(0.5), 3)"})
    problem = Problem(scm, action="X", reward="S", observe="prev(S)", horizon=3)
    rows = {"episode": list("aaabbb"), "prev(S)": [0, 0, 1, 0, 1, 2], "X": [1, 1, 0, 1, 0, 0], "S": [0, 1, 1, 1, 2, 2]}
    with pytest.raises(WouldaError, match="episode 'b' impossible at step 1"):
        replay(problem, rows)
    with pytest.raises(WouldaError, match="episode 'a' impossible at step 2: S is never 9"):
        replay(problem, rows | {"S": [0, 1, 9, 1, 2, 2]})
    with pytest.raises(WouldaError, match="episode 'a' impossible at step 0"):
        replay(problem, rows | {"prev(S)": [1, 0, 1, 0, 1, 2]})
    lasting = SCM(
        initial={"H": "bernoulli(0.5)"}, hidden=["H"], equations={"H": "prev(H)", "X": "bernoulli(0.5)", "Y": "H"}
    )
    with pytest.raises(WouldaError, match="episode 7 impossible at step 2"):
        replay(Problem(lasting, action="X", reward="Y", horizon=3), {"episode": [7] * 3, "X": [0] * 3, "Y": [1, 1, 0]})


def test_invertible_equations_give_the_one_counterfactual(monkeypatch):
    monkeypatch.setattr(weighted, "PARTICLES", ())
    equations = {"X": "bernoulli(0.5)", "S": "0.5 * prev(S) + X + U", "Y": "2 * S"}
    scm = SCM(noise={"U": "normal(0, 1)"}, initial={"S": "normal(0, 1)"}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", horizon=3)
    log = woulda.collect(problem, "always:0", 20, seed=0)
    found = replay(problem, log, at={0: 1}, draws=2, seed=0)
    np.testing.assert_allclose(found.returns - found.factual[:, None], 2 * (1 + 0.5 + 0.25))
    broken = log.replace(table=log.table.with_columns(pl.col("Y") + ((pl.col("t") == 1) & (pl.col("episode") == 4))))
    with pytest.raises(WouldaError, match="episode 4 impossible at step 1"):
        replay(problem, broken)


def test_natural_actions_need_no_particles_where_the_state_is_observed(monkeypatch):
    monkeypatch.setattr(weighted, "PARTICLES", ())
    equations = {"X": "bernoulli(sigmoid(prev(S)))", "S": "prev(S) + X + normal(0, 1)", "Y": "X * normal(S, 1)"}
    scm = SCM(initial={"S": "normal(0, 1)"}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", horizon=4)
    reproduces(problem, history_of(problem, woulda.collect(problem, "natural", 100, seed=0)))


def test_a_value_at_the_floor_of_its_equation_is_possible_and_is_evidence():
    """A reading of 0 says that U is negative, and a Y of 0 makes it normal with variance 1/2 besides."""
    equations = {"O": "max(0, U)", "X": "bernoulli(0.5)", "Y": "(1 + X) * U + normal(0, 1)"}
    problem = Problem(SCM(noise={"U": "normal(0, 1)"}, equations=equations), action="X", reward="Y", observe="O")
    found = replay(problem, {"O": [0.0], "X": [0], "Y": [0.0], "imposed": [True]}, "always:1", draws=3000, seed=0)
    assert found.value == pytest.approx(-np.sqrt(1 / np.pi), abs=4 * found.stderr)


def test_hidden_continuous_state_has_its_gaussian_posterior():
    """Two readings of 1.5 with unit noise, of a standard normal H: its posterior has mean 1 and variance 1/3."""
    equations = {"H": "prev(H)", "X": "bernoulli(0.5)", "Y": "(1 + X) * H + normal(0, 1)"}
    problem = Problem(
        SCM(initial={"H": "normal(0, 1)"}, hidden=["H"], equations=equations), action="X", reward="Y", horizon=2
    )
    gains = (
        replay(problem, {"episode": [0, 0], "X": [0, 0], "Y": [1.5, 1.5]}, "always:1", draws=3000, seed=0).returns - 3
    )
    assert (gains / 2).mean() == pytest.approx(1, abs=0.04)
    assert (gains / 2).var() == pytest.approx(1 / 3, abs=0.03)


def test_what_if_keeps_the_past_and_lets_natural_actions_react():
    problem = Problem.load("medical", horizon=6)
    log = woulda.collect(problem, "natural", 1, seed=3)
    other = 1 - log.table["X"][2]
    steps = replay(problem, log, at={2: other}, draws=300, seed=0).steps()
    fact, worlds = steps.filter(pl.col("draw").is_null()).drop("draw"), steps.drop_nulls("draw").drop("draw")
    assert worlds.filter(pl.col("t") < 2).unique().sort("t").equals(fact.head(2))
    assert worlds.filter(t=2)["X"].unique().to_list() == [other]
    unconfounded = (worlds["X"] ^ worlds["prev(S)"]).to_numpy().reshape(300, 6)
    assert (unconfounded[:, 3:] == (fact["X"] ^ fact["prev(S)"]).to_numpy()[3:]).all()


def test_a_log_that_was_cut_off_is_compared_over_its_own_steps():
    log = woulda.collect(Problem.load("medical", time_limit=7), "uniform", 30, seed=0)
    found = replay("medical", log, seed=0)
    np.testing.assert_allclose(found.returns[:, 0], found.factual)


def test_rows_are_numbered_as_a_dictionary_would():
    columns = np.random.default_rng(0).integers(2, size=(80, 50)).repeat(3, axis=1)
    first, numbers = grouped(list(columns))
    for one, other in itertools.combinations(range(0, 150, 2), 2):
        assert (numbers[one] == numbers[other]) == (columns[:, one] == columns[:, other]).all()
    assert np.array_equal(numbers[first], np.arange(len(first)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {5: 1}}, "run from 0 to 2"),
        ({"at": {0: "up"}}, "not an action of 'medical'"),
        ({"episode": 99}, "no episode 99"),
        ({"draws": 0}, "draws must be"),
        ({"observations": -1}, "observations must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    problem = Problem.load("medical", horizon=3)
    with pytest.raises(WouldaError, match=message):
        replay(problem, woulda.collect(problem, episodes=2, seed=0), **options)


def test_a_log_must_fit_its_model():
    table = woulda.collect(Problem.load("medical", horizon=3), episodes=2, seed=0).table
    with pytest.raises(WouldaError, match=r"observe prev\(S\), but the log has no such column"):
        replay("medical", table.drop("prev(S)"))
    with pytest.raises(WouldaError, match="needs a column named 'episode'"):
        replay("medical", table.drop("episode"))
    with pytest.raises(WouldaError, match="has 3 steps"):
        replay(Problem.load("medical", horizon=2), table)


def test_an_action_against_its_logged_intent_was_imposed():
    found = replay("inevitable-regret", {"intent": [0], "X": [1], "Y": [1]}, "natural", seed=0)
    assert found.steps()["X"].to_list() == [1, 0]


def test_the_command_answers_what_if(cli, tmp_path):
    path, plot = tmp_path / "log.csv", tmp_path / "replay.png"
    path.write_text("x;y\r\n0;0\r\n1;0\r\n", encoding="utf-8-sig")
    done = cli("replay", "inevitable-regret", path, "--at", "0=1", "--json", "--plot", plot)
    assert pl.read_json(done.out.encode())["counterfactual"].to_list() == [1, 0]
    assert plot.stat().st_size > 1000
    assert "0.5" in cli("replay", "inevitable-regret", path, "--at", "0=1").out
    assert cli("replay", "inevitable-regret", path, "--at", "first=1").status == 2


def test_a_lasting_hidden_variable_with_many_values_is_replayed_exactly(monkeypatch):
    monkeypatch.delattr(weighted, "posterior")
    problem = Problem.load("treatment-regime")
    log = woulda.collect(problem, "natural", 20_000, seed=0)
    again_as_logged, treated = replay(problem, log, seed=0), replay(problem, log, "always:1", seed=0)
    assert again_as_logged.returns[:, 0].tolist() == again_as_logged.factual.tolist()
    assert treated.value == pytest.approx(problem.value(1), abs=3.5 * treated.stderr)
