"""What a command's MODEL argument names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from woulda.envs import catalogue
from woulda.envs.problem import Problem
from woulda.envs.roles import Roles
from woulda.errors import WouldaError, suggest
from woulda.files import read_toml
from woulda.scm_core import textbook
from woulda.scm_core.model import SCM


def open_model(source: str, parameters: Mapping[str, Any]) -> tuple[SCM, Problem | None]:
    """The model in a file, the textbook or the catalogue, and its problem if it, or `parameters`, names roles."""
    named = textbook.files() | catalogue.files()
    if source not in named and not Path(source).suffix and not Path(source).is_file():
        raise WouldaError(f"{source!r} is neither a file nor a name from `woulda list`. {suggest(source, named)}")
    path = named.get(source) or catalogue.locate(source)
    if path.suffix.lower() == ".toml":
        file = read_toml(path)
        is_problem = "problem" in file or any(
            key in Roles.model_fields and key not in file.get("constants", ()) for key in parameters
        )
    else:
        is_problem = path.suffix == ".py" or "reward" in parameters
    if not is_problem:
        return SCM.load(path, **parameters), None
    problem = Problem.load(source if path.suffix == ".py" else path, **parameters)
    return problem.scm, problem
