"""A random continuous control problem, the same for a given `seed`: a state of `size` numbers, an action X from -2 to
2, and a reward Y that falls with the state's distance from a random goal. `density` is each edge's probability. Each
variable has a bend, and noise of a random law, of which a hidden cause `confounding` sways the intent too.
"""

from woulda.envs.catalogue._random import Uniform, require_ranges, stream
from woulda.envs.problem import Problem
from woulda.scm_core.model import SCM

_LAWS = ("normal(0, 1)", "uniform(-1.73, 1.73)", "(exponential(1) - 1)", "(1 - exponential(1))")


def build(size: int = 3, density: float = 0.5, confounding: float = 0.1, seed: int = 0) -> Problem:
    """Episodes are cut off at 40 steps. X always moves S1, and each later variable follows the one before it."""
    require_ranges(size=(size, 1, 20), density=(density, 0, 1), confounding=(confounding, 0, 1))
    uniform = stream(seed)
    names = [f"S{number + 1}" for number in range(size)]
    state = [f"prev({name})" for name in names]
    equations = {"X": "clip(U + normal(0, 0.5), -2, 2)"}
    for place, name in enumerate(names):
        others = [each for each in state if each != state[place] and uniform() < density]
        terms = [f"{0.7 + 0.25 * uniform():.3f} * {state[place]}", f"{_signed(uniform, 0, 0.1)}"]
        terms += [f"{_signed(uniform, 0.2, 0.4)} * tanh({state[place - 1]})"] if place else []
        terms += [f"{_signed(uniform, 0.05, 0.25)} * sin({each})" for each in others]
        terms += [f"{_signed(uniform, 0.2, 0.5)} * X"] if not place or uniform() < density else []
        terms += [f"{0.05 + 0.15 * uniform():.3f} * {_LAWS[int(uniform() * len(_LAWS))]}", "confounding * U"]
        equations[name] = " + ".join(terms)
    distances = " + ".join(f"({name} + {_signed(uniform, 0, 0.5)}) ** 2" for name in names)
    equations["Y"] = f"-({distances}) / {size} - 0.1 * X ** 2"
    scm = SCM(
        name="random-control",
        constants={"confounding": confounding},
        noise={"U": "normal(0, 1)"},
        initial=dict.fromkeys(names, "uniform(-1.5, 1.5)"),
        equations=equations,
    )
    return Problem(scm, action="X", bounds={"X": (-2, 2)}, reward="Y", observe=state, discount=0.97, time_limit=40)


def _signed(uniform: Uniform, least: float, most: float) -> float:
    """A number of either sign, whose size is between two."""
    return round((least + (most - least) * uniform()) * (1 if uniform() < 0.5 else -1), 3)
