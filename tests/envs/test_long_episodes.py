"""Episodes that never end, or end late, and queries on long unrolled models."""

import tracemalloc

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.envs import rollout


def traced(work):
    """What a call returns, and the most megabytes that it holds."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def door(natural="bernoulli(0.5)", **roles):
    """An episode ends when the action is 1."""
    scm = SCM(initial={"S": "0"}, values={"X": [0, 1]}, equations={"X": natural, "S": "X", "Y": "prev(S) - 1"})
    return Problem(scm, action="X", reward="Y", terminal="S", observe="prev(S)", discount=0.9, **roles)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(rollout, "MAX_OBJECTS", 3000)
    monkeypatch.setattr(rollout, "_FIRST_BUDGET", 2**20)


def test_endless_episodes_are_refused_in_little_memory(small_limits):
    problem = door()
    log = woulda.collect(problem, "natural", 1000, seed=0)

    def refused():
        with pytest.raises(WouldaError, match="did not end in 3,000 steps"):
            woulda.collect(problem, "always:0", seed=0)
        with pytest.raises(WouldaError, match="did not end in 3,000 steps"):
            woulda.replay(problem, log, "always:0", seed=0)

    assert traced(refused)[1] < 10  # All their steps would take 150.
    with pytest.raises(WouldaError, match="did not end in 3,000 steps"):
        woulda.run(door("0"), "auto", runs=1, steps=10, logs={"observational": 1000}, progress=False)


def test_one_endless_episode_among_many_is_found(small_limits):
    scm = SCM(initial={"B": "bernoulli(0.001)"}, equations={"B": "prev(B)", "X": "bernoulli(0.5)", "S": "X > B"})
    with pytest.raises(WouldaError, match="did not end"):
        woulda.collect(Problem(scm, action="X", reward="S", terminal="S"), "natural", 20_000, seed=0)


def test_episodes_too_long_to_keep_are_refused_before_they_are_played():
    with pytest.raises(WouldaError, match="too long for so many"):
        woulda.collect(door(time_limit=1_000_000), "always:0", 1_000_000, seed=0)
    with pytest.raises(WouldaError, match="too long for so many"):
        woulda.collect(Problem.load("medical", horizon=1_000_000), "always:0", 1000, seed=0)


def test_long_episodes_that_end_are_the_same_as_under_a_time_limit(small_limits):
    def waiting(obs, intent, t):
        """It counts the steps itself."""
        waiting.steps = 0 if t.max() == 0 else waiting.steps + 1
        return np.full(len(t), int(waiting.steps == 300))

    rare = "bernoulli(0.01)"
    for policy in ("natural", waiting):
        log, limited = (
            woulda.collect(door(rare, **limit), policy, 300, seed=0) for limit in ({}, {"time_limit": 3000})
        )
        assert log.table.equals(limited.table)
        again = woulda.replay(door(rare), log, seed=0)
        np.testing.assert_allclose(again.returns[:, 0], again.factual)
    assert (log.lengths == 301).all()


def test_an_episode_that_was_cut_off_is_replayed_though_it_would_never_end():
    log = woulda.collect(door("0", time_limit=3), "natural", 5, seed=0)
    assert woulda.replay(door("0"), log, seed=0).value == pytest.approx(-2.71)


@pytest.mark.parametrize("steps", [300, 1000])
def test_a_query_on_a_long_walk_takes_little_memory(steps):
    walk, last = SCM(initial={"S": "0"}, equations={"S": "prev(S) + bernoulli(0.5)"}).unroll(steps), f"S_{steps - 1}"
    answer, megabytes = traced(lambda: walk.query(f"E[{last}[S_0=0] | {last}={steps // 2}]", samples=500))
    assert answer.value == pytest.approx(steps / 2 - 0.5, abs=4 * answer.stderr)
    assert megabytes < 100  # The tables of all steps would take 150, or 5,000.


@pytest.mark.parametrize(
    ("step", "evidence"),
    [
        ("prev(S)", "S_599=1"),
        ("prev(S) if normal(0, 1) > 0 else prev(S) if bernoulli(0.5) else prev(S)", "S_599=1"),
        ("prev(S) - min(prev(S), uniform(-1, 0.001)) * 1e-9", "S_599 > 0.5"),
    ],
)
def test_evidence_reaches_back_through_a_long_chain(step, evidence):
    scm = SCM(initial={"U": "normal(0, 1)", "S": "bernoulli(U > 0)"}, equations={"S": step}).unroll(600)
    answer = scm.query(f"E[U_init | {evidence}]", samples=1000)
    assert answer.value == pytest.approx(np.sqrt(2 / np.pi), abs=4 * answer.stderr)
