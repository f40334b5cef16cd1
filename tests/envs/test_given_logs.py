"""A user's rows, as agents get them."""

import json

import gymnasium
import numpy as np
import polars as pl
import pytest

import woulda
from woulda import Problem, WouldaError
from woulda.envs.episodes import join_by_run
from woulda.envs.external import any_problem
from woulda.envs.offline_data import grant_logs
from woulda.envs.policies import Natural, Uniform
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.experiments.runner.logs import loaded_logs, log_sizes

CASINO = "greedy-casino"
ROWS = {"X": [0, 1, 1], "Y": [0, 1, 1]}


def granted(problem, logs, runs=1):
    """What an agent finds in its briefing."""
    problem = any_problem(problem)
    loaded, _ = loaded_logs(log_sizes(logs, {}, "test"), problem, None, None, "test")
    return grant_logs(problem, loaded, range(runs), 0)


def listed(episodes):
    """Every episode as often as it counts, in an order that does not depend on the one in which they came."""
    steps = episodes.steps
    seen = np.where(steps.terminated.reshape(-1, *[1] * (steps.next_obs.ndim - 1)), 0, steps.next_obs)
    fields = [steps.obs, steps.action, steps.reward, seen, steps.terminated, steps.truncated, steps.t]
    fields += [steps.feedback[name] for name in sorted(steps.feedback)]
    rows = list(zip(*(field.tolist() for field in fields), strict=True))
    whole = [rows[start : end + 1] for start, end in zip(episodes.starts, episodes.ends, strict=True)]
    return sorted(
        each for each, count in zip(whole, episodes.weight[episodes.starts], strict=True) for _ in range(int(count))
    )


@pytest.mark.parametrize(
    "name", [CASINO, "pomis-2", "cbo-toy", "contextual", "medical", "windy-grid", "oil-wildcatter", "CartPole-v1"]
)
def test_a_collected_log_gives_the_simulators_own_steps_in_any_form(name, tmp_path):
    problem = any_problem(name)
    for policy in [Uniform(), Natural()][: 1 + problem.has_natural_action]:
        log = woulda.collect(problem, "natural" if policy.natural else "uniform", 12, seed=0)
        truth = listed(rollout(problem, policy, np.arange(12), 0, Options(stream="collected")))
        has_arrays = any(dtype.is_nested() for dtype in log.table.dtypes)
        log.save(path := tmp_path / ("log.parquet" if has_arrays else "log.csv"))
        for form in log, log.table, path:
            parts = granted(problem, form).parts
            assert listed(join_by_run(parts)) == truth
            assert problem.arms.optional or [part.natural.all() for part in parts] == [policy.natural]


def test_the_same_rows_come_in_any_way():
    renamed = {"observational": {"machine": [0, 1, 1], "won": [0, 1, 1]}, "columns": {"x": "machine", "Y": "won"}}
    forms = [{"observational": pl.DataFrame(ROWS).lazy()}, ROWS | {"imposed": [False] * 3}, renamed]
    for form in forms:
        seen = granted(CASINO, form, runs=2).observational
        assert seen.total(seen.steps.action, 2, seen.steps.reward).tolist() == [[0, 2], [0, 2]]
    mixed = granted(CASINO, {"data": ROWS | {"imposed": [True, False, True]}, "observational": 10, "experimental": "5"})
    assert (mixed.observational.weight.sum(), mixed.experimental.weight.sum()) == (11, 7)


def test_a_trial_is_an_arm_where_one_sets_its_variables_and_otherwise_another_domain():
    rows = {"W": [0, 1], "X": [1, 0], "Z": [0, 0], "Y": [1, 1]}
    problem = Problem(woulda.SCM(equations=dict.fromkeys(rows, "bernoulli(0.5)")), intervene=["X"], reward="Y")
    tried = granted(problem, {"data": rows, "randomised": "X"}).experimental
    assert [problem.arms[arm] for arm in tried.steps.action] == [{"X": 0}, {"X": 1}]
    logs = granted(problem, {"sources": [{"data": rows, "randomised": ["X", "Z"], "differs": ["W"]}]})
    assert (logs.randomised, logs.differs, logs.experimental.rows) == ({1: {"Z"}}, {1: {"W", "Z"}}, 0)


def test_an_episode_that_was_cut_off_loses_the_step_whose_end_is_unknown():
    rows = {"episode": [7, 7, 7], "obs": [0, 4, 8], "action": [1, 1, 2], "reward": [0, 0, 0], "terminated": [0, 0, 0]}
    steps = granted("FrozenLake-v1", {"experimental": rows}).experimental.steps
    assert (steps.next_obs.tolist(), steps.truncated.tolist()) == ([4, 8], [False, True])


def test_experiments_can_be_drawn_where_there_is_no_natural_action():
    agent = woulda.train("FrozenLake-v1", {"name": "ucbvi", "logs": True}, 1, logs={"experimental": 3})
    assert agent.briefing.logs.experimental.count == 3


@pytest.mark.parametrize(
    ("problem", "logs", "said"),
    [
        (CASINO, "none.csv", "Cannot read .*none.csv"),
        (CASINO, ROWS, "Row 1 does not say whether"),
        (CASINO, {"observational": {"won": [0]}, "columns": {"Y": "won"}}, r"named 'X', but this one has 'won'\."),
        (CASINO, {"observational": {"a": [3], "Y": [0]}, "columns": {"action": "a"}}, "column 'a' holds 3"),
        (CASINO, {"observational": ROWS, "columns": {"X": "Y"}}, "at once, and leaves 'X' unread"),
        (CASINO, {"observational": {"X": [0], "Y": [np.inf]}}, r"not a finite number. Correct it\.$"),
        (CASINO, {"observational": True}, "observational: give a table, a file, or a whole number"),
        (CASINO, {"observational": ["a.csv", "b.csv"]}, "observational: Make one table"),
        (CASINO, {"data": [{"X": 0, "Y": 1}]}, "data: Make one table"),
        (CASINO, {"sources": [{"data": ROWS, "randomized": "X"}]}, "source 1: unknown key .* 'randomised'"),
        (
            "medical",
            {"sources": [{"problem": {"horizon": 5}, "differs": [], "experimental": 1}]},
            "horizon, .* 5",
        ),
        (CASINO, {"observational": {"X": [0, 2], "Y": [0, 0]}}, "row 2 .* actions are 0, 1"),
        (CASINO, {"observational": {"X": [0], "Y": [0.5]}}, "row 1 .* values of Y"),
        (CASINO, {"observational": {"X": [0, 1], "Y": [0, None]}}, "row 2 .* empty"),
        (CASINO, {"observational": ROWS | {"imposed": [0, 0, 1]}}, "row 3 .* keys say that the action is natural"),
        (CASINO, {"observational": ROWS | {"intent": [0, 0, 1]}}, "row 2 .* natural action is the intent"),
        (CASINO, {"experimental": ROWS | {"intent": [0, 0, 1]}}, "may have depended on 'intent'"),
        (CASINO, {"experimental": ROWS | {"propensity": [0.5, 0.3, 0.9]}}, "depended on more than agents"),
        (CASINO, {"observational": ROWS, "columns": {"propensty": "X"}}, "'propensty'.* 'propensity'"),
        (CASINO, {"observational": ROWS, "columns": {"Y": "won"}}, "'won' for Y, which is no column"),
        (CASINO, {"observational": ROWS, "expected": True}, "not expected counts"),
        (CASINO, {"sources": ["other.csv"]}, "list of tables"),
        (CASINO, {"sources": [{"observational": ROWS}]}, "source 1: the key 'differs' is missing"),
        (CASINO, {"sources": [{"observational": ROWS, "differs": "D"}]}, "source 1: .* name its effects"),
        (CASINO, {"sources": [{"observational": {"X": [3], "Y": [0]}, "differs": []}]}, "source 1: .* actions are"),
        ("transport-bandit", {"data": ROWS | {"M": [0] * 3}, "randomised": "M"}, "among the `sources`"),
        ("medical", {"observational": ROWS}, "needs a column named 'episode'"),
    ],
)
def test_logs_that_do_not_fit_are_refused_before_any_run(problem, logs, said, tmp_path):
    with pytest.raises(WouldaError, match=said):
        woulda.run(problem, "random", logs=logs, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("problem", "other"),
    [(CASINO, "no-confounding"), ("FrozenLake-v1", {"gym": "FrozenLake-v1", "is_slippery": False})],
)
def test_a_log_from_another_world_is_taken_only_as_a_source(problem, other):
    log = woulda.collect(other, "uniform", 3, seed=0)
    with pytest.raises(WouldaError, match="works otherwise"):
        granted(problem, log)
    assert len(granted(problem, {"sources": [{"data": log, "differs": log.reward}]}).foreign) == 1


def test_a_folder_knows_a_log_by_its_rows(tmp_path, cli):
    log, path, out = woulda.collect(CASINO, episodes=20, seed=0), tmp_path / "past.csv", tmp_path / "out"
    log.save(path)
    (race := tmp_path / "race.toml").write_text(f'problem = "{CASINO}"\nagents = ["auto"]\nlogs = "past.csv"')
    sizes = "--runs", "2", "--steps", "30", "--json"
    printed = cli("run", str(race), *sizes, "--out", str(out)).out
    assert json.loads(printed) == json.loads(cli("run", str(race), *sizes, "--logs", str(path)).out)
    direct = woulda.run(CASINO, "auto", 2, 30, logs=log)
    assert woulda.load(out).trace("auto").equals(direct.trace("auto"))
    woulda.collect(CASINO, episodes=20, seed=1).save(path)
    assert "the logs changed" in cli("run", str(race), *sizes, "--out", str(out)).err
    with pytest.raises(WouldaError, match=r"past\.csv has changed"):
        woulda.load(out).trace("auto")
    assert woulda.run(CASINO, "auto", 2, 30, logs=log, out=out).mean("auto") == direct.mean("auto")


def chain(state, reward, **roles):
    equations = {"X": "bernoulli(0.5)", "s": state, "Y": reward}
    scm = woulda.SCM(equations=equations, initial={"s": "0"})
    return Problem(scm, action="X", reward="Y", observe=["prev(s)"], **roles)


def without_next(problem, policy="uniform", episodes=5000):
    table = woulda.collect(problem, policy, episodes, seed=0).table
    return {"experimental": table.drop("next_prev(s)", "propensity")}


@pytest.mark.parametrize(
    "problem",
    [
        chain("bernoulli(0.7 if X else 0.3)", "s - 0.25 * X", horizon=2),
        chain("bernoulli(0.4 if X else 0.02)", "10 * s - 0.1 - 2 * X", terminal="s", time_limit=20, discount=0.8),
    ],
)
def test_auto_finds_the_best_policy_in_logs_that_lack_the_last_state(problem):
    results = woulda.run(problem, "auto", runs=2, steps=0, logs=without_next(problem))
    assert results.mean("auto", "final_return") == pytest.approx(problem.optimum.interventional)


def test_an_unknown_state_counts_in_no_table():
    problem = chain("bernoulli(0.5)", "prev(s) + 0", horizon=2)
    logs = without_next(problem, episodes=50)
    (cohort,) = woulda.train(problem, "auto", 0, logs=logs).census.cohorts
    (counts,) = cohort.logged.values()
    assert cohort.model.rows(counts, cohort.model.main["s"]).sum() == 50
    seen = granted(problem, logs).experimental
    assert np.array_equal(seen.has_next, seen.steps.t == 0)
    ending = chain("bernoulli(0.5)", "s + X", terminal="s", time_limit=9)
    (said,) = woulda.train(ending, "auto", 20, logs=without_next(ending, episodes=9)).conclusions
    assert "do not show the states in which episodes ended" in said


def test_the_step_at_which_episodes_were_cut_off_does_not_count_for_its_endings_alone():
    problem = chain("bernoulli(0.5)", "s + X", terminal="s", time_limit=2)
    assert set(granted(problem, without_next(problem, episodes=40)).experimental.steps.t) == {0}


def test_the_next_state_follows_a_renamed_one_and_must_agree_with_the_next_row():
    problem = chain("bernoulli(0.5)", "s + X", horizon=3)
    table = woulda.collect(problem, "uniform", 9, seed=0).table
    renamed = table.rename({"prev(s)": "state", "next_prev(s)": "next_state", "X": "a", "Y": "won"})
    columns = {"prev(s)": "state", "action": "a", "reward": "won"}
    found, wanted = (granted(problem, logs).experimental for logs in ({"data": renamed, "columns": columns}, table))
    assert found.has_next is None and np.array_equal(found.steps.next_obs, wanted.steps.next_obs)
    assert listed(found) == listed(wanted)
    with pytest.raises(WouldaError, match=r"row 1 .* 'next_state' .* next row starts from something else"):
        granted(problem, {"data": renamed.with_columns(next_state=1 - pl.col("next_state")), "columns": columns})


def test_a_natural_log_of_this_world_is_no_trial():
    log = woulda.collect("transport-bandit", episodes=3, seed=0)
    with pytest.raises(WouldaError, match="nothing set 'M'"):
        granted("transport-bandit", {"sources": [{"data": log, "randomised": "M"}]})


class Reader:
    reads_rewards = False

    def __init__(self, briefing, rng):
        self.steps = briefing.logs.observational.steps

    def act(self, obs, intent):
        return 0


def test_what_was_not_logged_is_given_to_no_agent():
    blind, logs = {"name": Reader, "feedback": False}, {"observational": {"X": [1, 1]}}
    steps = woulda.train("transport-bandit", blind, 1, logs=logs).steps
    assert np.isnan(steps.reward).all() and "M" not in steps.feedback
    assert not woulda.train("transport-bandit", blind, 1, logs={"observational": 5}).steps.feedback
    assert woulda.train("transport-bandit", "cloning", 0, logs=logs).briefing.logs.observational.weight.sum() == 2
    with pytest.raises(WouldaError, match=r"logs' rewards, but .* no column 'Y'"):
        woulda.run(CASINO, ["cloning", "auto"], logs=logs)
    with pytest.raises(WouldaError, match=r"logs' feedback, but .* no column 'M'"):
        woulda.run("transport-bandit", "auto", logs={"observational": ROWS})


@pytest.mark.parametrize("reads", [False, True])
def test_a_race_says_so_if_nobody_reads_its_logs(reads, caplog):
    woulda.run(CASINO, {"name": "thompson", "logs": reads}, runs=1, steps=1, logs={"observational": 3})
    assert ("logs = true" in caplog.text) is not reads


def cart(hide=None):
    env = gymnasium.make("CartPole-v1", max_episode_steps=3)
    return woulda.confound(env, demonstrator=lambda obs: obs[2] > 0, hide=hide)


def test_a_log_from_a_function_is_known_by_it_and_its_options():
    log = woulda.collect({"gym": cart}, episodes=1, seed=0)
    assert granted({"gym": cart, "hide": None}, log).observational.rows == 3
    with pytest.raises(WouldaError, match="works otherwise"):
        granted({"gym": cart, "hide": [1, 3]}, log)


class Talker(gymnasium.Env):
    observation_space = gymnasium.spaces.Text(5, min_length=0, charset="0123$")
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return "", {}

    def step(self, action):
        return "$10", 0.0, True, False, {}


def test_a_text_stays_as_it_was_seen():
    log = woulda.collect({"gym": Talker}, "uniform", 1, seed=0)
    steps = granted({"gym": Talker}, log).experimental.steps
    assert (steps.obs.tolist(), steps.next_obs.tolist()) == ([""], ["$10"])
