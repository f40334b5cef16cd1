"""A random network of bits, the same for a given `seed`: `levers` that an arm may set two at a time, `mediators` that
each read `parents` of them, and a reward Y that reads the mediators. Each probability is uniform on (0.05, 0.95).
Each of the `confounders` is a hidden cause of two variables, and the first is one of Y. The graph that agents are given
lacks `missing` edges. `flip` names a variable whose values are swapped, which makes another domain.

With `file`, the model is that Bayesian network instead. Unless `reward` is given, the seed picks a variable with
enough causes, and a value of it that pays. It then hides `confounders` common causes, and picks the levers among the
other causes.
"""

from dataclasses import replace

import numpy as np

from woulda.envs.catalogue._random import Uniform, binary_model, pick, require_ranges, stream, without_edges
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, suggest
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.parser import parse, quoted
from woulda.scm_core.model import SCM


def build(
    levers: int = 5,
    mediators: int = 3,
    parents: int = 2,
    confounders: int = 0,
    missing: int = 0,
    flip: str = "",
    seed: int = 0,
    file: str = "",
    reward: str = "",
) -> Problem:
    """`missing` and `flip` leave the rest of a seed's model as it is."""
    require_ranges(levers=(levers, 1, 100), mediators=(mediators, 1, 10), confounders=(confounders, 0, 6))
    uniform = stream(seed)
    if file:
        scm = SCM.load(file)
        reward = reward or _some_reward(uniform, scm, levers, confounders)
        scm, targets = _hide_and_pick(uniform, scm, reward, levers, confounders)
    else:
        require_ranges(parents=(parents, 1, min(levers, 8)))
        targets = [f"X{number + 1}" for number in range(levers)]
        scm = _layers(uniform, targets, mediators, parents, confounders)
    if flip:
        scm = _flipped(scm, flip)
    return without_edges(uniform, Problem(scm, intervene=targets, max_targets=2, reward=reward or "Y"), missing)


def _layers(uniform: Uniform, levers: list[str], mediators: int, parents: int, confounders: int) -> SCM:
    middle = {f"M{number + 1}": pick(uniform, levers, parents) for number in range(mediators)}
    causes: dict[str, list[str]] = {name: [] for name in levers} | middle | {"Y": list(middle)}
    used = [name for name in levers if any(name in each for each in middle.values())] + list(middle)
    hidden = [f"U{number + 1}" for number in range(confounders)]
    for cause in hidden:
        for name in [*pick(uniform, used, 1), "Y"] if cause == "U1" else pick(uniform, used, 2):
            causes[name].append(cause)
    return binary_model(uniform, "random-network", causes, hidden)


def _flipped(scm: SCM, name: str) -> SCM:
    if scm.name != "random-network" or name not in scm.equations:
        raise WouldaError(f"flip takes a lever, a mediator or Y, and no file. It cannot be {name!r}.")
    return scm.with_constants(**{f"p_{name}": (1 - np.array(scm.constants[f"p_{name}"])).round(4).tolist()})


def _some_reward(uniform: Uniform, scm: SCM, levers: int, confounders: int) -> str:
    """The event that a variable with enough causes takes one of its values."""
    fit = [name for name in scm.graph.nodes if name in scm.values and _has_room(scm.graph, [name], levers, confounders)]
    if not fit:
        raise WouldaError(
            f"No variable of {scm.name!r} that lists its values has enough causes for {levers} levers and "
            f"{confounders} confounders. Ask for fewer."
        )
    (name,) = pick(uniform, fit, 1)
    (event,) = pick(uniform, [f"{quoted(name)} == {value!r}" for value in scm.values[name]], 1)
    return event


def _hide_and_pick(uniform: Uniform, scm: SCM, reward: str, levers: int, confounders: int) -> tuple[SCM, list[str]]:
    """The model with some common causes hidden, and the levers."""
    graph = scm.graph
    read = [reward] if reward in graph.nodes else [name for name in parse(reward).names if name not in scm.constants]
    for name in read:
        if name not in graph.nodes:
            raise WouldaError(f"The reward reads {name!r}, which {scm.name!r} lacks. {suggest(name, graph.nodes)}")
    causes, common = _causes(graph, read)
    if not _has_room(graph, read, levers, confounders):
        raise WouldaError(
            f"The reward {reward} has {len(causes)} causes, of which {len(common)} are common causes. "
            "Ask for fewer levers or confounders."
        )
    hidden = pick(uniform, common, confounders)
    targets = pick(uniform, [name for name in causes if name not in hidden], levers)
    return replace(scm, hidden=(*scm.hidden, *hidden)), targets


def _has_room(graph: Graph, read: list[str], levers: int, confounders: int) -> bool:
    causes, common = _causes(graph, read)
    return len(causes) >= levers + confounders and len(common) >= confounders


def _causes(graph: Graph, read: list[str]) -> tuple[list[str], list[str]]:
    """The causes of the variables that a reward reads, and those of them that reach these by several children."""
    upstream = graph.subgraph(graph.ancestors(read))
    causes = [name for name in upstream.nodes if name not in read]
    return causes, [name for name in causes if len(upstream.children(name)) > 1]
