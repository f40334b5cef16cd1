import gzip

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from woulda._base import spreadsheets, tables
from woulda._base.tables import read_table, write_table
from woulda.errors import WouldaError

CLEAN = "arm,reward,prob\nNA,1,0.5\nNone,0,0.5\nNA,1200,0.25\n"
ROWS = [("NA", 1, 0.5), ("None", 0, 0.5), ("NA", 1200, 0.25)]
SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Sales, by arm\n\n" + CLEAN,
    "padded title": "\ufeffSales;;\r\n;;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\nNone", "\n\n,,\n  \nNone") + ",,\n\n",
    "empty first row": CLEAN.replace("prob\n", "prob\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "quoted decimal commas": 'arm,reward,prob\nNA,1,"0,5"\nNone,0,"0,5"\nNA,1200,"0,25"\n',
    "thousands commas": CLEAN.replace("1200", '"1,200.00"'),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200,00"),
    "thousands spaces": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1\xa0200,00"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


def saved(folder, content, name="log[1].csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("style", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one(tmp_path, style):
    table = read_table(saved(tmp_path, SAVED[style]))
    assert (table.columns, table.rows()) == (["arm", "reward", "prob"], ROWS)


def test_a_header_that_leaves_columns_unnamed_is_not_taken_for_a_title(tmp_path):
    assert read_table(saved(tmp_path, "a,r,,\nx,1,k,l\ny,2,k,l\nz,3,k,l\n"))["r"].to_list() == [1, 2, 3]


def test_a_skipped_title_is_reported(tmp_path, caplog):
    read_table(saved(tmp_path, SAVED["title"]))
    assert "Sales" in caplog.text


@pytest.mark.parametrize("name", ["log.csv", "log.CSV.gz", "log.parquet"])
def test_labels_come_back_unchanged(tmp_path, name):
    labels = ["1,5 mg", "[2, 4)", "NA", 'a "b"; c', "two\nlines", "=1+1", "'=1", "-", "é"]
    table = pl.DataFrame({"=dose": labels, "code": ["007"] * 8 + ["7"], "x": [-0.1] * 9, "ok": [True] * 9})
    write_table(table, tmp_path / name)
    assert_frame_equal(read_table(tmp_path / name), table)


def test_text_that_a_spreadsheet_would_run_is_written_as_text(tmp_path):
    write_table(pl.DataFrame({"@a": ["=1+1"], "b": [-1]}), tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_text() == "'@a,b\n'=1+1,-1\n"


@pytest.mark.parametrize(("separator", "late", "value"), [(",", "0.5", 0.5), (",", "none", "none"), (";", "0,5", 0.5)])
def test_a_late_cell_can_change_the_type_of_a_column(tmp_path, separator, late, value):
    table = read_table(saved(tmp_path, ("a|b\n" + "1|2\n" * 500).replace("|", separator) + f"1{separator}{late}\n"))
    assert (table.height, table["b"][-1]) == (501, value)


@pytest.mark.parametrize("late", ["7,007", '7,"007"', "7, 007", "007,7"])
@pytest.mark.parametrize("scanned", [1, 1 << 17])
def test_a_late_code_keeps_its_zeros(tmp_path, monkeypatch, late, scanned):
    monkeypatch.setattr(spreadsheets, "_SCANNED_BYTES", scanned)
    table = read_table(saved(tmp_path, "a,b\n" + "7,7\n" * 300 + late))
    assert set(table.row(0)) == {7, "7"} and set(table.row(-1)) == {7, "007"}


def test_labels_that_look_the_same_are_the_same(tmp_path):
    assert set(read_table(saved(tmp_path, "a,b\nle café,1\nle\xa0cafe\u0301,2\n"))["a"]) == {"le café"}


def test_a_failed_write_spares_the_old_file(tmp_path):
    path = saved(tmp_path, CLEAN)
    with pytest.raises(pl.exceptions.PolarsError):
        write_table(pl.DataFrame({"a": [b"bytes"]}), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (CLEAN, [path])


def test_a_point_among_decimal_commas_is_not_taken_for_a_decimal_point(tmp_path):
    assert read_table(saved(tmp_path, "a;b\n1.200;0,5\n3;0,5\n"))["a"].to_list() == ["1.200", "3"]


def test_a_list_of_numbers_does_not_make_a_thousand_a_decimal(tmp_path):
    assert read_table(saved(tmp_path, 'a,b\n"3,7","1,200"\n4,950\n')).rows() == [("3,7", "1,200"), ("4", "950")]


def test_pandas_tables_and_their_saved_index_are_read(tmp_path):
    frame = pd.DataFrame(
        {"arm": pd.Categorical(["NA", "None", "NA"]), "reward": [1, 0, 1200], "prob": [0.5, 0.5, 0.25]}
    )
    assert read_table(frame.astype({"reward": "Int64"})).rows() == ROWS
    assert read_table(saved(tmp_path, frame.to_csv())).select("arm", "reward", "prob").rows() == ROWS
    assert read_table(pd.DataFrame({"a": ["x", None], "b": [1.0, None]})).row(1) == (None, None)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        (CLEAN.encode("utf-16"), "a.csv", "not UTF-8"),
        (CLEAN + "b,1,0,5\n", "a.csv", "line 5 has 4 cells"),
        (CLEAN + "b,1,1\n" * 300 + "b,1,0,5\n", "a.csv", "one cell for each column"),
        ("a,a\n1,2\n", "a.csv", "repeats 'a'"),
        (CLEAN + "Total,1201,1.25\n", "a.csv", "row of totals"),
        (gzip.compress(CLEAN.encode())[:-9], "a.csv.gz", "Cannot read"),
        (CLEAN, "a.parquet", "Cannot read"),
        ("PK", "a.xlsx", "workbook"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, name, message):
    with pytest.raises(WouldaError, match=message):
        read_table(saved(tmp_path, content, name))


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_STORED_NUMBERS", 250)
    with pytest.raises(WouldaError, match="unpacks to over"):
        read_table(saved(tmp_path, gzip.compress(b"a\n" * 1000), "a.csv.gz"))
