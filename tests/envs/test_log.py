import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from woulda._base import columns
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError

TEXT = "arm,reward,prob,shop\na,1,.5,x\nb,0,.5,x\na,0,.25,y\nb,1,.75,y\na,1,.8,x\n"
ROLES = {"action": "arm", "reward": "reward", "propensity": "prob", "context": ["shop"]}


def load(folder, text):
    (folder / "log.csv").write_text(text)
    return Log(folder / "log.csv", **ROLES)


def test_columns_are_named_in_any_letter_case(tmp_path):
    log = load(tmp_path, TEXT.replace("arm,reward", "ARM,Reward"))
    assert log.table["arm"].to_list() == list("ababa")
    assert (log.episodes, log.rewards.tolist(), log.natural.any()) == (5, [1, 0, 0, 1, 1], False)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (",0,.25,y", "arm"),
        ("a,0,,y", "prob"),
        ("a,inf,.25,y", "reward"),
        ("a,lost,.25,y", "reward"),
        ('a,"1,200",.25,y', "reward"),
        ("a,0,0,y", "prob"),
        ("a,0,1.2,y", "prob"),
        ("a,0,-0.1,y", "prob"),
    ],
)
def test_a_bad_cell_is_refused_by_row_and_column(tmp_path, row, column):
    with pytest.raises(WouldaError, match=f"row 3 of the data, column '{column}'"):
        load(tmp_path, TEXT.replace("a,0,.25,y", row))


def test_a_number_that_may_hold_a_thousands_point_is_refused(tmp_path):
    with pytest.raises(WouldaError, match=r"row 2 .* '1\.200'.* thousands"):
        load(tmp_path, "arm;reward;prob;shop\na;1;0,5;x\nb;1.200;0,5;x\n")


@pytest.mark.parametrize(
    ("roles", "message"),
    [({"reward": "rewrd"}, "Did you mean 'reward'"), ({"context": "Reward"}, "both the reward and the context")],
)
def test_a_wrong_role_is_refused(tmp_path, roles, message):
    with pytest.raises(WouldaError, match=message):
        load(tmp_path, TEXT).replace(**roles)


def episodes(episode, terminated, **more):
    rows = {"e": episode, "a": [0, 0, 0], "r": [1, 2, 5], "done": terminated} | more
    return Log(rows, action="a", reward="r", episode="e", terminated="done", step="t" if more else None)


def test_one_step_episodes_count():
    log = episodes([1, 1, 2], [0, 1, 1])
    assert (log.episodes, len(log), log.returns(0.5).mean()) == (2, 3, 3.5)


def test_interleaved_and_shuffled_steps_are_put_in_order():
    assert episodes(["z", "y", "z"], [0, 1, 1]).returns(0.5).tolist() == [3.5, 2]
    assert episodes([1, 2, 1], [1, 0, 0], t=[1, 0, 0]).returns(0.5).tolist() == [5.5, 2]


def test_rows_after_an_ending_are_refused():
    with pytest.raises(WouldaError, match=r"row 2 .* more of its rows follow"):
        episodes([2, 1, 1], [0, 1, 1])


def test_pooled_logs_keep_their_episodes_apart_and_remember_what_was_imposed(tmp_path):
    observed = episodes([1, 1, 2], [0, 1, 0])
    tried = observed.replace(table=observed.table.with_columns(p=0.5), propensity="p")
    pooled = Log.pool(observed, tried)
    assert observed.pool(tried).table.equals(pooled.table)
    pooled.save(tmp_path / "pooled.csv")
    for log in (pooled, Log(tmp_path / "pooled.csv", **pooled.roles)):
        assert log.lengths.tolist() == [2, 1, 2, 1]
        assert log.natural.tolist() == [True] * 3 + [False] * 3
        assert log.ended.tolist() == [False, True, False] * 2
        assert log.table["propensity"].to_list() == [None] * 3 + [0.5] * 3


def test_a_label_that_first_appears_late_gets_its_own_code():
    values, codes = columns.encode(pl.Series(["b"] * 20_000 + ["a"]))
    assert (values.to_list(), codes[0], codes[-1]) == (["a", "b"], 1, 0)


@given(
    st.lists(
        st.tuples(st.integers(-2, 9), st.sampled_from("abc"), st.sampled_from([0.5, 1.5]), st.booleans()), min_size=1
    )
)
def test_codes_number_the_distinct_rows_in_order(rows):
    count, codes = columns.encode_rows(pl.DataFrame(rows, orient="row"), len(rows))
    distinct = sorted(set(rows))
    assert count == len(distinct)
    np.testing.assert_array_equal(codes, [distinct.index(row) for row in rows])


def test_logs_whose_labels_are_in_other_orders_can_be_pooled():
    tables = ({"arm": pl.Series(["a", "b"], dtype=pl.Enum(list(order))), "r": [0, 1]} for order in ("ab", "ba"))
    assert Log.pool(*(Log(table, action="arm", reward="r") for table in tables)).table["arm"].to_list() == list("abab")


def test_steps_are_ordered_by_their_dates_unless_day_and_month_are_in_doubt():
    rows = {"id": [1, 1], "day": ["01.02.2026", "31.01.2026"], "arm": [0, 1], "r": [0, 1]}
    assert Log(rows, action="arm", reward="r", episode="id", step="day").rewards.tolist() == [1, 0]
    with pytest.raises(WouldaError, match="year first"):
        Log(rows | {"day": ["01/02/2026", "02/01/2026"]}, action="arm", reward="r", episode="id", step="day")
