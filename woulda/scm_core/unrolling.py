"""A sequential model written out step by step, as an ordinary one."""

from typing import Any

import numpy as np

from woulda.errors import WouldaError, whole
from woulda.scm_core.binding import MAX_VARIABLES
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.language.spelling import renamed
from woulda.scm_core.model import SCM

FIRST = "init"


def unroll(scm: SCM, steps: int) -> SCM:
    """The model whose variable `V_k` is V at `t = k`. Those of `initial` end in `_init`, and `require` is evidence."""
    steps = whole("The number of steps", steps, (MAX_VARIABLES - len(scm.initial)) // len(scm.system.equations))
    if scm.evidence:
        raise WouldaError(f"{scm.name!r} holds evidence. Unroll the model first, and then call abduct.")
    names = {name: f"{name}_{FIRST}" for name in scm.initial}
    equations = {names[name]: renamed(source, names) for name, source in scm.initial.items()}
    noise, listed = dict[str, Any](), _listed_values(scm, steps)
    hidden = [names[name] for name in scm.initial if name not in scm.observed]
    values = {names[name]: listed[name] for name in scm.initial if name in listed}
    for step in range(steps):
        before = {previous(name): names[name] for name in scm.carried}
        names = {name: f"{name}_{step}" for name in scm.system.equations}
        now = None if "t" in names or "t" in scm.constants else step
        noise |= {names[name]: source for name, source in scm.noise.items()}
        equations |= {names[name]: renamed(source, names | before, now) for name, source in scm.equations.items()}
        hidden += [names[name] for name in scm.hidden]
        values |= {names[name]: listed[name] for name in names if name in listed}
    return SCM(
        name=f"{scm.name} over {steps} steps",
        constants=scm.constants,
        values=values,
        noise=noise,
        equations=equations,
        hidden=hidden,
        evidence=[f"abs(require_{FIRST}) > 0"] if "require" in scm.initial else [],
        coupling=scm.coupling,
    )


def _listed_values(scm: SCM, steps: int) -> dict[str, Any]:
    """Each step gets all of a variable's values, so that a query may name one which that step cannot reach.

    Numbers are listed only if they count from 0, since a draw picks among listed values by position.
    """
    found = scm.tabulate(scm.system, scm.probe, {}, steps).values
    listed = {}
    for name in scm.system.equations:
        if name in found and (name not in scm.carried or previous(name) in found):
            both = [*found[name].tolist(), *found.get(previous(name), found[name]).tolist()]
            if is_text(found[name]):
                listed[name] = list(dict.fromkeys(both))
            elif found[name].dtype.kind == "i" and np.array_equal(np.unique(both), np.arange(len(set(both)))):
                listed[name] = sorted(set(both))
    return listed | dict(scm.values)
