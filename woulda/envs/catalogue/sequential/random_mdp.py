"""A random confounded MDP, the same for a given `seed`: a state of `size` variables, and an action X, of `values`
values each. `density` is each edge's probability, and `confounding` the weight of a hidden cause, drawn afresh at
each step, that sways the intent, the reward Y and some of the next state.
"""

from woulda.envs.catalogue._random import Generator
from woulda.envs.problem import Problem


def build(size: int = 3, values: int = 2, density: float = 0.5, confounding: float = 0.7, seed: int = 0) -> Problem:
    """Episodes of 5 steps, from a uniform start. X always affects S1 and Y, and Y always depends on the last S1."""
    generator = Generator(size, values, density, confounding, seed)
    names = [f"S{number + 1}" for number in range(size)]
    state = [f"prev({name})" for name in names]
    generator.confound("X", "Y", *generator.some(names))
    generator.add("X", generator.some(state))
    generator.add("Y", [state[0], *generator.some(state[1:]), "X"], reward=True)
    for name in names:
        parents = generator.some(state)
        parents += ["X"] if name == "S1" else generator.some(["X"])
        generator.add(name, parents)
    initial = dict.fromkeys(names, f"categorical({[1 / values] * values})")
    scm = generator.model("random-mdp", initial)
    return Problem(scm, action="X", reward="Y", observe=state, horizon=5)
