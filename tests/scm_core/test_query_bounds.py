"""`Graph.bounds`: known values, laws on random models, sampled rows, and what is refused."""

import itertools
import json
import pickle
import random
import sys

import numpy as np
import polars as pl
import pytest
from confounded_models import COIN, FRONT_DOOR, INSTRUMENT
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx
from random_graphs import RandomModel, random_graph, split
from scipy.optimize import linprog

import woulda
from woulda import SCM, Graph, WouldaError
from woulda.scm_core.graphs.bounds import programme, response_types

EFFECT = "E[Y[X=1] - Y[X=0]]"
HELPED = "P(Y[X=1]=1, Y[X=0]=0)"
BOW = Graph.parse("X -> Y; X <-> Y")
seeds = st.integers(0, 2**32)


def model_of(graph, seed, zeros=0.0):
    """Binary variables with random tables, and a hidden coin for each bidirected edge."""
    rng = np.random.default_rng(seed)
    coins = {"U" + "".join(pair): pair for pair in sorted(map(sorted, graph.bidirected))}
    equations, tables = {}, {}
    for name in graph.nodes:
        causes = [*graph.parents(name), *(coin for coin, pair in coins.items() if name in pair)]
        chances = rng.uniform(0.05, 0.95, [2] * len(causes))
        tables[f"p{name}"] = np.where(rng.random(chances.shape) < zeros, chances.round(), chances)
        equations[name] = f"bernoulli(p{name}{''.join(f'[{cause}]' for cause in causes)})"
    noise = dict.fromkeys(coins, "bernoulli(0.5)")
    return SCM(noise=noise, equations=equations, constants=tables, values=dict.fromkeys(graph.nodes, (0, 1)))


def random_query(graph, rng):
    x, *others, y = graph.in_order(rng.sample(graph.nodes, 3))
    x, w = rng.sample([x, *others], 2)
    forms = [
        f"E[{y}[{x}=1] - {y}[{x}=0]]",
        f"E[({y}[{x}=1] - 3 * {y}) / 2 | {w}=1]",
        f"P({y}=1 | do({x}=0), {w}=0)",
        f"P({y}[{x}=1]=1, {y}[{x}=0]=0)",
        f"P({y}[{x}=0]=0 | {x}=1, {y}=1)",
        f"E[{y}[{x}=1, {w}={w}[{x}=0]]]",
        f"E[{y} | do({x}=1 - {x})]",
        f"E[{y} | do({x}=bernoulli(0.3)), {w} + {y} > 0]",
        f"Var[{y} | do({x}=1)]",
    ]
    return x, rng.choice(forms)


def joint(model, names, do=""):
    found = model.query(f"P({', '.join(names)}{f' | do({do})' if do else ''})").value
    return [found.get(case, 0.0) for case in itertools.product((0, 1), repeat=len(names))]


def counted(model, rows, rng):
    """A sample of a binary model, as counts."""
    names = model.observed
    cases = np.array(list(itertools.product((0, 1), repeat=len(names))))
    return dict(zip(names, cases.T, strict=True)) | {"n": rng.multinomial(rows, joint(model, names))}


@pytest.fixture
def without_scip(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyscipopt", None)


@pytest.mark.parametrize(
    ("graph", "model", "query", "ends", "method"),
    [
        (INSTRUMENT.graph, INSTRUMENT, EFFECT, (0.05, 0.55), "linear programming"),
        (BOW, INSTRUMENT, EFFECT, (-0.275, 0.725), "linear programming"),
        (FRONT_DOOR.graph, FRONT_DOOR, EFFECT, (0.21, 0.21), "identification"),
        (FRONT_DOOR.graph, FRONT_DOOR, HELPED, (0.21, 0.42), "polynomial programming"),
    ],
)
def test_known_bounds_and_their_models(graph, model, query, ends, method, tmp_path):
    found = pickle.loads(pickle.dumps(graph.bounds(query, model)))
    low, high = found
    assert (low, high) == approx(ends, abs=1e-6)
    assert (found.sharp, found.method, found.interval, found.note) == (True, method, None, "")
    for end, extreme in zip(ends, found.models(), strict=True):
        extreme.save(tmp_path / "extreme.toml")
        assert SCM.load(tmp_path / "extreme.toml").query(query).value == approx(end, abs=1e-5)
        assert extreme.graph == graph


@settings(max_examples=25)
@given(seeds, st.sampled_from([0.0, 0.0, 0.3]), st.booleans())
def test_bounds_hold_the_truth_and_their_models_attain_them(seed, zeros, has_trial):
    rng = random.Random(seed)
    graph = random_graph(rng, rng.choice([3, 3, 4]), 0.65, 0.3)
    model = model_of(graph, seed, zeros)
    x, query = random_query(graph, rng)
    randomised = rng.choice([x, *graph.nodes])
    try:
        truth = model.query(query).value
    except WouldaError:  # The evidence is impossible.
        assume(False)
    found = graph.bounds(query, model, experiments={randomised: model} if has_trial else None, seconds=0.5)
    assert found.low - 1e-5 <= truth <= found.high + 1e-5
    try:
        extremes = found.models()
    except WouldaError as error:
        assert "one hidden cause" in str(error) or not found.sharp
        return
    assert found.sharp
    for end, extreme in zip(found, extremes, strict=True):
        assert extreme.graph == graph
        assert extreme.query(query).value == approx(end, abs=1e-4)
        for do in ["", *(f"{randomised}={value}" for value in (0, 1) if has_trial)]:
            assert joint(extreme, graph.nodes, do) == approx(joint(model, graph.nodes, do), abs=1e-5)


@given(seeds)
def test_bounds_equal_every_identified_value(seed):
    rng = random.Random(seed)
    graph = random_graph(rng, rng.choice([4, 5, 6]))
    outcome, do, seen = split(graph, rng)
    try:
        formula = graph.identify(outcome, do, seen)
    except WouldaError:
        assume(False)
    model = RandomModel(graph, seed)
    events, settings_, conditions = ([f"{name}=1" for name in names] for names in (outcome, do, seen))
    query = f"P({', '.join(events)} | {', '.join([f'do({each})' for each in settings_] + conditions)})"
    found = graph.bounds(query, model.rows(), weight="p")
    assert tuple(found) == approx([model.truth(formula)[-1]] * 2)
    assert (found.sharp, found.method) == (True, "identification")


@settings(max_examples=6)
@given(seeds)
def test_the_junction_tree_loses_nothing_against_listing_every_type(seed):
    rng = random.Random(seed)
    graph = Graph(["Z", *"XWY"], [("Z", "X"), ("X", "W"), ("W", "Y")], itertools.combinations("XWY", 2))
    graph = graph.with_edges(rng.sample(["Z -> W", "X -> Y", "Z -> Y"], rng.choice([0, 1])))
    model = model_of(graph, seed)
    functions = (itertools.product((0, 1), repeat=2 ** len(graph.parents(name))) for name in "XWY")
    types = list(itertools.product(*functions))

    def played(kind, **world):
        for name, function in zip("XWY", kind, strict=True):
            world.setdefault(name, function[int("".join(str(world[each]) for each in graph.parents(name)), 2)])
        return tuple(world[name] for name in "ZXWY")

    chance = model.query("P(Z=1)").value
    shares = [1 - chance, chance]
    cases = list(itertools.product((0, 1), repeat=4))
    rules = [[shares[case[0]] * (played(kind, Z=case[0]) == case) for kind in types] for case in cases]
    helped = [sum(shares[z] * (played(k, Z=z, X=1)[3] > played(k, Z=z, X=0)[3]) for z in (0, 1)) for k in types]
    ends = [sign * linprog(sign * np.array(helped), A_eq=rules, b_eq=joint(model, "ZXWY")).fun for sign in (1, -1)]
    assert tuple(graph.bounds(HELPED, model)) == approx(ends, abs=1e-6)


def test_many_parents_and_long_chains_stay_small():
    graph = Graph.parse("dag { {A B C D E} -> {X Y} X -> Y X <-> Y }")
    model = model_of(graph, 0)  # Y has 2 ** 64 types.
    found = graph.bounds(EFFECT, model)
    assert found.sharp and found.high - found.low == approx(1)
    chain = Graph.parse(" -> ".join([*(f"A{place}" for place in range(30)), "X", "Y"]) + "; X <-> Y")
    model = model_of(chain, 0)
    near = chain.project(["A29", "X", "Y"])
    assert tuple(chain.bounds(HELPED, model)) == approx(tuple(near.bounds(HELPED, model)))


def test_a_later_variable_of_the_c_component_can_tighten_the_bounds():
    graph = INSTRUMENT.graph
    wider = Graph([*graph.nodes, "W"], [*graph.directed, ("Y", "W")], itertools.combinations("XYW", 2))
    model = SCM(noise=COIN, equations={**INSTRUMENT.equations, "X": "bernoulli(.1 + .8 * (Z ^ U))", "W": "U ^ Y"})
    plain, tight = (np.ptp(tuple(each.bounds(EFFECT, model))) for each in (graph, wider))
    assert (plain, tight) == approx((0.6, 0.2))


def test_a_c_component_without_one_common_cause_is_not_called_sharp():
    graph = Graph.parse("Z -> X -> Y; Z <-> X; X <-> Y")
    found = graph.bounds("E[Y[X=1] - Y[Z=0]]", INSTRUMENT)
    assert not found.sharp and "Z <-> Y" in found.note
    with pytest.raises(WouldaError, match="with_edges"):
        found.models()


@pytest.mark.parametrize(
    ("edges", "ends"), [("", (0.05, 0.55)), ("Z -> X", (0.05, 0.55)), ("Z -> X; Z -> Y", (-0.275, 0.725))]
)
def test_an_instrument_may_share_a_hidden_cause_with_the_treatment(edges, ends):
    found = Graph.parse(f"X -> Y; Z <-> X; X <-> Y; {edges}").bounds(EFFECT, INSTRUMENT)
    assert tuple(found) == approx(ends) and found.sharp


@settings(max_examples=12)
@given(seeds)
def test_a_missing_hidden_cause_never_loosens_the_bounds(seed):
    rng = random.Random(seed)
    directed = [pair for pair in itertools.combinations("ABC", 2) if rng.random() < 0.8]
    one, middle, other = rng.sample("ABC", 3)
    graph = Graph(list("ABC"), directed, [(one, middle), (middle, other)])
    model = model_of(graph, seed)
    query = rng.choice(["E[C[B=1] - C[B=0]]", "E[C[A=1] - C[B=0]]", "P(C[B=0]=0 | B=1, C=1)"])
    found, wider = (each.bounds(query, model) for each in (graph, graph.with_edges(f"{one} <-> {other}")))
    truth = model.query(query).value
    assert wider.low - 2e-5 <= found.low - 1e-5 <= truth <= found.high + 1e-5 <= wider.high + 2e-5


def test_a_large_offset_changes_nothing():
    rows = INSTRUMENT.sample(1000, seed=1)
    shifted = rows.with_columns(pl.col("Y") + 1e9)
    for query, offset in ((EFFECT, 0), ("Var[Y[X=1]]", 0), ("E[Y[X=1] | X=0]", 1e9)):
        plain, found = (INSTRUMENT.graph.bounds(query, each) for each in (rows, shifted))
        assert np.subtract([*found, *found.interval], offset) == approx([*plain, *plain.interval], abs=1e-6)
        assert found.sharp


def many_valued(size):
    """Exact shares for an instrument, a treatment and an outcome of `size` values each, and the true effect."""
    rng = np.random.default_rng(0)
    takes, pays = rng.integers(size, size=(2, 200, size))
    takes[:120] = np.arange(size)
    rows = {"Z": np.tile(np.arange(size), 200), "X": takes.ravel(), "Y": np.take_along_axis(pays, takes, 1).ravel()}
    return rows | {"p": np.full(200 * size, 1 / 200 / size)}, np.mean(pays[:, 1] - pays[:, 0])


def test_a_programme_that_is_too_large_gives_way_to_a_looser_one():
    rows, truth = many_valued(8)
    found, alone = (graph.bounds(EFFECT, rows, weight="p") for graph in (INSTRUMENT.graph, BOW))
    assert alone.low + 1 < found.low <= truth <= found.high < alone.high - 1
    assert not found.sharp and "looser" in found.note
    with pytest.raises(WouldaError, match="looser"):
        found.models()


def test_a_slow_programme_keeps_the_looser_bounds(monkeypatch):
    rows, _ = many_valued(3)
    sharp = INSTRUMENT.graph.bounds(HELPED, rows, weight="p")

    def hurried(cost, *rules, method, options):
        return linprog(cost, *rules, method=method, options=options | ({"time_limit": 0} if len(cost) > 200 else {}))

    monkeypatch.setattr(programme, "linprog", hurried)
    monkeypatch.setattr(response_types, "_QUICK", 0)
    found = INSTRUMENT.graph.bounds(HELPED, rows, weight="p")
    assert found.low <= sharp.low + 1e-9 and sharp.high <= found.high + 1e-9 < 0.6
    assert sharp.sharp and not found.sharp and "More seconds" in found.note


def test_the_extreme_models_allow_a_condition_that_cancels():
    for query in ("P(Y[X=0]=0 | X=1, Y=1)", "P(Y[X=1]=1 | X=0, Y=0)"):
        found = Graph.parse("X -> Y").bounds(query, experiments={"X": INSTRUMENT})
        assert [model.query(query).value for model in found.models()] == approx(list(found))


def test_without_the_extra_the_bounds_are_valid_and_say_so(without_scip):
    found = FRONT_DOOR.graph.bounds(HELPED, FRONT_DOOR)
    assert 0.1 < found.low <= 0.21 + 1e-9 and 0.42 <= found.high < 0.6
    found = INSTRUMENT.graph.bounds("Var[Y[X=1]]", INSTRUMENT)
    assert 0.1 < found.low <= 0.174375 and 0.249375 <= found.high <= 0.25
    assert not found.sharp and 'pip install ".[bounds]"' in found.note
    with pytest.raises(WouldaError, match="extra"):
        found.models()
    assert INSTRUMENT.graph.bounds(EFFECT, INSTRUMENT).sharp


@pytest.mark.parametrize(("model", "query"), [(FRONT_DOOR, HELPED), (INSTRUMENT, EFFECT)])
@pytest.mark.parametrize("seconds", [0, 0.01, 0.05])
def test_a_time_out_leaves_valid_bounds(model, query, seconds):
    sharp, found = (model.graph.bounds(query, model, seconds=each) for each in (20, seconds))
    assert found.low <= sharp.low + 1e-5 and found.high >= sharp.high - 1e-5
    assert not found.sharp or tuple(found) == approx(tuple(sharp), abs=1e-5)


def test_experiments_tighten_and_identify():
    assert tuple(BOW.bounds(EFFECT, INSTRUMENT, experiments={"X": INSTRUMENT})) == approx((0.3, 0.3))
    assert tuple(BOW.bounds(HELPED, experiments={"X": INSTRUMENT})) == approx((0.3, 0.65))
    treated = "E[Y[X=1] - Y[X=0] | X=1]"
    assert tuple(BOW.bounds(treated, INSTRUMENT, experiments={"X": INSTRUMENT})) == approx((0.3, 0.3))
    one_arm = {"X": [1, 1], "Y": [0, 1], "p": [0.35, 0.65]}
    found = INSTRUMENT.graph.bounds(EFFECT, INSTRUMENT, experiments={"X": one_arm}, weight="p")
    assert 0.05 < found.low < 0.3 < found.high < 0.55 and found.sharp
    assert tuple(BOW.bounds(EFFECT, INSTRUMENT, experiments={"X": INSTRUMENT.do(X=1)})) == approx((0.0125, 0.5125))


def test_a_condition_that_never_occurs_constrains_nothing():
    rows = {"C": [0, 0, 1], "X": [0, 1, 0], "Y": [0, 1, 0], "p": [0.3, 0.3, 0.4]}
    found = Graph.parse("C -> X -> Y; C -> Y").bounds(EFFECT, rows, weight="p")
    assert tuple(found) == approx((0.6, 1.0)) and found.sharp
    assert tuple(BOW.bounds("E[0]", {"X": [0], "Y": [0]})) == (0, 0)
    assert tuple(BOW.bounds("E[Y[X=1]]", {"X": [0], "Y": [0]})) == (0, 1)
    assert tuple(BOW.bounds("E[Y[X=1]]", {"X": [0], "Y": [0]}, values={"Y": [5, 0]})) == (0, 5)


def test_labels_amounts_flags_and_odd_names():
    rows = pl.DataFrame({"the dose": ["low", "high", "high", "none"], "pay": [0.5, 2.5, 0.5, -1.0]})
    rows = rows.with_columns(U_pay=pl.lit(True))
    graph = Graph(rows.columns, [("the dose", "pay"), ("U_pay", "pay")], [("the dose", "pay")])
    query = "E[pay | do(`the dose`=high)]"
    found = graph.bounds(query, rows)
    assert tuple(found) == approx((0.75 - 0.5, 0.75 + 1.25))
    assert [model.query(query).value for model in found.models()] == approx(list(found))


@pytest.mark.parametrize(
    ("model", "query", "rows", "repeats"),
    [(INSTRUMENT, EFFECT, 200, 10), (FRONT_DOOR, EFFECT, 60, 40), (FRONT_DOOR, "E[Y[X=0] | X=1]", 2000, 30)],
)
def test_the_interval_covers_the_bounds_of_the_population(model, query, rows, repeats):
    rng = np.random.default_rng(0)
    low, high = model.graph.bounds(query, model)
    ends = np.array([model.graph.bounds(query, counted(model, rows, rng), weight="n").interval for _ in range(repeats)])
    assert np.mean((ends[:, 0] <= low) & (high <= ends[:, 1])) >= 0.9
    assert np.median(ends[:, 1] - ends[:, 0]) < high - low + 10 / rows**0.5


def test_the_interval_covers_with_many_small_strata():
    rng, graph, hits = np.random.default_rng(0), Graph.parse("C -> X -> Y; C -> Y"), []
    for _ in range(40):
        stratum = rng.integers(32, size=600)
        treated = rng.random(600) < 0.4 + stratum / 150
        rows = {"C": stratum, "X": treated, "Y": rng.random(600) < 0.35 + 0.1 * treated + stratum / 150}
        low, high = graph.bounds(EFFECT, rows).interval
        hits.append(low <= 0.1 <= high)
    assert np.mean(hits) >= 0.9


def test_an_identified_value_on_rows_is_that_of_its_formula():
    rows = FRONT_DOOR.sample(500, seed=0)
    value = FRONT_DOOR.graph.identify("Y", do="X").mean(rows, {"X": 1})
    assert tuple(FRONT_DOOR.graph.bounds("E[Y | do(X=1)]", rows)) == approx((value, value))


def test_a_sample_that_no_model_gives_is_widened_and_a_clear_breach_is_refused():
    rows = {"Z": [0, 0, 1, 1], "X": [0, 1, 0, 1], "Y": [0, 1, 1, 1], "n": np.array([52, 48, 52, 48])}
    found = INSTRUMENT.graph.bounds(EFFECT, rows, weight="n")
    assert not found.sharp and "widened" in found.note
    assert found.interval[0] < found.low <= found.high < found.interval[1]
    with pytest.raises(WouldaError, match=r"contradict the graph.*'X', 'Y', even within sampling error"):
        INSTRUMENT.graph.bounds(EFFECT, rows | {"n": 1000 * rows["n"]}, weight="n")


@pytest.mark.parametrize("data", [FRONT_DOOR, FRONT_DOOR.sample(3000, seed=0)], ids=["model", "rows"])
def test_a_dependence_that_the_graph_lacks_is_named(data):
    with pytest.raises(WouldaError, match="makes 'X' and 'Y' independent given 'M'"):
        Graph.parse("X -> M -> Y").bounds(EFFECT, data)
    with pytest.raises(WouldaError, match="one population"):
        Graph.parse("X -> Y").bounds(EFFECT, data, experiments={"X": FRONT_DOOR})


def test_agents_race_on_the_two_extreme_models():
    problems = (woulda.Problem(model, action="X", reward="Y") for model in BOW.bounds(EFFECT, INSTRUMENT).models())
    low, high = ([float(problem.value(f"always:{x}")) for x in (0, 1)] for problem in problems)
    assert low[0] > low[1] and high[0] < high[1]


ROWS = {"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "w": [0.5, 1, 1, 1]}
WIDE = dict(zip("ZXY", np.random.default_rng(0).integers(60, size=(3, 5000)), strict=True))


@pytest.mark.parametrize(
    ("graph", "query", "data", "options", "message"),
    [
        (BOW, "P(Y | do(X=1))", ROWS, {}, "whole distribution"),
        (BOW, "E[y | do(X=1)]", ROWS, {}, "Did you mean 'Y'"),
        (BOW, "E[Y | do(X=2)]", ROWS, {}, "not a value of X"),
        (BOW, "E[Y | X=1, X=0]", ROWS, {}, "probability zero"),
        (BOW, "E[Y | Y[X=0] > Y[X=1], Y[X=0] < Y[X=1]]", ROWS, {}, "probability zero"),
        (BOW, "E[Y + normal(0, 1)]", ROWS, {}, "finite"),
        (Graph.parse("prev(Y) -> Y"), "E[Y]", ROWS, {}, "one step"),
        (BOW, EFFECT, None, {}, "need data"),
        (BOW, EFFECT, {"X": [0, 1]}, {}, "has 'Y', but the data do not"),
        (BOW, EFFECT, {"X": [0, 1], "Y": [0, None]}, {}, "empty in row 2"),
        (BOW, EFFECT, ROWS, {"weight": "w"}, "counts, or probabilities"),
        (BOW, EFFECT, ROWS, {"weight": "Y"}, "a variable of the graph"),
        (BOW, EFFECT, ROWS, {"weight": "n"}, "Every table needs the weight"),
        (BOW, EFFECT, "model.toml", {}, "SCM.load"),
        (INSTRUMENT.graph, EFFECT, {"Z": np.arange(80) / 7, "X": [0, 1] * 40, "Y": [1] * 80}, {}, "'Z' has 80 values"),
        (BOW, EFFECT, ROWS, {"values": {"Y": [0, 2]}}, "Y=1"),
        (BOW, EFFECT, ROWS, {"experiments": [ROWS]}, "dict by what was set"),
        (BOW, EFFECT, ROWS, {"experiments": {"W": ROWS}}, "no variable 'W'"),
        (BOW, EFFECT, ROWS, {"experiments": {"X": {"Y": [0, 1]}}}, r"do\(X\).*no 'X'"),
        (BOW, EFFECT, ROWS, {"confidence": 95}, "between 0 and 1"),
        (BOW, EFFECT, ROWS, {"seconds": -1}, "seconds"),
        (BOW, EFFECT, SCM(equations={"X": "normal(0, 1)", "Y": "X"}), {}, "not finite"),
        (INSTRUMENT.graph, EFFECT, WIDE, {}, "too many response types"),
    ],
)
def test_what_is_refused(graph, query, data, options, message):
    with pytest.raises(WouldaError, match=message):
        graph.bounds(query, data, **options)


def test_the_command(cli, tmp_path):
    model, rows, lowest = (tmp_path / name for name in ("model.toml", "rows.csv", "low.toml"))
    INSTRUMENT.save(model)
    INSTRUMENT.do(X="bernoulli(0.5)").sample(2000, seed=0).write_csv(rows)
    found = json.loads(cli("bounds", EFFECT, model, "--json", "--lowest", lowest).out)
    assert (found["low"], found["high"], found["sharp"]) == (approx(0.05), approx(0.55), True)
    assert SCM.load(lowest).query(EFFECT).value == approx(0.05)
    assert "identification" in cli("bounds", EFFECT, "--graph", "X -> Y; X <-> Y", "--experiment", f"X={rows}").out
    assert "its own" in cli("bounds", EFFECT, model, "--lowest", lowest, "--highest", lowest).err
    ended = cli("bounds", EFFECT, rows)
    assert ended.status == 2 and "--graph" in ended.err
