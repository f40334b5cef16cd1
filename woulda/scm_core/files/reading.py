"""Finding and reading a model file."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from woulda._base.files import Schema, read_toml, validate
from woulda.errors import WouldaError, suggest
from woulda.scm_core import textbook
from woulda.scm_core.files.bif import is_bif, read_bif
from woulda.scm_core.model import AS_WRITTEN, SCM

FORMAT = 1


class _ModelFile(Schema):
    format: int = FORMAT
    name: str | None = None
    description: str = ""
    coupling: str = AS_WRITTEN
    hidden: list[str] = []
    evidence: list[str] = []
    constants: dict[str, Any] = {}
    values: dict[str, list[Any]] = {}
    noise: dict[str, Any] = {}
    equations: dict[str, Any]
    initial: dict[str, Any] = {}
    interventions: dict[str, Any] = {}
    problem: dict[str, Any] = {}


def read_model(
    source: str | os.PathLike[str], parameters: Mapping[str, Any], roles: tuple[str, ...] = ()
) -> tuple[SCM, dict[str, Any]]:
    """A file's model and `[problem]` table. `parameters` replace constants or the coupling, or are `roles`."""
    path = locate(source, textbook.files(), "a model's name")
    if is_bif(path):
        scm = read_bif(path)
        changes = _changes(path, scm.constants, parameters, roles)
        return dataclasses.replace(scm, **changes) if changes else scm, {}
    return model_of(read_toml(path), path, parameters, roles)


def model_of(
    data: Mapping[str, Any], path: Path, parameters: Mapping[str, Any], roles: tuple[str, ...]
) -> tuple[SCM, dict[str, Any]]:
    """`read_model`, for the contents of a model file."""
    if data.get("format", FORMAT) != FORMAT:
        raise WouldaError(f"{path} has format {data['format']!r}, but this woulda reads format {FORMAT}. Upgrade it.")
    file = validate(_ModelFile, data, str(path))
    fields = {key: value for key, value in file if key not in ("format", "problem")}
    fields["name"] = path.stem if file.name is None else file.name
    fields |= _changes(path, file.constants, parameters, roles)
    try:
        return SCM(**fields), file.problem
    except WouldaError as error:
        raise WouldaError(f"{path}: {error}") from None


def is_model_file(path: Path) -> bool:
    """Whether a file is named as a model, and not as a graph's text."""
    return path.suffix.lower() == ".toml" or is_bif(path)


def locate(source: str | os.PathLike[str], named: Mapping[str, Path], kind: str) -> Path:
    """The file of one of the `named` models, or else a user's own path, which is never Python."""
    if not isinstance(source, str | os.PathLike):
        raise WouldaError(f"A model is loaded from a path or by name, not from {source!r:.60}.")
    if source in named:
        return named[str(source)]
    path = Path(source)
    if path.suffix == ".py":
        raise WouldaError(f"{path} is Python, and loading a model never runs code. Import it, and pass its Problem.")
    if not path.suffix and not os.path.isfile(path):  # noqa: PTH113, since Path.is_file raises on a long name
        raise WouldaError(f"{str(source)!r:.80} is neither a file nor {kind}. {suggest(source, named)}")
    return path


def _changes(
    path: Path, constants: Mapping[str, Any], parameters: Mapping[str, Any], roles: tuple[str, ...]
) -> dict[str, Any]:
    """The fields of the model that `parameters` replace."""
    changes: dict[str, Any] = {}
    for name, value in parameters.items():
        if name in constants:
            changes.setdefault("constants", dict(constants))[name] = value
        elif name == "coupling":
            changes[name] = value
        elif name not in roles:
            raise WouldaError(f"{path.name} has no constant {name!r}. {suggest(name, constants)}")
    return changes
