"""How `auto` tests its graph and its logs against its own steps, and what it gives up when a test fails.

Tables are tested by universal inference (Wasserman, Ramdas and Balakrishnan, 2020), which holds however the rounds were
chosen and however often it looks. Means are tested against a boundary that widens with the logarithm of their plays.
"""

import math
from collections import defaultdict
from functools import partial

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.beliefs import MEAN, NOISE, VARIANCE, Beliefs, recount
from woulda.agents.auto.circuit import compiled
from woulda.agents.auto.formulas import BanditView
from woulda.agents.auto.ignored import NO_LENS, Ignored, lenses
from woulda.agents.auto.pooling import BIAS, FORMULA
from woulda.agents.auto.structure import Structure
from woulda.agents.auto.tables import IMPOSED, OBSERVED, OWN, WATCHED, TableCounts
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.envs.briefing import Briefing

LEVEL = 0.01  # the chance that each kind of test ever rejects what is true, at most
_OWN_LOGS = {OBSERVED: "observational logs", IMPOSED: "experimental logs"}


@inline_kernel
def _outcomes(row: Array, value: int, group: int, groups: int, low: float, high: float) -> float:
    """A count of `row[value * groups + group]`. A reward, whose range is given, is a part of a win and of a loss."""
    if low > high:
        return float(row[value * groups + group])
    plays = row[PLAYS * groups + group]
    wins = min(max((row[TOTAL * groups + group] - low * plays) / max(high - low, 1e-300), 0.0), plays)
    return float(wins if value else plays - wins)


@inline_kernel
def _row_evidence(row: Array, width: int, groups: int, low: float, high: float) -> float:
    """The log of the groups' marginal likelihoods, under Jeffreys's prior, over the best likelihood of one law."""
    evidence = everything = 0.0
    for group in range(groups):
        plays = 0.0
        for value in range(width):
            some = _outcomes(row, value, group, groups, low, high)
            if some > 0:
                plays += some
                evidence += math.lgamma(some + 0.5) - math.lgamma(0.5)
        if plays > 0:
            everything += plays
            evidence += math.lgamma(width / 2) - math.lgamma(plays + width / 2)
    for value in range(width):
        some = 0.0
        for group in range(groups):
            some += _outcomes(row, value, group, groups, low, high)
        if some > 0:
            evidence -= some * math.log(some / everything)
    return evidence


@inplace_kernel
def _evidence(
    counts: Array, starts: Array, widths: Array, groups: Array, is_reward: Array, low: Array, high: Array, out: Array
) -> None:
    """Set `out[run, test]` to the log e-value against one law for all groups of `counts[run, row, value, group]`."""
    for run in range(len(out)):
        for test in range(len(widths)):
            length = widths[test] * groups[test]
            share = min(2 * length / (starts[test + 1] - starts[test]), 0.5)  # of the rows, that are expected to differ
            out[run, test] = 0.0
            for first in range(starts[test], starts[test + 1], length):
                row = counts[run, first : first + length]
                if is_reward[test]:
                    found = _row_evidence(row, 2, groups[test], low[run], high[run])
                else:
                    found = _row_evidence(row, widths[test], groups[test], 1.0, 0.0)
                if found:
                    out[run, test] += max(found - 50, 0) + math.log1p(share * math.expm1(min(found, 50.0)))


def table_evidence(tables: TableCounts, counts: Array, table: Array, groups: Array, low: Array, high: Array) -> Array:
    """The log e-values `[run, test]`, where each test has the cells of a `table`, apart for each of its `groups`."""
    layout = tables.layout
    starts = np.append(0, np.cumsum(np.diff(layout.starts)[table] * groups))
    out = np.empty((len(counts), len(table)))
    _evidence(counts, starts, layout.width[table], groups, layout.variable[table] == tables.reward, low, high, out)
    return out


class Checks:
    """The tests of a batch of runs. `sound[run, formula]` is false once a formula rests on a table that failed."""

    def __init__(
        self,
        briefing: Briefing,
        structure: Structure,
        view: BanditView | None,
        beliefs: Beliefs,
        tables: TableCounts,
        ignored: Ignored,
    ) -> None:
        self._briefing = briefing
        self._menu = structure.menu
        self._beliefs = beliefs
        self._tables = tables
        self._ignored = ignored
        self._lenses = lenses(briefing, structure)
        self._skipped = structure.skipped(briefing)
        self._known = compiled(view)
        self._names = list(view.sizes) if view else []
        self._split_table = np.repeat(np.arange(len(self._known.tables)), np.diff(tables.split_by_starts))
        # Naive tables are never tested, and are given up with the first table that fails.
        self._failed = np.tile(np.array([table.naive for table in self._known.tables], bool), (briefing.runs, 1))
        sources = [*range(IMPOSED + 1, tables.counts.shape[1] + WATCHED), *_OWN_LOGS]  # the likeliest suspects first
        self._trusts = {source: np.asarray(tables.counts[:, source].any(axis=1)) for source in sources}
        for source in sources:
            self._trusts[source] |= beliefs.logged[:, source - 1, ..., PLAYS].any(axis=(1, 2))
        self._trusts[OBSERVED] |= np.isfinite(beliefs.ceiling).any(axis=(1, 2))
        self.sound = np.ones((briefing.runs, len(self._known.uses)), bool)
        self.found = defaultdict[str, Array](partial(np.zeros, briefing.runs, bool))

    def test_counts(self) -> None:
        """Test what it ignores, and the tables and the logs that are still believed."""
        if self._lenses:
            self._test_ignored()
        if len(self._split_table):
            self._test_splits()
        for source, trusted in self._trusts.items():
            if trusted.any():
                self._test_logged_tables(source)
                if source in _OWN_LOGS or self._beliefs.logged[:, source - 1].any():
                    self._test_logged_means(source)

    def _test_ignored(self) -> None:
        """Does an arm's reward depend on what it ignores? If so it heeds the lens with the most evidence, as of now."""
        ignored, scale = self._ignored, self._beliefs.scale
        runs, _, arms, _ = ignored.counts.shape
        cases = self._beliefs.visits[0].size
        parts = np.split(ignored.counts, ignored.starts[1:-1], axis=1)
        groups_last = [np.moveaxis(part.reshape(runs, cases, -1, arms, 3), 2, -1) for part in parts]
        counts = np.hstack([part.reshape(runs, -1) for part in groups_last])
        starts, groups = ignored.starts * arms * 3, np.diff(ignored.starts) // cases
        widths, is_reward = np.full(len(parts), 3), np.ones(len(parts), bool)
        evidence = np.empty((runs, len(parts)))
        _evidence(counts, starts, widths, groups, is_reward, scale.low, scale.high, evidence)
        # The first test is the keener on coins, and the second on rewards that fill little of their range.
        excess = evidence - math.log(len(parts) / LEVEL)
        excess = np.maximum(excess, np.column_stack([_excess_of_means(part, len(parts)) for part in groups_last]))
        for run in np.flatnonzero(excess.max(axis=1) > 0).tolist():
            lens = excess[run].argmax()
            if ignored.heeded[run] == NO_LENS:
                names = " and ".join(self._lenses[lens])
                if len(self._lenses[lens]) > 1:
                    names += " taken together"
                self.found[heeding(self._briefing.reward, names) + self._skipped][run] = True
            ignored.heeded[run] = lens

    def _test_splits(self) -> None:
        """Does a variable depend on one that the graph separates from it?"""
        tables, scale = self._tables, self._beliefs.scale
        evidence = table_evidence(tables, tables.splits, self._split_table, tables.groups, scale.low, scale.high)
        evidence[self._failed[:, self._split_table]] = 0
        bar = math.log(len(self._split_table) / LEVEL)
        for run in np.flatnonzero(evidence.max(axis=1) > bar).tolist():
            strongest = evidence[run].argmax()
            variable, _, given = self._known.tables[self._split_table[strongest]].mechanism
            self.found[
                f"{variable} depends on {self._names[tables.split_by[strongest]]}{_given(given)}, so the graph lacks "
                f"an edge or a hidden cause. Arms no longer share that mechanism.{self._skipped}"
            ][run] = True
            self._fail(run, self._split_table[evidence[run] > bar].tolist())

    def _test_logged_tables(self, source: int) -> None:
        """Does a mechanism differ between some logs and its own steps?"""
        tables, scale = self._tables, self._beliefs.scale
        every = np.arange(len(self._known.tables))
        if len(every):
            pairs = np.stack([tables.counts[:, OWN], tables.counts[:, source]], axis=-1).reshape(len(scale.low), -1)
            evidence = table_evidence(tables, pairs, every, np.full(len(every), 2), scale.low, scale.high)
            evidence[self._failed] = 0
            for run in np.flatnonzero(evidence.max(axis=1) > math.log(len(every) / LEVEL)).tolist():
                variable, _, given = self._known.tables[evidence[run].argmax()].mechanism
                self._drop(run, source, f"{variable}{_given(given)}")

    @np.errstate(invalid="ignore")  # The range is unknown until a reward has come.
    def _test_logged_means(self, source: int) -> None:
        """Does an arm pay otherwise in some logs than in its own plays? An experiment averages over the intents."""
        beliefs = self._beliefs
        low, high = beliefs.scale.low[:, None, None], beliefs.scale.high[:, None, None]
        own, logged = beliefs.own, beliefs.logged[:, source - 1]
        logged_mean, logged_variance, logged_noise = moments_of(logged, low, high)
        mean, variance, _ = moments_of(own, low[..., None], high[..., None])
        variance = np.maximum(variance, logged_noise[:, :, None] / (own[..., PLAYS] + 2))
        intents = own.shape[2]
        if source == OBSERVED and intents > 1:
            mean, variance = (np.diagonal(each, axis1=2, axis2=3) for each in (mean, variance))
        else:
            rounds = (beliefs.visits + 1).sum(axis=2)[..., None]
            share = (beliefs.visits + 1)[..., None] / rounds[..., None]
            average = (share * mean).sum(axis=2)
            between = (share * (mean - average[:, :, None]) ** 2).sum(axis=2)
            mean, variance = average, (share**2 * variance).sum(axis=2) + between / rounds
        plays = own[..., PLAYS].sum(axis=2)
        differs = differ(mean - logged_mean, variance + logged_variance, plays)
        if source == OBSERVED:
            differs |= differ(np.maximum(mean - beliefs.ceiling, 0), variance, plays)
        if source not in _OWN_LOGS:
            differs &= logged[..., PLAYS] > 0
        for run in np.flatnonzero(differs.any(axis=(1, 2)) & self._trusts[source]).tolist():
            self._drop(run, source, self._payoff(differs[run].any(axis=0).argmax()))

    @np.errstate(invalid="ignore")
    def test_arms(self, pooled: Array) -> bool:
        """Do an arm's own rewards differ from the estimate that was just `pooled`? Returns whether any did."""
        beliefs = self._beliefs
        own = beliefs.own.reshape(*pooled.shape[:2], 3)
        plays = own[..., PLAYS]
        mean, variance, _ = moments_of(own, beliefs.scale.low[:, None], beliefs.scale.high[:, None])
        gap = np.maximum(np.abs(mean - pooled[..., MEAN]) - pooled[..., BIAS], 0)
        differs = differ(gap, np.maximum(variance, pooled[..., NOISE] / (plays + 1)) + pooled[..., VARIANCE], plays)
        for run in np.flatnonzero(differs.any(axis=1)).tolist():
            place = differs[run].argmax()
            payoff = self._payoff(place % len(self._menu))
            suspects = [source for source, trusted in self._trusts.items() if trusted[run]]
            if suspects:
                self._drop(run, suspects[0], payoff)
                continue
            used = self._known.uses[int(pooled[run, place, FORMULA])]
            names = ", ".join(self._known.tables[table].mechanism.variable for table in used)
            self.found[
                f"The mechanisms of {names} misjudge {payoff}. The graph lacks an edge or a hidden cause there, or the "
                f"problem drifts. Arms no longer share them.{self._skipped}"
            ][run] = True
            self._fail(run, used)
        return bool(differs.any())

    def _fail(self, run: int, tables: list[int]) -> None:
        self._failed[run, tables] = True
        self.sound[run] = [not self._failed[run, used].any() for used in self._known.uses]

    def _drop(self, run: int, source: int, subject: str) -> None:
        logs = _OWN_LOGS.get(source, f"logs of source {source - IMPOSED}")
        cause = "they come from another problem" if source in _OWN_LOGS else "more differs there than is listed"
        self.found[
            f"The {logs} contradict its own steps on {subject}, so it dropped them. The graph lacks an edge or a "
            f"hidden cause, or {cause}.{self._skipped}"
        ][run] = True
        self._trusts[source][run] = False
        self._tables.counts[run, source] = 0
        if source == OBSERVED:
            self._beliefs.ceiling[run] = np.inf
        self._beliefs.logged[run, source - 1] = 0
        recount(self._beliefs, slice(run, run + 1))

    def _payoff(self, place: int) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._briefing.arms[self._menu[place]].items())
        return f"{self._briefing.reward} under do({settings})"


def heeding(reward: str, ignored: str, other_cause: str = "") -> str:
    """What it reports when the reward depends on what the graph let it ignore."""
    cause = f"the graph lacks an edge or a hidden cause{other_cause}"
    return f"{reward} depends on {ignored}, so {cause}. It no longer ignores that."


def _given(names: tuple[str, ...]) -> str:
    return f" given {', '.join(names)}" if names else ""


def moments_of(counts: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """The mean of some rewards, its squared error and their variance, with a made-up play at each end of the range."""
    plays = counts[..., PLAYS] + 2
    mean = (counts[..., TOTAL] + low + high) / plays
    noise = np.maximum((counts[..., SQUARES] + low * low + high * high) / plays - mean * mean, 0)
    return mean, noise / plays + ((high - low) / plays) ** 2, noise


def differ(gap: Array, variance: Array, plays: Array) -> Array:
    """Where a gap is past Robbins's normal-mixture boundary, at a level that all of a run's cells share."""
    return np.asarray(gap * gap > variance * _boundary(gap[0].size, plays) + 1e-90)


def _boundary(tests: int, plays: Array) -> Array:
    return np.asarray(2 * math.log(tests / LEVEL) + np.log1p(plays))


def _excess_of_means(counts: Array, lenses: int) -> Array:
    """By how many nats each run's groups pass that boundary, in all. `counts` is `[run, case, arm, statistic, group]`.

    A group's rewards are set against the mean of all groups. Their variance is their own, or that of all if greater.
    """
    plays, total, squares = (counts[..., statistic, :] for statistic in (PLAYS, TOTAL, SQUARES))
    all_plays = np.maximum(plays.sum(axis=-1, keepdims=True), 1)
    mean = total.sum(axis=-1, keepdims=True) / all_plays
    spread = squares - 2 * mean * total + plays * mean**2
    variance = np.maximum(spread, plays * spread.sum(axis=-1, keepdims=True) / all_plays)
    rounding = 1e-9 * squares + 1e-90
    score = (total - plays * mean) ** 2 / np.maximum(variance, rounding)
    return np.asarray(np.maximum(score - _boundary(lenses * plays[0].size, plays), 0).sum(axis=(1, 2, 3)) / 2)
