"""`invariant_prediction`, and the predictor that it returns."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
from scipy.special import expit

from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda._base.tables import TableLike
from woulda.envs.logs.log import Log
from woulda.envs.naming import next_column
from woulda.errors import WouldaError, listing, suggest, whole
from woulda.offline.invariance import icp, irm
from woulda.offline.invariance.domains import LEAST_ROWS, DomainRows, Domains, Labels, as_numbers, table_of
from woulda.offline.invariance.terms import InputTerms, input_sets, require_affordable, unit_sized

_METHODS = ("icp", "block-mdp", "irm")
_NOTHING_LEFT = 0.01  # of the variance of the plain fit's predictions


@dataclass(frozen=True, eq=False, repr=False)
class InvariantPredictor:
    """What `invariant_prediction` found, and a predictor of the target.

    Attributes:
        target: The column that it predicts.
        inputs: The columns that it reads, besides a log's actions. For ICP they are the accepted set that fits best,
            which may hold more than causes.
        causes: The inputs that every accepted set has. With "block-mdp", also the causes of their next values. IRM
            claims none.
        accepted: The p-value of each set of inputs that may be invariant for the target.
        rejected: Whether some target had no such set, so that the method's assumptions fail.
        notes: What to know before relying on it.
    """

    target: str
    inputs: tuple[str, ...]
    _names: tuple[str, ...]
    _labels: Labels
    _terms: InputTerms
    _coefficients: Array
    _is_chance: bool
    _logistic: bool = False
    causes: tuple[str, ...] = ()
    accepted: Mapping[tuple[str, ...], float] = field(default_factory=dict)
    rejected: bool = False
    notes: tuple[str, ...] = ()

    @property
    def weights(self) -> dict[str, float] | None:
        """The weight of each number, and of each label as `NAME=label`, or None if the predictor is not linear.

        Those of IRM on a target of 0 or 1, or of two labels, are log-odds.
        """
        if self._coefficients[~self._terms.is_linear].any():
            return None
        names, scales = [], []
        for name, shape in zip(self._names, self._terms.shapes, strict=True):
            own = [f"{name}={self._labels[name][int(level)]}" for level in shape.levels] if shape.is_label else [name]
            names += own
            scales += [1.0 if shape.is_label else shape.scale] * len(own)
        return dict(zip(names, (self._coefficients[self._terms.is_linear][1:] / scales).tolist(), strict=True))

    def predict(self, data: Log | TableLike) -> Array:
        """Predict the target.

        Args:
            data: Rows of any domain, with the `inputs` and any action.

        Returns:
            Each row's mean. For a target with two labels, it is the probability of the later one in sorted order.
        """
        table = table_of(data)
        is_read = self._terms.reads[self._coefficients != 0].any(axis=0)
        inputs = np.zeros((table.height, len(self._names)))
        inputs[:, is_read] = as_numbers(table, np.array(self._names)[is_read].tolist(), self._labels)
        score = self._terms.matrix(inputs) @ self._coefficients
        if self._logistic:
            return np.asarray(expit(score))
        return np.asarray(score.clip(0, 1) if self._is_chance else score)

    def __repr__(self) -> str:
        label = f" = {self._labels[self.target][-1]!r}" if self.target in self._labels else ""
        lines = [f"{self.target}{label} is predicted from {', '.join(self.inputs) or 'no input'}."]
        if self.accepted or self.rejected:
            lines.append(f"Causes: {', '.join(self.causes) or 'none is certain'}.")
        return "\n".join([*lines, *self.notes])


def invariant_prediction(
    data: Domains,
    target: str | None = None,
    method: str = "icp",
    *,
    inputs: Sequence[str] | None = None,
    domain: str | None = None,
    alpha: float = 0.05,
    linear: bool = False,
    max_size: int | None = None,
    penalty: float | None = None,
    progress: bool = True,
) -> InvariantPredictor:
    """Find the inputs from which a target is predicted in the same way in every domain.

    Args:
        data: A list or dict with a table or `Log` for each domain, or one for all. A log's actions are in every fit.
        target: The column to predict. By default it is a log's reward.
        method: "icp" (Peters, Bühlmann and Meinshausen, 2016); "block-mdp", which repeats that on the next value of
            each cause that it finds (Zhang et al., 2020); or "irm" (Arjovsky et al., 2019).
        inputs: The columns that may be read. By default they are a log's context, or all the others of a table.
        domain: The column that tells the domains of one table apart. That of a pooled log is `source`.
        alpha: The most that the chance of naming a false cause may be.
        linear: Whether ICP may take the target to be linear in its causes. Otherwise it allows curves and products.
        max_size: The most inputs in a set that ICP tests, which must be at least the number of causes.
        penalty: IRM's λ, in the target's own units. By default it is 10,000 over the target's variance, or 10,000 for
            a target of 0 or 1, whose loss is logistic.
        progress: Whether a slow search shows a bar.

    Returns:
        The causes, the accepted sets, and a predictor.

    Examples:
        >>> from woulda import SCM
        >>> chain = {"X": "e * normal(0, 1)", "Y": "X + normal(0, 1)", "Z": "Y + e * normal(0, 1)"}
        >>> tables = [SCM(constants={"e": e}, equations=chain).sample(1000, seed=e) for e in (1, 2)]
        >>> invariant_prediction(tables, "Y").causes
        ('X',)
    """
    if method not in _METHODS:
        raise WouldaError(f"There is no method {method!r:.60} of invariant prediction. {suggest(method, _METHODS)}")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise WouldaError(f"alpha is a chance of error, so it must lie between 0 and 1, unlike {alpha!r:.60}.")
    if penalty is not None and not (isinstance(penalty, Real) and 0 <= float(penalty) <= irm.MAX_PENALTY):
        raise WouldaError(f"penalty must be a number from 0 to {irm.MAX_PENALTY:g}, not {penalty!r:.60}.")
    stray = {"max_size": max_size} if method == "irm" else {"penalty": penalty}
    if None not in stray.values():
        raise WouldaError(f"The method {method!r} has no {listing(stray)}. Leave it out, or change the method.")
    max_size = None if max_size is None else whole("max_size", max_size)
    rows = DomainRows.read(data, target, inputs, domain, with_next=method == "block-mdp")
    fits = _DomainFits(rows, linear or method == "irm", progress)
    if method == "irm":
        return fits.minimise_risk(penalty)
    sets = input_sets(len(rows.inputs), max_size, len(rows.held))
    return fits.test_sets(sets, float(alpha), closure=method == "block-mdp")


class _DomainFits:
    """The methods, on one table."""

    def __init__(self, rows: DomainRows, linear: bool, progress: bool) -> None:
        self.rows = rows
        self.progress = progress
        self.names = (*rows.inputs, *rows.held)
        self.labels = rows.labels
        if len(self.labels.get(rows.target, ())) > 2:
            raise WouldaError(
                f"The target {rows.target!r} has over two labels. Predict a number, or whether it is one of them."
            )
        self.target = as_numbers(rows.table, [rows.target], self.labels)[:, 0]
        if not np.ptp(self.target):
            raise WouldaError(f"The target {rows.target!r} never varies, so there is nothing to predict. Name another.")
        self.is_chance = bool(np.isin(self.target, (0, 1)).all())
        inputs = as_numbers(rows.table, self.names, self.labels)
        self.terms = InputTerms.of(inputs, [name in self.labels for name in self.names], linear)
        self.design, self.sizes = unit_sized(self.terms.matrix(inputs))

    def minimise_risk(self, penalty: float | None) -> InvariantPredictor:
        """A target of squared loss is centred, since the penalty would depend on its origin."""
        logistic = self.is_chance
        centre, scale = (0.0, 1.0) if logistic else (self.target.mean(), self.target.std())
        weight = irm.PENALTY if penalty is None else min(float(penalty) * scale**2, irm.MAX_PENALTY)
        given = self.design, (self.target - centre) / scale, np.ones(len(self.target)), self.rows.domain, logistic
        with closing(ProgressBar(len(irm.penalties(weight)), "Raising the penalty", self.progress)) as bar:
            found = irm.minimise_risk(*given, weight, bar)
        notes = ["IRM tests nothing. With few domains, it can keep an input that is not invariant."]
        if (self.design @ found).var() < _NOTHING_LEFT * (self.design @ irm.minimise_risk(*given, 0)).var():
            notes.append("The penalty left a nearly constant predictor: it found no other that is invariant.")
        if self.rows.held:
            notes.append("An action has one effect in all contexts here. The agent 'invariant' fits each apart.")
        coefficients = found * scale / self.sizes
        coefficients[0] += centre
        fit = self.names, self.labels, self.terms, coefficients, self.is_chance, logistic
        return InvariantPredictor(self.rows.target, self.rows.inputs, *fit, notes=tuple(notes))

    def test_sets(self, sets: Array, alpha: float, closure: bool) -> InvariantPredictor:
        """With the `closure`, there are at most as many searches as inputs, and they share out alpha."""
        rows = self.rows
        searches = len(rows.inputs) if closure else 1
        level = alpha / searches
        fewest = np.bincount(rows.domain).min()
        chosen = self.terms.within(sets, fewest)
        require_affordable(searches * icp.residual_cost(chosen, len(rows.domain), rows.domain[-1] + 1))
        notes = []
        if (chosen != self.terms.within(sets, np.inf)).any():
            notes.append(f"With {fewest:,} rows in a domain, the larger sets were fitted as linear.")
        with closing(ProgressBar(searches * len(sets), "Testing sets of inputs", self.progress)) as bar:
            scores = icp.compare_residuals(self.design, self.target, np.bincount(rows.domain), chosen, bar)
            accepted = {rows.target: sets[scores.p_value > level]}
            causes = self._shared(accepted[rows.target])
            for name in causes if closure else ():  # The list grows as it is read.
                if len(causes) < len(rows.inputs):
                    accepted[next_column(name)] = found = sets[self._p_values(next_column(name), chosen, bar) > level]
                    causes += [cause for cause in self._shared(found) if cause not in causes]
        for name, found in accepted.items():
            if not len(found):
                notes.append(
                    f"No set of inputs is invariant for {name}. A domain may act on it directly, or a cause be hidden."
                )
            elif not (found == found.all(axis=0)).all(axis=1).any():
                notes.append(f"{name} has further causes, but these domains do not tell which.")
        passed = np.flatnonzero(scores.p_value > level)
        # Those that pass with one variance come first, since the allowance for a moving one can hide an unstable input.
        best = passed[np.lexsort([scores.criterion[passed], scores.if_added[passed] <= level])[0]] if len(passed) else 0
        if doubtful := [name for name in self._named(sets[best]) if name not in causes]:
            notes.append(
                f"The predictor reads {listing(doubtful)}, which may be no cause. These domains may be too small or "
                "too alike to show that it is unstable."
            )
        if rows.held and not len(passed):
            notes.append("Or the logged actions may follow an unstable input. The agent 'invariant' allows for that.")
        return replace(
            self._predictor(sets[best], chosen[best]),
            causes=tuple(name for name in rows.inputs if name in causes),
            accepted={self._named(sets[place]): float(scores.p_value[place]) for place in passed},
            rejected=not all(map(len, accepted.values())),
            notes=tuple(notes),
        )

    def _p_values(self, name: str, chosen: Array, bar: ProgressBar) -> Array:
        """Those of a next value, on the rows that have one. Each label of several is a target of its own."""
        is_known = self.rows.table[name].is_not_null().to_numpy()
        sizes = np.bincount(self.rows.domain, is_known).astype(int)
        if sizes.min() < LEAST_ROWS:
            raise WouldaError(f"Some domain has under {LEAST_ROWS} rows with a {name!r}. Log more steps there.")
        values = as_numbers(self.rows.table.filter(is_known), [name], self.labels)[:, 0]
        count = len(self.labels.get(name, ()))
        targets = [1.0 * (values == label) for label in range(count)] if count > 2 else [values]
        found = [icp.compare_residuals(self.design[is_known], each, sizes, chosen, bar).p_value for each in targets]
        return np.asarray(len(targets) * np.min(found, axis=0))

    def _predictor(self, inputs: Array, has: Array) -> InvariantPredictor:
        ones = np.ones(len(self.target))
        rows = icp.WeightedRows(self.design, icp.standardised(self.target), ones, ones, self.rows.domain)
        coefficients = icp.best_weights([rows], has, self.terms.is_linear)[0] * self.target.std() / self.sizes
        coefficients[0] += self.target.mean()
        return InvariantPredictor(
            self.rows.target, self._named(inputs), self.names, self.labels, self.terms, coefficients, self.is_chance
        )

    def _shared(self, sets: Array) -> list[str]:
        return list(self._named(np.asarray(sets.all(axis=0)))) if len(sets) else []

    def _named(self, inputs: Array) -> tuple[str, ...]:
        return tuple(name for name, has in zip(self.rows.inputs, inputs, strict=False) if has)
