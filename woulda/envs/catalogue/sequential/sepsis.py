"""A patient with sepsis, four vital signs and three treatments: +1 on discharge, -1 on death, over 20 steps.
Oberst and Sontag (2019), "Counterfactual Off-Policy Evaluation with Gumbel-Max Structural Causal Models".
"""

import functools
from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, suggest
from woulda.scm_core.model import SCM

STATE = {
    "diabetes": 2, "heart_rate": 3, "pressure": 3, "oxygen": 2, "glucose": 5,
    "antibiotic": 2, "vasopressor": 2, "ventilation": 2,
}  # fmt: skip
"""The number of levels of each variable, in the order of the authors' state index."""

_ABNORMAL = "(heart_rate != 1) + (pressure != 1) + (oxygen != 1) + (glucose != 2)"
_INITIAL = {
    "diabetes": "bernoulli(diabetic)",
    "heart_rate": "categorical([0.25, 0.5, 0.25])",
    "pressure": "categorical([0.25, 0.5, 0.25])",
    "oxygen": "bernoulli(0.8)",
    "glucose": "categorical([0.01, 0.05, 0.15, 0.6, 0.19] if diabetes else [0.05, 0.15, 0.6, 0.15, 0.05])",
    **dict.fromkeys(["antibiotic", "vasopressor", "ventilation"], "0"),
    "require": f"0 < {_ABNORMAL} < 3",
}
# The law of each next level. A treatment acts while it is given, and again in the step in which it is withdrawn.
_TRANSITIONS = {
    "heart_rate": "(calm if antibiotic else rebound if prev(antibiotic) else wander)[prev(heart_rate)]",
    "eased_pressure": "(calm if antibiotic else rebound if prev(antibiotic) else steady)[prev(pressure)]",
    "pressure": """(lift[diabetes] if vasopressor else slump[diabetes] if prev(vasopressor)
        else steady if antibiotic or prev(antibiotic) else wander)[eased_pressure]""",
    "oxygen": "(aerate if ventilation else wean if prev(ventilation) else flicker)[prev(oxygen)]",
    "glucose": "(spike if vasopressor else swing)[diabetes][prev(glucose)]",
}


def build(
    hide: Sequence[str] = (), corrected: bool = False, coupling: str = "categorical", epsilon: float = 0.05
) -> Problem:
    """Agents see the whole state unless told to `hide` some of it; the paper hides "diabetes" and "glucose".

    The action is 4 * antibiotic + 2 * ventilation + vasopressor. The natural one is that of the paper's physician, who
    sees everything and errs with probability `epsilon`. In the published simulator, a rise in a non-diabetic's glucose
    sends it to level 1 from any level; `corrected` makes it a rise. `coupling`, "categorical" or "gumbel_max", is how
    each vital sign is drawn, which changes counterfactuals only.
    """
    hidden = [hide] if isinstance(hide, str) else hide
    if not isinstance(hidden, list | tuple):
        raise WouldaError(f'hide lists variables, such as ["diabetes", "glucose"], not {hide!r:.60}.')
    for name in hidden:
        if name not in list(STATE):
            raise WouldaError(f"Sepsis has no state variable {name!r} to hide. {suggest(name, STATE)}")
    if coupling not in ("categorical", "gumbel_max"):
        raise WouldaError(f"coupling is 'categorical' or 'gumbel_max', not {coupling!r}.")
    plan = "physician" + "".join(f"[prev({name})]" for name in STATE)
    errors = ", ".join(["epsilon / 7"] * 7)
    natural = f"({plan} + categorical([1 - epsilon, {errors}])) % 8"
    scm = _model(corrected, coupling, natural, hidden, physician=_physician(corrected), epsilon=epsilon)
    seen = [f"prev({name})" for name in STATE if name not in hidden]
    return Problem(
        scm, action="treatment", reward="outcome", observe=seen, terminal="over", success="discharged", horizon=20
    )


def _model(corrected: bool, coupling: str, natural: str, hidden: Sequence[str] = (), **constants: object) -> SCM:
    return SCM(
        name="sepsis",
        hidden=["eased_pressure", "abnormal", *hidden],
        constants={"diabetic": 0.2, **_effects(corrected), **constants},
        values={name: list(range(levels)) for name, levels in (STATE | {"treatment": 8}).items()},
        initial=_INITIAL,
        equations={
            "diabetes": "prev(diabetes)",
            "treatment": natural,
            "antibiotic": "treatment // 4",
            "ventilation": "treatment // 2 % 2",
            "vasopressor": "treatment % 2",
            **{name: f"{coupling}({probabilities})" for name, probabilities in _TRANSITIONS.items()},
            "abnormal": _ABNORMAL,
            "discharged": "abnormal == 0 and treatment == 0",
            "outcome": "discharged - (abnormal >= 3)",
            "over": "outcome != 0",
        },
    )


def _effects(corrected: bool) -> dict[str, object]:
    """Each effect as `[level, next level]`, and before that `[diabetes]` where it matters."""
    rise = np.eye(5)[np.minimum(np.arange(5) + 1, 4 if corrected else 1)]
    return {
        "steady": np.eye(3),
        "wander": _walk(3, down=0.1, up=0.1),
        "calm": [[1, 0, 0], [0, 1, 0], [0, 0.5, 0.5]],
        "rebound": [[1, 0, 0], [0, 0.9, 0.1], [0, 0, 1]],
        "lift": np.array([_walk(3, up=0.7), [[0.1, 0.5, 0.4], [0, 0.1, 0.9], [0, 0, 1]]]),
        "slump": np.array([_walk(3, down=0.1), _walk(3, down=0.05)]),
        "aerate": _walk(2, up=0.7),
        "wean": _walk(2, down=0.1),
        "flicker": _walk(2, down=0.1, up=0.1),
        "spike": np.array([np.eye(5), _walk(5, up=0.5)]),
        "swing": np.array([_walk(5, down=0.1) + 0.1 * (rise - np.eye(5)), _walk(5, down=0.3, up=0.3)]),
    }


def _walk(levels: int, down: float = 0.0, up: float = 0.0) -> Array:
    """A move of one level, which stops at the ends."""
    stay = np.eye(levels)
    level = np.arange(levels)
    lower = stay[np.maximum(level - 1, 0)]
    higher = stay[np.minimum(level + 1, levels - 1)]
    return np.asarray(down * lower + (1 - down - up) * stay + up * higher)


@functools.cache
def _physician(corrected: bool) -> Array:
    """The best action in each state at a discount of 0.99, where, as in the paper, death and discharge end nothing."""
    from woulda.envs.truth.dynamic import solve

    scm = _model(corrected, "categorical", "0")
    seen = [f"prev({name})" for name in STATE]
    endless = Problem(scm, action="treatment", reward="outcome", observe=seen, discount=0.99, time_limit=20)
    situations = endless.tables.blind
    plan = np.zeros(tuple(STATE.values()), int)
    q = solve(situations.mdp)
    plan.flat[situations.obs] = (q > q.max(axis=1, keepdims=True) - 1e-9).argmax(axis=1)  # the lowest of tied actions
    return plan
