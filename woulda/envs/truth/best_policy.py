"""A problem's best policy, as rules that read only what matters to the choice."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda._base.rows import grouped
from woulda.envs.arms import Arms, action_values, do_text
from woulda.envs.intervened import IntervenedModel, Stage
from woulda.envs.naming import arm_values
from woulda.envs.observations import STEP
from woulda.envs.policies import Policy, Regime
from woulda.envs.rule_table import RuleTable
from woulda.envs.situations import INTENT
from woulda.envs.truth.base import BestActions, Truth
from woulda.envs.truth.continuous import best_sample
from woulda.envs.truth.short_rule import Allowed, short_rule
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import positions

_READABLE_RULES = 60
_COMMONEST_ACTIONS = 10


class BestRule(NamedTuple):
    """The action to take where each variable lies in its range, from least to greatest, or among its listed values.

    >>> print(BestRule({"shop": ["a", "b", "e"], "new": (1, 1), "t": (0, 3)}, "price = 10"))
    price = 10 if shop in ['a', 'b', 'e'] and new == 1 and 0 <= t <= 3
    """

    ranges: Mapping[str, Allowed]
    action: str

    def __str__(self) -> str:
        conditions = [_condition(name, allowed) for name, allowed in self.ranges.items()]
        return f"{self.action} if {' and '.join(conditions)}" if conditions else f"{self.action} always"


def _condition(name: str, allowed: Allowed) -> str:
    """A range that has None for an end is open there."""
    if isinstance(allowed, list):
        return f"{name} in {allowed!r}" if len(allowed) > 1 else f"{name} == {allowed[0]!r}"
    low, high = allowed
    if low is None or high is None:
        return f"{name} >= {low!r}" if high is None else f"{name} <= {high!r}"
    return f"{name} == {low!r}" if low == high else f"{low!r} <= {name} <= {high!r}"


def best_policy(truth: Truth, model: IntervenedModel, sees_intent: bool) -> list[str]:
    """In a few lines, the policy behind the interventional optimum or, if it `sees_intent`, the counterfactual one.

    Where rules would be too many, a bandit's blind policy is approximated, and for any other it gives how often each
    action is best. It has no lines where they are not known, as for a policy that must remember its episode.
    """
    find = truth.best_actions
    found = list(zip(find(sees_intent), model.stages, strict=False)) if find else []
    rules = [best_rules(best, stage.arms) for best, stage in found]
    is_readable = [0 < len(each) <= _READABLE_RULES for each in rules]
    if find and not any(is_readable) and not sees_intent and not model.sequential and (lines := _approximated(model)):
        return lines
    lines = []
    for (best, stage), own, readable in zip(found, rules, is_readable, strict=True):
        lines += [_shown(rule, model) for rule in own] if readable else _commonest(best, stage.arms)
    return lines


def best_tables(truth: Truth, model: IntervenedModel, sees_intent: bool) -> Policy:
    """The policy behind an optimum, as a table for each decision that reads only what matters to the choice."""
    if truth.optimum.kind == "unavailable":
        raise WouldaError(f"{model.name!r} has no best policy, since its optima are unavailable. {truth.optimum.note}")
    found = [_without_idle_variables(best) for best in truth.best_actions(sees_intent)] if truth.best_actions else []
    read = [name for best in found for name in _observed(best, model)] if found else list(model.observations.shapes)
    if model.arms.unlisted and not read and found and found[0].is_best.all(axis=0).any():
        always = found[0].actions[found[0].is_best.all(axis=0).argmax()]
        return RuleTable("arm", {}, np.array([do_text(model.arms, always)]), {}, [])
    if not len(model.arms) or not all(name in model.observations.values for name in read):
        raise WouldaError(f"The best policy of {model.name!r} is no finite table. `woulda show` prints it as rules.")
    if not found or (not found[0].seen and not found[0].is_best.all(axis=0).any()):
        raise WouldaError(
            f"No table holds the best policy of {model.name!r}: it must remember its episode, infer a hidden cause, or "
            "read more than a table has room for. Let it observe what it has to remember."
        )
    tables = [_table(best, stage, model) for best, stage in zip(found, model.stages, strict=True)]
    return Regime({table.name: table for table in tables}) if model.roles.decisions else tables[0]


def _observed(best: BestActions, model: IntervenedModel) -> list[str]:
    """The observed variables that decide the best actions. Of a sample of situations, that is not known."""
    if not best.seen and not best.is_best.all(axis=0).any():
        return list(model.observations.shapes)
    return [name for name in best.seen if name in model.observations.shapes]


def _table(best: BestActions, stage: Stage, model: IntervenedModel) -> RuleTable:
    arms = stage.arms
    observed = list(stage.observations.shapes)
    if model.phases > 1 and "phase" in best.seen and "phase" not in observed:
        raise WouldaError(f"The best policy of {model.name!r} changes as it drifts. `woulda show` prints each phase's.")
    values = {STEP: np.unique(best.seen.get(STEP, 0)), INTENT: action_values(arms, np.arange(len(arms)))}
    values |= stage.observations.values
    is_best = best.is_best if best.seen else np.atleast_2d(best.is_best.all(axis=0))
    rows, _ = grouped([np.zeros(len(is_best), int), *(positions(values[name], best.seen[name]) for name in best.seen)])
    cases = {name: column[rows] for name, column in best.seen.items()}
    actions = action_values(arms, best.actions[is_best[rows].argmax(axis=1)])
    return RuleTable("arm" if arms.optional else arms.targets[0], cases, actions, values, observed)


def _commonest(best: BestActions, arms: Arms) -> list[str]:
    chosen = np.bincount(best.is_best.argmax(axis=1), minlength=len(best.actions))
    places = np.argsort(-chosen, kind="stable")[: min(np.count_nonzero(chosen), _COMMONEST_ACTIONS)]
    situations = f"of {len(best.is_best):,} {'possible' if best.seen else 'sampled'} situations"
    actions = _written(arms, best.actions[places])
    counts = [f"{action} in {chosen[place]:,} {situations}" for action, place in zip(actions, places, strict=True)]
    return ["It takes too many rules to read. It chooses:", *counts]


def _approximated(model: IntervenedModel) -> list[str]:
    sample = best_sample(model, [name for name, shape in model.observations.shapes.items() if not shape])
    if sample is None:
        return []
    regions, kept = short_rule(sample.values, sample.means)
    actions = _written(model.arms, sample.candidates)
    rules = [BestRule(ranges, actions[candidate]) for ranges, candidate in regions]
    if len(rules) == kept == 1:
        return [str(rules[0])]
    head = f"Approximately, with {kept:.0%} of what the best policy gains over the best single action:"
    return [head, *(_shown(rule, model) for rule in rules)]


def _shown(rule: BestRule, model: IntervenedModel) -> str:
    """A rule with its dates written as dates."""
    fitted = model.scm.fitted
    if fitted is None:
        return str(rule)
    ranges: dict[str, Allowed] = {}
    for name, allowed in rule.ranges.items():
        values = [fitted.as_date(name, value) for value in allowed]
        ranges[name] = values if isinstance(allowed, list) else (values[0], values[1])
    return str(rule._replace(ranges=ranges))


def best_rules(best: BestActions, arms: Arms) -> tuple[BestRule, ...]:
    """Rules that take a best action in every situation. There are none if the situations are many, or a sample."""
    if len(best.is_best) > MAX_OBJECTS:
        return ()
    if not best.seen:
        always = np.flatnonzero(best.is_best.all(axis=0))[:1]
        return tuple(BestRule({}, action) for action in _written(arms, best.actions[always]))
    best = _without_idle_variables(best)
    numbers: list[str | None] = [name for name, values in best.seen.items() if values.dtype.kind != "U"]
    # Neighbouring values of one number share a rule. It is the one that leaves the fewest.
    rules = min((_rules(best, arms, along) for along in numbers or [None]), key=len)
    for name in best.seen:
        rules = _listed(rules, name)
    every = {name: np.unique(values).tolist() for name, values in best.seen.items()}
    return tuple(
        rule._replace(ranges={name: each for name, each in rule.ranges.items() if not _covers(each, every[name])})
        for rule in rules
    )


def _covers(allowed: Allowed, values: list[object]) -> bool:
    """Whether a condition holds for all of a variable's values, which are in order."""
    return len(allowed) == len(values) if isinstance(allowed, list) else allowed == (values[0], values[-1])


def _listed(rules: tuple[BestRule, ...], name: str) -> tuple[BestRule, ...]:
    """The same, but several rules that differ only in the one value of a variable become one that lists them."""
    groups: dict[object, list[BestRule]] = {}
    for place, rule in enumerate(rules):
        low, high = rule.ranges[name]
        others = repr([allowed for other, allowed in rule.ranges.items() if other != name])
        groups.setdefault((others, rule.action) if low == high else place, []).append(rule)
    return tuple(
        group[0]._replace(ranges={**group[0].ranges, name: [rule.ranges[name][0] for rule in group]})
        if len(group) > 1
        else group[0]
        for group in groups.values()
    )


def _without_idle_variables(best: BestActions) -> BestActions:
    """The same actions, by fewer variables: one is left out if some action stays best whatever its value."""
    codes = {name: _codes(values) for name, values in best.seen.items()}
    for name in reversed(list(best.seen)):
        others = [other for other in codes if other != name]
        first, group = grouped([codes[other] for other in others] or [np.zeros(len(best.is_best), int)])
        is_best = np.ones((len(first), len(best.actions)), bool)
        rows, worse = np.nonzero(~best.is_best)
        is_best[group[rows], worse] = False
        if is_best.any(axis=1).all():
            best = BestActions({other: best.seen[other][first] for other in others}, best.actions, is_best)
            codes = {other: codes[other][first] for other in others}
    return best


def _codes(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _rules(best: BestActions, arms: Arms, along: str | None) -> tuple[BestRule, ...]:
    """One rule for each run of situations that differ only `along` one variable, and share a best action."""
    names = sorted(best.seen, key=lambda name: name == along)
    order = np.lexsort([_codes(best.seen[name]) for name in reversed(names)]) if names else np.zeros(1, int)
    columns = {name: best.seen[name].tolist() for name in names}
    runs: list[tuple[int, int, Array]] = []  # the first row, the last row, and what is best in all of them
    for row in order.tolist():
        if runs and along and all(columns[name][row] == columns[name][runs[-1][0]] for name in names[:-1]):
            first, _, shared = runs[-1]
            if (shared & best.is_best[row]).any():
                runs[-1] = first, row, shared & best.is_best[row]
                continue
        runs.append((row, row, best.is_best[row]))
    actions = _written(arms, best.actions)
    return tuple(
        BestRule({name: (values[first], values[last]) for name, values in columns.items()}, actions[shared.argmax()])
        for first, last, shared in runs
    )


def _written(arms: Arms, actions: Array) -> list[str]:
    if len(arms):
        values = arm_values(arms).gather(actions).to_list()
        return values if arms.optional else [f"{arms.targets[0]} = {value!r}" for value in values]
    written = []
    for action in actions:
        settings = {n: x if n in arms.values else f"{x:.4g}" for n, x in arms.briefed[action].items()}
        written.append(", ".join(f"{name} = {value}" for name, value in settings.items()) or "do()")
    return [do_text(arms, action) for action in actions] if arms.unlisted else written
