"""The search for a policy tree against brute force, and its expression against the tree."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from woulda import Log
from woulda.offline.offpolicy.cuts import rankings
from woulda.offline.offpolicy.preparation import prepare
from woulda.offline.offpolicy.tree import FEWEST_TAKEN, Evidence, chosen, expression, grow, learn_tree


def random_evidence(rng, rows, actions, barred=0.0):
    scores = rng.normal(size=(rows, actions))
    return Evidence(scores, rng.integers(actions, size=rows), rng.random(scores.shape) < barred, rng.random(rows) < 0.9)


def brute_force(questions, evidence, rows, depth):
    """For every tree: its leaves, its number of barred rows, negated, and its sum of scores."""
    used = rows & evidence.used
    leaves = []
    for action, barred in enumerate(evidence.barred.T):
        if (evidence.action[used] == action).sum() >= FEWEST_TAKEN:
            leaves.append((1, -barred[rows].sum(), evidence.scores[used & ~barred, action].sum()))
    yield from sorted(leaves)[-1:]
    for ranking in questions if depth else ():
        for cut in range(len(ranking.cuts)):
            sides = (rows & (ranking.level <= cut), rows & (ranking.level > cut))
            for yes, no in itertools.product(*(brute_force(questions, evidence, side, depth - 1) for side in sides)):
                yield tuple(np.add(yes, no))


@given(st.integers(0, 10**6), st.integers(2, 3), st.integers(0, 2), st.sampled_from([0.0, 0.01]))
def test_the_search_is_exact_at_every_size(seed, actions, depth, barred):
    rng = np.random.default_rng(seed)
    evidence = random_evidence(rng, 200, actions, barred)
    evidence.scores[:] -= evidence.scores.mean(axis=1, keepdims=True)
    table = pl.DataFrame(
        {"a": rng.integers(5, size=200), "b": rng.random(200) < 0.5, "c": rng.choice(list("wxyz"), 200)}
    )
    questions = [ranking for column in table for ranking in rankings(column, evidence.worth)]
    every = list(brute_force(questions, evidence, np.ones(200, bool), depth))
    rows = np.arange(200)
    for most, tree in enumerate(grow(questions, evidence, depth), start=1):
        taken = rows, chosen(tree, rows)
        earned = -evidence.barred[taken].sum(), evidence.scores[taken] @ (evidence.used & ~evidence.barred[taken])
        assert earned == pytest.approx(max(each[1:] for each in every if each[0] <= most))


def columns_of_every_kind(rng, rows):
    whole = pl.Series(rng.integers(-3, 40, rows))
    kinds = {
        "whole": whole,
        "tiny": pl.Series(rng.normal(size=rows) * 1e-9),
        "huge": pl.Series(rng.standard_cauchy(rows) * 1e12),
        "flag": whole > 20,
        "bit": whole % 2,
        "label": pl.Series(rng.choice(["it's", 'a "b"', "c\\", "é or x", "#1", "`"], rows)),
        "pair": pl.Series(rng.choice(["yes", "no"], rows)),
        "shop": pl.Series([f"s{each}" for each in rng.integers(40, size=rows)]),
        "size": pl.Series(rng.choice(["S", "M", "L", "XL"], rows)).cast(pl.Enum(["XS", "S", "M", "L", "XL"])),
        "numbered": whole % 7,
        "day": (whole + 20_000).cast(pl.Date),
        "moment": pl.Series(rng.integers(1.7e15, 1.8e15, rows)).cast(pl.Datetime("us")),
        "zoned": pl.Series(rng.integers(1.7e15, 1.8e15, rows)).cast(pl.Datetime("us", "Asia/Tokyo")),
        "clock": pl.Series(rng.integers(86_400, size=rows) * 10**9).cast(pl.Time),
        "wait": pl.Series(rng.integers(10**11, size=rows)).cast(pl.Duration("us")),
    }
    return {kind: column.sample(fraction=1, shuffle=True, seed=int(rng.integers(99))) for kind, column in kinds.items()}


KINDS = list(columns_of_every_kind(np.random.default_rng(0), 5))


@pytest.mark.parametrize(("kind", "gaps"), list(itertools.product(KINDS, [False, True])))
def test_the_expression_takes_the_actions_of_its_tree(kind, gaps):
    rng = np.random.default_rng([KINDS.index(kind), gaps])
    rows = 1500
    evidence = random_evidence(rng, rows, 3)
    column = columns_of_every_kind(rng, rows)[kind]
    column = pl.select(pl.when(pl.Series(rng.random(rows) > 0.15 * gaps)).then(column)).to_series()
    table = pl.DataFrame({"if (x)": column, "t": rng.integers(3, size=rows), "a": evidence.action, "y": 0.0})
    categorical = ["if (x)"] if kind == "numbered" else []
    log = Log(table, action="a", reward="y", context=["if (x)", "t"], categorical=categorical)
    questions = [ranking for name in log.context for ranking in rankings(log.table[name], evidence.worth)]
    for tree in grow(questions, evidence, 4)[1::2]:
        task = prepare(log, expression(tree, ["0", "1", "2"])).question.task
        assert (task.target.probabilities[task.data.context].argmax(axis=1) == chosen(tree, np.arange(rows))).all()


def learnt(effect, seed):
    rng = np.random.default_rng(seed)
    table = pl.DataFrame(rng.random((1500, 3)), ["a", "b", "c"])
    evidence = random_evidence(rng, len(table), 2)
    evidence.scores[:, 1] += effect(*table.to_numpy().T)
    return expression(learn_tree(table, evidence, np.arange(len(table)), 2, rng), ["0", "1"])


def test_noise_seldom_earns_a_question():
    assert np.mean([" if " in learnt(lambda a, b, c: 0, seed) for seed in range(60)]) <= 0.15
    rules = [learnt(lambda a, b, c: np.sign(a - 0.3), seed) for seed in range(40)]
    assert np.mean([rule.count("<=") + rule.count(">") == 1 and "a " in rule for rule in rules]) >= 0.85


def test_a_rule_that_pays_only_after_two_questions_is_found():
    rule = learnt(lambda a, b, c: 2 * np.sign((a - 0.5) * (b - 0.5)), 0)
    assert (rule.count("a "), rule.count("b "), rule.count("c ")) == (2, 2, 0)
