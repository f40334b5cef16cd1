"""`evaluate`: from a log and a policy to every estimate that applies."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import polars as pl
from pydantic import Field

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.files import Schema, validate
from woulda.envs.logs.log import Log, spelled_as
from woulda.envs.policies import PolicyLike
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.offpolicy import vetting
from woulda.offline.offpolicy.confounded import bounds, instruments
from woulda.offline.offpolicy.confounded.proximal import proximal
from woulda.offline.offpolicy.confounded.sensitivity import sensitivity as sensitivity_rows
from woulda.offline.offpolicy.estimate import Estimate
from woulda.offline.offpolicy.estimators import weighting
from woulda.offline.offpolicy.estimators.fitted_q import fitted_q
from woulda.offline.offpolicy.evaluation import Evaluation
from woulda.offline.offpolicy.tabulation import Tabulation, bin_edges, binned
from woulda.offline.offpolicy.target import Target
from woulda.offline.offpolicy.trial import Part, Trial

Estimator = Callable[[Trial], Estimate]

_WEIGHTED: dict[str, Estimator] = {"naive": weighting.naive, "ipw": weighting.ipw, "snipw": weighting.snipw}
_ONE_STEP = _WEIGHTED | {"regression": weighting.regression, "doubly-robust": weighting.doubly_robust}
_MANY_STEPS = _WEIGHTED | {"per-decision": weighting.per_decision, "fitted-q": fitted_q}
# The headline's choice. A graph, model, proxy or instrument is preferred to estimated propensities, not logged ones.
_ASKED_FOR = ("identified", "cf-pe", "proximal", "iv-linear")
_BY_WEIGHTS = ("doubly-robust", "per-decision")
_FALLBACKS = ("fitted-q", "snipw", "ipw", "regression")


class _Numbers(Schema):
    """The numbers that `evaluate` takes."""

    discount: Annotated[float, Field(ge=0, le=1)] | None
    cap: Annotated[float, Field(gt=0)] | None
    reward_range: tuple[float, float] | None
    odds_ratios: list[Annotated[float, Field(ge=1, le=1e9)]]
    seed: Annotated[int, Field(ge=0)]


def evaluate(
    log: Any,
    policy: PolicyLike,
    *,
    discount: float | None = None,
    estimators: Sequence[str] | None = None,
    group: str | None = None,
    bins: int | Sequence[float] | None = None,
    cap: float | None = None,
    reward_range: tuple[float, float] | None = None,
    graph: Any = None,
    model: Any = None,
    kind: str | None = None,
    sensitivity: bool | Sequence[float] = False,
    instrument: str | None = None,
    proxy: str | None = None,
    seed: int = 0,
    **roles: Any,
) -> Evaluation:
    """Estimate what `policy` would have earned, and whether that beats the policy that made the log.

    `log` is a `Log`, or a path or table with the keywords that name its columns. `policy` is in any form, such as
    "always:VALUE", a column of actions, or an expression over the columns. Columns that it reads join the context.

    - `estimators` picks some by name. `group` names a column, such as a user, whose rows are not independent.
    - `bins` cuts a many-valued action into that many ranges, or at those edges. `cap` limits the weights.
    - `graph` chooses what to adjust for, or another formula, and refuses an effect that is not identified.
    - `model`, a problem, adds counterfactual policy evaluation, and gives the `discount` (otherwise 1) by default.
      `kind` says that the logged actions were "natural" or "imposed", as for `replay`.
    - Against hidden confounding: `reward_range` for the bounds, `sensitivity` (True, or a list of odds ratios), an
      `instrument` column, and a `proxy` column with a second reading of the hidden state.

    Dudík, Erhan, Langford and Li (2014), "Doubly Robust Policy Evaluation and Optimization".

    >>> rows = {"arm": list("ababa"), "reward": [1, 0, 0, 1, 1], "prob": [0.5, 0.5, 0.25, 0.75, 0.8]}
    >>> ipw = evaluate(rows, "always:a", action="arm", reward="reward", propensity="prob")["ipw"]
    >>> ipw.value, round(ipw.ess, 2), ipw.reliable
    (0.65, 2.44, False)
    """
    odds_ratios = [] if isinstance(sensitivity, bool | None) else np.ravel(sensitivity).tolist()
    numbers = {"discount": discount, "cap": cap, "reward_range": reward_range, "odds_ratios": odds_ratios, "seed": seed}
    options = validate(_Numbers, numbers, "evaluate")
    discount, cap, reward_range, seed = options.discount, options.cap, options.reward_range, options.seed
    log = Log.of(log, **roles).of_kind(kind)
    if graph is not None:
        from woulda.offline.offpolicy.estimators import identified

        graph = identified.as_graph(graph)
        log = spelled_as(log, identified.logged_variables(graph, log), "graph")
    if model is not None:
        from woulda.offline.offpolicy.estimators import replayed

        model = replayed.load_model(model, discount)
        discount = model.discount
    logged_intent, notes = log.intent, list[str]()
    target = Target(policy, log, model)
    log = target.log
    _check_cells(log, target, reward_range, group=group, instrument=instrument, proxy=proxy)
    log = _comparable(log, notes)
    context, formula = list(dict.fromkeys([*log.context, *target.columns])), None
    found = None if graph is None else identified.identify(graph, log, context)
    if graph is not None and found is None:
        notes.append("The actions were imposed with known propensities, so their hidden causes do not matter.")
    if found is not None:
        context, formula = (found, None) if isinstance(found, list) else (context, found)
        notes.append(f"By the graph, {formula or 'it is enough to adjust for ' + (listing(context) or 'nothing')}.")
        log = log.replace(context=context, feedback=[name for name in log.feedback if name not in context])
    elif log.intent and not log.natural.any() and log.intent not in context:
        context.append(log.intent)
    coarse, edges = _with_bins(log, bins)
    data = Tabulation(coarse, context)
    if edges is not None:
        notes.append(f"An action stands for its range, chosen within as the logger did: {listing(data.actions)}.")
    probabilities, unlogged = target.probabilities(data, edges)
    asked = Part(data, probabilities)
    trial = Trial(data, asked, 1.0 if discount is None else discount, _groups(log, group), cap, reward_range, seed)

    usual = dict(_MANY_STEPS if data.sequential else _ONE_STEP)
    if formula and graph:
        usual = {"naive": weighting.naive, "identified": lambda trial: identified.by_formula(trial, graph, formula)}
    usual |= _by_other_columns(log, context, instrument, proxy)
    if model is not None:
        encoded = data.encoded if edges is None else {}
        usual["cf-pe"] = lambda trial: replayed.counterfactual(trial, model, log, policy, logged_intent, encoded)
    unsupported = vetting.lack_of_support(trial, unlogged)
    rows = _estimates(trial, usual, estimators, unsupported)
    if (odds_ratios or sensitivity is True) and not unsupported:
        rows += [vetting.vetted(trial, row) for row in sensitivity_rows(trial, options.odds_ratios)]
    preferred = (*_BY_WEIGHTS, *_ASKED_FOR) if log.is_trial else (*_ASKED_FOR, *_BY_WEIGHTS)
    return Evaluation(rows, (*preferred, *_FALLBACKS), notes + vetting.remarks(trial))


def _estimates(
    trial: Trial, usual: dict[str, Estimator], names: Sequence[str] | None, unsupported: str
) -> list[Estimate]:
    """The named rows. By default they are the usual ones, and the bounds too unless logged propensities suffice."""
    bounding = {"manski": bounds.manski} | ({"bellman": bounds.bellman} if trial.data.sequential else {})
    if names is None:
        names = [*usual, *(bounding if unsupported or not trial.data.log.is_trial else ())]
    known, rows = {"logged": weighting.logged} | usual | bounding, []
    for name in dict.fromkeys(["logged", *([names] if isinstance(names, str) else names)]):
        if name not in known:
            raise WouldaError(f"There is no estimator {name!r} for this log. {suggest(name, known)}")
        if unsupported and name in vetting.NEED_SUPPORT:
            rows.append(Estimate(name, assumption="none", note=unsupported))
        else:
            rows.append(vetting.vetted(trial, known[name](trial)))
    return rows


def _check_cells(log: Log, policy: Target, reward_range: tuple[float, float] | None, **roles: str | None) -> None:
    """Check the columns that are not among the log's roles, before any row is set aside."""
    for role, name in [*roles.items(), *(("policy", name) for name in policy.columns if name in log.table)]:
        if name is not None:
            columns.named(log.table, name, role)
    if reward_range:
        if reward_range[0] > reward_range[1]:
            raise WouldaError(f"The reward range must have the least first, unlike {reward_range}.")
        reward = log.table[log.reward]
        columns.refuse_cells(reward, ~reward.is_between(*reward_range), f"That is outside the range {reward_range}.")


def _comparable(log: Log, notes: list[str]) -> Log:
    """A pooled log's experimental episodes alone, since mixing in natural actions would confound them."""
    if not log.imposed or not log.natural.any():
        return log
    tried = log.experiment()
    if tried is None:
        return log.replace(propensity=None) if log.propensity and log.table[log.propensity].has_nulls() else log
    notes.append(
        f"Only the {tried.episodes:,} experimental episodes of {log.episodes:,} are used. The others have natural "
        "actions, which may be confounded; to use all, drop the `imposed` and propensity columns."
    )
    return tried


def _with_bins(log: Log, bins: int | Sequence[float] | None) -> tuple[Log, Array | None]:
    if bins is None:
        return log, None
    if log.propensity:
        raise WouldaError("The logged propensities are of single actions, not of bins. Leave them out, or the bins.")
    edges = bin_edges(log.table[log.action], bins)
    return log.replace(table=log.table.with_columns(binned(columns.numbers(log.table[log.action]), edges))), edges


def _groups(log: Log, group: str | None) -> Array | None:
    """Each episode's group."""
    if group is None:
        return None
    column = columns.named(log.table, group, "group")
    codes = columns.encode(column)[1]
    if log.episode is None:
        return codes
    changed = pl.Series(codes != np.repeat(codes[log.starts], log.lengths))
    columns.refuse_cells(column, changed, "Its episode began in another group. Keep each episode in one group.")
    return np.asarray(codes[log.starts])


def _by_other_columns(
    log: Log, context: Sequence[str], instrument: str | None, proxy: str | None
) -> dict[str, Estimator]:
    found: dict[str, Estimator] = {}

    def apart(name: str, role: str) -> pl.Series:
        column = columns.named(log.table, name, role)
        if column.name in (log.action, log.reward, *context):
            raise WouldaError(f"The {role} {name!r} is also the action, reward or context. Name another column.")
        return column

    if instrument is not None:
        if log.sequential:
            raise WouldaError("An instrument works on one-step episodes only. Use sensitivity, or a proxy.")
        nudge = apart(instrument, "instrument")
        found["iv-linear"] = lambda trial: instruments.linear(trial, nudge, log.table[log.action])
        found["balke-pearl"] = lambda trial: instruments.balke_pearl(trial, nudge)
    if proxy is not None:
        reading = apart(proxy, "proxy")
        found["proximal"] = lambda trial: proximal(trial, reading)
    return found
