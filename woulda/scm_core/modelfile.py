"""Model files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from woulda.errors import WouldaError, suggest
from woulda.files import Schema, read_toml, validate
from woulda.scm_core.model import SCM

FORMAT = 1


class _ModelFile(Schema):
    format: int = FORMAT
    name: str | None = None
    description: str = ""
    hidden: list[str] = []
    constants: dict[str, Any] = {}
    values: dict[str, list[Any]] = {}
    noise: dict[str, Any] = {}
    equations: dict[str, Any]
    initial: dict[str, Any] = {}
    problem: dict[str, Any] = {}


def read_model(
    source: str | os.PathLike[str], parameters: Mapping[str, Any], roles: tuple[str, ...] = ()
) -> tuple[SCM, dict[str, Any]]:
    """The model in a file, and its `[problem]` table. `parameters` replace constants, or may be among `roles`."""
    path = Path(source)
    data = read_toml(path)
    if data.get("format", FORMAT) != FORMAT:
        raise WouldaError(f"{path} has format {data['format']!r}, but this woulda reads format {FORMAT}. Upgrade it.")
    file = validate(_ModelFile, data, str(path))
    for name in parameters:
        if name not in file.constants and name not in roles:
            raise WouldaError(f"{path.name} has no constant {name!r}. {suggest(name, file.constants)}")
    try:
        scm = SCM(
            name=file.name or path.stem,
            hidden=file.hidden,
            constants={name: parameters.get(name, value) for name, value in file.constants.items()},
            values=file.values,
            noise=file.noise,
            equations=file.equations,
            initial=file.initial,
        )
    except WouldaError as error:
        raise WouldaError(f"{path}: {error}") from None
    return scm, file.problem
