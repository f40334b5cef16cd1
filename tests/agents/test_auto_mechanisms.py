"""`auto`'s mechanism tables on finite bandits, and its tests of the graph and the logs."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import woulda
from woulda import SCM, Problem
from woulda.agents.auto import circuit
from woulda.agents.auto.beliefs import MEAN, VARIANCE
from woulda.agents.auto.choosing import STRONG, WEAK, lean
from woulda.agents.auto.formulas import BanditView
from woulda.agents.auto.pooling import BIAS, FORMULA, PRIOR_PLAYS, SHARED_ERROR, Scratch, estimate_arms
from woulda.agents.auto.structure import Structure
from woulda.agents.auto.tables import IMPOSED, OWN, TableCounts, count_logged
from woulda.agents.registry import AgentSpec
from woulda.envs.episodes import Episodes
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Player

SEEDS = st.integers(0, 10**6)
POMIS = {"name": "thompson", "arms": "pomis"}
ENDLESS = {"observational": 10**9, "experimental": 10**9}
SOFT = {"X1": [0, "bernoulli(0.9)"], "M1": ["1 - M1", 1], "M2": ["bernoulli(0.1 + 0.8 * X2)"]}


def network(**parameters):
    return Problem.load("random-network", **parameters)


def small(seed, **parameters):
    return network(levers=3, mediators=2, seed=seed, **parameters)


def setting(problem, steps=100, agent="auto", delay=0, **logs):
    return Setting(problem, AgentSpec.parse(agent), steps, 0, LogSizes(**logs), delay=delay)


def regret(problems, steps, runs, agent="auto", **logs):
    metric = "simple_regret" if problems[0].objective == "simple" else "counterfactual_regret"
    return np.mean([play(setting(each, steps, agent, **logs), range(runs)).finals[metric] for each in problems])


def concluded(problem, steps, runs, **keys):
    return play(setting(problem, steps, **keys), range(runs)).concluded


def known_to(briefing):
    return circuit.compiled(BanditView.of(briefing, Structure.of(briefing)))


def estimates(agent):
    """Each exact formula's `[run, case, arm, field]`, whose variance is infinite for arms that it does not serve."""
    state, known = agent.state, known_to(agent.briefing)
    runs, cases = state.pooled.shape[:2]
    for formula in np.flatnonzero(~known.circuit.naive):
        out, sound = np.zeros_like(state.pooled), np.zeros((runs, len(known.uses)), bool)
        sound[:, formula] = True
        arguments = state.tables, state.beliefs.scale, sound, np.zeros((runs, cases)), Scratch.of(known.circuit)
        estimate_arms(known.circuit, *arguments, out.reshape(runs, -1, FORMULA + 1))
        yield out


def count_right(problem, **logs):
    """How many estimates these endless logs settle. Each must be the arm's true mean in its context."""
    agent = Player.of(setting(problem, expected=True, **logs), range(1)).agent
    structure, right = Structure.of(agent.briefing), 0
    for out in estimates(agent):
        for case, place in np.argwhere(out[0, ..., VARIANCE] < 1e-6):
            situation, intent = divmod(case, structure.intents)
            seen = problem.observations.decode(np.flatnonzero(structure.situation == situation)[0])
            terms = [f"{name}={seen[name]}" for name in structure.context]
            arm = problem.arms[structure.menu[place]]
            if structure.intents > 1:
                mean = problem.scm.query(f"E[Y[X={arm['X']}] | {', '.join([*terms, f'X={intent}'])}]")
            else:
                mean = problem.scm.do(**arm).query(f"E[Y | {', '.join(terms)}]" if terms else "E[Y]")
            assert out[0, case, place, MEAN] == pytest.approx(mean.value, abs=1e-4)
            right += 1
    return right


@settings(max_examples=15)
@given(
    seed=SEEDS, shown=st.sets(st.sampled_from(["V1", "V2", "V3", "V4"]), min_size=2), logs=st.sampled_from([0, 1, 2])
)
def test_every_formula_gives_the_true_mean_whatever_is_hidden(seed, shown, logs):
    problem = Problem.load("random-bandit", seed=seed, feedback=sorted(shown), max_targets=2, objective="simple")
    count_right(problem, **dict(list(ENDLESS.items())[logs // 2 : logs + 1]))


@settings(max_examples=15)
@given(seed=SEEDS, intent=st.booleans(), confounding=st.sampled_from([0.0, 0.7]), blind=st.booleans())
def test_so_it_does_in_each_context_and_under_each_intent(seed, intent, confounding, blind):
    roles = {"intent": intent} | ({"observe": []} if blind else {})
    count_right(
        Problem.load("random-bandit", shape="action", size=5, confounding=confounding, seed=seed, **roles), **ENDLESS
    )


@pytest.mark.parametrize("seed", range(3))
def test_so_it_does_for_soft_arms_and_levers_with_a_context(seed):
    problem = small(seed, confounders=2)
    assert count_right(problem.with_parameters(intervene=SOFT), **ENDLESS) >= 10
    assert count_right(problem.with_parameters(intervene=["M1", "M2"], observe=["X1"]), **ENDLESS) >= 10


def test_confounded_logs_settle_an_action_through_the_front_door():
    equations = {"X": "U ^ bernoulli(0.2)", "M": "X ^ bernoulli(0.1)", "Y": "bernoulli(0.1 + 0.3 * M + 0.5 * U)"}
    problem = Problem(SCM(equations=equations, noise={"U": "bernoulli(0.4)"}), action="X", reward="Y", feedback=["M"])
    assert count_right(problem, observational=10**9) == 4


def test_arms_that_are_ruled_out_bias_no_table():
    equations = {"budget": "categorical([0.6, 0.3, 0.1])", "X": "min(budget, U)", "M": "bernoulli(0.1 + 0.3 * X)"}
    scm = SCM(
        equations=equations | {"Y": "bernoulli(0.1 + 0.5 * M + 0.3 * U)"},
        noise={"U": "bernoulli(0.5)"},
        values={"X": [0, 1, 2]},
    )
    problem = Problem(
        scm, action="X", reward="Y", observe=["budget"], feedback=["M"], allowed="X <= budget", intent=False
    )
    assert count_right(problem, **ENDLESS) >= 3
    assert not concluded(problem, 1000, 20, observational=1000, experimental=1000)


@pytest.mark.parametrize(("seed", "flip"), [(0, "M1"), (1, "X1"), (2, "Y"), (3, "M2")])
def test_another_domain_informs_only_the_mechanisms_that_it_shares(seed, flip):
    problem = small(seed, confounders=seed % 2)
    source = {"problem": small(seed, confounders=seed % 2, flip=flip), "differs": [flip], **ENDLESS}
    agent = Player.of(setting(problem, sources=[source]), range(1)).agent
    known = known_to(agent.briefing)
    filled = np.add.reduceat(agent.state.tables.counts[0, IMPOSED + 1], known.layout.starts[:-1]) > 0
    assert filled.any() and not any(
        flip in table.mechanism.component for table in itertools.compress(known.tables, filled)
    )
    assert count_right(problem, sources=[source], observational=10**9) >= count_right(problem, observational=10**9) > 0


def test_two_domains_settle_what_neither_does_alone():
    sources = [{"problem": small(0, flip=name), "differs": [name], "experimental": 10**9} for name in ("M1", "Y")]
    assert count_right(small(0), sources=sources[:1]) == 0 < count_right(small(0), sources=sources)


@pytest.mark.parametrize(
    ("changed", "differs", "graph", "is_shared"),
    [
        ({"X": "bernoulli(0.9 - 0.6 * U)"}, "X", None, False),  # Its intents mean something else.
        ({"M": "bernoulli(0.9 - 0.6 * X)"}, "M", "X -> Y; X <-> Y", False),  # The graph cannot place M.
        ({"W": "bernoulli(0.9)"}, "W", None, True),
    ],
)
def test_a_domain_whose_change_reaches_the_reward_is_not_pooled(changed, differs, graph, is_shared):
    equations = {"W": "bernoulli(0.2)", "X": "bernoulli(0.2 + 0.6 * U)", "M": "bernoulli(0.2 + 0.6 * X)"}
    equations["Y"] = "bernoulli(0.1 + 0.3 * M + 0.4 * U + 0.1 * W)"
    roles = {"action": "X", "reward": "Y", "observe": [] if graph else ["W"], "graph": graph}
    problem, other = (
        Problem(SCM(equations=equations | each, noise={"U": "bernoulli(0.5)"}), **roles) for each in ({}, changed)
    )
    source = {"problem": other, "differs": [differs], **ENDLESS}
    assert bool(count_right(problem, sources=[source])) == is_shared
    beliefs = Player.of(setting(problem, sources=[source]), range(1)).agent.state.beliefs
    assert beliefs.experiments.any() == (differs != "M")


def test_a_trial_of_another_variable_settles_what_a_mere_difference_does_not():
    equations = {"Z": "U ^ V", "X": "bernoulli(0.1 + 0.4 * Z + 0.4 * U)", "Y": "bernoulli(0.1 + 0.3 * X + 0.5 * V)"}
    scm = SCM(equations=equations, noise={"U": "bernoulli(0.3)", "V": "bernoulli(0.4)"})
    problem = Problem(scm, action="X", reward="Y", feedback=["Z"], intent=False)
    rows = scm.do(Z="bernoulli(0.5)").sample(4000, seed=0)
    told, untold = (
        woulda.train(problem, "auto", 1, logs={"sources": [source]})
        for source in ({"data": rows, "randomised": "Z"}, {"observational": rows, "differs": "Z"})
    )
    assert told.state.pooled[0, 0, :, MEAN] == pytest.approx([0.3, 0.6], abs=0.03)
    assert not untold.state.tables.counts[0, IMPOSED + 1].any()


def test_means_and_variances_are_those_of_a_sum_over_all_values():
    problem = network(levers=3, mediators=2, confounders=1, seed=4)
    agent = Player.of(setting(problem, observational=150, experimental=150), range(1)).agent
    known, sizes = known_to(agent.briefing), BanditView.of(agent.briefing, Structure.of(agent.briefing)).sizes
    counts = agent.state.tables.counts[0].sum(axis=0)

    def posterior(table):
        """The mean and the plays of each row's chance of a 1, which has a Beta posterior."""
        mechanism = known.tables[table].mechanism
        rows = counts[slice(*known.layout.starts[table : table + 2])].reshape(*[2] * len(mechanism.given), -1)
        plays, wins = (rows[..., 0] if sizes[mechanism.variable] == 3 else rows.sum(axis=-1)), rows[..., 1]
        centre = (0.5 + (wins / (plays + PRIOR_PLAYS)).sum()) / (1 + (plays / (plays + PRIOR_PLAYS)).sum())
        chance = np.array((wins + PRIOR_PLAYS * centre) / (plays + PRIOR_PLAYS))
        noise = (
            (wins + 1) * (plays - wins + 1) / (plays + 2) ** 2 if mechanism.variable == "Y" else chance * (1 - chance)
        )
        return mechanism, chance, np.array(noise / (plays + PRIOR_PLAYS + 1))

    def mean(tables, arm):
        free = [mechanism.variable for mechanism, *_ in tables if mechanism.variable != "Y"]
        total = 0
        for values in itertools.product((0, 1), repeat=len(free)):
            at = {**arm, **dict(zip(free, values, strict=True)), "Y": 1}
            ones = [(at[each.variable], chance[tuple(at[name] for name in each.given)]) for each, chance, _ in tables]
            total += np.prod([chance if is_one else 1 - chance for is_one, chance in ones])
        return total

    assert max(map(len, known.uses)) > 3
    for used, out in zip(known.uses, estimates(agent), strict=True):
        tables = [posterior(table) for table in used]
        for place in np.flatnonzero(np.isfinite(out[0, 0, :, VARIANCE])):
            arm, found, variance = problem.arms[agent.state.menu[place]], out[0, 0, place], 0
            before = mean(tables, arm)
            for _, chance, spread in tables:
                for row in np.ndindex(chance.shape):
                    chance[row] += 1  # The mean is linear in each.
                    variance += (mean(tables, arm) - before) ** 2 * spread[row]
                    chance[row] -= 1
            assert (found[MEAN], found[VARIANCE] - SHARED_ERROR * found[BIAS] ** 2) == pytest.approx((before, variance))


def test_intervals_cover():
    covered = []
    for seed in range(4):
        problem = network(seed=seed, confounders=seed % 2 * 2)
        agent = Player.of(setting(problem, experimental=1000), range(30)).agent
        truth = np.array([problem.value(arm) for arm in agent.state.menu.tolist()])
        for out in estimates(agent):
            error = np.abs(out[..., MEAN] - truth) / np.sqrt(out[..., VARIANCE])
            covered += list(error[np.isfinite(out[..., VARIANCE])] < 1.96)
    assert 0.93 < np.mean(covered) < 0.99


@pytest.mark.parametrize("gap", [0.0, 0.08, -0.4])
def test_leaning_on_a_naive_estimate_is_bayes_rule(gap):
    spare, naive = 0.008, 0.002

    def moment(power):
        def weighted(error):  # the exact estimate's error, beyond that of the naive one
            bias = sum(stats.norm.pdf(gap + error, scale=(0.25 * each) ** 0.5) for each in (WEAK, STRONG))
            return error**power * stats.norm.pdf(error, scale=spare**0.5) * bias

        return integrate.quad(weighted, -1, 1)[0]

    total, first, second = map(moment, range(3))
    expected = 0.5 - first / total, naive + second / total - (first / total) ** 2
    assert lean.py_func(0.5, spare + naive, 0.25, 0.5 + gap, naive) == pytest.approx(expected)


@pytest.mark.parametrize("problem", [network(confounders=2), small(1, intervene=SOFT)])
def test_rounds_count_the_same_in_play_as_in_logs(problem):
    match = Match(setting(problem, 40), range(2))
    agent, briefing = match.player.agent, match.player.briefing
    structure = Structure.of(briefing)
    view = BanditView.of(briefing, structure)
    logged = TableCounts.of(view, 2, len(view.domains))
    for _ in range(40):
        step = match.step(agent.act(*match.seen()))
        agent.update(step)
        episodes = Episodes.of(step, natural=False, run=np.arange(2), runs=2)
        count_logged(logged, view, briefing, structure.situation, agent.state.beliefs.scale, episodes)
    assert logged.counts.sum() > 2 * 40 * 3
    assert np.array_equal(logged.counts[:, IMPOSED], agent.state.tables.counts[:, OWN])


@pytest.mark.parametrize(
    ("problem", "keys"),
    [
        (network(missing=1, seed=1), {"observational": 300}),
        (network(confounders=2, objective="simple"), {"delay": 7}),
        (network(), {"sources": [{"problem": network(flip="M1"), "differs": [], "experimental": 500}]}),
    ],
)
def test_a_run_is_the_same_in_any_batch(problem, keys):
    alone, among = (play(setting(problem, 500, **keys), runs).curves["reward"] for runs in (range(3, 4), range(9)))
    assert np.array_equal(alone[0], among[3])


def test_names_and_labels_do_not_matter():
    def means(a, b, m, low, high):
        equations = {
            a: "bernoulli(0.3)",
            b: "bernoulli(0.6)",
            m: f"'{high}' if bernoulli(0.1 + 0.3 * {a} + 0.5 * {b}) else '{low}'",
        }
        equations |= {"Y": f"bernoulli(0.2 + 0.5 * ({m} == '{high}'))"}
        problem = Problem(
            SCM(equations=equations, values={m: sorted([low, high])}), intervene=[a, b], max_targets=1, reward="Y"
        )
        agent = Player.of(setting(problem, experimental=40, expected=True), range(1)).agent
        found = np.concatenate([out[0, 0, :, : VARIANCE + 1] for out in estimates(agent)])
        return np.sort(found[np.isfinite(found[:, VARIANCE])], axis=0)

    assert means("A", "B", "M", "a", "b") == pytest.approx(means("Z", "K", "C", "b", "a"))


def test_it_has_a_fraction_of_the_regret_of_flat_agents():
    for confounders, share in (0, 0.15), (2, 0.4):
        problems = [network(seed=seed, confounders=confounders) for seed in range(8)]
        assert regret(problems, 2000, 5) < share * regret(problems, 2000, 5, POMIS)
    problems = [
        Problem.load("random-bandit", size=6, max_targets=1, objective="simple", seed=seed) for seed in range(8)
    ]
    assert regret(problems, 400, 50) < regret(problems, 400, 50, "parallel-bandit")


def test_true_graphs_and_logs_are_rarely_doubted():
    elsewhere = {"problem": network(flip="M1"), "differs": ["M1"], "observational": 500}
    both = {"observational": 2000, "experimental": 2000}
    normal = SCM(equations={"X": "categorical([0.5, 0.3, 0.2])", "M": "bernoulli(0.2 + 0.3 * X)", "Y": "normal(M, 1)"})
    cases = [
        (network(), {"sources": [elsewhere]}),
        (network(confounders=2, seed=1), both),
        (network(confounders=3, seed=2, objective="simple"), both),
        (network(seed=3), {"delay": 20}),
        (small(0, confounders=1, intervene=SOFT), {}),
        (Problem.load("random-bandit", shape="action", size=5, seed=1), both),
        (Problem.load("greedier-casino"), both),
        (Problem(normal, action="X", reward="Y", feedback=["M"]), both),
    ]
    assert sum(concluded(problem, 1000, 25, **keys).total() for problem, keys in cases) <= 0.01 * 25 * len(cases)


def test_a_missing_edge_is_named_and_costs_little():
    problem = Problem.load("not-benign", graph="A -> Z -> Y")
    results = woulda.run(problem, ["auto", "thompson"], runs=20, steps=10_000)
    assert "in 20 of 20 runs: Y depends on the setting of A given Z, so the graph lacks an edge" in str(results)
    assert results.mean("auto") < results.mean("thompson")
    assert "A given Z" in woulda.train(problem, "auto", steps=2000).conclusions[0]


def test_a_missing_edge_leaves_it_ahead_of_flat_agents():
    problems = [network(missing=1, seed=seed) for seed in range(6)]
    assert regret(problems, 10_000, 3) < regret(problems, 10_000, 3, POMIS)


def test_logs_that_contradict_its_steps_are_dropped():
    misled = Problem.load("misleading-logs", graph="X -> Y")
    (sentence, runs), *_ = concluded(misled, 3000, 20, observational=5000).most_common()
    assert "observational logs contradict" in sentence and runs > 10
    assert regret([misled], 3000, 20, observational=5000) < 60
    unlisted = {"sources": [{"problem": network(flip="M3"), "differs": ["M1"], "experimental": 5000}]}
    found = concluded(network(), 1000, 10, **unlisted)
    assert found.total() == 10 and all("source 1 contradict its own steps on M3" in each for each in found)


def test_tables_that_are_too_large_leave_flat_beliefs():
    causes = {f"X{number}": "bernoulli(0.5)" for number in range(12)}
    equations = {"A": "bernoulli(0.5)", **dict.fromkeys(causes, "bernoulli(0.3 + 0.4 * A)")}
    scm = SCM(equations=equations | {"Y": f"bernoulli(({' + '.join(causes)}) / 12)"})
    shown, blind = (Problem(scm, action="A", reward="Y", feedback=names) for names in (list(causes), []))
    assert not known_to(woulda.Briefing.of(shown, 1, 300)).tables
    assert regret([shown], 300, 5) == regret([blind], 300, 5)
