"""What a command's MODEL argument names."""

from collections.abc import Mapping
from typing import Any

from woulda._base.files import read_toml
from woulda.envs.problem import Problem, model_file
from woulda.envs.roles import Roles
from woulda.scm_core.model import SCM


def open_model(source: str, parameters: Mapping[str, Any]) -> tuple[SCM, Problem | None]:
    """The model in a file, the textbook or the catalogue, and its problem if it, or `parameters`, names roles."""
    path = model_file(source)
    if path.suffix.lower() == ".toml":
        file = read_toml(path)
        is_problem = "problem" in file or any(
            key in Roles.model_fields and key not in file.get("constants", ()) for key in parameters
        )
    else:
        is_problem = path.suffix == ".py" or not parameters.keys().isdisjoint(Roles.model_fields)
    if not is_problem:
        return SCM.load(path, **parameters), None
    problem = Problem.load(source, **parameters)
    return problem.scm, problem
