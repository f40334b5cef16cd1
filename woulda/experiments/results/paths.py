"""Keeping the author's folders out of results, which are made to be shared."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from woulda._base.fingerprint import fingerprint

_STORED = "path:"  # marks a path in a recipe
_START = r"(?<![\w.~-])"
_SLASH = r"[/\\]+"
_NAME = r"""[^\s/\\'"]+"""
_ANY_HOME = rf"/(?:home|Users)/{_NAME}|/root|[A-Za-z]:{_SLASH}Users{_SLASH}(?:[\w .-]+(?={_SLASH})|{_NAME})"
_LIBRARY = re.compile(r'(?<=File ")[^"\n]*[/\\](?:site|dist)-packages[/\\]')
_ROOT = rf"(?:[A-Za-z]:)?{_SLASH}(?![\d.]+[/\\]|\s)"
_FRAME = re.compile(rf'(?<=File "){_ROOT}[^"\n]*[/\\](?=[^"\n/\\]+[/\\][^"\n/\\]+")')
_DEEP_PATH = re.compile(  # Only one in quotes may have spaces.
    rf"""(?<=(['"])){_ROOT}[^'"\n]*(?=\1)|(?<![^\s'"(=\[]){_ROOT}(?:{_NAME}{_SLASH}){{2,}}{_NAME}"""
)


@functools.lru_cache(maxsize=16)
def _prefixes(folder: Path, *patterns: str) -> re.Pattern[str]:
    """Matches this folder or any of the `patterns`, with the slash that follows."""
    spellings = {each for each in (folder.absolute(), folder.resolve()) if each != each.parent}
    texts = sorted(map(str, spellings), key=len, reverse=True)
    own = [_SLASH.join(map(re.escape, re.split(_SLASH, text))).replace(_SLASH, r"[/\\]{1,2}") for text in texts]
    return re.compile(rf"{_START}(?:{'|'.join([*own, *patterns])})(?:({_SLASH})|(?![\w-]))")


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111, since Path.home raises where there is none


def without_home(text: str, folder: Path | None = None) -> str:
    """A text whose paths start below the home folder, or below `folder`."""
    if "/" not in text and "\\" not in text:
        return text
    home = _home()
    if folder and not home.is_relative_to(folder.absolute()):
        text = _prefixes(folder.absolute()).sub(lambda found: "" if found[1] else ".", text)
    return _prefixes(home, _ANY_HOME).sub(lambda found: "" if found[1] else "~", text)


def scrubbed(text: str, folder: Path | None = None) -> str:
    """A label, a message or a traceback, with no more of a path than tells which file is meant.

    Paths that differ stay apart, as in `short`, but for those of a traceback's frames.

    >>> scrubbed('File "/opt/code/study/mine.py" cannot read /mnt/disk/logs/may.csv')
    'File "study/mine.py" cannot read logs-11ce/may.csv'
    """
    if "/" not in text and "\\" not in text:
        return text
    text = _FRAME.sub("", without_home(_LIBRARY.sub("", text), folder))
    return _DEEP_PATH.sub(lambda found: _last_two(found[0]) or found[0], text)


def is_absolute(text: str) -> bool:
    """Whether it is an absolute path, on any system."""
    return bool(re.match(r"/[^\s/]|[A-Za-z]:[/\\]|\\\\\w", text))


def short(text: str, folder: Path | None = None) -> str:
    """An absolute path as one that could lie beside an experiment file. Any other text only loses the home folder.

    Outside of both folders, a hash stands for all but the last two names, so that files stay apart.

    >>> short("/home/ada/logs/may.csv"), short("/mnt/disk/logs/may.csv")
    ('logs/may.csv', 'logs-11ce/may.csv')
    """
    kept = without_home(text, folder)
    if not is_absolute(text):
        return kept
    return (_last_two(text) if kept == text else None) or "/".join(_names(kept))


def _names(path: str) -> list[str]:
    return [name for name in re.split(_SLASH, path) if name and not name.endswith(":")]


def _last_two(path: str) -> str | None:
    """The end of a path that has more than two names, with a hash of the rest."""
    names = _names(path)
    return f"{names[-2]}-{fingerprint(names[:-2])[:4]}/{names[-1]}" if len(names) > 2 else None


def stored(text: str, results: Path) -> str:
    """A path as a folder of `results` keeps it: from there, or from `~` where the way would spell out the home."""
    if not is_absolute(text):
        return without_home(text)
    path, start = Path(text), results.resolve()
    for home in (_home(), _home().resolve()):
        if path.is_relative_to(home) and not start.is_relative_to(home):
            return _STORED + ("~" / path.relative_to(home)).as_posix()
    try:
        return _STORED + Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # It is on another drive.
        return text


def located(text: str, results: Path) -> str:
    """The reverse of `stored`. If the folder has moved away from a file, that is looked for in the working folder."""
    if not text.startswith(_STORED):
        return text
    way = Path(text.removeprefix(_STORED))
    expected = _home().joinpath(*way.parts[1:]) if way.parts[:1] == ("~",) else results.resolve() / way
    places = [expected, *(Path(*way.parts[start:]) for start in range(len(way.parts)))]
    return os.path.abspath(next(filter(os.path.exists, places), expected))  # noqa: PTH100


def in_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Plain data with each of its texts changed, keys included."""
    if isinstance(value, dict):
        return {in_texts(key, change): in_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [in_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
