"""The discovery methods, on one table. Each returns a matrix of marks, and adds its assumptions to the notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import import_extra, listing
from woulda.offline.discovery import checks, orderings
from woulda.offline.discovery.checks import Entropy, PValue
from woulda.offline.discovery.fci import Fci
from woulda.offline.discovery.knowledge import Knowledge, imposed
from woulda.offline.discovery.learned import Edge
from woulda.offline.discovery.marks import (
    CIRCLE,
    HEAD,
    TAIL,
    arrows_of,
    completed,
    in_colliders,
    marks_of,
    members,
    opened,
    paths,
)
from woulda.offline.discovery.notears import THRESHOLD, notears, varsortability
from woulda.offline.discovery.pc import Pc
from woulda.offline.discovery.pcmci import Pcmci
from woulda.offline.discovery.regressions import ColumnFits, thinned
from woulda.offline.discovery.sample import ContingencyTables, Correlations, standardised
from woulda.offline.discovery.scored import ScoreSearch, Statistics
from woulda.offline.discovery.source import SettingCodes
from woulda.offline.discovery.strata import Strata
from woulda.offline.discovery.work import Work

TESTS = {
    "chisq": "Columns are treated as categories.",
    "fisherz": "Dependence is taken to be linear; test='rcot' looks for any kind.",
    "rcot": "Kernel tests look for any kind of dependence.",
    "kci": "Kernel tests look for any kind of dependence.",
}
_OPERATIONS_A_TEST = 1000
_ROWS_AN_OPERATION = 20  # of a test that counts them, or parts them by their settings
_OPERATIONS_A_KERNEL_TEST = {"rcot": 50_000, "kci": 500_000}
_KCI_ROWS = 500  # It takes time cubic in the rows.
_CURVE_ROWS = 5000  # With more, the error of a spline itself would fail the tests.
_COLLIDER_ROWS = 1000
_LINE_ROWS = 20_000
_NO_CONFOUNDERS = "Assumes that no hidden variable affects two columns; fci does not."
_DEPENDENT_NOISE = "Their noise depends on the cause, so the form is wrong or a cause is hidden"
_CHANGING_SPREAD = "The opposite direction fits as well, with noise whose spread depends on the cause"


@dataclass
class Discovery:
    """`rows` has a column for each of the `names`: the variables, as codes or in their units, and then the settings."""

    names: tuple[str, ...]
    rows: Array
    settings: Sequence[SettingCodes]
    knowledge: Knowledge
    test: str
    alpha: float
    depth: int
    seed: int
    work: Work
    context: Sequence[int] = ()  # what was seen before an arm was chosen
    rewards: Sequence[int] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How many variables there are."""
        return len(self.names) - len(self.settings)

    def pc(self) -> Array:
        """Colliders that contradict each other are left undetermined, not settled by the order of the columns."""
        self.notes += [_NO_CONFOUNDERS, TESTS[self.test]]
        return self._without_clashes(self._by_tests(Pc))

    def fci(self) -> Array:
        self.notes += ["Allows hidden causes. An arrow may stand for an indirect effect.", TESTS[self.test]]
        return self._by_tests(Fci)

    def ges(self) -> Array:
        self.notes += [_NO_CONFOUNDERS, TESTS["chisq"] if self.test == "chisq" else "Equations are taken to be linear."]
        scored = self._scored
        marks, arrows = self._by_score
        if not self.settings:
            marks = self._without_curved_colliders(marks, lambda a, c: members(arrows[:, a] | arrows[:, c]), TAIL)
        elif scored.misses(arrows, self.context, self.alpha / 10):
            self.notes.append(
                "The interventions change more than their targets, as if they missed them, or a cause were hidden, or "
                "an equation had another form. The search allowed for that."
            )
            marks, arrows = scored.refined(arrows, scored.adapted(self.knowledge, self.context, self.alpha), self.alpha)
            marks = self._without_moved_causes(marks, TAIL)
        doubted = checks.cancelling(arrows, self.size, scored.p_value, self.alpha)
        if self._has_swayed_settings(members(doubted.any(axis=1))):
            del self._by_score
            return self.ges()
        if not self.settings:
            doubted |= checks.following(doubted, marks) & ~in_colliders(opened(marks, doubted))
        marks = self._opened(marks, doubted, "Their effects cancel, which hints at a hidden cause")
        if self.settings and self.context:
            targets = list(scored.targets.values())
            later = [*targets, *members(paths(arrows)[targets].any(axis=0)), *self.context, *self.rewards]
            doubted = np.outer(np.isin(range(len(marks)), self.context), ~np.isin(range(len(marks)), later))
            marks = self._opened(marks, doubted, "Arms may depend on the context, so its causes cannot be told")
        return marks

    def lingam(self) -> Array:
        """DirectLiNGAM directs every edge, even by chance. That is trusted only if at most one noise looks normal."""
        from scipy.stats import normaltest

        fits = ColumnFits(self._drawn(self._scaled, _LINE_ROWS), curved=False)
        arrows = self._ordered(partial(orderings.dependence_on_residuals, fits.rows), fits)
        noises = [fits.residual(effect, members(causes)) for effect, causes in enumerate(arrows.T)]
        normal = members(normaltest(noises, axis=1).pvalue > self.alpha)
        if len(normal) > 1:
            self.notes.append(
                f"The noise of {listing(self.names[each] for each in normal)} looks normal, so LiNGAM cannot tell "
                "causes from effects. This is the result of ges."
            )
            return self.ges()
        self.notes += [_NO_CONFOUNDERS, "Equations are taken to be linear, with noise that is not normal."]
        return self._vetted(arrows, fits, *checks.noise_tests(arrows, fits, self.alpha), is_linear=True)

    def equal_variance(self) -> Array:
        fits = ColumnFits(self._drawn(self.rows, _LINE_ROWS), curved=False)
        return self._by_variances(self._ordered(partial(orderings.residual_variances, fits.rows), fits), fits)

    def notears(self) -> Array:
        self.notes.append(f"Weights under {THRESHOLD}, in the columns' own units, were dropped.")
        arrows = notears(self.rows, self.knowledge, self.work)
        return self._by_variances(arrows, ColumnFits(self._drawn(self.rows, _LINE_ROWS), curved=False))

    def score(self) -> Array:
        return self._by_curvatures(orderings.second_derivatives)

    def diffan(self) -> Array:
        return self._by_curvatures(partial(orderings.diffusion_derivatives, self.seed))

    def anm(self) -> Array:
        return self._by_pairs(
            self._curves.additive,
            self._curves.additive_entropy,
            "Noise is taken to be added to a non-linear function of the cause.",
        )

    def pnl(self) -> Array:
        return self._by_pairs(
            self._curves.post_nonlinear,
            self._curves.post_nonlinear_entropy,
            "An effect is taken to be a rising function of noise plus a curve in the cause.",
        )

    def pcmci(self, size: int, lags: int) -> Array:
        """Here the rows go back twice as many lags as the names do."""
        self.notes += [f"Assumes no hidden causes, and the same equations at every step, with lags up to {lags}."]
        self.notes += [TESTS[self.test]]
        statistics = (ContingencyTables if self.test == "chisq" else Correlations)(self._scaled)
        search = Pcmci(size, lags, self.depth, self._p_value, statistics)
        search.screen(self.knowledge.required, self.work.reach)

        def independent(a: int, b: int, given: Sequence[int]) -> bool:
            return self._p_value(a, b, search.conditions(a, b, given)) > self.alpha

        pc = Pc(independent, self.depth, self.knowledge, self.work, present=size)
        marks = self._without_clashes(pc.run())
        tested = (marks != 0) & ~self.knowledge.forbidden & ~self.knowledge.required
        links = [(a, b) for a, b in np.argwhere(tested[:, :size]).tolist() if a >= size]
        if links and self.test == "fisherz":
            sizes = (f"{self._arrow(a, b)} {search.strength(a, b, search.conditions(a, b)):.3f}" for a, b in links)
            self.notes.append(f"Partial correlations: {'; '.join(sizes)}.")
        if unexplained := [each for each in search.unexplained(marks, self.alpha) if not self.knowledge.chosen[each]]:
            self.notes.append(
                f"Steps before lag {lags} still predict {listing(self.names[each] for each in unexplained)}, so there "
                "is a hidden cause or a longer lag. The edges into them are left open."
            )
            doubted = np.zeros(marks.shape, bool)
            doubted[:, unexplained] = arrows_of(marks)[:, unexplained] & ~self.knowledge.required[:, unexplained]
            marks[doubted] = CIRCLE
        return marks

    def _by_tests(self, kind: type[Pc]) -> Array:
        def independent(x: int, y: int, given: Sequence[int]) -> bool:
            return self._p_value(x, y, given) > self.alpha

        search = kind(independent, self.depth, self.knowledge, self.work)
        marks = search.run()
        if self._has_swayed_settings(sorted(search.overruled)):
            search = kind(independent, self.depth, self.knowledge, self.work)
            marks = search.run()
        if overruled := [self.names[each] for each in sorted(search.overruled) if each < self.size]:
            self.notes.append(f"The tests make a collider of {listing(overruled)}, against what is known.")
        if not self.settings:
            separators = search.separators
            marks = self._without_curved_colliders(
                marks, lambda *pair: sorted(separators[frozenset(pair)]), kind.unknown
            )
        marks = self._without_moved_causes(marks, kind.unknown)
        if search.cut_short:
            self.notes.append(
                f"Tests held at most {self.depth} columns fixed; a greater depth might remove more edges."
            )
        return marks

    def _has_swayed_settings(self, colliders: Sequence[int]) -> bool:
        """Whether some settings with unknown targets are among the colliders. From now on they count as effects."""
        swayed = [k for k in colliders if k >= self.size and not self.settings[k - self.size].target]
        swayed = [k for k in swayed if not self.knowledge.required[k].any()]
        if swayed:
            names = listing(self.names[k] for k in swayed)
            self.notes.append(f"{names} seems to depend on the system, so it is not taken for an intervention.")
            self.knowledge = self.knowledge.with_effects(swayed, self.size)
        return bool(swayed)

    def _without_clashes(self, marks: Array) -> Array:
        clashes = (marks == HEAD) & (marks.T == HEAD) & ~self.knowledge.forbidden
        if clashes.any():
            self.notes.append("Some tests contradict each other, which hints at a hidden cause or too few rows.")
        return opened(marks, clashes)

    def _without_moved_causes(self, marks: Array, unknown: int) -> Array:
        doubted = np.zeros(marks.shape, bool)
        for place, setting in enumerate(self.settings, self.size):
            if setting.target:
                doubted[:, self.names.index(setting.target)] = marks[place] != 0
        return self._opened(marks, doubted & arrows_of(marks), "Their cause changes where the effect is set", unknown)

    def _without_curved_colliders(
        self, marks: Array, separator: Callable[[int, int], Sequence[int]], unknown: int
    ) -> Array:
        if self.test != "fisherz":
            return marks
        fits = ColumnFits(thinned(self._scaled, _COLLIDER_ROWS), curved=True)
        reason = "They rest on columns that are uncorrelated but not independent"
        return self._opened(marks, checks.curved_colliders(marks, separator, fits), reason, unknown)

    @cached_property
    def _scored(self) -> ScoreSearch:
        return ScoreSearch(
            self.names[: self.size], self.settings, self._scaled, self._statistics_of, self.work, self._price
        )

    @cached_property
    def _by_score(self) -> tuple[Array, Array]:
        """The marks, and the arrows of one graph that has them."""
        marks, arrows = self._scored.observed()
        if not (self.knowledge or self.settings):
            return marks, arrows
        return self._scored.refined(arrows, self._scored.adapted(self.knowledge, self.context), self.alpha)

    def _ordered(self, costs: orderings.Costs, fits: ColumnFits, leaves: bool = False) -> Array:
        return orderings.ordered_arrows(costs, leaves, fits, self.alpha / 10, self.knowledge, self.work)

    def _by_variances(self, arrows: Array, fits: ColumnFits) -> Array:
        self.notes += [_NO_CONFOUNDERS, "Equations are taken to be linear, with noises of one variance as given."]
        if arrows.any():
            self.notes.append(
                f"The varsortability of the columns along the arrows found is {varsortability(self.rows, arrows):.2f}. "
                "At 1 the arrows only follow rising variance, and other units would turn them."
            )
        failed = checks.noise_tests(arrows, fits, self.alpha)[0]
        unequal, shown = checks.variance_tests(arrows, fits, self.alpha)
        if unequal.any():
            self.notes.append("The noises differ in variance, so the arrows among them stand only if ges agrees.")
        return self._vetted(arrows, fits, failed, shown & ~unequal, is_linear=True)

    def _by_curvatures(self, derivatives: Callable[[Array], Array]) -> Array:
        self.notes += [_NO_CONFOUNDERS, "Normal noise is taken to be added to a sum of non-linear curves."]
        arrows = self._ordered(partial(orderings.curvatures, derivatives, self._curves), self._curves, leaves=True)
        return self._vetted(
            arrows, self._curves, *checks.noise_tests(arrows, self._curves, self.alpha), is_linear=False
        )

    def _vetted(self, arrows: Array, fits: ColumnFits, failed: Array, shown: Array, is_linear: bool) -> Array:
        """An arrow stays if it has not `failed`, and is `shown`, or directed by ges, or compelled by such arrows."""
        outdone = checks.changing_spreads(marks_of(arrows, arrows), fits, fits.additive_entropy, self.alpha)
        sound = arrows & ~failed & ~outdone
        shown = shown & sound
        if is_linear and (sound & ~shown).any():
            shown |= arrows_of(self._by_score[0]) & sound
        directed = arrows_of(completed(imposed(marks_of(arrows, shown), self.knowledge.marks())))
        marks = self._opened(marks_of(arrows, arrows), failed, _DEPENDENT_NOISE)
        marks = self._opened(marks, outdone, _CHANGING_SPREAD)
        return self._opened(marks, arrows & ~directed, "No test bears out their direction")

    def _by_pairs(self, p_value: PValue, entropy: Entropy, assumption: str) -> Array:
        """PC, less its arrows that fail the test of the noise. An open edge that passes it one way only is directed."""
        marks = self.pc()
        self.notes.append(assumption)
        tested = cache(p_value)
        arrows = arrows_of(marks)
        failed = np.zeros_like(arrows)
        for cause, effect in np.argwhere(arrows).tolist():
            others = tuple(each for each in members(arrows[:, effect]) if each != cause)
            failed[cause, effect] = tested(effect, cause, others) <= self.alpha
        marks = opened(marks, failed & (self.knowledge.marks() != TAIL))
        while True:
            arrows = arrows_of(marks)
            p_values = np.zeros(marks.shape)
            undirected = (marks == TAIL) & (marks.T == TAIL)
            for cause, effect in np.argwhere(undirected).tolist():
                p_values[cause, effect] = tested(effect, cause, tuple(members(arrows[:, effect])))
            shown = np.vectorize(checks.one_way)(p_values, p_values.T, self.alpha) & undirected
            if not shown.any():
                break
            marks = np.where(shown.T, HEAD, marks)
        passed = p_values > self.alpha
        for edges, verdict in (
            (passed & passed.T, "Both directions fit"),
            (~passed & ~passed.T, "Neither direction fits"),
        ):
            if pairs := np.argwhere(np.triu(edges & undirected)).tolist():
                self.notes.append(f"{verdict}: {'; '.join(self._arrow(a, b, '--') for a, b in pairs)}.")
        outdone = checks.changing_spreads(marks, self._curves, entropy, self.alpha)
        return self._opened(marks, outdone, _CHANGING_SPREAD)

    def _opened(self, marks: Array, doubted: Array, reason: str, unknown: int = TAIL) -> Array:
        """The marks with some arrows left open, unless they are known. A note lists them."""
        is_known = self.knowledge.marks(unknown == CIRCLE) == TAIL
        doubted = doubted & (marks.T == HEAD) & ~is_known
        doubted[self.size :] = False
        if pairs := np.argwhere(doubted).tolist():
            self.notes.append(f"Left open: {'; '.join(self._arrow(a, b) for a, b in pairs)}. {reason}.")
        return opened(marks, doubted, unknown)

    def _arrow(self, a: int, b: int, kind: str = "->") -> str:
        return str(Edge(self.names[a], kind, self.names[b]))

    def _drawn(self, rows: Array, most: int) -> Array:
        if len(rows) <= most:
            return rows
        self.notes.append(f"{most:,} of the {len(rows):,} rows were used, drawn with seed {self.seed}.")
        return rows[np.random.default_rng(self.seed).choice(len(rows), most, replace=False)]

    @cached_property
    def _scaled(self) -> Array:
        """The rows, with every variable standardised."""
        if self.test == "chisq":
            return self.rows
        if not self.settings:
            return standardised(self.rows)
        return np.hstack([standardised(self.rows[:, : self.size]), self.rows[:, self.size :]])

    @cached_property
    def _curves(self) -> ColumnFits:
        return ColumnFits(self._drawn(self._scaled, _CURVE_ROWS), curved=True)

    def _statistics_of(self, rows: Array) -> Statistics:
        if self.test == "chisq":
            return ContingencyTables(rows)
        return Strata(rows, self.size) if self.settings else Correlations(rows)

    @cached_property
    def _price(self) -> int:
        """Of one test, in operations."""
        counted = len(self.rows) // _ROWS_AN_OPERATION if self.test == "chisq" or self.settings else 0
        return _OPERATIONS_A_KERNEL_TEST.get(self.test, max(_OPERATIONS_A_TEST, counted))

    @cached_property
    def _p_value(self) -> PValue:
        if self.test == "kci":
            library = import_extra("causallearn.utils.cit", "discover", "The test kci")
            test = library.CIT(self._drawn(self._scaled, _KCI_ROWS), "kci")
        else:
            test = (self._curves if self.test == "rcot" else self._statistics_of(self._scaled)).p_value

        @cache
        def counted(x: int, y: int, given: tuple[int, ...]) -> float:
            self.work.spend(self._price)
            return float(test(x, y, given))

        return lambda x, y, given: counted(min(x, y), max(x, y), tuple(sorted(given)))
