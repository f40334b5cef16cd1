"""Small models from the textbooks, which `SCM.load` finds by name. Each is a model file in this folder."""

import tomllib
from functools import cache
from pathlib import Path


@cache
def files() -> dict[str, Path]:
    """Each model's file, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def names() -> dict[str, str]:
    """Each model's description, by name.

    >>> "simpson" in names()
    True
    """
    return {name: tomllib.loads(path.read_text("utf-8"))["description"].strip() for name, path in files().items()}
