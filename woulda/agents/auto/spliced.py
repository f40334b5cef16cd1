"""Two sources as one: the rows of a domain whose reward differs, paid by the reward's regression in other domains.

That is the transport formula, the sum over m of P(m | do(x), z) E[Y | m, z], for continuous parents m of the reward.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.auto.checks import LEVEL
from woulda.agents.auto.domains import pays_alike
from woulda.agents.auto.structure import Structure
from woulda.agents.briefed import differing
from woulda.agents.factored.records import Logged
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes, join_by_run
from woulda.scm_core.language.labels import is_text

_MOST_INPUTS = 16
_SPARE_ROWS = 20  # beyond its weights, that a regression needs to know its noise
_RIDGE = 1e-9  # on standardised inputs, so that a direction which the rows never took has a huge variance


def spliced(briefing: Briefing) -> tuple[Briefing, dict[Logged, Array]]:
    """The briefing with such rows repaid, and for each kind of log that went into them, the runs in which it did."""
    logs, reward = briefing.logs, briefing.reward
    if logs is None or not any(reward in names for names in logs.differs.values()):
        return briefing, {}
    structure = Structure.of(briefing)
    parents = _parents(briefing, structure)
    if structure.graph is None or not parents:
        return briefing, {}
    differs = differing(briefing)
    unseen = structure.graph.cut(out_of=parents).ancestors(reward)  # the reward, and its causes but through `parents`
    rest = {domain: names - {reward} for domain, names in differs.items()}
    foreign = [(part, int(part.domain[0])) for part, _ in logs.foreign]
    unused = [(part, domain) for part, domain in foreign if not pays_alike(briefing, structure, part, differs[domain])]
    lenders = [part for part, domain in unused if differs[domain].isdisjoint(unseen)]
    domains = {domain for part, domain in unused if pays_alike(briefing, structure, part, rest[domain])}
    domains = {domain for domain in domains if reward not in logs.randomised.get(domain, ())}
    borrowers = [part for part, domain in foreign if domain in domains]
    if not (lenders and borrowers):
        return briefing, {}
    lent = join_by_run(lenders)
    inputs = [_inputs(briefing, parents, part) for part in (lent, *borrowers)]
    if not 0 < inputs[0].shape[1] <= _MOST_INPUTS:
        return briefing, {}
    repaid, holds = _repaid(lent, borrowers, inputs, len(briefing.arms))
    kept = [part for part in logs.parts if not any(part is each for each in borrowers)]
    logs = replace(logs, parts=(*kept, *repaid), differs={**logs.differs, **{each: rest[each] for each in domains}})
    return replace(briefing, logs=logs), {Logged.of(part): holds for part in (*lenders, *borrowers)}


def _parents(briefing: Briefing, structure: Structure) -> list[str]:
    """The reward's parents among what is shown, if one is continuous feedback and a line on them could be its law."""
    arms, reward = briefing.arms, briefing.reward
    is_bounded = any(map(math.isfinite, briefing.reward_range))
    if structure.graph is None or is_bounded or arms.soft or any(briefing.costs.values()) or reward in arms.targets:
        return []
    shown = {*briefing.observations.shapes, *briefing.feedback, *(() if arms.optional else arms.targets)}
    graph = structure.graph.project({*shown, *arms.targets, reward}.intersection(structure.graph.nodes))
    parents = sorted(graph.parents(reward))
    is_plain = not (any(reward in edge for edge in graph.bidirected) or graph.children(reward))
    has_continuous = any(briefing.feedback.get(name, ()) is None for name in parents)
    return parents if is_plain and has_continuous and shown.issuperset(parents) else []


def _inputs(briefing: Briefing, parents: Sequence[str], part: Episodes) -> Array:
    """A column for each number among the parents, and for each label but the first. None if they are no such thing."""
    steps, seen = part.steps, briefing.observations
    values = {**steps.feedback, **seen.decode(steps.obs)}
    listed = {**briefing.finite_feedback, **seen.values}
    if not briefing.arms.optional:
        values[briefing.arms.targets[0]], listed[briefing.arms.targets[0]] = steps.action, np.arange(len(briefing.arms))
    if any(len(listed[name]) > _MOST_INPUTS if name in listed else is_text(values[name]) for name in parents):
        return np.zeros((part.rows, 0))
    found = [values[name][..., None] == listed[name][1:] if name in listed else values[name] for name in parents]
    return np.hstack([each.reshape(part.rows, -1) for each in found]).astype(float)


def _repaid(lent: Episodes, borrowers: list[Episodes], inputs: list[Array], arms: int) -> tuple[list[Episodes], Array]:
    """The borrowers' rows with rewards from the line, and whether that holds in each run. If not, they weigh nothing.

    Each row comes twice, a deviation above and below the line. An arm's n rows, at which the line has the variance of
    h rewards, weigh 1 / (1 / n + h) together. All borrowers share that error, so it counts once for each.
    """
    holds = np.zeros(lent.runs, bool)
    paid, weights = [np.zeros((part.rows, 2)) for part in borrowers], [np.zeros(part.rows) for part in borrowers]
    for run in range(lent.runs):
        own, *others = (slice(*np.searchsorted(part.run, [run, run + 1])) for part in (lent, *borrowers))
        weight, reward = lent.weight[own], lent.steps.reward[own]
        if not len(weight):
            continue
        centre, spread = inputs[0][own].mean(axis=0), inputs[0][own].std(axis=0)
        spread[spread == 0] = 1
        rows = _with_level((inputs[0][own] - centre) / spread)
        slopes, covariance, misses = _line(rows, reward, weight)
        holds[run] = _is_straight(rows, reward, weight, misses)
        deviation = math.sqrt(misses / max(weight.sum() - rows.shape[1], 1))
        for number, (part, some) in enumerate(zip(borrowers, others, strict=True)):
            there = _with_level((inputs[number + 1][some] - centre) / spread)
            arm, count = part.steps.action[some], part.weight[some]
            doubt = np.bincount(arm, count * ((there @ covariance) * there).sum(axis=1), arms)
            paid[number][some] = (there @ slopes)[:, None] + [-deviation, deviation]
            weights[number][some] = holds[run] * count / (1 + len(borrowers) * doubt[arm]) / 2
    repaid = []
    for part, reward, weight in zip(borrowers, paid, weights, strict=True):
        twice = part.take(np.arange(part.rows).repeat(2))
        repaid.append(replace(twice, steps=twice.steps._replace(reward=reward.ravel()), weight=weight.repeat(2)))
    return repaid, holds


def _with_level(inputs: Array) -> Array:
    return np.column_stack([np.ones(len(inputs)), inputs])


def _line(rows: Array, reward: Array, weight: Array) -> tuple[Array, Array, float]:
    """Least squares: the slopes, their covariance in units of the noise, and the sum of squared misses."""
    weighted = rows.T * weight
    covariance = np.linalg.inv(weighted @ rows + _RIDGE * weight.sum() * np.eye(rows.shape[1]))
    slopes = covariance @ (weighted @ reward)
    return slopes, covariance, float(weight @ (reward - rows @ slopes) ** 2)


def _is_straight(rows: Array, reward: Array, weight: Array, misses: float) -> bool:
    """Whether there are enough rows to tell that the inputs' products and cubes add no more than chance would."""
    from scipy.special import fdtri

    first, second = np.triu_indices(rows.shape[1])
    curved = np.hstack([rows[:, first] * rows[:, second], rows[:, 1:] ** 3])
    added, spare = curved.shape[1] - rows.shape[1], weight.sum() - curved.shape[1]
    if spare < _SPARE_ROWS:
        return False
    left = _line(curved, reward, weight)[2]
    rounding = 1e-12 * float(weight @ reward**2)
    return bool(misses - left <= added * fdtri(added, spare, 1 - LEVEL) * left / spare + rounding)
