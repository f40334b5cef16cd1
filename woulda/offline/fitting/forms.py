"""The forms that an equation may take, and their losses on held-out rows.

Each form adds terms to the one before. Its search is made again without each fold, so the losses are honest.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, listing
from woulda.offline.estimation import regression_fits
from woulda.offline.fitting.network import units
from woulda.offline.fitting.regression import Check, Regression, Target, regress, searched, solve
from woulda.offline.fitting.terms import Term, TermTable, curves, indicators, lines
from woulda.offline.fitting.variables import FittedVariable

LINEAR, CURVES, INTERACTIONS, NETWORK = "linear", "curves", "interactions", "network"
_FOLDS = 5
_SEARCHED_ROWS = 100_000  # They choose the form. All rows then fit it.
_NUMBERS_A_PARENT = 64  # in each searched row
_SCORED_ROWS = 4000  # No more folds are held out than it takes to have so many.
_ROWS_OF_COMPANIONS = 10_000, 1000  # searched and scored, for an equation that has no parents
_QUICK_ROWS = 4000, 1  # likewise, for a quick fit
SEPARATE_ACTIONS = 10  # More numbers than these lie on a curve.
_PRODUCTS = 60  # that a round tests
_INTERACTING = 4  # factors, the latest first, beside which steps are sought
_MOST_FACTORS = 3


@dataclass(frozen=True)
class Inputs:
    """What an equation reads: all its `parents`, and those of its `companions` that prove to be of use."""

    parents: Sequence[FittedVariable]
    companions: Sequence[FittedVariable] = ()
    action: str | None = None

    def __getitem__(self, rows: Array | slice) -> "Inputs":
        return Inputs([each[rows] for each in self.parents], [each[rows] for each in self.companions], self.action)

    @property
    def variables(self) -> list[FittedVariable]:
        """Both kinds."""
        return [*self.parents, *self.companions]


@dataclass(frozen=True)
class Folds:
    """Each row's `fold`, which is -1 if it has no part in choosing a form. The first few are `scored`."""

    fold: Array
    scored: int

    @classmethod
    def of(cls, rows: int, inputs: Inputs, rng: np.random.Generator, quick: bool = False) -> "Folds":
        """Folds at random."""
        most, scored = (_SEARCHED_ROWS, _SCORED_ROWS) if inputs.parents else _ROWS_OF_COMPANIONS
        if quick:
            most, scored = _QUICK_ROWS
        count = min(rows, most, MAX_TABLE_NUMBERS // _NUMBERS_A_PARENT // max(len(inputs.variables), 1))
        fold = np.full(rows, -1, np.int8)
        fold[rng.choice(rows, count, replace=False)] = np.arange(count) % _FOLDS
        return cls(fold, min(math.ceil(scored * _FOLDS / count), _FOLDS))

    def __getitem__(self, rows: Array | slice) -> "Folds":
        return Folds(self.fold[rows], self.scored)

    @cached_property
    def searched(self) -> Array | slice:
        """The rows that have a fold. If none has, all stand in."""
        rows = np.flatnonzero(self.fold >= 0)
        return rows if 0 < len(rows) < len(self.fold) else slice(None)

    def held_out(self) -> Iterator[Array]:
        """For each scored fold, which of the searched rows are in it."""
        fold = self.fold[self.searched]
        return (fold == each for each in range(self.scored))


class FormLadder:
    """Some `forms` of one regression, from the simplest up. `losses` holds that of each on the held-out rows."""

    def __init__(
        self, target: Target, inputs: Inputs, folds: Folds, forms: Sequence[str], rng: np.random.Generator
    ) -> None:
        self.target = target
        self.inputs = inputs
        self._rng = rng
        self._sample = inputs[folds.searched]
        self._searched = target[folds.searched]
        self._basis = TermTable(self._sample.variables, len(self._searched.values))
        self._forms = forms
        self._terms = dict(zip(forms, self._climb(np.ones(self._basis.rows), forms), strict=True))
        # A form that adds nothing to the one before is that form, and has its loss.
        distinct = [form for form in forms if form == next(f for f in forms if self._terms[f] == self._terms[form])]
        losses = np.zeros(len(distinct))
        for held_out in folds.held_out():
            used = 1.0 - held_out
            for place, terms in enumerate(self._climb(used, distinct)):
                design = self._basis.design(terms)
                sums = design @ solve(design, self._searched, used)
                losses[place] += self._searched.losses(self._searched.means(sums))[held_out].sum()
        found = dict(zip(distinct, losses.tolist(), strict=True))
        self.losses: dict[str, float] = {}
        for form in forms:
            self.losses[form] = found[form] if form in found else [*self.losses.values()][-1]

    def terms(self, form: str) -> list[Term]:
        """Those that all the searched rows chose."""
        return self._terms[form]

    def fitted(self, form: str, check: Check) -> Regression:
        """A form's regression on all rows."""
        return regress(self._basis, self.inputs.variables, self.target, self._terms[form], self._rng, check)

    def _climb(self, used: Array, forms: Sequence[str]) -> Iterator[list[Term]]:
        terms = self._lines
        for form in forms:
            if form == NETWORK:
                terms = [*terms, *units(self._basis, self._searched, used, self._lines, self._rng)]
            elif used.any() and (form != LINEAR or self._sample.companions):
                proposals = {LINEAR: self._more_lines, CURVES: self._more_curves, INTERACTIONS: self._products}
                terms = searched(self._basis, self._searched, used, terms, len(self._lines), proposals[form])
            yield terms

    @cached_property
    def _lines(self) -> list[Term]:
        """What every form has. An action of few values has an effect for each."""
        parents = self._sample.parents
        terms = []
        for parent in parents:
            is_separate = parent.name == self.inputs.action and 2 < parent.size <= SEPARATE_ACTIONS
            terms += indicators(parent) if is_separate and len(self._forms) > 1 else lines(parent)
        if not regression_fits(len(self.target.values), len(terms)):
            names = listing(parent.name for parent in parents)
            raise WouldaError(f"A regression would need {len(terms):,} coefficients. Merge labels of {names}.")
        return terms

    @cached_property
    def _companions(self) -> list[Term]:
        return [term for companion in self._sample.companions for term in lines(companion)]

    @cached_property
    def _curves(self) -> list[Term]:
        terms = [term for parent in self._sample.parents for term in curves(parent, bounded_slope=False)]
        return terms + [term for each in self._sample.companions for term in curves(each, bounded_slope=True)]

    def _more_lines(self, terms: Sequence[Term], residuals: Array) -> list[Term]:
        return self._companions

    def _more_curves(self, terms: Sequence[Term], residuals: Array) -> list[Term]:
        steps = [term for each in self._basis.steps.values() for term in each.best(residuals)]
        return [*self._companions, *self._curves, *steps]

    def _products(self, terms: Sequence[Term], residuals: Array) -> list[Term]:
        """All curves, and the products of a chosen term with a line, a curve or a step that are worth a test."""
        basis = self._basis
        singles = self._more_curves(terms, residuals)
        chosen = [term for term in terms if len(term) < _MOST_FACTORS]
        pairs = self._screened(chosen, [*(term for term in terms if len(term) == 1), *singles], residuals)
        acts = [term for term in self._lines if term[0].source == self.inputs.action][:SEPARATE_ACTIONS]
        pairs += itertools.product(acts, chosen)
        # A step may matter only beside the action, or beside something else that is known to interact.
        latest = dict.fromkeys(factor for term in reversed(terms) if len(term) > 1 for factor in term)
        interacting = list(latest)[:_INTERACTING]
        for term in [*acts, *((factor,) for factor in interacting)]:
            weighted = residuals * basis.rough([term])[:, 0]
            steps = [step for each in basis.steps.values() for step in each.best(weighted)]
            pairs += itertools.product([term], steps)
            singles += [term, *steps]
        sources = [name for name in basis.steps if any(factor.source == name for factor in interacting)]
        steps = [step for name in sources for step in basis.steps[name].spaced()]
        pairs += self._screened(steps, steps, residuals)
        products = [tuple(sorted(one + other, key=lambda factor: factor.source)) for one, other in pairs]
        return [*singles, *steps, *(term for term in products if len({factor.source for factor in term}) == len(term))]

    def _screened(self, left: Sequence[Term], right: Sequence[Term], residuals: Array) -> list[tuple[Term, Term]]:
        """The pairs of a term and a single factor whose products go most with the residuals."""
        first, second = self._basis.rough(left), self._basis.rough(right)
        scaled = (residuals / (np.abs(residuals).max() or 1.0)).astype(np.float32)
        statistics = ((first * scaled[:, None]).T @ second) ** 2 / ((first * first).T @ (second * second) + 1e-6)
        sources = np.array([term[0].source for term in right])
        for place, term in enumerate(left):
            statistics[place, np.isin(sources, [factor.source for factor in term])] = 0
        best = np.argsort(-statistics, axis=None, kind="stable")[:_PRODUCTS]
        return [(left[place // len(right)], right[place % len(right)]) for place in best]
