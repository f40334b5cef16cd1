"""Neural causal models: `fit` with the kind "ncm", and the test of identifiability."""

import json
import sys

import numpy as np
import polars as pl
import pytest
from confounded_models import FRONT_DOOR, INSTRUMENT
from pytest import approx

import woulda
from woulda import SCM, Graph, WouldaError

EFFECT = "E[Y[X=1] - Y[X=0]]"


@pytest.mark.parametrize(
    ("model", "ends", "identifiable"), [(INSTRUMENT, (0.05, 0.55), False), (FRONT_DOOR, (0.21, 0.21), True)]
)
def test_the_neural_test_reaches_the_exact_bounds(model, ends, identifiable):
    found = model.graph.bounds(EFFECT, model, neural=True)
    assert (found.neural.low, found.neural.high) == approx(ends, abs=0.005)
    assert found.neural.identifiable is identifiable
    assert "Neural causal models reach" in str(found)


def test_an_identified_effect_is_that_of_its_formula_with_its_error(caplog):
    rows = FRONT_DOOR.sample(4000, seed=1).with_columns(pl.col("M").replace_strict({0: "low", 1: "high"}))
    model = woulda.fit(rows, FRONT_DOOR.graph, kind="ncm")
    answer, exact = model.query(EFFECT), FRONT_DOOR.graph.bounds(EFFECT, rows)
    assert model.graph == FRONT_DOOR.graph
    assert answer.value == approx(exact.low, abs=1e-3)
    assert answer.stderr == approx(np.ptp(exact.interval) / 4, rel=0.5)
    assert answer.bounds is None and not caplog.text
    helped = model.query("P(Y[X=1]=1, Y[X=0]=0)")
    assert helped.bounds == approx((0.21, 0.42), abs=0.04) and "not identified" in caplog.text
    assert "may disagree" in model.abduct("X=1, Y=1").do(X=0).query("E[Y]").method


def test_an_open_effect_is_marked_in_queries_problems_and_files(cli, tmp_path, caplog):
    rows = INSTRUMENT.sample(4000, seed=1)
    rows.write_csv(tmp_path / "rows.csv")
    flags = "--graph", str(INSTRUMENT.graph), "--kind", "ncm", "--action", "X", "--reward", "Y"
    fitted = cli("fit", tmp_path / "rows.csv", *flags, "-o", tmp_path / "model.toml")
    assert "do not determine what setting X does to 'Y'" in fitted.out
    found = json.loads(cli("query", tmp_path / "model.toml", EFFECT, "--json").out)
    assert found["bounds"] == approx(list(INSTRUMENT.graph.bounds(EFFECT, rows)), abs=1e-3)
    assert found["bounds"][0] < found["value"] < found["bounds"][1] and "not identified" in found["method"]
    assert "do not determine" in woulda.Problem.load(tmp_path / "model.toml").optimum.note
    model = SCM.load(tmp_path / "model.toml")
    assert model.query("P(Y | do(X=1))").bounds and not model.query("P(Y | do(Z=1))").bounds
    assert model.query("P(Y | do(X=1))").method.endswith((" for 0", " for 1"))
    assert model.query("P(Y=1 | X=1)").value == approx(rows.filter(X=1)["Y"].mean(), abs=1e-3)
    caplog.clear()
    model.do(X=1)
    assert "do not determine" in caplog.text


WIDE = dict(zip("ABCXY", np.random.default_rng(0).integers(20, size=(5, 500)), strict=True))


@pytest.mark.parametrize(
    ("rows", "graph", "options", "message"),
    [
        ({"X": [0, 1] * 20, "Y": np.arange(40) / 7}, "X -> Y", {}, "bins"),
        ({"X": [0, 1], "Y": [0, 1]}, "X -> Y; prev(Y) -> Y", {}, "one step"),
        ({"X": [0, 1], "Y": [0, 1]}, "X -> Y", {"known": {"Y": "X"}}, "no known equations"),
        (FRONT_DOOR.sample(3000, seed=0), "X -> M -> Y", {}, "contradict the graph"),
        (WIDE, "A -> Y; B -> Y; C -> X -> Y; X <-> Y", {}, "too long"),
    ],
)
def test_what_a_neural_causal_model_refuses(rows, graph, options, message):
    with pytest.raises(WouldaError, match=message):
        woulda.fit(rows, graph, kind="ncm", **options)


def test_without_torch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    rows, graph = {"X": [0, 1], "Y": [0, 1]}, Graph.parse("X -> Y")
    for call in (lambda: woulda.fit(rows, graph, kind="ncm"), lambda: graph.bounds(EFFECT, rows, neural=True)):
        with pytest.raises(WouldaError, match="'deep' extra"):
            call()
