"""Checkpoints, each run's curve, curves by episode and the share of optimal actions, against traces."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.experiments.play.checkpoints import step_checkpoints
from woulda.experiments.results import blocks

REGRET = "counterfactual_regret"
STEPS = st.one_of(st.integers(1, 3000), st.integers(1, 2_000_000_000))


@given(STEPS, STEPS)
def test_checkpoints_suit_both_axes_and_are_nested(one, other):
    shorter, longer = sorted([one, other])
    few, many = step_checkpoints(shorter), step_checkpoints(longer)
    assert (many[0], many[-1]) == (1, longer) and len(many) <= 160
    assert (many[1:] <= 2 * many[:-1]).all() and (np.diff(many) <= max(1, longer / 20)).all()
    assert set(many[many <= shorter]) <= set(few)


def curve(table, metric, **rest):
    return table.filter(metric=metric, **rest)["value"].to_numpy()


def test_each_runs_curve_is_what_its_trace_adds_up_to(tmp_path):
    woulda.run("greedy-casino", "causal-thompson", runs=3, steps=450, out=tmp_path)
    results = woulda.run("greedy-casino", "causal-thompson", runs=7, steps=450, out=tmp_path)
    each = woulda.load(tmp_path).curves(per_run=True)
    assert each.equals(results.curves(per_run=True))
    assert each.columns[:6] == ["problem", "agent", "metric", "run", "step", "value"]
    steps = each.filter(metric=REGRET, run=0)["step"].to_numpy()
    for run in (0, 6):
        trace = results.trace("causal-thompson", run)
        regret = trace["regret"].to_numpy()
        assert curve(each, REGRET, run=run) == pytest.approx(regret.cumsum()[steps - 1])
        assert curve(each, "reward", run=run) == pytest.approx(trace["reward"].to_numpy().cumsum()[steps - 1] / steps)
        assert curve(each, "optimal_actions", run=run) == pytest.approx((regret < 1e-9).cumsum()[steps - 1] / steps)
    means = each.group_by("metric", "step", maintain_order=True).agg(pl.col("value").mean())
    assert means["value"].to_numpy() == pytest.approx(results.curves()["mean"].to_numpy())


def test_only_the_first_runs_keep_their_curves_and_that_is_said(monkeypatch, caplog):
    monkeypatch.setattr(blocks, "_CURVES_OF_AN_EXPERIMENT", 1200)
    results = woulda.run("greedy-casino", ["thompson", "random"], runs=1100, steps=3)
    each = results.curves(per_run=True).filter(agent="thompson", metric=REGRET, step=3)
    assert each["value"].equals(results.per_run().filter(agent="thompson", metric=REGRET)["value"][:600])
    assert "only the first 600 runs" in caplog.text


@pytest.mark.parametrize("agent", ["q-learning", "random"])
def test_curves_by_episode_are_the_totals_where_each_episode_ended(agent, tmp_path):
    woulda.run("corridor", agent, runs=3, steps=600, out=tmp_path)
    results = woulda.load(tmp_path)
    each = results.curves(per_run=True, by="episode")
    for run in range(3):
        trace = results.trace(agent, run)
        ends = np.flatnonzero(np.diff(trace["episode"]))
        episodes = each.filter(metric=REGRET, run=run)["episode"].to_numpy()
        episodes = episodes[episodes <= len(ends)]
        at = ends[episodes - 1]
        assert episodes[:5].tolist() == [1, 2, 3, 4, 5]
        assert curve(each, REGRET, run=run)[: len(at)] == pytest.approx(trace["regret"].to_numpy().cumsum()[at])
        assert curve(each, "reward", run=run)[: len(at)] == pytest.approx(
            trace["reward"].to_numpy().cumsum()[at] / (at + 1)
        )
    fewest = each.group_by("run").agg(pl.col("episode").max())["episode"].min()
    assert results.curves(by="episode")["episode"].max() == fewest


def test_each_step_of_a_bandit_is_an_episode():
    results = woulda.run("greedy-casino", "random", runs=2, steps=20)
    assert results.curves(by="episode").equals(results.curves().rename({"step": "episode"}))
    with pytest.raises(WouldaError, match="'step' or by 'episode'"):
        results.curves(by="episodes")


@pytest.mark.parametrize(("means", "share"), [("[0.3, 0.1 + 0.2]", 1), ("[1e-12, 2e-12]", 0), ("[1e6, 1e6 + 0.01]", 0)])
def test_an_action_is_optimal_to_within_rounding_at_any_scale(means, share):
    problem = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": f"{means}[X]"}), action="X", reward="Y")
    assert (
        woulda.run(problem, {"name": "fixed", "policy": "always:0"}, 1, 5)
        .summary()
        .filter(metric="optimal_actions")["mean"][0]
        == share
    )


def test_curves_that_an_older_folder_lacks_are_refused_and_it_is_not_mixed_with_new_runs(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-2", tmp_path / "old")
    with pytest.raises(WouldaError, match="were not kept for each run"):
        woulda.load(folder).curves(per_run=True)
    (row, *_) = woulda.load(folder).summary().to_dicts()
    with pytest.raises(WouldaError, match="version of woulda changed"):
        woulda.run(row["problem"], row["agent"], runs=10, steps=row["steps"], out=folder)
