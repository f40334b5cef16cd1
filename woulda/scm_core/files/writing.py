"""Writing a model file that loads as the same model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from woulda._base.saving import write_whole
from woulda.errors import WouldaError
from woulda.scm_core.files.reading import FORMAT
from woulda.scm_core.model import AS_WRITTEN, SCM, TABLES


def write_model(scm: SCM, path: str | os.PathLike[str], problem: Mapping[str, Any] | None = None) -> None:
    """Write a model, and a `[problem]` table if there is one. An existing file is replaced whole or not at all."""
    path = Path(path)
    if path.suffix.lower() != ".toml":
        raise WouldaError(f"Cannot write {path}: a model is saved as TOML. End the name with .toml.")
    text = tomli_w.dumps(model_contents(scm, problem))
    try:
        write_whole(path, text.encode())
    except UnicodeError as error:
        raise WouldaError(f"Cannot write {path}: some of its text is not Unicode ({error}). Retype it.") from error


def model_contents(scm: SCM, problem: Mapping[str, Any] | None) -> dict[str, Any]:
    """What a model's file holds, in the types that TOML and JSON share."""
    contents = {
        "format": FORMAT,
        "name": scm.name,
        "description": scm.description,
        "coupling": "" if scm.coupling == AS_WRITTEN else scm.coupling,
        "hidden": scm.hidden,
        "evidence": scm.evidence,
        **{table: getattr(scm, table) for table in TABLES},
        "problem": problem,
    }
    return {key: _plain(key, value) for key, value in contents.items() if value or key == "name"}


def _plain(name: str, value: Any) -> Any:
    """`value` in the types that TOML has."""
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if callable(value):
        raise WouldaError(
            f"Cannot save {name}: its equation is a Python function, and a model file holds no code. Write it as an "
            "expression, or keep the script that builds the model."
        )
    return value if type(value) in (str, int, float, bool) else np.asarray(value).tolist()
