"""A random confounded bandit, the same for a given `seed`: `size` variables of `values` values each, and a reward Y.
Each variable's law is a random table over its parents, mixed, by the weight `confounding`, with one that also reads its
hidden causes. `density` is each edge's probability, with at most 3 random parents, 10 variables and 8 values.
With `shape = "intervene"` an arm sets any of the variables. With `shape = "action"` it sets the middle one, X, which
has an intent: X's parents are observed before acting, and the other variables afterwards.
"""

from woulda.envs.catalogue._random import Generator
from woulda.envs.problem import Problem
from woulda.errors import WouldaError


def build(
    shape: str = "intervene",
    size: int = 4,
    values: int = 2,
    density: float = 0.5,
    confounding: float = 0.7,
    seed: int = 0,
) -> Problem:
    """X, or else the last variable, always affects Y and, unless `confounding` is 0, shares a hidden cause with it."""
    if shape not in ("intervene", "action"):
        raise WouldaError(f'shape is "intervene" or "action", not {shape!r}.')
    generator = Generator(size, values, density, confounding, seed)
    names = [f"V{number + 1}" for number in range(size)]
    lever = size - 1
    if shape == "action":
        lever = (size - 1) // 2
        names[lever] = "X"
    generator.confound(names[lever], "Y")
    parents = {}
    for place, name in reversed(list(enumerate([*names, "Y"]))):
        parents[name] = generator.some(names[:place])
        for other in generator.some(names[:place], share=0.5):
            if (other, name) != (names[lever], "Y"):
                generator.confound(other, name)
    parents["Y"] = list(dict.fromkeys([*parents["Y"], names[lever]]))
    for name in [*names, "Y"]:
        generator.add(name, parents[name], reward=name == "Y")
    scm = generator.model("random-bandit", initial={})
    if shape == "intervene":
        return Problem(scm, intervene=names, reward="Y")
    later = [name for name in names if name not in ("X", *parents["X"])]
    return Problem(scm, action="X", reward="Y", observe=parents["X"], feedback=later)
