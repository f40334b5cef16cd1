"""A random confounded MDP, the same for a given `seed`: a state of `size` variables, and an action X, of `values`
values each. `density` is the chance of each edge, and `confounding` the weight of a hidden cause, drawn afresh at
each step, that sways the intent, the reward Y and some of the next state.
"""

from woulda.envs.catalogue._random import Generator
from woulda.envs.problem import Problem
from woulda.scm_core.model import SCM


def build(size: int = 3, values: int = 2, density: float = 0.5, confounding: float = 0.7, seed: int = 0) -> Problem:
    """Episodes of 5 steps, from a uniform start. X always affects S1 and Y, and Y always depends on the last S1."""
    generator = Generator(size, values, density, confounding, seed)
    names = [f"S{number + 1}" for number in range(size)]
    state = [f"prev({name})" for name in names]
    generator.confound("X", "Y", *generator.some(names))
    generator.add("X", generator.some(state))
    generator.add("Y", [state[0], *generator.some(state[1:]), "X"], reward=True)
    for name in names:
        generator.add(name, [*generator.some(state), *(["X"] if name == "S1" else generator.some(["X"]))])
    initial = dict.fromkeys(names, f"categorical({[1 / values] * values})")
    scm = SCM(name="random-mdp", initial=initial, **generator.parts)  # type: ignore[arg-type]
    return Problem(scm, action="X", reward="Y", observe=state, horizon=5)
