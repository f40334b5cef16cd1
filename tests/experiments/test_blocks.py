import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from woulda.experiments.play import Scores
from woulda.experiments.results.blocks import Block, chain, missing, pooled

CURVES = np.random.default_rng(0).normal(5, 2, size=(200, 7))


def block(runs, offset=0):
    rows = CURVES[runs.start : runs.stop] + offset
    finals = {"regret": rows[:, -1], "no curve": rows[:, 0]}
    return Block.of(Scores(np.arange(1, 8), finals, {"regret": rows}, {}, {}), runs)


@given(runs=st.integers(2, 200), power=st.integers(0, 8))
def test_a_curve_is_the_same_to_the_bit_however_its_runs_are_cut(runs, power):
    whole, cut = block(range(runs)), pooled([block(part) for part in missing([], runs, 2**power)])
    np.testing.assert_equal(cut.curves["regret"], whole.curves["regret"])
    assert_array_equal(cut.finals["regret"], CURVES[:runs, -1])
    assert_allclose(cut.curve("regret"), [CURVES[:runs].mean(0), CURVES[:runs].std(0, ddof=1) / runs**0.5], 1e-6)


@given(runs=st.integers(2, 200), size=st.integers(1, 70))
def test_a_curve_s_standard_error_survives_a_large_offset(runs, size):
    _, error = pooled([block(part, offset=1e9) for part in missing([], runs, size)]).curve("regret")
    assert_allclose(error, CURVES[:runs].std(0, ddof=1) / runs**0.5, atol=1e-6)


@given(asks=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 16)), min_size=1, max_size=6))
def test_any_sequence_of_requests_is_covered_exactly_once(asks):
    finished = []
    for runs, size in asks:
        finished += list(missing(finished, runs, size))
        assert [run for part in chain(finished, runs) for run in part] == list(range(runs))


def test_a_block_comes_back_from_parquet_unchanged(tmp_path):
    written = block(range(3, 9))
    (tmp_path / "block").write_bytes(written.to_parquet())
    read = Block.read(tmp_path / "block", written.runs)
    np.testing.assert_equal(vars(read), vars(written))
