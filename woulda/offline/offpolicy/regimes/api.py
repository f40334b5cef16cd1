"""From a log of several decisions and a user's words to the evaluation of a regime."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log, origin, spelled_as
from woulda.envs.policies import Policy, PolicyLike
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.estimation import Classifier, Regressor
from woulda.offline.inputs import Bins, actions_to_bin, require_in_order, unplaced
from woulda.offline.offpolicy import missing
from woulda.offline.offpolicy.bounds import range_assumed
from woulda.offline.offpolicy.condition import Condition, ConditionLike
from woulda.offline.offpolicy.diagnostics import RegimeDiagnostics
from woulda.offline.offpolicy.estimate import Comparison, Estimate, Scored, finished
from woulda.offline.offpolicy.estimators import counterfactual
from woulda.offline.offpolicy.evaluation import Evaluation, name_of, preferred
from woulda.offline.offpolicy.overlap import require_allowed
from woulda.offline.offpolicy.preparation import check_cells, groups_of, prepare, readings_note
from woulda.offline.offpolicy.regimes.estimators import ESTIMATORS, partly_adjusted
from woulda.offline.offpolicy.regimes.histories import histories
from woulda.offline.offpolicy.regimes.rules import columns_read, for_decision, rules_on, with_intents
from woulda.offline.offpolicy.regimes.task import RegimeTask
from woulda.offline.offpolicy.target import reworded
from woulda.offline.offpolicy.task import OffPolicyTask
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.regimes import Adjustment

_FOR_OTHER = "For the policy that it is set against: "


class RegimeOptions(NamedTuple):
    """Those of `evaluate` that say how the log is taken."""

    group: str | None
    bins: Bins | None
    cap: float | None
    reward_range: tuple[float, float] | None
    graph: Graph | None
    model: Problem | None
    missing_rewards: missing.MissingRewards | None
    outcome_model: Regressor | Classifier | None
    propensity_model: Classifier | None
    progress: bool
    seed: int


def evaluate_regime(
    log: Log,
    policy: PolicyLike,
    against: PolicyLike | None,
    among: ConditionLike | None,
    names: Sequence[str] | None,
    options: RegimeOptions,
) -> Evaluation:
    """Every estimate of a regime's value that applies, or the named ones."""
    graph = options.graph
    if hasattr(options.outcome_model, "predict_proba"):
        raise WouldaError(
            "Earlier decisions predict expected rewards, not classes. Pass a regressor as the outcome_model."
        )
    if graph is not None:
        log = spelled_as(log, [node for node in graph.nodes if columns.of_variable(log.table.columns, node)], "graph")
        require_in_order(graph, log)
    problem = options.model or origin(log)
    if options.model and options.model.reveals_intent:
        log = with_intents(with_intents(log, policy), "natural" if against is None else against)
    condition = None if among is None else _at_baseline(among, log)
    baseline = condition.columns if condition else []
    notes: list[str] = []
    used = _usable(log, condition, options, notes)
    policies = [policy]
    regimes = [rules_on(used, policy, problem)]
    if against is not None:
        policies.append(against)
        with reworded("against"):
            regimes.append(rules_on(used, against, problem))
    for rules in regimes:
        for stage in log.stages if len(used) < len(log) else ():  # so that a cell is named by its row in the table
            if rule := rules.get(stage.action):
                check_cells(
                    log, [each for each in columns_read(rule, stage) if each not in rule.may_be_missing], None, None
                )
    adjusted = [histories(used, rules, graph, baseline) for rules in regimes]
    given = [name for found in adjusted for decision, each in found.items() for name in (*each.given, decision)]
    rows = _UsedRows.of(used, log, given, options, notes)
    tasks = [rows.task(regimes[0], adjusted[0])]
    if against is not None:
        with reworded("against"):
            tasks.append(rows.task(regimes[1], adjusted[1]))

    violation = _first(task.violation for task in tasks)
    failed = violation or _first(task.failed_checks for task in tasks)
    estimates = [rows.compare.point("logged", rows.compare.behaviour, None, "none")]
    for name in _chosen(names, options.model is not None, used.is_trial, bool(failed)):
        if name == "cf-pe":
            row, *other = (rows.replayed(each) for each in policies)
        elif violation and name != "manski":
            row, *other = [Estimate(name, assumption="none", note=violation)]
        else:
            row, *other = map(ESTIMATORS[name], tasks)
        estimates.append(rows.compare.contrast(row, other[0]) if other else row)
    if any(task.confounding and task.unconfounded for task in tasks):
        row, *other = map(partly_adjusted, tasks)
        estimates.append(rows.compare.contrast(row, other[0]) if other else row)
    readings = {name: log.reading(name) for name in dict.fromkeys([*given, *baseline, log.reward])}
    turns = {
        name: [turn.supported for turn in task.turns] for name, task in zip(("target", "against"), tasks, strict=False)
    }
    return Evaluation(
        [finished(row) for row in estimates],
        preferred(estimates, used.is_trial, bool(failed)),
        [*notes, *_remarks(used, adjusted, options), readings_note(readings)],
        against=None if against is None else name_of(against),
        among=None if condition is None else str(condition),
        failed_checks=[failed] if failed else [],
        readings=readings,
        _diagnostics=RegimeDiagnostics(turns),
    )


@dataclass(frozen=True)
class _UsedRows:
    """The rows that are used, and each regime's task on them. Those with the same history share their models."""

    log: Log
    compare: Comparison
    reward_range: tuple[float, float]
    options: RegimeOptions
    _shared: dict[tuple[str, ...], OffPolicyTask] = field(default_factory=dict)

    @classmethod
    def of(cls, log: Log, whole: Log, given: list[str], options: RegimeOptions, notes: list[str]) -> "_UsedRows":
        """Missing rewards are predicted from what is `given`, and the range of rewards is that of the `whole` log."""
        groups = groups_of(log, options.group)
        seen = columns.floats(whole.table[log.reward])
        reward_range = options.reward_range or (float(np.nanmin(seen)), float(np.nanmax(seen)))
        weights = None
        if log.table[log.reward].has_nulls():
            given = [*log.context, *log.actions, *given]
            filled, weights = missing.weighted(log.stages[-1], given, groups, options.seed, options.progress, notes)
            log = log.replace(table=filled.table)
        return cls(log, Comparison(Scored.mean(log.rewards), groups, None, weights), reward_range, options)

    def task(self, rules: Mapping[str, Policy], adjusted: Mapping[str, Adjustment]) -> RegimeTask:
        """That of one regime."""
        stages = [stage for stage in self.log.stages if stage.action in rules]
        tasks = [self._one_step(stage, rules[stage.action], adjusted[stage.action].given) for stage in stages]
        failures = [
            f"The sequential back-door test fails at {name}: the path {path} is open given "
            f"{listing(given) or 'nothing'}, and no logged column closes it."
            for name, (given, path) in adjusted.items()
            if path
        ]
        assumed = range_assumed(self.reward_range, self.options.reward_range is not None)
        rewards = self.compare.behaviour.scores
        passed = len(list(takewhile(lambda each: not each.open_path, adjusted.values())))
        confounding = " ".join(failures)
        task = RegimeTask(
            tasks, rewards, self.compare, self.reward_range, assumed, self.options.cap, confounding, passed
        )
        for turn in task.turns if any(stage.allowed for stage in stages) else ():
            require_allowed(turn.task)
        return task

    def replayed(self, policy: PolicyLike) -> Estimate:
        """Its value in replays of the rows."""
        model = self.options.model
        assert model is not None
        if self.compare.seen is not None:
            return Estimate("cf-pe", assumption="none", note="It needs every reward as it was, not weighted ones.")

        def valued(returns: Array) -> Estimate:
            return self.compare.point("cf-pe", Scored.mean(returns), None, "")

        return counterfactual(valued, model, self.log, policy, None, {}, self.options.seed)

    def _one_step(self, stage: Log, rule: Policy, history: Sequence[str]) -> OffPolicyTask:
        options = self.options
        intent = stage.intent if stage.intent in history else None
        feedback = [name for name in stage.feedback if name not in history]
        with for_decision(stage.action):
            task = prepare(
                stage.replace(context=history, intent=intent, feedback=feedback),
                rule,
                group=options.group,
                bins=options.bins if options.bins is not None and stage.action in actions_to_bin(self.log) else None,
                outcome_model=options.outcome_model,
                propensity_model=options.propensity_model,
                progress=options.progress,
                seed=options.seed,
            ).question.task
        return self._shared.setdefault((*history, stage.action), task).asking(task.target)


def _at_baseline(among: ConditionLike, log: Log) -> Condition:
    """Rows that are picked by anything later are picked by what the logged decisions did."""
    first = log.stages[0]
    condition = Condition(among, first.replace(feedback=()))
    later = [name for name in condition.columns if name not in first.context]
    if later or condition.reads_action:
        raise WouldaError(
            f"In among: {listing(later or [first.action])} is not known before the first decision, and choosing rows "
            f"by it could bias the answer. If it is known, add it to the list of {first.action}."
        )
    return condition


def _usable(log: Log, condition: Condition | None, options: RegimeOptions, notes: list[str]) -> Log:
    """The rows that are asked about, have a reward or a stand-in for it, and are all of one kind."""
    check_cells(log, [], options.group, options.reward_range)
    missing.require_choice(log, options.missing_rewards)
    if mixed := [stage.action for stage in log.stages if 0 < stage.natural.sum() < len(log)]:
        experiment = log.experiment()
        if experiment is None or any((stage.natural != log.natural).any() for stage in log.stages):
            raise WouldaError(
                f"{listing(mixed)} is imposed in some rows and natural in others, unlike another decision. Evaluate "
                "each part of the log apart, or drop the `imposed` and propensity columns."
            )
        notes.append(
            f"Only the {len(experiment):,} experimental episodes of {len(log):,} are used. The others have natural "
            "actions, which may be confounded; to use all, drop the `imposed` and propensity columns."
        )
        log = experiment
    if options.missing_rewards == "drop" and log.table[log.reward].has_nulls():
        log = missing.dropped(log, notes)
    if condition is None:
        return log
    holds = np.broadcast_to(condition.holds(log.table), len(log))
    if not holds.any():
        raise WouldaError(f"In among: there is no row where {condition}. Write a wider condition.")
    notes.append(f"Every value is that of the {holds.sum():,} rows where {condition}.")
    return log.replace(table=log.table.filter(pl.Series(holds)))


def _first(reasons: Iterable[str]) -> str:
    """The target policy's reason, or else the other's."""
    for place, reason in enumerate(reasons):
        if reason:
            return _FOR_OTHER * place + reason
    return ""


def _chosen(names: Sequence[str] | None, has_model: bool, is_trial: bool, has_failed: bool) -> list[str]:
    """The named estimators. By default all, but for the bounds where logged propensities suffice."""
    known = [*ESTIMATORS, *["cf-pe"] * has_model]
    if names is None:
        names = [name for name in known if name != "manski" or not is_trial]
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in (*known, "logged"):
            raise WouldaError(f"There is no estimator {name!r} for this log. {suggest(name, known)}")
    return [name for name in dict.fromkeys([*names, *["manski"] * has_failed]) if name != "logged"]


def _remarks(log: Log, adjusted: Sequence[Mapping[str, Adjustment]], options: RegimeOptions) -> list[str]:
    """What the reader should know about how the log was taken."""
    said = [f"The log has {len(log):,} rows, and the decisions {listing(log.actions)}."]
    sets = [(name, each.given) for found in adjusted for name, each in found.items() if not each.open_path]
    if parts := [f"{name} for {listing(given) or 'nothing'}" for name, given in dict.fromkeys(sets)]:
        how = (
            "Each decision is adjusted for its history"
            if options.graph is None
            else "By the graph, it is enough to adjust"
        )
        said.append(f"{how}: {'; '.join(parts)}.")
    if estimated := [stage.action for stage in log.stages if not stage.propensity]:
        said.append(f"The propensities of {listing(estimated)} are estimated.")
    if options.graph is None:
        if estimated and (others := [name for name in unplaced(log) if name != options.group]):
            said.append(
                f"No list has {listing(others)}. If one swayed a decision, add it to that list or give a graph, or the "
                "estimates are confounded."
            )
    elif hidden := [name for name in options.graph.nodes if name not in log.table]:
        said.append(f"The log has no column for the graph's {listing(hidden)}, taken as hidden.")
    if options.bins is not None:
        said.append("An amount stands for its range, chosen within as the logger did.")
    return said
