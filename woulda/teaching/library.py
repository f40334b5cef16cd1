"""The lessons that ship with the package, and the reader's own copies of them."""

import ast
import contextlib
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from woulda._base.saving import write_whole
from woulda.errors import WouldaError, import_extra, suggest


class Lesson(NamedTuple):
    """A marimo notebook, such as `04_casino.py`. Its docstring is its title."""

    path: Path

    @property
    def number(self) -> int:
        """Its place in the course."""
        number, _, _ = self.path.stem.partition("_")
        return int(number)

    @property
    def name(self) -> str:
        """One word for it."""
        _, _, name = self.path.stem.partition("_")
        return name

    @property
    def title(self) -> str:
        """What it is about."""
        return ast.get_docstring(ast.parse(self.path.read_bytes())) or self.name

    def copy_into(self, folder: Path) -> Path:
        """The reader's own copy. One that exists is theirs, and is never written over."""
        copy = folder / self.path.name
        if not copy.exists():
            write_whole(copy, self.path.read_bytes())
        return copy


def lessons() -> list[Lesson]:
    """All of them, in order: inside an installed package, or beside it in a clone."""
    package = Path(__file__).parents[1]
    folder = package / "lessons" if (package / "lessons").is_dir() else package.parent / "lessons"
    return [Lesson(path) for path in sorted(folder.glob("[0-9][0-9]_*.py"))]


def find(given: str) -> Lesson:
    """A lesson by its number or name.

    >>> find("4").name, find("casino").number
    ('casino', 4)
    """
    every = lessons()
    for lesson in every:
        if given.lower() in (str(lesson.number), f"{lesson.number:02}", lesson.name, lesson.path.stem):
            return lesson
    names = [lesson.name for lesson in every]
    raise WouldaError(
        f"There is no lesson {given!r:.60}. Give a number from 1 to {len(every)}, or a name. {suggest(given, names)}"
    )


def marimo(*arguments: object) -> list[str]:
    """A command line for the marimo of this same Python."""
    import_extra("marimo", "lessons", "A lesson")
    return [sys.executable, "-m", "marimo", *map(str, arguments)]


def serve(notebook: Path, port: int | None, browser: bool) -> int:
    """Open a notebook in marimo's editor, for this computer only, until it is stopped. Returns its status."""
    options = ["--skip-update-check", "--no-sandbox", "--config", "runtime.auto_instantiate=true"]
    if not browser:
        options.append("--headless")
    if port is not None:
        options += ["--port", str(port)]
    with subprocess.Popen(marimo("edit", notebook.resolve(), *options)) as server:
        while True:
            with contextlib.suppress(KeyboardInterrupt):  # marimo hears it too, and asks whether to stop
                return server.wait()
