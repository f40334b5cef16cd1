"""Dragonnet and CEVAE in `evaluate`, and the study that scores every estimator."""

import json
import logging
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pyro
import pytest
import torch
from pyro.contrib.cevae import TraceCausalEffect_ELBO

import woulda
from woulda.errors import WouldaError
from woulda.experiments.studies.effect_estimators import adjustable, noisy_proxies, stepped_effect, study
from woulda.offline.features import Features
from woulda.offline.learners import FOLDS, Learner
from woulda.offline.neural import Predicted, cevae, dragonnet
from woulda.offline.offpolicy import api, neural
from woulda.offline.offpolicy.regimes.estimators import ESTIMATORS

NETWORKS = ["dragonnet", "cevae"]


def effect(log, *estimators, **options):
    return woulda.evaluate(log, "always:1", against="always:0", estimators=estimators, **options)


def stepped(rows, seed=0):
    return adjustable(stepped_effect, 0.25, rows, seed)


@pytest.fixture
def briefly(monkeypatch):
    """Training stops after a few steps."""
    monkeypatch.setattr(dragonnet, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(cevae, "_STEPS", (5, 5))
    monkeypatch.setattr(cevae, "_DRAWS", 3)


def test_dragonnet_finds_a_stepped_effect_and_leaves_the_headline():
    case = stepped(4000)
    found = effect(case.log, "dragonnet")
    row, robust = found["dragonnet"], found["doubly-robust"]
    assert row.difference == pytest.approx(0.25, abs=3 * 0.041)  # The naive difference is 1.08.
    assert row.difference_low <= robust.difference_low < 0.25 < robust.difference_high <= row.difference_high
    assert row.difference_high - row.difference_low < 0.25
    assert found.best == robust
    assert np.sqrt(np.mean((found.by_row("dragonnet").effects - case.by_row) ** 2)) < 0.4  # They vary by 1.3.


def test_dragonnets_loss_is_the_papers_as_a_mean():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        networks = dragonnet.Dragonnets(2)
        networks.epsilon += 0.3
        x, t, y = torch.randn(FOLDS, 9, 2), torch.randint(2, (FOLDS, 9)).float(), torch.randn(FOLDS, 9)
        means, g = networks(x)
        error = y - torch.where(t == 1, means[:, 1], means[:, 0])
        clever = t / g - (1 - t) / (1 - g)
        terms = error**2 - t * g.log() - (1 - t) * (1 - g).log() + (error - 0.3 * clever) ** 2
        assert torch.allclose(networks.losses(x, t, y), terms.sum(dim=1) / 9)
        extreme = networks(1e6 * torch.randn(FOLDS, 200, 2))[1]
    assert [float(extreme.min()), float(extreme.max())] == pytest.approx([0.01 / 1.02, 1.01 / 1.02])


@pytest.mark.parametrize(
    ("right_chances", "logged", "among", "truth"),
    [(True, False, None, 0.25), (False, True, None, 0.25), (True, False, "action == 1", 0.55)],
)
def test_epsilon_mends_heads_that_see_no_effect(monkeypatch, right_chances, logged, among, truth):
    log = stepped(10_000).log
    chance = 0.1 + 0.8 * log.table["x0"].to_numpy()
    if logged:
        taken = np.where(log.table["action"] == 1, chance, 1 - chance)
        log = log.replace(table=log.table.with_columns(p=taken), propensity="p")
    chances = np.column_stack([1 - chance, chance]) if right_chances else np.full((len(log), 2), 0.5)
    monkeypatch.setattr(dragonnet, "predict", lambda *_: Predicted(np.zeros((len(log), 2)), chances))
    assert effect(log, "dragonnet", among=among)["dragonnet"].difference == pytest.approx(truth, abs=0.12)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_treated_earn_their_logged_mean_when_treated(name, briefly):
    log = stepped(600).log
    row = woulda.evaluate(log, "always:1", among="action == 1", estimators=name)[name]
    assert row.value == pytest.approx(log.table.filter(action=1)["reward"].mean())


def test_networks_take_an_uneven_trial_and_cevae_no_other_propensities(briefly):
    log = stepped(600).log
    trial = log.table.with_columns(action=(pl.int_range(600) % 4 == 0).cast(int))
    trial = log.replace(table=trial.with_columns(p=0.75 - 0.5 * pl.col("action")), propensity="p")
    assert np.isfinite(effect(trial, "cevae").by_row("cevae").effects).all()
    with pytest.raises(WouldaError, match="cevae would ignore the logged propensities"):
        effect(trial.replace(table=trial.table.with_columns(pl.col("p") + pl.col("x1") / 10)), "cevae")


def test_the_interval_of_a_useless_dragonnet_still_covers(monkeypatch):
    monkeypatch.setattr(dragonnet, "predict", lambda *_: Predicted(np.zeros((2000, 2)), np.full((2000, 2), 0.5)))
    row = effect(stepped(2000).log, "dragonnet")["dragonnet"]
    assert row.difference == pytest.approx(1.083, abs=0.2)
    assert row.difference_low < 0.25


def test_dragonnet_predicts_each_fold_without_its_rewards(briefly):
    table = stepped(500).log.table
    learner = Learner(Features.of(table.select("x0", "x1")), np.arange(500) % FOLDS)
    action, reward = table["action"].to_numpy(), table["reward"].to_numpy()
    shuffled = reward.copy()
    shuffled[::FOLDS] = reward[::FOLDS][::-1]
    before, after = (dragonnet.predict(learner, action, each).means for each in (reward, shuffled))
    assert after[::FOLDS] == pytest.approx(before[::FOLDS], abs=1e-5)
    assert after[1::FOLDS] != pytest.approx(before[1::FOLDS], abs=1e-3)


@pytest.mark.parametrize(
    ("offset", "proxies", "truth", "naive", "adjusted"),
    [(1, 1, 0.973753, 0.985578, 0.984211), (2, 1, 0.726222, 0.839395, 0.831702), (2, 5, 0.726222, 0.839395, 0.801)],
)
def test_the_toy_of_proxies_has_its_known_values(offset, proxies, truth, naive, adjusted):
    case = noisy_proxies(10_000, 0, offset, proxies)
    found = effect(case.log, "naive", "doubly-robust")
    assert case.truth == pytest.approx(truth, abs=1e-6)
    assert case.by_row.mean() == pytest.approx(truth, abs=0.003)
    for row, value in ((found["naive"], naive), (found["doubly-robust"], adjusted)):
        assert row.difference == pytest.approx(value, abs=3 * row.difference_stderr)


def test_cevae_leaves_the_confounding_of_the_toy_and_claims_nothing():
    case = noisy_proxies(2000, 0)
    found = effect(case.log, "cevae")
    row = found["cevae"]
    assert row.difference == pytest.approx(0.815, abs=0.045)  # The truth is 0.726.
    assert not row.reliable
    assert {row.low, row.high, row.stderr, row.difference_low, row.difference_high, row.difference_stderr} == {None}
    assert found.best.estimator == "doubly-robust"
    assert found.by_row("cevae").effects.mean() == pytest.approx(row.difference)


@pytest.mark.parametrize("is_binary", [True, False])
def test_cevaes_loss_and_effects_are_pyros(is_binary):
    with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope():
        network = cevae.built(3, is_binary)
        torch.manual_seed(0)
        x, (t, y) = torch.randn(20, 3), torch.randint(2, (2, 20)).float()
        torch.manual_seed(1)
        ours = cevae.loss(network, x, t, y)
        torch.manual_seed(1)
        theirs = TraceCausalEffect_ELBO().loss(network.model, network.guide, x, t, y)
        assert ours.item() == pytest.approx(theirs / 20, rel=1e-5)
        ours.backward()
        assert all(each.grad.any() for each in network.parameters())
        network.whiten = torch.nn.Identity()
        copies = x.repeat(500, 1)  # All of a row's draws in `ite` share one action and one reward.
        gaps = cevae.expected(network, copies, 4).diff()[:, 0] - network.ite(copies, 4)
        assert gaps.reshape(500, 20).mean(dim=0).abs().max() < 0.015


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_seeded_and_leaves_torch_and_pyro_alone(name, briefly, caplog, capfd):
    log = stepped(400).log
    learner = Learner(Features.of(log.table.select("x0", "x1")), np.arange(400) % FOLDS)
    predict = {"dragonnet": dragonnet, "cevae": cevae}[name].predict
    logged = log.table["action"].to_numpy(), log.table["reward"].to_numpy()
    first = predict(learner, *logged).means

    def state():
        settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
        validates = torch.distributions.Distribution._validate_args
        return torch.get_rng_state().tolist(), settings, validates, list(pyro.get_param_store())

    torch.set_default_dtype(torch.float64)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(), caplog.at_level(logging.DEBUG, "pyro"):
            torch.manual_seed(5)
            before = state()
            assert (predict(learner, *logged).means == first).all()
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert (predict(replace(learner, seed=2**70 + 1), *logged).means != first).all()
    assert predict(learner, logged[0], 1e9 + 1e6 * logged[1]).means == pytest.approx(1e9 + 1e6 * first, abs=1e3)
    assert not caplog.records
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_takes_labels_and_a_constant_reward(name, briefly):
    rows = {"shop": [f"s{row % 31}" for row in range(2000)], "action": [0, 1] * 1000, "reward": [3.5] * 2000}
    row = effect(woulda.Log(rows, action="action", reward="reward", context="shop"), name)[name]
    assert (row.value, row.difference) == pytest.approx((3.5, 0))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_refuses_what_it_cannot_take(name, monkeypatch):
    log = stepped(400).log
    table = log.table
    refused = {
        "two actions": log.replace(table=table.with_columns(action=pl.int_range(400) % 3)),
        "none that varies": log.replace(context=[]),
        "100 rows of each": log.replace(table=table.head(150)),
        "one decision a row": log.replace(table=table.with_columns(visit=pl.int_range(400) // 2), episode="visit"),
    }
    for cause, each in refused.items():
        with pytest.raises(WouldaError, match=f"{name} .*{cause}"):
            effect(each, name)
    regime = woulda.Log({"a": [0, 1], "b": [1, 0], "y": [0, 1]}, decisions={"a": [], "b": []}, reward="y")
    with pytest.raises(WouldaError, match="one decision a row"):
        woulda.evaluate(regime, "a = 1; b = 1", estimators=name)
    with pytest.raises(WouldaError, match="would ignore the logged propensities"):
        varied = log.replace(table=table.with_columns(p=0.5 + pl.col("x1") / 100), propensity="p")
        effect(varied, "ipw").by_row(name)
    monkeypatch.setitem(sys.modules, "pyro" if name == "cevae" else "torch", None)
    with pytest.raises(WouldaError, match=f"needs the '{neural.EXTRAS[name]}' extra"):
        effect(log, name)
    monkeypatch.setattr(neural, "MAX_COMBINATIONS", 399)
    with pytest.raises(WouldaError, match="at most 399 rows"):
        effect(log, name)


def test_cevae_refuses_weighted_rewards_and_dragonnet_too_few_groups():
    log = stepped(400).log
    gaps = log.table.with_columns(reward=pl.when(pl.int_range(400) % 9 > 0).then("reward"))
    with pytest.raises(WouldaError, match="every reward as it was"):
        effect(log.replace(table=gaps), "cevae", missing_rewards="weight")
    with pytest.raises(WouldaError, match="groups are too few"):
        effect(log.replace(table=log.table.with_columns(site=pl.int_range(400) % 3)), "dragonnet", group="site")


def test_networks_are_no_default_and_give_nothing_without_overlap():
    log = stepped(1000).log
    assert not {row.estimator for row in woulda.evaluate(log, "always:1").estimates} & {*NETWORKS}
    ruled = log.replace(table=log.table.with_columns(action=(pl.col("x0") > 0.5).cast(int)))
    found = effect(ruled, *NETWORKS)
    assert [found[name].value for name in NETWORKS] == [None, None]


def test_the_command_takes_both(cli, tmp_path, briefly):
    stepped(600).log.table.write_csv(tmp_path / "log.csv")
    command = ["evaluate", tmp_path / "log.csv", "--action", "action", "--reward", "reward", "--context", "x0,x1"]
    command += ["--policy", "always:1", "--by-row", tmp_path / "rows.csv"]
    done = cli(*command, "--estimator", "cevae", "--estimator", "dragonnet", "--row-learner", "dragonnet", "--json")
    assert [row["estimator"] for row in json.loads(done.out)] == ["logged", "cevae", "dragonnet", "doubly-robust"]
    assert pl.read_csv(tmp_path / "rows.csv")["effect"].is_finite().all()
    misspelt = cli(*command, "--row-learner", "dragonet")
    assert (misspelt.status, misspelt.out) == (2, "")
    assert "'dragonnet'" in misspelt.err
    assert "needs --by-row" in cli(*command[:-2], "--row-learner", "dragonnet").err


def test_the_study_scores_every_estimator(briefly):
    summary = study(runs=1, steps=400)["summary"]
    usual = {*api._ONE_STEP, *api._MANY_STEPS, *api._BY_SCORE, *api._NEURAL, *ESTIMATORS}
    others = {"identified", "iv-linear", "cf-pe", "proximal", "balke-pearl", "manski", "bellman", "sensitivity"}
    assert set(summary["estimator"]) == usual | others
    assert set(summary.drop_nulls("row_error")["estimator"]) == {"doubly-robust", *NETWORKS}
    assert summary.filter(estimator="cevae")["given"].max() == 0
