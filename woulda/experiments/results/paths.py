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
_DEEP_FOLDERS = re.compile(rf"""(?<![^\s'"(=\[])(?:[A-Za-z]:)?{_SLASH}(?:{_NAME}{_SLASH})+(?={_NAME}{_SLASH}{_NAME})""")


@functools.lru_cache(maxsize=16)
def _prefixes(*folders: Path) -> re.Pattern[str]:
    """Matches these folders and anybody's home, with the slash that follows."""
    spellings = {each for folder in folders for each in (folder.absolute(), folder.resolve()) if each != each.parent}
    texts = sorted(map(str, spellings), key=len, reverse=True)
    own = [_SLASH.join(map(re.escape, re.split(_SLASH, text))).replace(_SLASH, r"[/\\]{1,2}") for text in texts]
    return re.compile(rf"{_START}(?:{'|'.join([*own, _ANY_HOME])})(?:({_SLASH})|(?![\w-]))")


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111, since Path.home raises where there is none


def without_home(text: str, folder: Path | None = None) -> str:
    """A text whose paths start below the home folder, or below `folder`."""
    if "/" not in text and "\\" not in text:
        return text
    home = _home()
    inner = [folder] if folder and not home.is_relative_to(folder.absolute()) else []
    return _prefixes(home, *inner).sub(lambda found: "" if found[1] else "~", text)


def scrubbed(text: str, folder: Path | None = None) -> str:
    """A label, a message or a traceback, with no more of a path than tells which file is meant.

    >>> scrubbed("File '/home/ada/study/mine.py' cannot read /mnt/disk/logs/may.csv")
    "File 'study/mine.py' cannot read logs/may.csv"
    """
    if "/" not in text and "\\" not in text:
        return text
    return _DEEP_FOLDERS.sub("", without_home(_LIBRARY.sub("", text), folder))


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
    names = [name for name in re.split(_SLASH, kept) if name and not name.endswith(":")]
    if kept == text and len(names) > 2:
        names = [f"{names[-2]}-{fingerprint(names[:-2])[:4]}", names[-1]]
    return "/".join(names)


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
