"""UC-DTR, and the causal bounds on whole histories."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import linprog

from woulda import SCM, Problem, WouldaError, run, train
from woulda.agents.registry import AgentSpec
from woulda.envs.briefing import Briefing
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play
from woulda.experiments.play.match import Match
from woulda.offline.bounds import history_bounds

RELAPSE = Problem.load("relapse-regime")
SIZES = {"S1": 2, "X1": 3, "S2": 3, "X2": 2, "S3": 2, "X3": 2}


def setting(problem, steps, granted=None, **options):
    agent = AgentSpec.parse({"name": "uc-dtr", "logs": bool(granted), **options})
    return Setting(problem, agent, steps, logs=LogSizes(**granted or {}))


def random_regime(seed):
    """Three stages, in which everything depends on the whole past and on a hidden U. It pays 5 or 15."""
    rng = np.random.default_rng(seed)
    equations, tables, past = {}, {}, {}
    for name, size in {"U": 2, **SIZES, "Y": 2}.items():
        tables[f"p{name}"] = rng.dirichlet([0.4] * size, list(past.values()))
        equations[name] = f"categorical(p{name}{''.join(f'[{each}]' for each in past)})"
        past[name] = size
    scm = SCM(equations=equations | {"R": "5 + 10 * Y"}, constants=tables, hidden=["U"])
    names = list(SIZES)
    return Problem(scm, decisions={names[k]: names[:k][::-1] for k in (1, 3, 5)}, reward="R"), tables


def joint(tables, natural):
    """P(S1, X1, ..., X3, Y), with natural actions or else with each of them imposed."""
    law = np.ones(())
    for name, table in tables.items():
        law = law[..., None] * (table if natural or name[1] != "X" else np.ones_like(table))
    return law.sum(axis=0)


def as_counts(law):
    """The arguments of `history_bounds`."""
    margins = [law.reshape(*law.shape[:k], -1).sum(axis=-1).ravel() for k in range(1, 7)]
    return margins[::2], margins[1::2], law[..., 1].ravel()


def under_experiment(tables):
    """The probabilities of S2, of S3 and of Y = 1, after each history."""
    law = joint(tables, natural=False)
    margins = [law[:, :, :, 0, :, 0].sum(axis=(3, 4)), law[..., 0, :].sum(axis=-1), law]
    second, third, outcome = (each / each.sum(axis=-1, keepdims=True) for each in margins)
    return second.ravel(), third.ravel(), outcome[..., 1].ravel()


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_exact_bounds_hold(seed):
    _, tables = random_regime(seed)
    for (low, high), truth in zip(
        history_bounds(*as_counts(joint(tables, True))), under_experiment(tables), strict=True
    ):
        assert (low - 1e-9 <= truth).all()
        assert (truth <= high + 1e-9).all()


def test_sampled_bounds_cover_the_exact_ones():
    law = joint(random_regime(0)[1], natural=True)
    exact = np.concatenate(history_bounds(*as_counts(law)), axis=1)
    samples = np.random.default_rng(0).multinomial(2000, law.ravel(), 200).reshape(-1, *law.shape)

    def covered(confidence):
        found = np.array([np.concatenate(history_bounds(*as_counts(each), confidence), axis=1) for each in samples])
        return ((found[:, 0] <= exact[0] + 1e-12) & (found[:, 1] >= exact[1] - 1e-12)).all(axis=1).mean()

    assert covered(0.9) >= 0.9 > covered(None)


def plain_q(history, counts, totals, episode, scale, bounds):
    """UC-DTR's value of a history that ends in an action, with a linear program for each transition."""
    sizes = list(SIZES.values())
    plays = counts[history]
    caution = math.log(2 * 3 * math.prod(sizes[: len(history)]) * episode / 0.05) / (plays or 1e-12)
    place = np.ravel_multi_index(history, sizes[: len(history)])
    if len(history) == len(sizes):
        best = min(totals[history] / (plays or 1) + scale * math.sqrt(2 * caution), 1)
        return np.clip(best, *bounds[6][:, place]) if bounds else best
    size = sizes[len(history)]
    after = [(*history, state) for state in range(size)]
    values = [
        max(plain_q((*node, arm), counts, totals, episode, scale, bounds) for arm in range(sizes[len(node)]))
        for node in after
    ]
    seen = np.array([counts[node] / (plays or 1) for node in after])
    box = bounds[len(history)][:, place * size : (place + 1) * size].T if bounds else [(0, 1)] * size
    one = np.eye(size)
    program = {
        "A_ub": np.block([[one, -one], [-one, -one], [np.zeros(size), np.ones(size)]]),
        "A_eq": [[1] * size + [0] * size],
        "b_eq": [1],
        "bounds": [*box, *[(0, None)] * size],
    }
    radius = min(scale * math.sqrt(6 * size * caution), 2)
    if bounds:  # Where no law within the bounds is near enough, the nearest ones count.
        radius = max(radius, linprog([0] * size + [1] * size, b_ub=[*seen, *-seen, 2], **program).fun + 1e-12)
    return -linprog([*-np.array(values), *[0] * size], b_ub=[*seen, *-seen, radius], **program).fun


@pytest.mark.parametrize(("scale", "logged"), [(0.1, 0), (0.1, 5000), (0.01, 5000)])
def test_plans_match_linear_programs(scale, logged):
    problem, _ = random_regime(1)
    match = Match(setting(problem, 900, {"observational": logged} if logged else None, scale=scale), range(1))
    agent, counts, totals, bounds = match.player.agent, Counter(), Counter(), {}

    def history_of(obs, action):
        seen = problem.observations.decode(obs[0])
        return (*(int(seen[name]) for name in SIZES if name in seen), int(action))

    if logged:
        steps = agent.briefing.logs.observational.steps
        law = np.zeros([*SIZES.values(), 2])
        last = steps.terminated
        seen = problem.observations.decode(steps.obs[last]) | {"X3": steps.action[last]}
        place = *(seen[name] for name in SIZES), (steps.reward[last] > 5).astype(int)
        np.add.at(law, place, agent.briefing.logs.observational.weight[last])
        bounds = dict(zip([2, 4, 6], history_bounds(*as_counts(law), 0.95), strict=True))
    for clock in range(900):
        obs, _, t = match.seen()
        step = match.step(agent.act(obs, None, t))
        history = history_of(step.obs, step.action[0])
        if clock % 300 in (30, 31, 32):
            arms = range(list(SIZES.values())[len(history) - 1])
            plain = [plain_q((*history[:-1], arm), counts, totals, clock // 3 + 1, scale, bounds) for arm in arms]
            assert agent.turn.scores[: len(arms), 0] == approx(plain, abs=1e-7)
        agent.update(step)
        counts.update([history[:-1], history])
        totals[history] += step.reward[0] > 5


@pytest.mark.parametrize(
    ("problem", "options", "regret"),
    [("treatment-regime", {}, 282), ("treatment-regime", {"scale": 0.2}, 35.8), ("relapse-regime", {}, 380)],
)
def test_regrets_match_an_independent_simulation(problem, options, regret):
    found = play(setting(Problem.load(problem), 10_000, **options), range(50)).finals["interventional_regret"]
    assert found.mean() == approx(regret, abs=4 * found.std() / 5)


def test_exact_bounds_cut_regret():
    bounded = setting(RELAPSE, 10_000, {"observational": 1, "expected": True})
    assert Match(bounded, range(1)).player.agent.state.next_bounds[:, 0, 3] == approx([0.16, 0.96])
    assert play(bounded, range(50)).finals["interventional_regret"].mean() == approx(246, abs=12)


def test_experimental_logs_count_as_its_own():
    fresh, seeded = (play(setting(RELAPSE, 2, logs), range(4)).finals for logs in (None, {"experimental": 5000}))
    assert seeded["final_return"] == approx(0.69)
    assert fresh["final_return"].mean() < 0.65


def test_the_level_and_scale_of_rewards_do_not_matter():
    moved = RELAPSE.with_parameters(reward="64 * Y + 32")
    plain, other = (play(setting(each, 2000, scale=0.3), range(3)).finals for each in (RELAPSE, moved))
    assert other["interventional_regret"] == approx(64 * plain["interventional_regret"])


def test_a_run_is_the_same_alone_in_a_batch_and_step_by_step():
    played = setting(random_regime(2)[0], 600, {"observational": 300}, scale=0.1)
    alone, together = (play(played, runs).finals for runs in (range(2, 3), range(9)))
    assert {name: values[0] for name, values in alone.items()} == {name: values[2] for name, values in together.items()}
    match = Match(played, range(2, 3))
    match.player.agent.drive(match)
    assert match.curves()["reward"][0, -1] == alone["reward"][0]


def test_rewards_along_the_way_add_up():
    """Investing costs 1 at once and pays 3 a step later, which a discount of 0.25 makes too little."""
    scm = SCM(initial={"X": "0"}, equations={"X": "bernoulli(0.5)", "Y": "3 * prev(X) - X"})
    for discount, best in (1, 2), (0.25, 0):
        problem = Problem(scm, action="X", reward="Y", observe=["t", "prev(X)"], horizon=2, discount=discount)
        assert Briefing.of(problem, 1, 1).recall.return_range == (-1 - discount, 3 + 3 * discount)
        assert problem.value(train(problem, "uc-dtr", 400).recommend) == approx(best)


@pytest.mark.parametrize("observe", list(itertools.combinations(["prev(S1)", "prev(X)", "prev(S)"], 2)))
def test_an_observation_is_the_history_only_if_nothing_is_dropped(observe):
    problem = Problem.load("treatment-regime", points=2, observe=["t", *observe])
    assert (Briefing.of(problem, 1, 1).recall is not None) == ("prev(S)" not in observe)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (Problem.load("pig-farm"), {}, r"perfect recall, but \w+ does not see"),
        (RELAPSE.with_parameters(bounds={"X2": (0, 1)}), {}, "finite"),
        (Problem.load("medical", horizon=3), {}, "sees all that earlier ones saw and did"),
        (RELAPSE, {"observe": False}, "sees all that earlier ones saw and did"),
        (RELAPSE, {"intent": True}, "blind"),
        (RELAPSE.with_parameters(reward="Y + normal(0, 1)"), {}, "known range"),
        (RELAPSE, {"delta": 1}, "delta"),
    ],
)
def test_unsuitable_settings_are_named(problem, options, message):
    with pytest.raises(WouldaError, match=message):
        play(setting(problem, 2, **options), range(1))


def test_it_learns_from_late_feedback():
    late = run(RELAPSE, {"name": "uc-dtr", "scale": 0.3}, 8, 10_000, delay=7, batch=5, progress=False)
    assert late.mean("uc-dtr (scale=0.3)", "final_return") == approx(0.69)
