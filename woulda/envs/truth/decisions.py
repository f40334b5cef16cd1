"""The truth of a problem with several decisions, from its influence diagram."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.intervened import IntervenedModel
from woulda.envs.observations import STEP
from woulda.envs.policies import Policy, Regime
from woulda.envs.situations import Seen
from woulda.envs.truth.base import Judge, Optimum, Recommend, Regret, Truth, rounding_scale
from woulda.envs.truth.diagram import InfluenceDiagram, Rules, diagram_of, natural_rules, views_of
from woulda.envs.truth.induction import BestRules, ValuesToGo, best_actions, histories, is_above, requisite_views, solve
from woulda.envs.truth.simulated_diagram import estimated_truth
from woulda.envs.truth.tables import NoTablesError
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import Factor, TooWideError, align
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.requisite import bearing_on, rewired

_REGRET_NUMBERS = 8  # for each situation and arm: both tables of Q, those of regret, and their copies
_QUESTION_NUMBERS = 32  # for each view and arm that a policy is asked about
_SHORT_HISTORY = 4096  # situations
_JUDGED_QUESTIONS = 4000  # for one run; past so many, simulating is cheaper
_JUDGED_TOGETHER = 32
_POLICY = "@policy"
_TOO_WIDE = "Its tables would be too large. Let the decisions see fewer variables."


class _Situation(NamedTuple):
    """A decision's view, and whatever else it takes to tell as much of its utilities as all that is `known`.

    That holds everything that an agent may remember.
    """

    variables: tuple[str, ...]
    known: Nodes


def decisions_truth(model: IntervenedModel, effort: float = 1.0) -> Truth:
    """Optima, best actions, regret tables and a judge. With no tables: estimates, by `effort`, or else the reason."""
    try:
        with _within_limits(model):
            diagram = diagram_of(model)
            blind, aware, observational = _solutions(model, diagram)
            random_value = diagram.value({})
    except NoTablesError as error:
        with contextlib.suppress(NoTablesError, TooWideError):
            if estimated := estimated_truth(model, effort):
                return estimated
        return Truth.unavailable(f"{error} Its `value` still simulates any policy, such as 'natural' or 'uniform'.")
    judge = _judge(model, diagram)
    truth = Truth(
        _optimum(observational, blind, aware),
        random_value,
        judge=judge,
        judge_by_step=judge,
        best_actions=functools.partial(best_actions, diagram, blind, aware),
    )
    try:
        with _within_limits(model):
            return _with_regret(truth, model, diagram, blind, aware)
    except NoTablesError:
        return replace(truth, no_regret="It depends on too much of the history and of what is hidden for a table.")


def value(model: IntervenedModel, policy: Policy) -> float:
    """The exact mean reward of a policy. It is asked only about the views that it can lead to."""
    with _within_limits(model):
        diagram = diagram_of(model)
        rules: dict[str, Factor] = {}
        for decision in diagram.stages:
            rules[decision] = _rule_of(model, diagram, policy, decision, rules)
        return diagram.value(rules)


@contextlib.contextmanager
def _within_limits(model: IntervenedModel) -> Iterator[None]:
    try:
        yield
    except TooWideError:
        raise NoTablesError(f"{model.name!r} has no exact tables. {_TOO_WIDE}") from None


def _solutions(model: IntervenedModel, diagram: InfluenceDiagram) -> tuple[BestRules, BestRules, float]:
    """The best policy that is blind to intent, the best that sees it, and the value of following it."""
    natural = natural_rules(model)
    observational = diagram.value(natural)
    blind = solve(diagram, requisite_views(diagram, views_of(model, sees_intent=False)))
    views = requisite_views(diagram, views_of(model, sees_intent=True))
    aware = blind if views == blind.views else solve(diagram, views, [blind.rules])
    if not aware.is_optimal and is_above(observational, aware.value):
        with_intents = {name: tuple(dict.fromkeys([*view, diagram.intents[name]])) for name, view in views.items()}
        aware = solve(diagram, with_intents, [natural])
    return blind, aware, observational


def _optimum(observational: float, blind: BestRules, aware: BestRules) -> Optimum:
    counterfactual = max(aware.value, blind.value, observational)  # It can fall short of them by rounding.
    optimum = Optimum(observational, blind.value, counterfactual, "exact")
    is_local = {
        "interventional": not (blind.is_optimal or (aware.is_optimal and not is_above(aware.value, blind.value))),
        "counterfactual": not aware.is_optimal,
    }
    local = [name for name in is_local if is_local[name]]
    if not local:
        return optimum
    note = (
        f"The {' and '.join(local)} {'optima are' if len(local) > 1 else 'optimum is'} local: the decisions rely on "
        "each other, and have too many rules to search. A policy may do better, and then has negative regret."
    )
    return replace(optimum, kind="local optimum", note=note)


def _questions(
    model: IntervenedModel, diagram: InfluenceDiagram, decision: str, at: Mapping[str, Array], rows: int
) -> Seen:
    """A decision's views, as the simulator shows them. What is not `at` a position has one of its usual values."""
    stage = diagram.stages[decision]
    t = np.full(rows, list(diagram.stages).index(decision), np.int32)
    shown = {
        name: diagram.values[name][at[name]] if name in at else model.probe[name][:1].repeat(rows, axis=0)
        for name in stage.observations.shapes
    }
    obs = model.observations.encode({STEP: t, **shown}, rows)
    intent = at.get(diagram.intents[decision], np.zeros(rows)).astype(np.int32)
    return Seen(model.arms, model.observations, obs, intent, t, model.mask(obs) if model.has_mask else None)


def _rule_of(
    model: IntervenedModel, diagram: InfluenceDiagram, policy: Policy, decision: str, earlier: Rules
) -> Factor:
    """What a policy does at one decision, as a table over what it reads."""
    own = policy.rules[decision] if isinstance(policy, Regime) else policy
    read = {*own.variables, *diagram.allowed[decision][0]}
    shown = diagram.stages[decision].observations.shapes
    view = [name for name in shown if name in read or own.reads_obs or own.may_be_missing]
    view += [diagram.intents[decision]] * own.reads_intent
    if math.prod(diagram.shape(view)) * (len(model.arms) + len(shown)) * _QUESTION_NUMBERS > MAX_TABLE_NUMBERS:
        raise TooWideError(_TOO_WIDE)
    possible, at = diagram.possible(earlier, view)
    answers = policy.probabilities(_questions(model, diagram, decision, at, int(possible.sum())))
    values = diagram.sizes[decision]
    table = np.zeros((*possible.shape, values))
    table[possible] = np.add.reduceat(answers, np.arange(values), axis=1) / answers.sum(axis=1, keepdims=True)
    if len(ruled_out := np.argwhere((table > 0) & ~diagram.mask(decision, view))):
        *places, taken = ruled_out[0]
        where = [f"{name} = {diagram.values[name][place].item()!r}" for name, place in zip(view, places, strict=True)]
        raise WouldaError(
            f"The policy takes {decision} = {diagram.values[decision][taken].item()!r}, which `allowed` rules out"
            f"{' where ' * bool(where)}{' and '.join(where).replace('@intent', '')}. Make it obey the condition."
        )
    return (*view, decision), table


def _with_regret(
    truth: Truth, model: IntervenedModel, diagram: InfluenceDiagram, blind: BestRules, aware: BestRules
) -> Truth:
    """Add what each action loses against the optimal one, if the optimal rules follow it.

    Over an episode, that adds up to the optimum less the agent's value (Kakade and Langford, 2002).
    """
    graph = rewired(diagram.graph, aware.views)
    situations = {
        decision: _situation(model, diagram, graph, decision, history)
        for decision, history in histories(views_of(model, sees_intent=True)).items()
    }
    numbered = tuple(each.variables for each in situations.values())
    if not all(name in model.network.values for situation in numbered for name in situation):
        return replace(truth, no_regret="It depends on a count that has no greatest value.")
    if sum(map(diagram.cells, numbered)) * len(model.arms) * _REGRET_NUMBERS > MAX_TABLE_NUMBERS:
        raise TooWideError(_TOO_WIDE)

    def gaps(solution: BestRules) -> Array:
        tables = []
        to_go = ValuesToGo(diagram)
        later: dict[str, Factor] = {}
        for number, (decision, (situation, known)) in reversed(list(enumerate(situations.items()))):
            axes = (*situation, decision)
            terms = diagram.terms & graph.descendants(decision)
            if decision in solution.action_values and set(solution.rules[decision][0]) == set(axes):
                q = align((solution.rules[decision][0], solution.action_values[decision]), axes)
            else:
                q = diagram.action_values(decision, situation, later, to_go.tables(terms, axes))
            later[decision] = solution.rules[decision]
            best = align(later[decision], axes)
            to_go.add(terms, known, q, (axes, best))
            gap = _gaps(q, best, diagram.mask(decision, situation))
            tables.append(gap.reshape(-1, gap.shape[-1])[:, model.arms.table[:, number]])
        return np.concatenate(tables[::-1])

    gap = gaps(aware)
    value_of_intent = np.zeros((len(gap), 1)) if aware is blind else gap - gaps(blind)
    return replace(truth, situation=numbered, table=Regret(gap, value_of_intent))


def _gaps(action_values: Array, best: Array, allowed: Array) -> Array:
    """What each value loses against the `best` rule. One that is ruled out does what the first allowed does."""
    earned = np.einsum("...i,...i", action_values, best)[..., None]
    gap = earned - action_values
    gap[np.abs(gap) <= 1e-12 * (np.abs(earned) + rounding_scale(action_values))] = 0
    if allowed.all():
        return np.asarray(gap)
    return np.where(allowed, gap, np.take_along_axis(gap, allowed.argmax(axis=-1)[..., None], axis=-1))


def _situation(
    model: IntervenedModel, diagram: InfluenceDiagram, graph: ADMG, decision: str, history: Nodes
) -> _Situation:
    """That of the requisite history or, if that is long, of the causes that sum it up, hidden or not."""
    view = graph.parents(decision)

    def sufficient(known: Nodes) -> _Situation:
        bearing = bearing_on(graph, decision, diagram.terms, known) & known
        return _Situation(graph.in_order(bearing.union(view)), known)

    seen = sufficient(history)
    if seen.variables == view or diagram.cells(seen.variables) <= _SHORT_HISTORY:
        return seen
    hidden = sufficient(graph.ancestors(history))
    is_finite = model.network.values.keys() >= set(hidden.variables)
    return hidden if is_finite and diagram.cells(hidden.variables) < diagram.cells(seen.variables) else seen


def _judge(model: IntervenedModel, diagram: InfluenceDiagram) -> Judge | None:
    """The exact return of what each run recommends, where asking and adding up cost less than simulating."""
    if not 0 < model.observations.count * len(model.arms) <= _JUDGED_QUESTIONS:
        return None
    views = views_of(model, sees_intent=True)
    with contextlib.suppress(NoTablesError, TooWideError):
        rules = {name: ((*view, name), np.ones(diagram.shape([*view, name]))) for name, view in views.items()}
        diagram.value(rules)
        return functools.partial(_final_return, model, diagram)
    return None


def _final_return(
    model: IntervenedModel, diagram: InfluenceDiagram, recommend: Recommend, runs: int, steps: int
) -> dict[str, Array]:
    views = views_of(model, sees_intent=True)
    possible = {}
    asked = []
    for decision, view in views.items():
        possible[decision], at = diagram.possible({}, view)
        asked.append(_questions(model, diagram, decision, at, int(possible[decision].sum())))
    columns = [np.concatenate(column)[:, None] for column in zip(*((s.obs, s.intent, s.t) for s in asked), strict=True)]
    policies, which = np.unique(recommend(*columns), axis=1, return_inverse=True)
    returns = []
    for first in range(0, policies.shape[1], _JUDGED_TOGETHER):
        # Every block is as wide, so that a run is added up in the same order in any batch.
        block = policies.take(range(first, first + _JUDGED_TOGETHER), axis=1, mode="clip")
        rules = {}
        for number, (decision, view) in enumerate(views.items()):
            chosen = np.zeros((_JUDGED_TOGETHER, *possible[decision].shape), int)
            chosen[:, possible[decision]] = model.arms.table[block[columns[2][:, 0] == number].T, number]
            rules[decision] = diagram.rule(decision, (_POLICY, *view), chosen)
        returns.append(diagram.sums(rules, [_POLICY], diagram.reward, **{_POLICY: _JUDGED_TOGETHER}).payoff)
    return {"final_return": np.concatenate(returns)[which.ravel()]}
