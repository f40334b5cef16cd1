"""An episode's replay depends on that episode, its place in the log and the seed, and on nothing else."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import woulda
from woulda import SCM, Problem

STEPS = 3


def hidden_chain(seed):
    """A hidden H moves by the action, and is read through O. The reward shows H only under action 1."""
    rng = np.random.default_rng(seed)
    tables = {"first": rng.dirichlet([2] * 3), "move": rng.dirichlet([1] * 3, (3, 2)), "read": rng.uniform(0.1, 0.9, 3)}
    equations = {
        "O": "bernoulli(read[prev(H)])",
        "X": "bernoulli(0.2 + 0.3 * prev(H))",
        "Y": "X * prev(H)",
        "H": "categorical(move[prev(H)][X])",
    }
    scm = SCM(constants=tables, initial={"H": "categorical(first)"}, hidden=["H"], equations=equations)
    return Problem(scm, action="X", reward="Y", observe="O", time_limit=STEPS), tables


@settings(max_examples=10)
@given(seed=st.integers(0, 999), logger=st.sampled_from(["natural", "uniform"]), size=st.integers(2, 12))
def test_an_episode_is_replayed_the_same_alone_as_in_any_batch_and_order(seed, logger, size):
    problem, _ = hidden_chain(seed)
    log = woulda.collect(problem, logger, size, seed=seed)
    whole = woulda.replay(problem, log, "always:1", draws=8, seed=1).returns
    episodes = log.table.partition_by("episode")
    for place in range(size):
        alone = woulda.replay(problem, log, "always:1", episode=place, draws=8, seed=1).returns[0]
        assert np.array_equal(alone, whole[place])
        first_draw = woulda.replay(problem, log, "always:1", episode=place, seed=1).returns[0, 0]
        assert first_draw == whole[place, 0]
        others = np.random.default_rng(place).integers(size, size=size + 3)
        others[place] = place
        mixed = pl.concat(episodes[other].with_columns(episode=at) for at, other in enumerate(others))
        found = woulda.replay(problem, log.replace(table=mixed), "always:1", draws=8, seed=1).returns
        assert np.array_equal(found[place], whole[place])


@settings(max_examples=5)
@given(seed=st.integers(0, 999))
def test_episodes_replayed_one_at_a_time_follow_the_enumerated_posterior(seed):
    """Had the first action been 1, the first reward would have been the first H."""
    problem, tables = hidden_chain(seed)
    log = woulda.collect(problem, "always:0", 1, seed=seed)
    readings, exact = [*log.table["O"], log.table["next_O"][-1]], np.zeros(3)
    for path in itertools.product(range(3), repeat=STEPS + 1):
        moves = [tables["move"][before, 0, after] for before, after in itertools.pairwise(path)]
        seen = [tables["read"][h] if o else 1 - tables["read"][h] for h, o in zip(path, readings, strict=True)]
        exact[path[0]] += tables["first"][path[0]] * np.prod(moves) * np.prod(seen)
    exact /= exact.sum()
    alone = [woulda.replay(problem, log, at={0: 1}, seed=each).value for each in range(150)]
    together = woulda.replay(problem, log, at={0: 1}, draws=20_000, seed=0).returns[0]
    for found in (np.array(alone), together):
        shares = (found[:, None] == np.arange(3)).mean(axis=0)
        assert (np.abs(shares - exact) <= 4 * np.sqrt(exact * (1 - exact) / len(found)) + 1 / len(found)).all()


@pytest.mark.parametrize("observe", [[], ["prev(S)"]])
def test_an_episode_with_bounds_and_several_roots_is_the_same_alone_as_in_its_log(observe):
    equations = {"X": "bernoulli(0.5)", "S": "max(0.5 * prev(S) + normal(X, 1), 0)", "Y": "min(abs(S + U), V)"}
    scm = SCM(noise={"U": "normal(0, 1)", "V": "uniform(0, 3)"}, initial={"S": "normal(0, 1)"}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe=observe, horizon=STEPS)
    log = woulda.collect(problem, "always:0", 6, seed=0)
    whole = woulda.replay(problem, log, "always:1", draws=3, seed=1).returns
    for place in range(6):
        alone = woulda.replay(problem, log, "always:1", episode=place, draws=3, seed=1).returns[0]
        np.testing.assert_allclose(alone, whole[place], rtol=1e-12)
