"""A base bandit as the agent `transfer` is given it: each arm's law of rewards, and its image under an abstraction."""

import functools
from collections.abc import Mapping

from woulda._base.arrays import Array
from woulda.envs.arms import do_text
from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.offline.abstraction.levels import TwoLevels


def base_bandit(levels: TwoLevels, images: Mapping[str, Array]) -> dict[str, object]:
    """An arm has an image if it sets all that some abstract variables stand for, and an abstract arm sets those."""
    base, abstract = map(_plain_bandit, levels.problems)
    reward, listed = abstract.reward, levels.abstract.network.values
    if levels.variables.get(reward) != (base.reward,):
        raise WouldaError(f"The reward {reward} must stand for the reward {base.reward} alone. Say so in `variables`.")
    offered = {frozenset(abstract.arms[arm].items()): arm for arm in range(len(abstract.arms))}
    places = {name: {key: place for place, key in enumerate(keys)} for name, keys in levels.keys.items()}

    @functools.cache
    def compared(causes: tuple[str, ...]) -> tuple[Array, Array]:
        laws = levels.laws(causes, (reward,))
        return laws.base, laws.distances({name: image[None] for name, image in images.items()})[0]

    chances, arms, error = [], [], 0.0
    for arm in range(len(base.arms)):
        settings = base.arms[arm]
        causes = tuple(name for name, own in levels.variables.items() if settings.keys() >= {*own})
        setting, image = 0, {}
        for name in causes:
            key = tuple(settings.pop(each) for each in levels.variables[name])
            place = places[name][key if len(key) > 1 else key[0]]
            setting = setting * len(places[name]) + place
            image[name] = listed[name][images[name][place]].item()
        if not settings and frozenset(image.items()) in offered:
            laws, distances = compared(causes)
            chances.append(laws[setting].tolist())
            arms.append(do_text(abstract.arms, offered[frozenset(image.items())]))
            error = max(error, float(distances[setting]))
    if not arms:
        raise WouldaError(f"No arm of {base.name!r} has an image among those of {abstract.name!r}. Map its targets.")
    mapped = listed[reward][images[reward]].tolist()
    return {"rewards": levels.keys[reward], "mapped": mapped, "chances": chances, "images": arms, "error": error}


def _plain_bandit(problem: Problem | None) -> Problem:
    if problem is None:
        raise WouldaError("A transfer needs each model's arms and reward. Give the abstraction two Problems.")
    if problem.observations.shapes or problem.arms.stages or problem.drift_cycle or problem.masked:
        raise WouldaError(
            f"A transfer is between bandits with no observation, drift or mask, unlike {problem.name!r}. Remove those."
        )
    if problem.arms.soft or not len(problem.arms):
        raise WouldaError(
            f"A transfer maps arms that set finite values, unlike those of {problem.name!r}. List values."
        )
    return problem
