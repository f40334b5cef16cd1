"""A random confounded MDP whose state is `size` bits, the same for a given `seed`. Each bit, the intent and the reward
Y read `parents` bits of the last state. The action X sways Y, S1, and each other bit with probability 1/2. Each
probability is uniform on (0.05, 0.95). Each of the `confounders` is a hidden cause, drawn afresh at each step, of the
intent and one more variable, which for the first is Y. The graph that agents are given lacks `missing` edges.
"""

from woulda.envs.catalogue._random import binary_model, pick, require_ranges, stream, without_edges
from woulda.envs.problem import Problem


def build(size: int = 7, parents: int = 2, confounders: int = 1, missing: int = 0, seed: int = 0) -> Problem:
    """Episodes of 6 steps, from a uniform start. `missing` leaves the model of a seed as it is."""
    require_ranges(size=(size, 1, 20), parents=(parents, 1, min(size, 8)), confounders=(confounders, 0, 6))
    uniform = stream(seed)
    names = [f"S{number + 1}" for number in range(size)]
    state = [f"prev({name})" for name in names]
    causes = {name: pick(uniform, state, parents) for name in ("X", "Y", *names)}
    for name in ("Y", *names):
        if name in ("Y", "S1") or uniform() < 0.5:
            causes[name].append("X")
    hidden = [f"U{number + 1}" for number in range(confounders)]
    for cause in hidden:
        for name in ("X", "Y") if cause == "U1" else ("X", *pick(uniform, names, 1)):
            causes[name].append(cause)
    scm = binary_model(uniform, "random-factored-mdp", causes, hidden, names)
    return without_edges(uniform, Problem(scm, action="X", reward="Y", observe=state, horizon=6), missing)
