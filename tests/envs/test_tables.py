import gzip
from datetime import date, datetime, time, timedelta

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

from woulda import Log, evaluate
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
    "bars": CLEAN.replace(",", "|"),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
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
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "a.csv", "image/png"),
        ("", "a.dta", "Stata"),
        ("", "a.SAV", "SPSS"),
        ("", "a.jsonl.gz", "JSON"),
        (CLEAN + "b,1,0,5\n", "a.csv", "line 5 has 4 cells"),
        (CLEAN + "b,1,1\n" * 300 + "b,1,0,5\n", "a.csv", "one cell for each column"),
        ("a,a\n1,2\n", "a.csv", "repeats 'a'"),
        (CLEAN + "Total,1201,1.25\n", "a.csv", "row of totals"),
        (gzip.compress(CLEAN.encode())[:-9], "a.csv.gz", "Cannot read"),
        (CLEAN, "a.parquet", "Cannot read"),
        ("PK", "a.xlsx", "workbook"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, name, message):
    with pytest.raises(WouldaError, match=message):
        read_table(saved(tmp_path, content, name))


def test_a_table_or_a_number_in_place_of_a_column_is_refused():
    for cells in (pd.DataFrame({"x": [1]}), pl.DataFrame({"x": [1]}), 2):
        with pytest.raises(WouldaError, match=r"Column 'a' holds one \w+. Give each column as a list"):
            read_table({"a": cells})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("label", ["café", "Köln", "£", "it’s €", "São Paulo"])
@pytest.mark.parametrize("plain_rows", [0, 70_000])
def test_what_excel_saves_needs_no_encoding(tmp_path, encoding, label, plain_rows):
    text = "city;n\r\n" + "x;1\r\n" * plain_rows + f"{label};2\r\n"
    assert read_table(saved(tmp_path, text.encode(encoding))).row(-1) == (label, 2)


def test_a_named_encoding_overrides_the_guess(tmp_path):
    path = saved(tmp_path, gzip.compress("a,b\nŁódź,1\n".encode("cp1250")), "a.csv.gz")
    assert read_table(path, encoding="cp1250").rows() == [("Łódź", 1)]
    for encoding, message in (("utf-8", "Name its encoding"), ("utf-16", "Name its"), ("polish", "no text encoding")):
        with pytest.raises(WouldaError, match=message):
            read_table(path, encoding=encoding)


def test_a_header_that_starts_like_zlib_data_is_a_header(tmp_path):
    assert read_table(saved(tmp_path, "x^2,a\n1,0\n4,1\n")).to_dict(as_series=False) == {"x^2": [1, 4], "a": [0, 1]}


def test_a_workbook_is_read_by_the_rules_of_csv(tmp_path, caplog):
    rows = [
        ["007", 1, 1 / 3, "NA", True, date(2026, 1, 31), datetime(2026, 1, 31, 9, 30), "a;b\tc"],
        ["12", 875, 1.361, 2, False, date(2026, 2, 1), datetime(2026, 2, 1), None],
    ]
    with xlsxwriter.Workbook(tmp_path / "log.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("Empty")
        sheet = workbook.add_worksheet("Sales")
        workbook.add_worksheet("Notes").write_column(0, 0, ["note", "none"])
        sheet.write(0, 1, "Sales by shop")
        for number, row in enumerate([list("abcdefgh"), *rows]):
            sheet.write_row(number + 2, 1, row)
    rows[0][3] = None
    table = read_table(tmp_path / "log.xlsx")
    assert (table.columns, table["b"].dtype) == (list("abcdefgh"), pl.Int64)
    assert [list(row) for row in table.rows()] == rows
    assert "read the sheet 'Sales'" in caplog.text
    assert read_table(tmp_path / "log.xlsx", sheet="Notes").rows() == [("none",)]
    with pytest.raises(WouldaError, match="Did you mean 'Notes'"):
        read_table(tmp_path / "log.xlsx", sheet="Note")


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["$54,500", "$875", "0"], [54500, 875, 0]),
        (["-$5.25", "($1,200.50)", "$-3", " $-   "], [-5.25, -1200.5, -3, 0]),
        (["1.234,50 €", "-12,00 €"], [1234.5, -12]),
        (["EUR 1 200", "EUR 3"], [1200, 3]),
        (["CHF 1'200.50", "NA"], [1200.5, None]),
        (["$1.359", "$2"], [1.359, 2]),
        (["7%", "54.5%", "1.125%", "-2 %"], [0.07, 0.545, 0.01125, -0.02]),
        (["12,5 %", ""], [0.125, None]),
        (["1,234,567", "875"], [1234567, 875]),
        (["NA", "1", ".", "−2"], [None, 1, None, -2]),
        (["2026-01-31", "NA"], [date(2026, 1, 31), None]),
        (["1/31/2026", "2/1/2026"], [date(2026, 1, 31), date(2026, 2, 1)]),
        (["31/01/26", "01/02/26"], [date(2026, 1, 31), date(2026, 2, 1)]),
        (["01.02.2026 09:30"], [datetime(2026, 2, 1, 9, 30)]),
        (["3-Feb-26"], [date(2026, 2, 3)]),
        (["February 3, 2026"], [date(2026, 2, 3)]),
        (["2026-01-31T09:30:00.5"], [datetime(2026, 1, 31, 9, 30, 0, 500_000)]),
        (["12/31/95", "1/2/05"], [date(1995, 12, 31), date(2005, 1, 2)]),
        (["19:42", "8:05", "NA"], [time(19, 42), time(8, 5), None]),
        (["8:33:00", "09:00:01.5"], [time(8, 33), time(9, 0, 1, 500_000)]),
        (["12:18:00 PM", "12:05 am", "1:00 p.m."], [time(12, 18), time(0, 5), time(13)]),
        (["26:30", "-0:45", "NA"], [timedelta(hours=26.5), timedelta(minutes=-45), None]),
        (["2 days 01:00:00", "-1 day, 23:00:00", "-1 days +22:00:00"], [timedelta(hours=h) for h in (49, -1, -2)]),
        (["1:10", "1:100"], None),
        (["NA", "EU", "."], None),
        (["NA", "NA"], None),
        (["$5", "€5"], None),
        (["5%", "5"], None),
        (["1.360 €", "875 €"], None),
        (["$0-$10", "$10-$20"], None),
        (["1/2/2026", "2/1/2026"], None),
    ],
)
def test_text_is_converted_only_if_every_cell_agrees(tmp_path, written, read):
    path = saved(tmp_path, "a,b\n" + "".join(f'"{cell}",x\n' for cell in written))
    assert read_table(path)["a"].to_list() == (read or written)


def test_a_tab_separated_file_takes_its_decimal_mark_from_any_row(tmp_path):
    rows = "a\tb\n" + "0\t875\n1\t1.360\n" * 200
    assert read_table(saved(tmp_path, rows))["b"][1] == "1.360"
    assert read_table(saved(tmp_path, rows + "1\t0.5\n"))["b"][1] == 1.36


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_STORED_NUMBERS", 250)
    with pytest.raises(WouldaError, match="unpacks to over"):
        read_table(saved(tmp_path, gzip.compress(b"a\n" * 1000), "a.csv.gz"))


def rows_where(condition, cells):
    table = {"x": cells * 2, "a": [0] * len(cells) + [1] * len(cells), "y": range(2 * len(cells))}
    found = evaluate(table, "always:1", among=condition, action="a", reward="y", context="x", estimators=["ipw"])
    return next(int(note.split()[6]) for note in found.notes if note.startswith("Every value")) // 2


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        (["2/13/55", "3/14/80"], "four digits"),
        (["13-Feb-69"], "four digits"),
        (["2/13/28", "3/14/75"], "four digits"),
        (["2/13/2026", "3/14/26"], "four digits"),
        (["24/01/31", "24/02/15"], "four digits"),
        (["2/13/55 09:30:00.1234"], "four digits"),
        (["59:30", "1:02:03"], "hours, minutes and seconds"),
        (["1:30 PM", "2:30"], "hours, minutes and seconds"),
        (["13:30 PM"], "hours, minutes and seconds"),
        (["08:30:00", "1900-01-01 02:00:00"], "times with no date"),
        ([*(f"{hour}:00" for hour in range(20)), "late"], "other cells are times"),
        (["1.304", "875"], "thousands or decimals"),
    ],
)
def test_cells_with_no_one_meaning_are_refused(cells, remedy):
    with pytest.raises(WouldaError, match=remedy):
        rows_where("a >= 0", cells)


def test_times_compare_with_times_in_any_spelling():
    assert rows_where("x > '1:00 PM'", ["9:30", "13:00", "19:42"]) == 1
    assert rows_where("x >= '9:30'", ["9:30:00", "26:00:00", "0:10:00"]) == 2
    assert rows_where("x == '80:20'", ["80:20", "50:50"]) == 1


def test_the_reading_tells_of_two_digit_years():
    log = Log({"day": ["3-Feb-26"], "a": [0], "y": [1]}, action="a", reward="y")
    assert log.reading("day") == "dates, from two-digit years"


def test_durations_survive_a_workbook_and_a_csv_file(tmp_path):
    waits = [timedelta(minutes=each) for each in (5, 1440, 3000.5)]
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "wait")
        days = [wait / timedelta(1) for wait in waits]
        sheet.write_column(1, 0, days, workbook.add_format({"num_format": "[h]:mm:ss"}))
    assert read_table(tmp_path / "log.xlsx")["wait"].to_list() == waits
    table = pl.DataFrame({"wait": [*waits, None, timedelta(microseconds=-7)], "at": time(9, 30)})
    write_table(table, tmp_path / "log.csv")
    assert_frame_equal(read_table(tmp_path / "log.csv"), table)
    with pytest.raises(WouldaError, match="such as minutes"):
        Log(table, action="at", reward="wait")


def test_one_cell_settles_the_decimal_mark_of_a_data_frames_text():
    numbers = [1.304, 0.126, -0.132, *(1.001 + each for each in range(10))]
    text = [f"{each:.3f}" for each in numbers]
    for cells in (text, [each.replace(".", ",") for each in text], [*text[:2], *numbers[2:]]):
        assert read_table(pd.DataFrame({"x": cells}))["x"].to_list() == pytest.approx(numbers)
    assert Log({"a": [0, 1], "y": text[:2]}, action="a", reward="y").rewards.tolist() == numbers[:2]


@pytest.mark.parametrize("cells", [["Y", "n", "NA"], ["Yes", "N", None], ["T", "F", "."]])
def test_a_reward_of_answers_is_one_and_zero(cells):
    assert Log({"a": [0, 1, 0], "y": cells}, action="a", reward="y").table["y"].to_list() == [1, 0, None]
