"""Model files: finding one, reading its fields, and writing one that loads as the same model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from woulda._base.files import Schema, read_toml, validate
from woulda._base.saving import write_whole
from woulda.errors import WouldaError, suggest
from woulda.scm_core import textbook
from woulda.scm_core.base import AS_WRITTEN, TABLES, BaseSCM
from woulda.scm_core.bif import is_bif, read_bif
from woulda.scm_core.fitted import Fitted

FORMAT = 1


class ModelFile(NamedTuple):
    """What a file holds: the arguments of `SCM`, and its `[problem]` table."""

    path: Path
    fields: dict[str, Any]
    problem: dict[str, Any]


class _ModelSchema(Schema):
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
    fitted: Fitted | None = None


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


def read_model_file(source: str | os.PathLike[str]) -> ModelFile:
    """A TOML or BIF file, or the file of a textbook model."""
    path = locate(source, textbook.files(), "a model's name")
    if is_bif(path):
        return ModelFile(path, read_bif(path), problem={})
    return check_contents(read_toml(path), path)


def check_contents(contents: Mapping[str, Any], path: Path) -> ModelFile:
    """The contents of a TOML file, if they have the keys of a model."""
    if contents.get("format", FORMAT) != FORMAT:
        raise WouldaError(
            f"{path} has format {contents['format']!r}, but this woulda reads format {FORMAT}. Upgrade it."
        )
    file = validate(_ModelSchema, contents, str(path))
    fields = {key: value for key, value in file if key not in ("format", "problem")}
    fields["name"] = path.stem if file.name is None else file.name
    return ModelFile(path, fields, file.problem)


def changed_fields(file: ModelFile, parameters: Mapping[str, object], roles: tuple[str, ...]) -> dict[str, Any]:
    """The file's fields, with `parameters` in the place of constants or the coupling. Any others must be `roles`."""
    constants = dict(file.fields["constants"])
    fields = {**file.fields, "constants": constants}
    for name, value in parameters.items():
        if name in constants:
            constants[name] = value
        elif name == "coupling":
            fields[name] = value
        elif name not in roles:
            raise WouldaError(f"{file.path.name} has no constant {name!r}. {suggest(name, constants)}")
    if fields.get("fitted"):
        fields["fitted"] = fields["fitted"].without(parameters)
    return fields


def write_model(scm: BaseSCM, path: str | os.PathLike[str], problem: Mapping[str, Any] | None = None) -> None:
    """Write a model, and a `[problem]` table if there is one. An existing file is replaced whole or not at all."""
    path = Path(path)
    if path.suffix.lower() != ".toml":
        raise WouldaError(f"Cannot write {path}: a model is saved as TOML. End the name with .toml.")
    text = tomli_w.dumps(model_contents(scm, problem))
    try:
        write_whole(path, text.encode())
    except UnicodeError as error:
        raise WouldaError(f"Cannot write {path}: some of its text is not Unicode ({error}). Retype it.") from error


def model_contents(scm: BaseSCM, problem: Mapping[str, Any] | None) -> dict[str, Any]:
    """What a model's file holds, in the types that TOML and JSON share."""
    contents = {
        "format": FORMAT,
        "name": scm.name,
        "description": scm.description,
        "coupling": "" if scm.coupling == AS_WRITTEN else scm.coupling,
        "hidden": scm.hidden,
        "evidence": [str(evidence) for evidence in scm.evidence],
        **{table: getattr(scm, table) for table in TABLES},
        "problem": problem,
        "fitted": scm.fitted and scm.fitted.model_dump(exclude_defaults=True),
    }
    return {key: _storable(key, value) for key, value in contents.items() if value or key == "name"}


def _storable(name: str, value: object) -> object:
    """`value` in the types that TOML has."""
    if isinstance(value, Mapping):
        return {key: _storable(key, item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_storable(name, item) for item in value]
    if callable(value):
        raise WouldaError(
            f"Cannot save {name}: its equation is a Python function, and a model file holds no code. Write it as an "
            "expression, or keep the script that builds the model."
        )
    return value if type(value) in (str, int, float, bool) else np.asarray(value).tolist()
