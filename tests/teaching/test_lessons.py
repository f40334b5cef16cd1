"""The lessons, their exercises and exports, and `woulda learn`."""

import ast
import re
import runpy
from types import SimpleNamespace

import pytest

import woulda
from woulda.teaching import exports, library

mo = pytest.importorskip("marimo")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("causallearn")

LESSONS = library.lessons()

# What each lesson's prose takes for granted, about the variables that it computes.
CLAIMS = {
    "seeing": lambda v: v.see < v.do == pytest.approx(v.all_days) and v.overall["open"] < v.overall["keyhole"],
    "graphs": lambda v: all(abs(front - true) < 0.02 < abs(seen - true) for seen, front, true in v.risks),
    "counterfactuals": lambda v: v.goes_blind == v.in_one_line == 0 and v.credit == pytest.approx([1 / 3, 1]),
    "casino": lambda v: v.race.mean("thompson with intent") < v.race.mean("thompson") / 5,
    "interventions": lambda v: (
        v.search.mean("parallel-bandit") < v.search.mean("successive-rejects") / 5
        and v.race.mean("pomis arms") < v.race.mean("mis arms") < v.race.mean("all arms")
    ),
    "logs": lambda v: (
        v.settled["ipw"].low < v.truth < v.settled["ipw"].high < v.fooled["doubly-robust"].low
        and abs(v.repaired["doubly-robust"].value - v.truth) < 0.02
        and v.doubts["tipping-point"].odds_ratio < v.real_odds
    ),
    "wind": lambda v: (
        v.falls == 0
        and v.fall_rate > 0.5
        and v.promised == pytest.approx(v.simulator.optimum.interventional, abs=1e-3)
        and v.delivered < v.real.optimum.interventional < v.promised
    ),
    "replay": lambda v: (
        v.race.mean("cf-gps", "final_return") > v.race.mean("mb-ps", "final_return")
        and abs(v.estimates["counterfactual"][3] - v.estimates["the truth"][3]) < 5
    ),
    "discovery": lambda v: (
        [str(edge) for edge in v.learned.undetermined] == ["fertiliser -- soil"]
        and v.usual[2] < v.usual[0]
        and v.mistakes[-1] < v.mistakes[0]
    ),
}


def run(path):
    outputs, variables = runpy.run_path(str(path))["app"].run()
    return outputs, SimpleNamespace(**variables)


def lightened(source):
    """A cell with fewer runs, and with the deep extra made to look absent, which tries lesson 7's other learner."""
    return source.replace("runs=runs", "runs=2").replace("stable_baselines3", "absent")


def test_there_are_nine_and_the_command_lists_them(cli):
    assert [(lesson.number, lesson.name) for lesson in LESSONS] == list(enumerate(CLAIMS, start=1))
    listed = cli("learn").out
    assert all(lesson.title in listed for lesson in LESSONS)
    listed.encode("cp1252")


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_a_lesson_runs_and_bears_out_its_prose(lesson):
    outputs, variables = run(lesson.path)
    assert CLAIMS[lesson.name](variables)
    feedback = [output for output in outputs if hasattr(output, "solution")]
    assert len(feedback) >= 2 and not any(each.right for each in feedback)
    for radio in (each for each in vars(variables).values() if isinstance(each, mo.ui.radio)):
        assert any(each.solution.startswith(f"{option}. ") for option in radio.options for each in feedback)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_a_lesson_uses_only_public_names(lesson):
    source = lesson.path.read_text(encoding="utf-8")
    assert not re.search(r"from woulda|import woulda\.", source)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "woulda" or node.attr in woulda.__all__


def test_the_solutions_to_the_coding_exercises_are_accepted(tmp_path):
    source = library.find("casino").path.read_text(encoding="utf-8")
    for blank, solution in {
        '"X": "bernoulli(0.5)",  #': '"X": "tired",  #',
        '"bernoulli(generous)"': '"bernoulli(stingy if X == tired else generous)"',
        '["one for all occasions"]': "[intent]",
    }.items():
        assert source.count(blank) == 1
        source = source.replace(blank, solution)
    (tmp_path / "solved.py").write_text(source, encoding="utf-8")
    _, variables = run(tmp_path / "solved.py")
    assert variables.casino_feedback.right and variables.agent_feedback.right


def test_every_export_runs_from_top_to_bottom_in_jupyter(tmp_path, cli):
    """One kernel, emptied between lessons, plays them all: starting it is most of the cost."""
    nbclient = pytest.importorskip("nbclient")
    assert cli("learn", "--export", "ipynb", "--folder", tmp_path).status == 0
    book, files = nbformat.v4.new_notebook(), sorted(tmp_path.glob("*.ipynb"))
    assert len(files) == len(LESSONS)
    for file in files:
        exported = nbformat.read(file, 4)
        nbformat.validate(exported)
        sources = ["%reset -f", *(cell.source for cell in exported.cells if cell.cell_type == "code")]
        book.cells += [nbformat.v4.new_code_cell(lightened(text)) for text in sources]
    book.cells.append(nbformat.v4.new_code_cell("woulda.play('greedy-casino')"))  # with no keyboard
    nbclient.NotebookClient(book, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.data for cell in book.cells for output in cell.outputs if "data" in output]
    markup = "".join(data.get("text/html", "") + data.get("text/markdown", "") for data in shown)
    assert markup.count("Predict.") >= len(LESSONS) and markup.count("<img") >= len(LESSONS)
    assert not re.search("<marimo-(?!ui-element)", markup)


def test_a_page_holds_the_readers_own_copy_and_needs_no_network(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    copy = library.find("3").copy_into(tmp_path)
    copy.write_bytes(copy.read_bytes().replace(b"A doctor", "A Zürich doctor".encode()))
    assert cli("learn", "counterfactuals", "--export", "html", "--folder", tmp_path).status == 0
    page = (tmp_path / "03_counterfactuals.html").read_text(encoding="utf-8")
    for part in ("A Zürich doctor", "eyes.abduct(", "Correction for the group", "☐ Yes", "Show the answer", "<svg"):
        assert part in page
    assert "<script" not in page and set(re.findall(r"src=.(.{5})", page)) == {"data:"}

    again = cli("learn", "3", "--export", "html", "--folder", tmp_path)
    assert again.status == 2 and "--replace" in again.err


def test_opening_a_lesson_again_keeps_the_readers_edits(tmp_path, cli, monkeypatch):
    opened = []
    monkeypatch.setattr(library, "serve", lambda notebook, port, browser: opened.append(notebook) or 0)
    monkeypatch.chdir(tmp_path)
    assert cli("learn", "4").status == 0
    assert opened[0].read_bytes() == library.find("4").path.read_bytes()
    opened[0].write_text("my work")
    assert cli("learn", "Casino").status == 0
    assert opened[1].read_text() == "my work"


@pytest.mark.parametrize(
    "arguments, message",
    [(["10"], "from 1 to 9"), (["casion"], "Did you mean 'casino'"), (["1", "--export", "pdf"], "'html', 'ipynb'")],
)
def test_slips_are_explained(cli, tmp_path, arguments, message):
    done = cli("learn", *arguments, "--folder", tmp_path)
    assert done.status == 2 and message in done.err
    assert not list(tmp_path.iterdir())


def test_a_widget_is_written_out_with_its_value_as_text():
    assert "<strong>0.25</strong>" in exports.still(mo.ui.slider(0, 1, 0.05, value=0.25).text)
    assert "<strong>40</strong>" in exports.still(mo.ui.slider(steps=[10, 40], value=40).text)
    assert "☐ a &lt; b<br>☑ it&#x27;s" in exports.still(mo.ui.radio(["a < b", "it's"], value="it's").text)


@pytest.mark.parametrize(
    "given, right, verdict",
    [
        *((text, 0.25, True) for text in ("0.25", " 25 % ", ".252", "0,25", 0.25)),
        *((text, 0.25, False) for text in ("25", "a quarter", "nan", "1e999", 0)),
        ("−2", -2.0, True),
        ("0", 0.0, True),
        (["b", "a"], {"a", "b"}, True),
        (["a"], {"a", "b"}, False),
        (False, True, False),
        *((nothing, "yes", None) for nothing in (None, "", [])),
    ],
)
def test_answers_are_marked(given, right, verdict):
    feedback = woulda.check_answer(given, right, hint="<hint>", why="`<why>`")
    assert feedback.right is verdict
    assert ("<why>" in feedback.message) == bool(verdict)
    assert "<hint>" not in feedback._repr_html_() and "<code>&lt;why&gt;</code>" in feedback._repr_html_()
