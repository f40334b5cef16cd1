"""The agents that learn the mechanisms of MDPs and of several decisions: `auto`, `ps-dtr` and `ofu-dtr`."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import linprog
from scipy.stats import chi2_contingency

from woulda import SCM, Briefing, Problem, WouldaError
from woulda.agents.factored import model as factored_model
from woulda.agents.factored.census import Census
from woulda.agents.factored.checks import surprise
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.planner import FactoredPlanner
from woulda.agents.factored.records import Logged
from woulda.agents.factored.regimes import causal_bounds
from woulda.agents.factored.shown import ENDING, REWARD, digits, shown_by
from woulda.agents.registry import AgentSpec
from woulda.agents.tabular.planning import Planner
from woulda.envs.offline_data import LogDomain, LogSizes, grant_logs
from woulda.experiments.play import Setting, play
from woulda.experiments.play.match import Match

RELAPSE = Problem.load("relapse-regime", k=4)
FLAT = {"name": "posterior-sampling", "intent": True}


def setting(problem, agent, steps, logs=None, **lateness):
    return Setting(problem, AgentSpec.parse(agent), steps, logs=LogSizes(**logs or {}), **lateness)


def built(problem, agent="auto", logs=None, runs=1):
    return Match(setting(problem, agent, 2, logs), range(runs)).player.agent


def regret(problem, agent, steps, runs=4, logs=None):
    return play(setting(problem, agent, steps, logs), range(runs)).finals["counterfactual_regret"].mean()


def random_model(rng, sizes, hidden, state=(), extra=(), redrawn=None):
    """Each variable reads some earlier ones, some of the `state` and some hidden causes. One may be `redrawn`."""
    equations, tables, causes = {}, {}, {f"prev({name})": sizes[name] for name in state} | dict(extra)
    for name, size in (dict.fromkeys(hidden, 2) | sizes).items():
        share = 0 if name in hidden else 0.8 if name == "Y" else 0.45
        parents = [cause for cause in causes if rng.random() < share][-4:]
        laws = rng.dirichlet([0.6] * size, [causes[cause] for cause in parents]) * 0.9 + 0.1 / size
        tables[f"p{name}"] = np.roll(laws, name == redrawn, axis=-1)
        equations[name] = f"categorical(p{name}{''.join(f'[{cause}]' for cause in parents)})"
        causes[name] = size
    initial = {name: f"categorical({[1 / sizes[name]] * sizes[name]})" for name in state}
    return SCM(equations=equations, constants=tables, hidden=list(hidden), initial=initial)


def random_regime(seed, redrawn=None):
    """Two decisions with perfect recall. The hidden causes last through the episode."""
    sizes = {"A": 2, "X1": 3, "M": 2, "B": 3, "X2": 2, "N": 2, "Y": 2}
    scm = random_model(np.random.default_rng(seed), sizes, ["U", "V"], redrawn=redrawn)
    return Problem(scm, decisions={"X1": ["A"], "X2": ["A", "X1", "B"]}, reward="Y")


def random_mdp(seed):
    """It may have a context, a clock, an ending, a mask, or a discount in place of a horizon."""
    rng = np.random.default_rng(seed)
    timed, ends, masked, endless, sees_clock = rng.random(5) < 0.4
    sizes = {"C": 2, "X": 3, "M": 2, "S": 3, "R": 2, "E": 2, "Y": 2}
    scm = random_model(rng, sizes, ["U"], ["S", "R"], {"t % 2": 2} if timed and not endless else {})
    roles = {"discount": 0.6, "time_limit": 20} if endless else {"horizon": 3}
    roles |= {"terminal": "E"} if ends else {}
    if masked:
        scm = scm.do(X="(prev(S) + 1 + U) % 3")
        roles["allowed"] = {"X": "X != prev(S)"}
    observe = ["prev(S)", "prev(R)", *["C"] * (seed % 2), *["t"] * int(sees_clock and not endless)]
    return Problem(scm, action="X", reward="Y", observe=observe, **roles)


def random_tables(model, seed):
    """A random law in each row. A reward's row starts with its mean."""
    rng = np.random.default_rng(seed)
    tables = np.zeros((1, model.priors.starts[-1]))
    for table in model.main.values():
        rows = model.rows(tables, table)
        rows[:] = rng.dirichlet([1] * rows.shape[-1], rows.shape[:2])
    return tables


def row(model, tables, mechanism, world):
    sizes = model.factors.shown.sizes
    place = 0
    for name in mechanism.given:
        place = place * sizes[name] + min(world[name], sizes[name] - 1)
    return model.rows(tables, model.main[mechanism.variable])[0, place]


def multiplied_out(model, tables, t):
    """For each view and action: its probability given the state, and that times the reward and each next state."""
    factors, sizes = model.factors, model.factors.shown.sizes
    ((action, view),) = factors.views.items()
    chance = [each for each in factors.mechanisms if each.variable != REWARD]
    (paid,) = set(factors.mechanisms) - set(chance)
    names = [*factors.state, action, *(each.variable for each in chance)]
    found = defaultdict(lambda: defaultdict(float))
    for values in itertools.product(*(range(sizes[name]) for name in names)):
        world = dict(zip(names, values, strict=True)) | {"t": t}
        share = math.prod(row(model, tables, each, world)[world[each.variable]] for each in chance)
        outcomes = found[tuple(world[name] for name in view), world[action]]
        outcomes["share"] += share
        outcomes["reward"] += share * row(model, tables, paid, world)[0]
        if not world.get(ENDING):
            outcomes[tuple(world[factors.shown.carried[name]] for name in factors.state)] += share
    return found


@pytest.mark.parametrize("seed", range(10))
def test_plans_are_those_of_value_iteration_on_the_whole_model(seed):
    agent = built(random_mdp(seed), {"name": "auto", "intent": seed % 3 > 0})
    briefing, model = agent.briefing, agent.census.cohorts[0].model
    tables, q = random_tables(model, seed), np.zeros_like(agent.state.q)
    model.lattice.plan(tables, None, np.arange(1), q)

    (view,), held = model.factors.views.values(), digits(briefing, 0)
    contexts = [tuple(held[name][context] for name in view) for context in range(briefing.contexts)]
    allowed = np.ones((briefing.contexts, 3), bool) if briefing.allowed is None else briefing.allowed
    allowed = dict(zip(contexts, allowed.repeat(briefing.contexts // len(allowed), axis=0), strict=True))
    values, worlds = defaultdict(float), {}
    for t in reversed(range(briefing.horizon or 30)):
        now = t if briefing.horizon else 0
        world = worlds[now] = worlds.get(now) or multiplied_out(model, tables, now)
        slow = {
            cell: (each["reward"] + briefing.discount * sum(each.get(to, 0) * values[to] for to in values))
            / each["share"]
            for cell, each in world.items()
        }
        values = defaultdict(float)
        for seen, arms in allowed.items():
            best = max(slow[seen, arm] for arm in np.flatnonzero(arms))
            values[seen[: len(model.factors.state)]] += world[seen, 0]["share"] * best
        if t < q.shape[1]:
            fast = q[0, t, model.places[:, None] + np.arange(3)]
            expected = np.array([[slow[seen, arm] for arm in range(3)] for seen in contexts])
            assert fast / fast.sum(axis=1, keepdims=True) == approx(
                expected / expected.sum(axis=1, keepdims=True), 1e-3
            )


@pytest.mark.parametrize("seed", range(8))
def test_it_comes_near_the_optimum_of_an_mdp_and_doubts_no_true_graph(seed):
    problem = random_mdp(seed)
    scores = play(setting(problem, "auto", 20_000), range(2))
    assert scores.finals["final_return"] == approx(problem.optimum.counterfactual, abs=0.04)
    assert not scores.concluded


@pytest.mark.parametrize("seed", range(12))
def test_exact_experiments_give_the_best_regime(seed):
    problem = random_regime(seed)
    agents = [{"name": "ps-dtr", "logs": True}, {"name": "auto", "intent": False}]
    for played, agent in zip([problem, problem.with_parameters(graph="unknown")], agents, strict=True):
        scores = play(setting(played, agent, 2, {"experimental": 10**6, "expected": True}), range(1))
        assert scores.finals["final_return"] == approx(problem.optimum.interventional, abs=1e-4)


def test_logs_inform_just_the_tables_whose_laws_they_share():
    """Natural episodes and those of another domain are held against experiments, where hidden causes last."""
    used = spurned = 0
    for seed in range(24):
        changed = ["A", "X1", "M", "B", "N", "Y"][seed % 6]
        source = LogDomain(
            problem=random_regime(seed, changed), differs=[changed], observational=1000, experimental=1000
        )
        logs = {"observational": 1000, "experimental": 1000, "expected": True, "sources": [source]}
        census = built(random_regime(seed), {"name": "auto", "intent": False}, logs).census
        (cohort,) = census.cohorts
        model = cohort.model
        for kind, (name, table) in itertools.product(census.logs, model.main.items()):
            every = model.count(census.logs[kind], np.zeros_like(cohort.own))
            laws = []
            for counts in every, cohort.logged[Logged(natural=False)].copy():
                seen = model.outcomes(model.rescaled(counts, *census.scale(cohort.runs)), name)
                laws.append(seen / seen.sum(axis=-1, keepdims=True))
            if model.rows(cohort.logged[kind], table).any():
                assert laws[0] == approx(laws[1])
                used += 1
            else:
                spurned += laws[0] != approx(laws[1])
    assert used > 150
    assert spurned > 50


def test_a_trial_informs_just_the_tables_whose_laws_it_shares():
    """Its rows are held against experiments. Knowing that a variable was randomised, not just changed, frees some."""
    freed = 0
    for seed in range(30):
        problem, name = random_regime(seed), ["A", "X1", "M", "B", "X2"][seed % 5]
        trial = problem.scm.do(**{name: "bernoulli(0.5)"})
        source = LogDomain(problem=Problem(trial, decisions=problem.roles.decisions, reward="Y"), observational=1000)
        sizes = LogSizes(experimental=1000, expected=True, sources=[source])
        logs = grant_logs(problem, sizes, range(1), 0)
        informed = []
        for randomised in {name}, set():
            told = replace(logs, differs={1: frozenset([name])}, randomised={1: frozenset(randomised)})
            briefing = replace(Briefing.of(problem, 1, 2), logs=told)
            census = Census(briefing, Factors.of(shown_by(briefing)), adapts=False)
            (cohort,) = census.cohorts
            kinds = Logged(True, 1), Logged(False)
            counts = [cohort.model.rescaled(cohort.logged[kind].copy(), *census.scale(cohort.runs)) for kind in kinds]
            for variable in cohort.model.main:
                seen, true = (cohort.model.outcomes(each, variable) for each in counts)
                assert seen * true.sum(axis=-1, keepdims=True) == approx(true * seen.sum(axis=-1, keepdims=True))
            informed.append(len(cohort.model.informed_by(kinds[0])))
        freed += informed[0] > informed[1]
    assert freed > 2


def test_bounds_hold_the_truth_and_cut_regret():
    logs = {"observational": 10**4, "experimental": 1000, "expected": True}
    bounded = 0
    for seed in range(12):
        agent = built(random_regime(seed), {"name": "ps-dtr", "logs": True}, logs)
        (cohort,), bounds = agent.census.cohorts, causal_bounds(agent.census, 0.05)
        model = cohort.model
        counts = model.rescaled(cohort.logged[Logged(natural=False)], *agent.census.scale(cohort.runs))
        for name, table in model.main.items():
            if table in bounds:
                law = model.outcomes(counts, name) / model.outcomes(counts, name).sum(axis=-1, keepdims=True)
                assert law.clip(*bounds[table]) == approx(law)
                bounded += 1
    assert bounded > 5
    free, within = (
        regret(RELAPSE, {"name": "ofu-dtr", "logs": logs}, 4000, logs={"observational": 5000}) for logs in (False, True)
    )
    assert within < 0.9 * free


def test_optimistic_plans_are_those_of_linear_programs():
    agent = built(random_regime(0).with_parameters(graph="unknown"), {"name": "auto", "intent": False})
    model = agent.census.cohorts[0].model
    tables, q = random_tables(model, 0), np.zeros_like(agent.state.q)
    radii = np.random.default_rng(0).random(tables.shape)
    model.lattice.plan(tables, radii, np.arange(1), q)
    _, second, paid = model.factors.mechanisms
    for first, arm in itertools.product(range(2), range(3)):
        world = {"A": first, "X1": arm}
        values = [max(row(model, tables, paid, world | {"B": b, "X2": x})[0] for x in range(2)) for b in range(3)]
        law, radius = row(model, tables, second, world), row(model, radii, second, world)[0]
        moves = [(0, None)] * 3 + [(0, share) for share in law]  # what each outcome gains, and what it loses
        best = linprog([*np.negative(values), *values], [[1] * 6], [radius], [[1, 1, 1, -1, -1, -1]], [0], moves)
        assert q[0, 0, model.places[first] + arm] == approx(law @ values - best.fun)


def test_draws_have_the_moments_of_their_posterior():
    model = built(random_regime(0), "ps-dtr").census.cohorts[0].model
    counts = np.random.default_rng(0).integers(0, 4, (1, model.priors.starts[-1])).astype(float)
    model.rows(counts, model.main[REWARD])[..., 2] = 0  # as of rewards that are 0 or 1
    for sharpness in 0.25, 1, 3:
        draws = model.priors.draws(counts.repeat(4000, 0), np.int64(1), np.arange(4000, dtype=np.int32), 0, sharpness)
        for name in model.main:
            shapes = sharpness * (model.outcomes(counts, name)[0] + 1)
            total = shapes.sum(axis=-1, keepdims=True)
            mean = shapes / total
            assert model.outcomes(draws, name).mean(axis=0) == approx(mean, abs=0.025)
            assert model.outcomes(draws, name).var(axis=0) == approx(mean * (1 - mean) / (total + 1), rel=0.2)


def test_on_large_counts_the_test_is_pearsons():
    counts = np.random.default_rng(0).multinomial(10**6, [0.2, 0.3, 0.5], (1, 4)).astype(float)
    found = surprise(counts.reshape(1, -1), np.array([[0, 1, 4, 3, False]]), np.ones(1))
    assert found[0, 0] == approx(-math.log(chi2_contingency(counts[0]).pvalue), rel=0.01)


def test_counts_are_those_of_the_logged_rows():
    problem = random_mdp(3)
    agent = built(problem, logs={"observational": 200}, runs=2)
    logged, (cohort,) = agent.briefing.logs.observational, agent.census.cohorts
    model, steps = cohort.model, logged.steps
    slow = np.zeros_like(cohort.own)
    world = problem.observations.decode(steps.obs) | dict(steps.feedback) | {"t": steps.t, REWARD: 0 * steps.t}
    following = problem.observations.decode(steps.next_obs)
    world |= {"X": steps.action, "the intent of X": steps.action, ENDING: steps.terminated.astype(int)}
    world |= {"S": following["prev(S)"], "R": following["prev(R)"]}
    for each, at in itertools.product(model.factors.mechanisms, range(logged.rows)):
        cells = row(model, slow[logged.run[at], None], each, {name: int(values[at]) for name, values in world.items()})
        if each.variable == REWARD:
            cells += float(steps.reward[at]) ** np.arange(3)
        elif each.variable != ENDING or steps.t[at] + 1 != problem.horizon:
            cells[world[each.variable][at]] += 1
    fast = model.count(agent.census.logs[Logged(natural=True)], np.zeros_like(slow), np.array([*model.main.values()]))
    assert slow.sum() > logged.rows
    assert fast.tolist() == slow.tolist()


@pytest.mark.parametrize(("plays", "rare"), [(2, 0.5), (10, 0.02), (300, 0.01), (300, 0.5)])
def test_false_alarms_are_no_commoner_than_their_level(plays, rare):
    rng = np.random.default_rng(0)
    sizes = rng.poisson(plays * np.array([0.1, 1, 2]), (4000, 4, 3))
    wins = rng.binomial(sizes, rare)
    for cells in (sizes - wins, wins), (sizes, wins, wins):
        counts = np.stack(cells, axis=-1).reshape(4000, -1).astype(float)
        found = surprise(counts, np.array([[0, 4, 3, len(cells), len(cells) == 3]]), np.ones(4000))
        assert (found > math.log(100)).mean() < 0.012


@pytest.mark.parametrize(
    ("agent", "expected"),
    [({"name": "ps-dtr"}, 20.6), ({"name": "ofu-dtr"}, 137), ({"name": "ofu-dtr", "scale": 0.2}, 12.4)],
)
def test_regrets_are_near_those_of_an_independent_simulation(agent, expected):
    assert regret(RELAPSE, agent | {"patience": 0}, 10_000, 30) == approx(expected, rel=0.05, abs=4)


def test_it_has_a_fraction_of_a_flat_learners_regret():
    assert regret(RELAPSE, "auto", 10_000, 20) < 25
    problem = Problem.load("random-factored-mdp", seed=100)
    flat = regret(problem, FLAT, 6000)
    assert regret(problem, "auto", 6000) < 0.25 * flat
    assert regret(problem.with_parameters(graph="unknown"), "auto", 6000) < 1.1 * flat


def test_it_finds_a_good_local_optimum_where_decisions_forget():
    pigs = Problem.load("pig-farm")
    logs = {"experimental": 10**6, "expected": True}
    scores = play(setting(pigs, {"name": "ps-dtr", "logs": True}, 3, logs), range(1))
    assert scores.finals["final_return"] == approx(pigs.optimum.interventional)


def test_a_missing_edge_is_named_and_learned():
    problem = Problem.load("random-factored-mdp", missing=1, seed=8)
    scores = play(setting(problem, "auto", 12_000), range(3))
    ((finding, runs),) = scores.concluded.items()
    assert runs == 3
    assert "the reward also depends on prev(S1). It learned that too." in finding
    assert scores.finals["counterfactual_regret"].mean() < 0.5 * regret(problem, FLAT, 12_000)


MACHINE = ["prev(worn) -> worn", "service -> worn", "service -> profit", "worn -> profit", "service <-> worn"]


@pytest.mark.parametrize("missing", [None, *MACHINE])
def test_arms_that_look_bad_are_tried_until_a_missing_edge_shows(missing):
    """A run that always services the machine loses 0.32 at each step, and sees nothing that contradicts it."""
    worn = "0 if service else prev(worn) or bernoulli(0.1 + 0.7 * rattle)"
    scm = SCM(
        noise={"rattle": "bernoulli(0.3)"},
        initial={"worn": "bernoulli(0.2)"},
        equations={"service": "rattle", "worn": worn, "profit": "1 - worn - 0.6 * service"},
    )
    graph = "; ".join(edge for edge in MACHINE if edge != missing)
    problem = Problem(scm, action="service", reward="profit", observe=["prev(worn)"], horizon=10, graph=graph)
    scores = play(setting(problem, "auto", 10_000), range(40))
    assert scores.finals["counterfactual_regret"].mean() < (300 if missing else 35)
    assert scores.finals["final_return"] == approx(problem.optimum.counterfactual)
    assert max(scores.concluded.values(), default=0) == (40 if missing else 0)


def test_an_arm_that_is_best_under_one_rare_intent_is_found():
    paid = "bernoulli(0.95 if U == 3 and X == 0 else [0.1, 0.6, 0.3, 0.3][X])"
    scm = SCM(
        noise={"U": "categorical([0.3, 0.3, 0.3, 0.1])"},
        initial={"S": "0"},
        equations={"S": "bernoulli(0.5)", "X": "U", "Y": f"{paid} + 0 * prev(S)"},
    )
    problem = Problem(scm, action="X", reward="Y", observe=["prev(S)"], horizon=5)
    finals = play(setting(problem, "auto", 20_000), range(60)).finals
    assert finals["final_return"] == approx(problem.optimum.counterfactual)
    assert finals["counterfactual_regret"].mean() < regret(problem, FLAT, 20_000, 60)


def test_a_row_that_stands_out_is_not_pooled_with_the_rest():
    scm = SCM(
        noise={"U": "categorical([0.3, 0.3, 0.3, 0.1])"},
        initial={"S": "0"},
        equations={"S": "0", "X": "U", "Y": "X == U"},
    )
    model = built(Problem(scm, action="X", reward="Y", observe=["prev(S)"], horizon=2)).census.cohorts[0].model
    counts = np.zeros((1, model.priors.starts[-1]))
    fine, coarse = (model.rows(counts, model.main[REWARD] - level)[0] for level in (0, 1))
    fine[:] = 900, 100, 0
    fine[0] = 0, 3, 0
    coarse[:] = fine.reshape(4, 4, 3).sum(axis=0)
    assert model.outcomes(model.priors.means(counts), REWARD)[0, :, 1] == approx([0.85] + [0.1] * 15, abs=0.1)


def parity(graph):
    """Neither bit alone says anything of the reward, whatever the action."""
    bits = dict.fromkeys("AB", "bernoulli(0.5)")
    scm = SCM(initial=bits, equations={**bits, "X": "bernoulli(0.5)", "Y": "prev(A) ^ prev(B) ^ X ^ bernoulli(0.1)"})
    return Problem(scm, action="X", reward="Y", observe=["prev(A)", "prev(B)"], horizon=2, graph=graph)


def test_it_turns_flat_where_no_single_edge_explains_its_steps():
    scores = play(setting(parity("X -> Y; prev(A) -> A; prev(B) -> B"), "auto", 2000), range(3))
    assert all("the reward also depends on some of prev(A), prev(B)" in finding for finding in scores.concluded)
    assert scores.finals["final_return"] == approx(1.8)


def test_it_says_so_where_a_missing_edge_has_no_room(monkeypatch):
    match = Match(setting(parity("X -> Y; prev(A) -> A; prev(B) -> B"), "auto", 2000), range(1))
    monkeypatch.setattr(factored_model, "_MOST_WORK", 0)
    match.finish()
    assert all("its plans are biased" in finding for finding in match.player.agent.conclude())
    assert match.player.agent.conclude()


def test_logs_that_a_false_graph_trusts_are_dropped():
    scm = SCM(
        noise={"U": "bernoulli(0.5)"},
        equations={"X1": "bernoulli(0.5)", "X2": "U", "Y": "bernoulli(0.1 + 0.6 * U + 0.2 * (1 - X2) + 0.05 * X1)"},
    )
    problem = Problem(scm, decisions={"X1": [], "X2": ["X1"]}, reward="Y", graph="X1 -> Y; X2 -> Y", intent=False)
    scores = play(setting(problem, "auto", 20_000, {"observational": 2000}), range(3))
    assert scores.concluded == {"The observational logs contradict its own steps on the reward, so it dropped them.": 3}
    assert scores.finals["final_return"].min() > 0.59


def test_logs_from_another_domain_cut_regret():
    problem = Problem.load("random-factored-mdp", size=3, intent=False)
    other = problem.with_parameters(p_S2=(1 - np.array(problem.scm.constants["p_S2"])).tolist())
    logs = {"sources": [LogDomain(problem=other, differs=["S2"], experimental=2000)]}
    helped, alone = (play(setting(problem, "auto", 1200, each), range(8)) for each in (logs, None))
    assert helped.finals["interventional_regret"].mean() < 0.5 * alone.finals["interventional_regret"].mean()
    assert not helped.concluded


@pytest.mark.parametrize(
    ("problem", "agent", "logs", "lateness"),
    [
        (Problem.load("random-factored-mdp", size=3, missing=3), "auto", {"observational": 50}, {}),
        (random_mdp(1), "auto", None, {"delay": 3, "batch": 4}),
        (RELAPSE.with_parameters(reward="Y + normal(0, 1)"), "auto", {"experimental": 20}, {}),
        (RELAPSE, {"name": "ps-dtr", "logs": True}, {"observational": 300}, {"delay": 300}),
        (RELAPSE, {"name": "ofu-dtr", "logs": True, "scale": 0.2}, {"observational": 300}, {}),
    ],
)
def test_a_run_is_the_same_alone_in_a_batch_and_step_by_step(problem, agent, logs, lateness):
    played = setting(problem, agent, 900, logs, **lateness)
    alone, together = (play(played, runs).finals for runs in (range(2, 3), range(9)))
    assert {name: values[0] for name, values in alone.items()} == {name: values[2] for name, values in together.items()}
    match = Match(played, range(2, 3))
    match.player.agent.drive(match)
    assert match.curves()["reward"][0, -1] == alone["reward"][0]


def test_the_level_and_scale_of_rewards_do_not_matter():
    moved = RELAPSE.with_parameters(reward="64 * Y + 32")
    assert regret(moved, "auto", 2000) == approx(64 * regret(RELAPSE, "auto", 2000))


def test_rewards_of_no_known_range_are_learned():
    noisy = RELAPSE.with_parameters(reward="Y + normal(0, 0.3)")
    scores = play(setting(noisy, "auto", 10_000), range(4))
    assert scores.finals["final_return"] == approx(0.69)
    assert not scores.concluded


def test_simple_regret_explores_more():
    spent, found = [], []
    for objective in "cumulative", "simple":
        finals = play(setting(RELAPSE.with_parameters(objective=objective), "auto", 600), range(200)).finals
        spent.append(finals["counterfactual_regret"].mean())
        found.append(finals["final_return"].mean())
    assert spent[0] < spent[1]
    assert found[0] < found[1]


def test_it_is_flat_past_its_limits_and_under_a_lasting_hidden_cause():
    assert isinstance(built(Problem.load("random-factored-mdp", size=12, parents=2)), FactoredPlanner)
    assert isinstance(built(Problem.load("random-factored-mdp", size=13, parents=8)), Planner)
    lasting = built(Problem.load("treatment-regime"), logs={"observational": 100})
    assert isinstance(lasting, Planner)
    assert not lasting.state.known.counts.cells.any()


@pytest.mark.parametrize(
    ("problem", "agent", "message"),
    [
        (Problem.load("medical"), "ps-dtr", "several `decisions`"),
        (RELAPSE.with_parameters(graph="unknown"), "ps-dtr", "a graph, but the problem's is unknown"),
        (RELAPSE, {"name": "ps-dtr", "observe": False}, "to observe what its decisions see"),
        (RELAPSE.with_parameters(reward="Y + normal(0, 1)"), "ofu-dtr", "known range"),
        (RELAPSE, {"name": "ofu-dtr", "delta": 1}, "delta"),
    ],
)
def test_unsuitable_settings_are_named(problem, agent, message):
    with pytest.raises(WouldaError, match=message):
        built(problem, agent)
