"""The manual builds, and its examples run.

A page's blocks run top to bottom in an empty folder. One with `title="NAME"` is written to that file, a `python` one
is executed, and in an `sh` one each line that starts with `woulda ` is run and must succeed.

A comment after an expression or a command states its figures if it starts with a number or a literal, or has one after
its last colon. Those must be among what is shown, in order, to within one unit of their last digit.
"""

import ast
import contextlib
import importlib
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest

import woulda
from woulda.agents.registry import built_in
from woulda.envs import catalogue_index
from woulda.experiments import studies
from woulda.scm_core import textbook

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r'^( *)```(?P<language>\w*)(?: title="(?P<title>[^"]+)")?.*\n(?P<text>(?s:.*?))^\1```$', re.MULTILINE
)
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e-?\d+)?")
FIGURES = re.compile(r"(about )?-?\d|[{(]")


def examples(page):
    """Each step of a page, as its kind, its line and its content."""
    source = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(source):
        line = source.count("\n", 0, block.start("text")) + 1
        text = re.sub(f"(?m)^{block[1]}", "", block["text"])
        if block["title"]:
            yield "file", line, (block["title"], text)
        elif block["language"] == "python":
            yield "python", line, text
        elif block["language"] == "sh":
            for command in text.replace("\\\n", " ").splitlines():
                if command.startswith("woulda "):
                    yield "command", line, command


def check_figures(line, shown, place):
    comment = line.partition("  # ")[2]
    stated = comment if FIGURES.match(comment) else comment.rpartition(": ")[2]
    if not FIGURES.match(stated):
        return
    numbers = map(float, NUMBER.findall(shown))
    for figure in NUMBER.findall(stated.partition(", where")[0]):
        unit = 10.0 ** -len(figure.partition(".")[2]) if "." in figure else 1e-9
        assert any(abs(number - float(figure)) <= unit for number in numbers), f"{place} says {figure}, not {shown}"


def run_python(source, page, namespace):
    lines = source.splitlines()
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.Expr):
            exec(compile(ast.Module([statement], []), page, "exec"), namespace)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            value = eval(compile(ast.Expression(statement.value), page, "eval"), namespace)
        shown = printed.getvalue() or repr(value)
        check_figures(lines[statement.end_lineno - 1], shown, f"{page.name}:{statement.end_lineno}")


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The namespace of a user's script in an empty folder. What it imports from there is forgotten afterwards."""
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield vars(module)
    plt.close("all")
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.stem)
def test_the_examples_run(page, script, cli):
    for kind, line, content in examples(page):
        if kind == "file":
            Path(content[0]).write_text(content[1], encoding="utf-8")
        elif kind == "python":
            run_python("\n" * (line - 1) + content, page, script)  # a traceback shows the page's line
        else:
            ended = cli(*shlex.split(content, comments=True)[1:])
            assert ended.status == 0, f"{page.name}:{line}: {content}\n{ended.err}"
            check_figures(content, ended.out, f"{page.name}:{line}")


@pytest.mark.parametrize(
    ("comment", "shown", "right"),
    [
        ("seeing: 0.15", "0.1504", True),
        ("0.15", "0.17", False),
        ("1, 2", "2 1", False),
        ("{'a': 12}", "{'a': 8}", False),
    ],
)
def test_a_wrong_figure_is_noticed(comment, shown, right):
    with contextlib.nullcontext() if right else pytest.raises(AssertionError):
        check_figures(f"value  # {comment}", shown, "here")


def test_the_table_of_sequential_problems_has_their_optima():
    page = (ROOT / "docs" / "sequential.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `([\w-]+)` \| (-?[\d.]+) \| (-?[\d.]+) \| (-?[\d.]+) \|", page)
    assert rows
    for name, *figures in rows:
        best = woulda.Problem.load(name).optimum
        assert [best.observational, best.interventional, best.counterfactual] == pytest.approx(
            list(map(float, figures)), abs=5e-4
        )


def test_the_manual_builds_with_no_warning_and_lists_everything(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    pages = {page.stem: page.read_text(encoding="utf-8") for page in tmp_path.glob("*.html")}
    entries = {
        "catalogue": [*catalogue_index.names(), *textbook.names()],
        "agents": built_in(),
        "api": [f"woulda.{name}" for name in woulda.__all__],
    }
    assert not [name for page, names in entries.items() for name in names if f'id="{name}"' not in pages[page]]
    assert not [page for page, html in pages.items() if re.search(r'<(script|link|img)[^>]+="(https?:)?//', html)]


def test_every_study_is_among_the_reproductions():
    page = (ROOT / "docs" / "reproductions.md").read_text(encoding="utf-8")
    linked, measured = re.findall(r"`(.+?)`", page.partition("\n## ")[0]), re.findall(r"measured: (\S+)", page)
    assert set(studies.names()) <= {*linked, *measured}


def test_the_stated_limits_are_the_constants_in_the_code():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    limits = re.findall(r"([\d,]+) <!-- ([\w.]+)\.(\w+)(?: \* (\d+))?(?: / (\d+))? -->", page)
    assert len(limits) == page.count("\n| ") - page.count("\n|---")  # every row but the headers
    for figure, module, name, times, cost in limits:
        constant = getattr(importlib.import_module(f"woulda.{module}"), name)
        assert figure == f"{constant * int(times or 1) // int(cost or 1):,}", f"{module}.{name}"
