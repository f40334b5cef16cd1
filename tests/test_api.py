"""The public names are typed and described, and the package has one class of each name."""

import ast
import collections
import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from test_docs import ROOT, examples

import woulda

PACKAGE = Path(woulda.__file__).parent


def functions():
    """Each public function, constructor, method and property, with the docstring that describes it."""
    for name in woulda.__all__:
        public = getattr(woulda, name)
        if not inspect.isclass(public):
            yield pytest.param(public, inspect.getdoc(public), id=name)
            continue
        for member, found in inspect.getmembers_static(public):
            found = found.func if isinstance(found, functools.cached_property) else found
            function = getattr(found, "fget", None) or getattr(found, "__func__", found)
            if inspect.isfunction(function) and function.__module__.startswith("woulda."):
                if member == "__init__":
                    yield pytest.param(function, f"{inspect.getdoc(public)}\n{function.__doc__}", id=name)
                elif not member.startswith("_"):
                    yield pytest.param(function, inspect.getdoc(function), id=f"{name}.{member}")


@pytest.mark.parametrize(("function", "docstring"), list(functions()))
def test_every_parameter_is_typed_and_described(function, docstring):
    signature = inspect.signature(function)
    parameters = [each for name, each in signature.parameters.items() if name not in ("self", "cls")]
    assert docstring
    assert not [each.name for each in parameters if not re.search(rf"(?m)^\s+\**{each.name}:", docstring)]
    for annotation in (*(each.annotation for each in parameters), signature.return_annotation):
        assert annotation is not signature.empty
        assert not re.search(r"\bAny\b", re.sub(r"ndarray\[.*dtype\[[\w.]+\]\]", "", str(annotation)))


def test_the_quick_start_passes_strict_mypy(tmp_path):
    pages = ROOT / "README.md", ROOT / "docs" / "index.md"
    for page in pages:
        script = "".join(content for kind, _, content in examples(page) if kind == "python")
        (tmp_path / f"{page.stem.lower()}.py").write_text(script, encoding="utf-8")
    command = [sys.executable, "-m", "mypy", "--strict", *tmp_path.glob("*.py")]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py"))
    names = [node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
