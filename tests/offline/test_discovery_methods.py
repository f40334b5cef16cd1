"""Each method of discovery on a small model with a known answer, and on the models that mislead it."""

import itertools
import json
import random
from functools import partial

import numpy as np
import polars as pl
import pytest
from random_graphs import random_graph
from scipy import linalg, signal, stats

import woulda
from woulda.errors import WouldaError
from woulda.offline.discovery import discover, orderings, regressions, work
from woulda.offline.discovery.knowledge import Knowledge
from woulda.offline.discovery.marks import arrows_of, completed, in_colliders, marks_of, paths
from woulda.offline.discovery.notears import _weights, notears, varsortability
from woulda.offline.discovery.orders import OrderSearch
from woulda.offline.discovery.pc import Pc
from woulda.offline.discovery.pcmci import lagged_rows
from woulda.offline.discovery.regressions import ColumnFits
from woulda.offline.discovery.sample import Correlations, standardised
from woulda.offline.discovery.search import METHODS
from woulda.offline.discovery.strata import Strata

CHAIN = np.eye(3, k=1, dtype=bool)
NOTHING = Knowledge.read("ABC")


def chain(seed, scales=(1, 1, 1), rows=2000, law="normal"):
    values = getattr(np.random.default_rng(seed), law)(size=(rows, 3)).cumsum(axis=1) * scales
    return values - values.mean(axis=0)


def table(values):
    return pl.DataFrame(values, schema=[*"ABCDEFG"][: values.shape[1]], orient="row")


def waves(seed, rows=500):
    a, b, c = np.random.default_rng(seed).normal(size=(3, rows))
    b = np.sin(2 * a) + 0.5 * b
    return np.column_stack([a, b, np.cos(2 * b) + 0.4 * c])


def count(expected, make, seeds=20, **options):
    return sum(str(discover(make(seed), **options)) == expected for seed in range(seeds))


def said(learned):
    return " ".join(learned.notes)


@pytest.mark.parametrize("method", ["notears", "equal-variance"])
def test_rising_variance_gives_the_chain_and_other_units_reverse_it_so_it_is_left_open(method):
    found = discover(table(chain(0)), method)
    assert str(found) == "A -> B; B -> C" and "along the arrows found is 1.00" in said(found)
    turned = discover(table(chain(0, (3, 1, 1 / 3))), method)
    assert str(turned) == "A -- B; B -- C"
    assert "Left open: B -> A; C -> B." in said(turned) and "differ in variance" in said(turned)
    assert count("A -- B; B -- C", lambda seed: table(standardised(chain(seed))), 4, method=method) >= 3
    assert "found is 0.00" in said(discover(table(chain(0, (3, 1, 1 / 3))), method, require="A -> B -> C"))


def test_a_tie_of_variances_directs_nothing_even_where_they_look_equal():
    a, b = np.random.default_rng(0).normal(size=(2, 2000))
    pair = np.column_stack([a, 0.12 * a + b])
    found = discover(table(standardised(pair - pair.mean(axis=0))), "equal-variance")
    assert str(found) == "A -- B" and "differ in variance" not in said(found)


def test_varsortability_counts_ties_half_and_each_pair_once_for_each_length():
    rows = chain(0)
    assert [varsortability(each, CHAIN) for each in (rows, rows * (3, 1, 1 / 3), standardised(rows))] == [1, 0, 0.5]
    triangle = np.triu(np.ones((3, 3), bool), 1)
    assert varsortability(standardised(rows) * (2, 1, 3), triangle) == 0.75


def test_notears_ends_at_the_lasso_of_its_graph():
    rows = chain(0)
    covariance = np.cov(rows.T, ddof=0)
    weights = _weights(covariance, NOTHING, work.Work())
    assert np.trace(linalg.expm(weights**2)) - 3 < 1e-7
    assert weights[0, 1] == pytest.approx((covariance[0, 1] - 0.1) / covariance[0, 0], abs=2e-3)
    assert not notears(rows * (1, 0.2, 0.04), Knowledge.read("ABC", forbid="* -> A; C -> B"), work.Work()).any()


def bent(curve, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, 500)
    return {"X": x, "Y": np.exp(curve(x) + 0.5 * rng.normal(size=500))}


def test_a_post_nonlinear_pair_is_directed_unless_both_directions_fit():
    assert count("X -> Y", partial(bent, lambda x: x**2 / 2), method="pnl") == 20
    assert count("X -- Y", partial(bent, lambda x: x + x**3 / 4), method="pnl") == 20
    assert "Both directions fit" in said(discover(bent(lambda x: x + x**3 / 4, 0), "pnl"))
    assert "Neither direction fits" in said(discover(bent(lambda x: x**2 / 2, 0), "anm"))


def test_score_matching_orders_the_waves_in_any_units():
    assert count("A -> B; B -> C", lambda seed: table(waves(seed) * (100, 1, 0.01)), 10, method="score") == 10

    def plain_leaf(points):
        return orderings.second_derivatives(points).var(axis=0).argmin()

    def is_ordered(points):
        return plain_leaf(points) == 2 and plain_leaf(points[:, :2]) == 1

    assert sum(is_ordered(waves(seed) / waves(seed).std(axis=0)) for seed in range(10)) == 10
    assert sum(is_ordered(waves(seed)) for seed in range(10)) < 9


def test_second_derivatives_equal_their_definition():
    points = waves(0, 40)
    gaps = points[:, None] - points
    width = np.median(np.square(gaps).sum(axis=2)) ** 0.5
    kernel = np.exp(-np.square(gaps).sum(axis=2) / (2 * width**2)) / width
    inverse = np.linalg.inv(kernel + 0.001 * np.eye(40))
    first = -inverse @ np.einsum("ik,ikj->ij", kernel, gaps) / width**2
    second = inverse @ np.einsum("ik,ikj->ij", kernel, gaps**2 / width**4 - 1 / width**2) - first**2
    np.testing.assert_allclose(orderings.second_derivatives(points), second, atol=1e-6)


def test_diffusion_orders_the_waves():
    """The second leaf is found only by a network that was trained without the first."""
    assert str(discover(table(waves(0, 1000)), "diffan")) == "A -> B; B -> C"


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("notears", "equal-variance", "fci")])
def test_no_other_method_directs_a_normal_chain_or_reads_its_units(method):
    rows = chain(1, rows=200)[:, :2]
    assert str(discover(table(rows), method)) == str(discover(table(rows * (1000, 0.001)), method)) == "A -- B"


@pytest.mark.parametrize("method", ["lingam", "equal-variance", "notears", "anm", "score"])
def test_a_hidden_cause_fails_the_test_of_the_noise(method):
    hidden, a, b = np.random.default_rng(0).exponential(size=(3, 1000))
    assert str(discover({"A": hidden + a, "B": hidden + b}, method)) == "A -- B"


def fan(seed):
    x, noise = np.random.default_rng(seed).normal(size=(2, 1000))
    return {"X": x, "Y": 0.8 * x + noise * np.sqrt(0.3 + 0.2 * x**2)}


@pytest.mark.parametrize("method", ["lingam", "anm", "pnl"])
def test_noise_whose_spread_depends_on_the_cause_seldom_turns_an_arrow(method):
    found = [discover(fan(seed), method) for seed in range(10)]
    assert sum(str(each) == "Y -> X" for each in found) <= 1
    assert sum("Left open: Y -> X. The opposite direction" in said(each) for each in found) >= 3
    assert str(discover(fan(0), method, require="Y -> X")) == "Y -> X"


def test_entropies_are_those_of_the_laws_that_made_the_rows():
    x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    fits = ColumnFits(np.column_stack([x, x + noise, x + np.exp(x / 2) * noise, np.sinh(x + noise), x.round(1)]), True)
    found = [
        fits.additive_entropy(1, [0]),
        fits.location_scale_entropy(2, [0], 0, 0.01),
        fits.post_nonlinear_entropy(3, [0]) - np.log(np.cosh(x + noise)).mean(),
        fits.additive_entropy(4, []),
    ]
    assert found == pytest.approx([stats.norm.entropy()] * 4, abs=0.05)
    assert fits.location_scale_entropy(1, [0], 0, 0.01) == np.inf


@pytest.mark.parametrize("method", ["anm", "pnl", "score"])
def test_a_threshold_is_not_taken_for_the_cause_of_its_input(method):
    a, noise = np.random.default_rng(0).normal(size=(2, 300))
    assert str(discover({"A": a, "B": (a + noise > 0).astype(int)}, method)) == "A -- B"


@pytest.mark.parametrize("law", ["uniform", "laplace", "lognormal"])
def test_the_test_of_the_noise_keeps_its_level_after_a_fit_and_lingam_finds_the_chain(law):
    p_values = [ColumnFits(chain(seed, rows=300, law=law), False).additive(1, 0, ()) for seed in range(200)]
    assert 0.04 < np.mean(np.less(p_values, 0.1)) < 0.16
    assert count("A -> B; B -> C", lambda seed: table(chain(seed, law=law)), 5, method="lingam") >= 4


def test_kernel_features_give_the_kernel_and_the_conditional_test_keeps_its_level():
    values = np.random.default_rng(0).normal(size=300)
    width = stats.iqr(values) / np.sqrt(2)
    centring = np.eye(300) - 1 / 300
    kernel = centring @ np.exp(-np.square(values[:, None] - values) / (2 * width**2)) @ centring
    features = regressions._kernel_features(values)[0]
    assert np.abs(features @ features.T - kernel).mean() < 0.005
    fits = [ColumnFits(waves(seed), True) for seed in range(100)]
    assert 0.02 < np.mean([each.p_value(0, 2, [1]) < 0.1 for each in fits]) < 0.2
    assert fits[0].p_value(1, 2, [0]) < 1e-6


def test_the_f_test_is_that_of_two_nested_fits():
    fits = ColumnFits(waves(0), True)
    less, more = (np.square(fits.residual(2, causes)).sum() for causes in ([1], [0, 1]))
    assert fits.p_values(2, [0, 1])[0] == pytest.approx(stats.f.sf((less - more) / 9 / (more / 481), 9, 481), rel=1e-4)


@pytest.mark.parametrize("method", ["pc", "fci", "ges"])
def test_a_collider_that_rests_on_a_missed_curve_is_left_open(method):
    a, b, c = np.random.default_rng(0).normal(size=(3, 2000))
    a[1000:] = -a[:1000]
    c = a**2 + c
    found = discover({"A": a, "B": a + c + b, "C": c}, method)
    assert found.edges == found.undetermined and not any(">" in edge.kind for edge in found.edges)
    assert "uncorrelated but not independent" in said(found)


def test_ges_leaves_open_the_arrows_that_stand_in_for_a_hidden_cause():
    a, d, hidden, *noise = np.random.default_rng(0).normal(size=(5, 2000))
    found = discover({"A": a, "B": a + hidden + noise[0], "C": d + hidden + noise[1], "D": d}, "ges")
    assert "B -- C" in str(found) and {str(edge) for edge in found.edges if edge.kind == "->"} <= {"A -> B", "D -> C"}


@pytest.mark.parametrize(
    ("method", "right", "wrong"), [("lingam", 0, 0), ("score", 1, 0), ("anm", 1, 0), ("pnl", 1, 0)]
)
def test_real_pairs_are_mostly_left_open_as_the_manual_says(method, right, wrong, public_data):
    pairs = {
        "nhefs": "age smokeyrs, age wt71",
        "pension401k": "age inc, inc net_tfa, age net_tfa",
        "card": "educ lwage, exper lwage",
    }
    found = []
    for name, listed in pairs.items():
        rows = pl.read_csv(public_data / "effects" / f"{name}.csv.gz")
        for cause, effect in map(str.split, listed.split(",")):
            found.append(discover(rows.select(cause, effect), method).compare(f"{cause} -> {effect}"))
    assert (sum(each["shd"] == 0 for each in found), sum(each["wrong"] for each in found)) == (right, wrong)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_to_required_and_forbidden_edges(method):
    rows = table(np.column_stack([chain(2, rows=150), np.random.default_rng(0).normal(size=150)]))
    if method == "diffan":
        rows = rows.head(80)
    assert "C -> B" in str(discover(rows, method, require="C -> B; D -> A"))
    found = discover(rows, method, require="D -> A", forbid="A -> B; B -> C; C -> B")
    assert "D -> A" in str(found) and ("B -> A" in str(found) or method == "fci")
    assert not {("A", "B"), ("B", "C"), ("C", "B")} & {edge[::2] for edge in found.edges if edge.kind != "<->"}


@pytest.mark.parametrize("method", ["pc", "ges", "lingam"])
def test_one_known_arrow_directs_what_it_implies(method):
    assert str(discover(table(chain(0)), method, require=woulda.Graph.parse("A -> B"))) == "A -> B; B -> C"
    assert str(discover(table(chain(0)), method, forbid=["* -> c"])) == "B -> A; C -> B"


def test_meeks_rules_give_the_arrows_that_all_fitting_graphs_share():
    rng = np.random.default_rng(0)
    orders = np.array(list(itertools.permutations(range(5))))
    for _ in range(60):
        arrows = np.triu(rng.random((5, 5)) < 0.75, 1)
        colliders = in_colliders(marks_of(arrows, arrows))
        known = colliders | (arrows & (rng.random((5, 5)) < 0.25))
        graphs = (arrows | arrows.T) & (orders[:, :, None] < orders[:, None])
        fitting = [g for g in graphs if (g >= known).all() and (in_colliders(marks_of(g, g)) == colliders).all()]
        np.testing.assert_array_equal(arrows_of(completed(marks_of(arrows, known))), np.all(fitting, axis=0))


def test_pc_with_tests_that_never_err_gives_the_cpdag():
    for seed in range(30):
        graph = random_graph(random.Random(seed), 6, confounding=0)
        names = graph.nodes
        arrows = np.array([[(a, b) in graph.directed for b in names] for a in names])

        def independent(a, b, given, graph=graph, names=names):
            return graph.d_separated(names[a], names[b], [names[each] for each in given])

        found = Pc(independent, 4, Knowledge.read(names), work.Work()).run()
        np.testing.assert_array_equal(found, completed(marks_of(arrows, in_colliders(marks_of(arrows, arrows)))))


def test_the_search_over_orders_reaches_the_best_of_all_graphs():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        weights = np.triu(rng.uniform(0.4, 0.9, (4, 4)) * (rng.random((4, 4)) < 0.6), 1)
        rows = rng.normal(size=(2000, 4)) @ np.linalg.inv(np.eye(4) - weights)
        score = Correlations(rows - rows.mean(axis=0)).score

        def family(child, earlier, score=score):
            return max(score(child, each) for size in range(4) for each in itertools.combinations(earlier, size))

        best = max(sum(family(v, order[:k]) for k, v in enumerate(order)) for order in itertools.permutations(range(4)))
        arrows = OrderSearch(4, score, Knowledge.read("ABCD"), work.Work()).run([3, 2, 1, 0])
        assert not paths(arrows).diagonal().any()
        assert sum(score(v, np.flatnonzero(arrows[:, v])) for v in range(4)) == pytest.approx(best)


def trial(seed, hard=False, shift=2, spread=1, share=0.5):
    a, b, c = np.random.default_rng(seed).normal(size=(3, 2000))
    k = np.arange(2000) < 2000 * share
    b = np.where(k, shift + spread * b + a * (not hard), a + b)
    return {"A": a, "B": b, "C": b + c, "K": k}


def test_setting_the_middle_of_a_chain_directs_it_but_a_few_rows_do_not():
    assert count("A -- B; B -- C", lambda seed: table(chain(seed, rows=1000)), method="ges") >= 19
    assert count("A -> B; B -> C", partial(trial, hard=True), targets={"K": "B"}) >= 19
    assert count("A -- B; B -- C", partial(trial, hard=True, shift=0, share=0.001), 5, targets={"K": "B"}) >= 4


def test_a_setting_with_unknown_targets_directs_the_chain():
    assert count("A o-> B; B -> C", trial, method="fci", targets={"K": None}) >= 18
    for method in ("pc", "ges"):
        for rows in (trial(0), trial(0, shift=0, spread=2)):
            found = discover(rows, method, targets={"K": None})
            assert str(found) == "A -> B; B -> C" and list(map(str, found.targets)) == ["K -> B"]
    rows = table(np.column_stack(list(trial(0, shift=0, spread=2).values())))
    assert "D" not in str(discover(rows)), "Fisher's z alone misses a change of variance"


@pytest.mark.parametrize("method", ["pc", "fci", "ges"])
def test_a_setting_that_depends_on_the_system_directs_nothing(method):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 3000))
    found = discover({"A": a, "B": b, "C": a + noise, "K": a + b > 0}, method, targets={"K": None})
    assert found.edges == found.undetermined


def test_a_wrong_target_is_reported_with_the_right_one():
    found = discover(trial(0, hard=True), targets={"K": "C"})
    assert "more than their targets" in said(found) and "do(C) -> B" in map(str, found.targets)


def test_a_random_treatment_is_no_cause_of_what_it_leaves_alone_though_the_equations_are_curved():
    found = discover(woulda.collect("cbo-healthcare", "uniform", 3000, seed=0))
    assert not [edge for edge in (*found.edges, *found.targets) if edge.kind == "->" and edge.right in ("age", "bmi")]
    assert {"age -> aspirin", "age -> statin", "statin -> PSA"} <= set(map(str, found.edges))


def test_the_test_across_settings_keeps_its_level_under_heavy_tails():
    def p_values(seed):
        rows = np.column_stack([chain(seed, rows=400, law="laplace"), np.arange(400) % 3])
        strata = Strata(rows, 3)
        return strata.p_value(1, 3, [0]), strata.p_value(0, 2, [1, 3])

    rates = np.mean(np.less([p_values(seed) for seed in range(200)], 0.1), axis=0)
    assert rates.min() > 0.04 and rates.max() < 0.16


FINITE = {"A": "bernoulli(0.5)", "B": "bernoulli(0.2 + 0.6 * A)", "Y": "bernoulli(0.2 + 0.6 * B)"}
CONTINUOUS = {"A": "normal(0, 1)", "B": "A + normal(0, 1)", "Y": "B + normal(0, 1)"}


@pytest.mark.parametrize(
    ("equations", "arms"),
    [
        (FINITE, {"intervene": ["A", "B"]}),
        (CONTINUOUS, {"intervene": ["A", "B"], "bounds": {"A": [-2, 2], "B": [-2, 2]}}),
        (CONTINUOUS, {"intervene": {"B": ["2 - A + normal(0, 1)"]}}),
    ],
)
def test_a_bandits_log_directs_what_observations_cannot(equations, arms, tmp_path):
    problem = woulda.Problem(woulda.SCM(equations=equations), reward="Y", **arms)
    assert str(discover(problem.scm.sample(2000, seed=0))) == "A -- B; B -- Y"
    log = woulda.collect(problem, "uniform", 2000, seed=0)
    assert discover(log).graph == problem.scm.graph
    log.save(tmp_path / "log.parquet")
    assert discover(tmp_path / "log.parquet", problem=problem if "bounds" in arms else None).graph == problem.scm.graph


def test_a_saved_log_of_vectors_needs_its_problem_and_drops_a_reward_that_repeats_a_variable():
    rows = woulda.collect("cbo-toy", "uniform", 2000, seed=0).table
    with pytest.raises(WouldaError, match="Give the problem"):
        discover(rows)
    found = discover(rows, problem="cbo-toy")
    assert {"X -> Z", "Z -> Y"} <= set(map(str, found.edges)) and "another form" in said(found)


def test_a_trace_of_a_learning_agent_directs_its_graph():
    problem = woulda.Problem(woulda.SCM(equations=FINITE), intervene=["A"], reward="Y")
    played = woulda.run(problem, ["thompson"], runs=1, steps=1000, seed=0, jobs=1, progress=False)
    trace = played.trace("thompson", 0)
    with pytest.raises(WouldaError, match="Give its problem"):
        discover(trace)
    assert discover(trace, problem=problem).compare(problem.scm.graph)["wrong"] == 0
    problem = woulda.Problem(problem.scm, intervene=["A", "B"], reward="Y")
    played = woulda.run(problem, ["ucb"], runs=1, steps=2000, seed=0, jobs=1, progress=False)
    assert discover(played.trace("ucb", 0), problem=problem).graph == problem.scm.graph


def test_a_randomised_action_is_a_cause_and_a_policy_that_reads_the_context_turns_no_arrow():
    scm = woulda.SCM(equations=FINITE)
    log = woulda.collect(woulda.Problem(scm, action="B", reward="Y"), "uniform", 500, seed=0)
    assert {str(discover(log, method)) for method in ("pc", "fci", "ges")} == {"B -> Y"}
    rng = np.random.default_rng(0)
    seen, b, y = rng.normal(size=(3, 2000))
    is_set = seen + rng.normal(size=2000) > 0
    b = np.where(is_set, 2, b)
    rows = {"arm": np.where(is_set, "do(B=2)", "do()"), "C": seen, "B": b, "Y": b + seen + y}
    assert str(discover(woulda.Log(rows, action="arm", reward="Y", context=["C"]))) == "B -> Y; C -> Y"


def test_sachss_conditions_beat_its_observations(public_data):
    rows = pl.read_csv(public_data / "effects" / "sachs.csv.gz")
    proteins = rows.columns[:11]
    children = {
        **{"erk": "akt", "mek": "erk", "raf": "mek", "pip2": "pkc", "pip3": "akt pip2 plc", "plc": "pip2 pkc"},
        **{"pka": "akt erk jnk mek p38 raf", "pkc": "jnk mek p38 pka raf"},
    }
    truth = woulda.Graph(proteins, [(cause, effect) for cause in children for effect in children[cause].split()])
    known = {"aktinhib": "akt", "g0076": "pkc", "psitect": "pip2", "u0126": "mek", "ly": "pip3", "pma": "pkc"}
    observed = [discover(rows.head(853), method, columns=proteins).compare(truth) for method in ("pc", "ges")]
    found = discover(rows, columns=proteins, targets={**known, "b2camp": "pka"}).compare(truth)
    assert all(found[key] < each[key] for each in observed for key in ("shd", "sid"))


def series(seed, steps=1000, episodes=1):
    x = np.random.default_rng(seed).normal(size=(episodes, steps, 3))
    for t in range(2, steps):
        x[:, t] += 0.8 * x[:, t - 1] + np.stack([0 * x[:, t, 0], 0.5 * x[:, t - 1, 0], -0.6 * x[:, t - 2, 1]], axis=1)
    return table(x.reshape(-1, 3)).with_columns(episode=np.arange(episodes * steps) // steps)


LINKS = {
    "prev(A) -> A": 0.625,
    "prev(B) -> B": 0.624,
    "prev(C) -> C": 0.623,
    "prev(A) -> B": 0.448,
    "prev(prev(B)) -> C": -0.497,
}


def test_pcmci_gives_the_known_statistics_and_false_links_at_its_level():
    found = []
    for _, rows in series(0, episodes=30).group_by("episode", maintain_order=True):
        notes = discover(rows, "pcmci", lags=2, alpha=0.05).notes
        (note,) = [each for each in notes if each.startswith("Partial")]
        found.append(dict(part.rsplit(" ", 1) for part in note[:-1].split(": ")[1].split("; ")))
    for link, size in LINKS.items():
        assert np.mean([float(each[link]) for each in found]) == pytest.approx(size, abs=0.015)
    assert 0.025 < np.mean([len(each) - 5 for each in found]) / 13 < 0.08


def test_pcmci_never_reaches_into_another_episode():
    np.testing.assert_array_equal(lagged_rows(np.arange(90)[:, None], np.arange(90) % 3, 1)[:2], [[2, 1, 0], [5, 4, 3]])
    rows = series(0, 6, 500).with_columns(t=np.arange(3000) % 6)
    assert discover(rows.sort("t", maintain_order=True), "pcmci", lags=2) == discover(rows, "pcmci", lags=2)
    with pytest.raises(WouldaError, match="first 4 rows of each episode"):
        discover(series(0, 4, 100), "pcmci", lags=2)


def test_pcmci_leaves_edges_open_where_a_lag_is_missing_or_a_hidden_cause_lasts():
    assert "prev(C) o-> C" in str(discover(series(0), "pcmci"))
    hidden = series(0, 3000)["A"].to_numpy() + np.random.default_rng(1).normal(size=(2, 3000))
    found = discover(table(hidden.T), "pcmci")
    assert found.edges == found.undetermined
    with pytest.raises(WouldaError, match=r"leave .* open.*guess"):
        woulda.fit(table(hidden.T), found)


@pytest.mark.parametrize("clock", [pl.int_range(1000).alias("t"), pl.int_range(1000).cast(pl.Date).alias("day")])
def test_pcmci_refuses_rows_that_run_against_their_times(clock):
    rows = series(0).drop("episode")
    assert discover(rows.with_columns(clock), "pcmci", lags=2) == discover(rows, "pcmci", lags=2)
    with pytest.raises(WouldaError, match=r"In row 2 .* earlier than in the step before"):
        discover(rows.with_columns(clock).reverse(), "pcmci", columns=[*"ABC"])


@pytest.mark.parametrize("lags", [1, 2])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_pcmci_finds_the_effect_of_what_is_fixed_in_each_episode(lags, is_discrete):
    rng = np.random.default_rng(0)
    age = np.repeat(rng.choice([-1, 1], 100) if is_discrete else rng.normal(size=100), 20)
    rows = pl.DataFrame({"age": age, "Y": age + rng.normal(size=2000)})
    rows = (rows.select(pl.all() > 0) if is_discrete else rows).with_columns(episode=np.arange(2000) // 20)
    found = discover(rows, "pcmci", lags=lags)
    assert str(found) == "age -> Y; prev(age) -> age"
    assert len(found.notes) == 2


def test_pcmci_finds_the_effects_of_a_state_without_noise():
    push, wind, noise = np.random.default_rng(0).normal(size=(3, 2000))
    speed = signal.lfilter([1], [1, -0.5], push + wind)
    place = signal.lfilter([1], [1, -0.8], speed)
    assert str(discover({"U": push, "V": speed, "P": place}, "pcmci")) == "U -> V; V -> P; prev(P) -> P; prev(V) -> V"
    place = np.roll(place, 1)
    found = discover({"V": speed[2:], "P": place[2:], "Y": place[1:-1] + noise[2:]}, "pcmci")
    assert str(found) == "prev(P) -> P; prev(P) -> Y; prev(V) -> P; prev(V) -> V"


def test_no_method_takes_an_earlier_value_for_an_effect():
    rows = table(chain(0)).rename({"A": "prev(C)"})
    assert str(discover(rows)) == str(discover(rows, "ges")) == "B -> C; prev(C) -> B"


def test_pcmcis_graph_goes_straight_into_fit():
    log = woulda.collect("medical", "uniform", 50, seed=0)
    found = discover(log, "pcmci")
    assert str(found) == "X -> S; prev(S) -> S; prev(S) -> Y"  # Without the intent, X does nothing to the mean of Y.
    assert discover(log.table, "pcmci").edges == found.edges
    assert found.compare("prev(X) -> Y; X -> S; prev(S) -> S; prev(S) -> Y")["shd"] == 1
    assert woulda.fit(log, found, discount=0.9).optimum.interventional == pytest.approx(5.35, abs=0.2)

    action, noise = np.random.default_rng(0).integers(2, size=2000), np.random.default_rng(5).normal(size=2000)
    rows = series(1, 20, 100).with_columns(X=action, Y=pl.col("C") + action + noise)
    log = woulda.Log(rows, action="X", reward="Y", episode="episode")
    found = discover(log, "pcmci", lags=2)
    assert set(map(str, found.edges)) == {*LINKS, "C -> Y", "X -> Y"}
    again = woulda.collect(woulda.fit(log, found, kind="linear"), "uniform", 100, seed=0, record=[*"ABC"])
    assert set(LINKS) <= set(map(str, discover(again, "pcmci", columns=[*"ABC"], lags=2).edges))
    assert abs(again.table.filter(t=1)["C"].mean()) < 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": "A -> Q"}, "require names 'Q'"),
        ({"require": "A -> B -> C -> A"}, "form a cycle"),
        ({"require": "A -> B", "forbid": "A -> B"}, "both required and forbidden"),
        ({"forbid": "A <-> B"}, "takes arrows"),
        ({"forbid": "A"}, "takes arrows"),
        ({"forbid": [("A", "B")]}, "read from text"),
        ({"targets": ["K"]}, "maps each column"),
        ({"targets": {"Q": None}}, "no column 'Q'"),
        ({"targets": {"K": "Q"}}, "no column 'Q'"),
        ({"targets": {"K": 3}}, "as text"),
        ({"targets": {"K": []}}, "names no"),
        ({"targets": {"A": None}}, "into bins"),
        ({"targets": {"A": "B"}}, "'A'"),
        ({"targets": {"K": None}, "columns": ["A", "K"]}, "both settings and a variable"),
        ({"targets": {"K": "B"}, "columns": [*"ABK"]}, "both settings and a variable"),
        ({"require": "* -> A"}, "Only forbid takes a star"),
        ({"targets": {"K": None}, "require": "A -> K"}, "must end at a variable"),
        ({"targets": {"K": "B"}, "method": "notears"}, "Use ges, pc or fci"),
        ({"method": "gies"}, "'ges', with targets"),
        ({"lags": 2}, "Only the method 'pcmci'"),
        ({"method": "pcmci", "lags": 500}, "Lower the lags"),
        ({"method": "pcmci", "require": "A -> prev(B)"}, "must end at a variable"),
        ({"problem": "pomis-2"}, "no column 'arm'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(WouldaError, match=message):
        discover(trial(0), **options)


@pytest.mark.parametrize(("method", "width"), [("notears", 51), ("score", 31), ("diffan", 31), ("pnl", 31)])
def test_a_table_that_would_take_too_long_is_refused(method, width):
    with pytest.raises(WouldaError, match=f"at most {width - 1} columns"):
        discover(pl.DataFrame(np.random.default_rng(0).normal(size=(100, width))), method)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_shows_progress(method, monkeypatch):
    shares = []
    monkeypatch.setattr(work.Work, "reach", lambda self, share: shares.append(share))
    discover(table(chain(0, rows=60)[:, :2]), method)
    assert 0 < max(shares) <= 1


def test_ges_stops_past_its_budget(monkeypatch):
    monkeypatch.setattr(work, "MAX_OPERATIONS", 5000)
    with pytest.raises(WouldaError, match="Name fewer columns"):
        discover(table(chain(0)), "ges")


def test_the_command_takes_targets_known_edges_and_lags(cli, tmp_path):
    path = tmp_path / "rows.csv"
    pl.DataFrame(trial(0, hard=True)).write_csv(path)
    assert cli("discover", path, "--target", "K=B").out.startswith("A -> B\nB -> C")
    found = json.loads(cli("discover", path, "--target", "K", "--json").out)
    assert found["targets"] == [{"left": "K", "kind": "->", "right": "B"}]
    assert "B -> A" in cli("discover", path, "--column", "A,B", "--forbid", "A -> B").out
    series(0).rename({"episode": "day"}).write_csv(path)
    done = cli("discover", path, "--method", "pcmci", "--lags", 2, "--episode", "day", "-o", tmp_path / "g.svg")
    assert "prev(prev(B)) -> C" in done.out
