"""A problem as a notebook shows it."""

from woulda.envs.problem import Problem
from woulda.scm_core.model import code_html


def problem_html(problem: Problem) -> str:
    """Its model, and below it the roles. The optima are left out, since they can take long to work out."""
    roles = problem.roles.model_dump(exclude_defaults=True)
    texts = {
        key: ", ".join(map(str, value)) if isinstance(value, tuple) else str(value) for key, value in roles.items()
    }
    listed = "; ".join(f"{key} {code_html(text)}" for key, text in texts.items())
    arms = f"{len(problem.arms):,} arms" if len(problem.arms) else "continuous actions"
    kind = "A sequential problem" if problem.sequential else "A bandit"
    return f"<div>{problem.scm._repr_html_()}<p>{kind} with {arms}: {listed}.</p></div>"
