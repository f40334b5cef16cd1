"""Likelihood weighting for several equations at once: which draws explain each observed value, and in what order.

Given the evidence before it, a value either has a positive probability, as at the bound of a `clip`, or a density. The
first kind is met by rejection, since any density counts for nothing beside it. The second is met by solving.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.inversion.isolation import Branch, ContinuousEquation, Isolation, Scope, occurrences
from woulda.scm_core.inversion.likelihood import Solution, moved, solve_continuous, solve_discrete
from woulda.scm_core.inversion.posterior import Tie, TiedEvaluator, matches
from woulda.scm_core.inversion.roots import Point, UnsolvableError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, constant
from woulda.scm_core.noise import Law, Noise
from woulda.scm_core.system import blame
from woulda.scm_core.walks import reach

_NO_INVERSE = "its equation cannot be inverted for every draw that can decide it"
_INFINITE = "its density at that value is infinite"
_SHARED = "it can be decided by draws that other observed values need too"
_EARLIER = "it can be decided by continuous hidden state alone"
_WIDEST = 16  # times the noise's own spread, in the search for a rare value that has a probability
_MOST_WIDENED = 32  # hidden variables, the nearest first
_MOST_TIES = 4  # observed values that one variable is compared with
_FEW_SINGLES = 2  # More values than this that no second row shares are taken to be continuous.


class KeptNoise(Noise, Protocol):
    """Noise for `rows` rows that hands out whatever is in `drawn`, and keeps its own draws there."""

    rows: int
    drawn: dict[str, Array]

    def uniform(self, name: str) -> Array:
        """Uniform draws that belong to no site, and are not kept."""


class ObservedVariable(NamedTuple):
    """An observed variable, with its equation as it is solved. Solving changes the hidden variables in `changes`.

    One that `shares_draws` may be solved for draws that earlier evidence reads, where that was met by rejection.
    """

    name: str
    equation: ContinuousEquation | list[Branch]
    changes: Collection[str] = ()
    shares_draws: bool = False

    @property
    def sites(self) -> set[str]:
        """The draws that it is solved for."""
        if isinstance(self.equation, ContinuousEquation):
            return set(self.equation.sites)
        return {branch.draw.value.name for branch in self.equation if branch.draw}


class Unsolved(NamedTuple):
    """Why a variable could not be solved for its noise in some `groups` of rows, whose weights are not to be used."""

    name: str
    cause: str
    groups: Array


@dataclass
class LikelihoodWeights:
    """What `NoiseInversion.weigh` found. Rows come in groups, each of which has the same evidence."""

    log_weight: Array
    densities: Array  # for each group: how many of its weights' factors are densities
    pinned: dict[str, Array] = field(default_factory=dict)  # by site: the rows in which the evidence fixes it
    unsolved: list[Unsolved] = field(default_factory=list)
    solved: dict[str, Tie] = field(default_factory=dict)  # by continuous variable
    # Likewise, for each group: the least normal noise, in standard deviations, that any row was solved for.
    least_noise: dict[str, Array] = field(default_factory=dict)
    met_fault: bool = False  # in some row of a variable that was computed


class NoiseInversion:
    """Orders the variables of `evidence` so that each has draws that no evidence before it depends on, where it can.

    Sites that are `taken` stay as they are. Evidence that is solved for no draw comes last.
    """

    def __init__(self, scope: Scope, evidence: Iterable[str], taken: Collection[str] = ()) -> None:
        evidence = list(evidence)
        self.scope = scope.revealed_by(evidence)
        self.taken = taken
        self._reads = Counter[str](taken)  # by the evidence that is still to be placed
        self._solved: list[ObservedVariable] = []
        self._checked: list[ObservedVariable] = []
        self._order(evidence)
        self.observations = [*reversed(self._solved), *self._checked]
        self.continuous = {
            each.name: each.equation for each in self.observations if isinstance(each.equation, ContinuousEquation)
        }

    def weigh(self, values: dict[str, Array], noise: KeptNoise, group: int) -> LikelihoodWeights:
        """Solve `noise` for the known `values`, which are the same in each `group` of neighbouring rows."""
        weighing = _Weighing(self, values, noise, group)
        with np.errstate(all="ignore"):
            weighing.run()
        return weighing.found

    @cached_property
    def sites_read(self) -> dict[str, set[str]]:
        """The draws on which each observed variable depends, given the others."""
        return {each.name: self.scope.sites_behind(each.name) for each in self.observations}

    def ties(self, name: str, solved: Mapping[str, Tie]) -> list[Tie]:
        """The values that a variable may repeat, since it reads the noise that was solved for them."""
        return [solved[each] for each in self._solvers.get(name, ()) if each in solved]

    @cached_property
    def _solvers(self) -> dict[str, tuple[str, ...]]:
        """For each site and variable, the nearest continuous values that are solved for noise that it reads."""
        found: dict[str, tuple[str, ...]] = {}
        for name, equation in self.continuous.items():
            for site in equation.sites:
                found[site] = (*found.get(site, ()), name)
        for name, expr in self.scope.system.equations.items():
            reads = [*sorted(expr.sites), *filter(self.scope.is_hidden, expr.names)]
            found[name] = tuple(dict.fromkeys(each for read in reads for each in found.get(read, ())))[:_MOST_TIES]
        return found

    def _order(self, remaining: list[str]) -> None:
        """Evidence that its own draws cover is solved last. Without it, other evidence may have such draws."""
        self._count(remaining, 1)
        while remaining:
            stuck = [name for name in reversed(remaining) if not self._place(name)]
            stuck.reverse()
            if len(stuck) == len(remaining):
                placed = self._place_anyway(stuck)
                stuck = [name for name in stuck if name not in placed]
            remaining = stuck

    def _place(self, name: str) -> bool:
        """Place an observed variable if draws that no remaining evidence reads explain all of it."""
        isolation = Isolation(self.scope, name, self._count([name], -1))
        blocked = _CountedNames(self._reads)
        equation = isolation.discrete(blocked) if self.scope.is_discrete(name) else isolation.continuous(blocked)
        found = ObservedVariable(name, equation)
        if found.sites and (isinstance(equation, list) or equation.complete):
            self._solved.append(found._replace(changes=isolation.dependents(found.sites)))
            return True
        self._count([name], 1)
        return False

    def _place_anyway(self, stuck: list[str]) -> set[str]:
        """Place some of the evidence that is stuck, of the kind that loses least by it."""
        if discrete := [name for name in stuck if self.scope.is_discrete(name)]:
            self._checked += [
                ObservedVariable(name, [Branch((), self.scope.equation(name), None)]) for name in discrete
            ]
            self._count(discrete, -1)
            return set(discrete)
        ranks = {}
        for name in stuck:
            self._count([name], -1)
            isolation = self._alone(name)
            shared = isolation.continuous(_CountedNames(self._reads))
            alone = isolation.continuous(self.taken)
            ranks[name] = bool(alone.sites), not shared.sites, -len(alone.sites), alone.complete, alone.always_moves
            self._count([name], 1)
        lowest = min(ranks.values())
        worst = [name for name in stuck if ranks[name] == lowest]
        placed = worst[len(worst) // 2 :]
        for name in reversed(placed):
            self._count([name], -1)
            equation = self._alone(name).continuous(_CountedNames(self._reads), self.taken)
            group = self._solved if equation.sites else self._checked
            group.append(ObservedVariable(name, equation, shares_draws=True))
        return set(placed)

    def _alone(self, name: str) -> Isolation:
        return Isolation(self.scope, name, self._count([name], 1, Counter()))

    def _count(self, names: Iterable[str], change: int, reads: Counter[str] | None = None) -> Counter[str]:
        """Count in, or out, what these variables read, back to other observed ones. Returns what was counted."""
        if reads is None:
            reads = self._reads
        queue = list(names)
        counted = Counter[str]()
        while queue:
            for read in occurrences(self.scope.system.equations[queue.pop()]):
                before = reads[read]
                reads[read] += change
                counted[read] += 1
                if not (before and reads[read]) and self.scope.is_hidden(read):
                    queue.append(read)
        return counted


class _CountedNames:
    """The names that have a count."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.counts[name] > 0


class _Weighing:
    """One pass over the observations, for one batch of rows."""

    def __init__(self, inversion: NoiseInversion, values: dict[str, Array], noise: KeptNoise, group: int) -> None:
        self.inversion = inversion
        self.scope = inversion.scope
        self.values = values
        self.noise = noise
        self.group = group
        self.found = LikelihoodWeights(np.zeros(noise.rows), np.zeros(noise.rows // group, int))
        self._given = set(values)
        self._settled = set(inversion.taken)  # the sites whose noise is final
        self._dense: dict[str, Array] = {}  # by variable: the groups in which its value has a density

    def run(self) -> None:
        observations = self.inversion.observations
        # Up to here, solving may change a value that is met by rejection, so those are checked afterwards.
        last_shared = max((at for at, each in enumerate(observations) if each.shares_draws and each.sites), default=0)
        for at, observation in enumerate(observations):
            name, equation = observation.name, observation.equation
            if isinstance(equation, list):
                parts = [part for branch in equation for part in (*branch.tests, branch.expr, branch.draw) if part]
                point = self._point({read for part in parts for read in part.names} - observation.sites, {})
                point.ties = self.inversion.ties(name, self.found.solved)
                with blame(name):
                    self._keep(solve_discrete(equation, point, self.values[name], partial(self.noise.uniform, name)))
            else:
                self._weigh(observation, equation, check_now=at >= last_shared)
            self._settled |= observation.sites
            stale = set(self.values) - self._given if observation.shares_draws else observation.changes
            for computed in stale:
                self.values.pop(computed, None)
        for observation in observations[:last_shared]:
            name, equation = observation.name, observation.equation
            if isinstance(equation, ContinuousEquation) and not self._dense[name].all():
                with blame(name):
                    self._reject(name, self._point(equation.expr.names, equation.laws), equation)

    def _weigh(self, observation: ObservedVariable, equation: ContinuousEquation, check_now: bool) -> None:
        """Decide in which groups the value has a density, and solve for it there."""
        name = observation.name
        point = self._point(equation.expr.names, equation.laws)
        allowed = self._allowed(observation)
        with blame(name):
            dense = self._classify(name, equation, point, allowed)
            self._dense[name] = dense
            self.found.densities += dense
            if check_now and not dense.all():
                self._reject(name, point, equation)
            if not dense.any():
                return
            if not dense.all():
                allowed = {site: free & self._rows(dense) for site, free in allowed.items()}
            try:
                uniform = partial(self.noise.uniform, name)
                solution, infinite = solve_continuous(equation, point, self.values[name], allowed, uniform)
            except UnsolvableError:
                self._give_up(name, _NO_INVERSE, dense)
                return
        if infinite.any():
            self._give_up(name, _INFINITE, self._any(infinite & np.isfinite(self.found.log_weight)))
        if not dense.all():
            solution.log_weight[self._rows(~dense)] = 0
        self._keep(solution)
        seen = self.values[name] if dense.all() else np.where(self._rows(dense), self.values[name], np.nan)
        self.found.solved[name] = Tie(seen, equation.unit)
        if self.group > 1:
            self._note_least_noise(name, equation, solution, dense)

    def _note_least_noise(self, name: str, equation: ContinuousEquation, solution: Solution, dense: Array) -> None:
        size = np.where(np.isfinite(self.found.log_weight), 0, np.inf)
        for site, root in solution.noise.items():
            if equation.laws[site] == "normal":
                size += np.abs(root) * (solution.pinned[site] if len(equation.sites) > 1 else 1)
        self.found.least_noise[name] = np.where(dense, size.reshape(-1, self.group).min(axis=1), 0)

    def _classify(self, name: str, equation: ContinuousEquation, point: Point, allowed: Mapping[str, Array]) -> Array:
        """The groups in which the value has a density. It gives up on those in which solving would miss some of it."""
        flat = ~moved(point.slopes(equation.expr, equation.sites), allowed)
        if equation.always_moves and not flat.any():
            return np.ones(len(self.found.densities), bool)
        alive = np.isfinite(self.found.log_weight)
        dense = ~self._any(alive & self._is_met(name, equation, point, allowed))
        if self.group > 1 and dense.any():
            with contextlib.suppress(WouldaError):  # A Python equation may refuse values that it never gets.
                evened, spread = self._widened(equation)
                dense &= ~self._any(alive & self._is_met(name, evened, spread, allowed))
            self._check_cover(name, equation, point, allowed, alive & flat & self._rows(dense))
        return dense

    def _check_cover(
        self, name: str, equation: ContinuousEquation, point: Point, allowed: Mapping[str, Array], flat: Array
    ) -> None:
        """In the rows that are `flat`, no draw can be solved for, so the value must not have a density there."""
        free = {site for site, rows in allowed.items() if rows.all()}
        if flat.any():
            fixed = (free, self.scope.known, self.scope.finite)
            flat = flat & point.moves(equation.expr, lambda read: any(read in names for names in fixed))
        if not flat.any():
            return
        ranked = np.sort(np.where(flat, point.value(equation.expr), np.nan).reshape(-1, self.group), axis=1)
        apart = np.pad(~matches(ranked[:, 1:], ranked[:, :-1], equation.unit), ((0, 0), (1, 1)), constant_values=True)
        continuous = (apart[:, 1:] & apart[:, :-1] & np.isfinite(ranked)).sum(axis=1) > _FEW_SINGLES
        if continuous.any():
            equations = self.scope.system.equations
            read = reach(equation.expr.names, lambda each: equations[each].names if self.scope.is_hidden(each) else ())
            inputs = [each for each in read & self._given if each not in self.scope.known]
            if len(free) < len(allowed):
                cause = _SHARED
            elif any(np.ptp(self.values[each][: self.group]) for each in inputs if self.values[each].dtype.kind == "f"):
                cause = _EARLIER
            else:
                cause = _NO_INVERSE
            self._give_up(name, cause, continuous)

    def _give_up(self, name: str, cause: str, groups: Array) -> None:
        if groups.any():
            self.found.unsolved.append(Unsolved(name, cause, groups))

    def _is_met(self, name: str, equation: ContinuousEquation, point: Point, allowed: Mapping[str, Array]) -> Array:
        """The rows that give the observed value with no help from a draw that could be solved for."""
        met = matches(point.value(equation.expr), self.values[name], equation.unit)
        return met & ~moved(point.slopes(equation.expr, equation.sites), allowed) if met.any() else met

    def _widened(self, equation: ContinuousEquation) -> tuple[ContinuousEquation, Point]:
        """The equation on noise that is spread out, so that its rare pieces come up too."""
        scale = np.tile(np.geomspace(1, _WIDEST, self.group), len(self.found.densities))

        def noise(site: str, law: Law, shape: tuple[int, ...]) -> Array:
            drawn = self.noise(site, law, shape)
            if site in self._settled:
                return drawn
            return (1 / (1 + (1 / drawn.T - 1) ** scale) if law == "uniform" else drawn.T * scale).T

        def evened(part: Expr) -> Expr:
            """Lenient evaluation scales probabilities to sum to 1, so all possible outcomes are as likely."""
            if part.op != "categorical" or part.value.name in self._settled:
                return part
            return part.over(Expr(">", (part.args[0], constant(0))))

        system = self.scope.system
        near = [name for name in equation.expr.names if self.scope.is_hidden(name)]
        for name in itertools.islice(near, _MOST_WIDENED):
            near += [read for read in system.equations[name].names if self.scope.is_hidden(read) and read not in near]
        values = dict(self.values)
        evaluator = Evaluator(values, self.noise.rows, noise, lenient=True)
        widened = set(near[:_MOST_WIDENED])
        for name in [name for name in self.values if name in widened]:  # They were computed in causal order.
            values[name] = evaluator.result(system.equations[name].rewrite(evened), system.declared.get(name))
        values |= {site: noise(site, law, ()) for site, law in equation.laws.items()}
        return equation._replace(expr=equation.expr.rewrite(evened)), Point(values, self.noise.rows, noise)

    def _allowed(self, observation: ObservedVariable) -> dict[str, Array]:
        """For each site, the rows in which no earlier density rests on it."""
        allowed = {site: np.ones(1, bool) for site in observation.sites}
        if observation.shares_draws:
            for earlier, dense in self._dense.items():
                for site in self.inversion.sites_read[earlier] & allowed.keys():
                    allowed[site] = allowed[site] & self._rows(~dense)
        return allowed

    def _reject(self, name: str, point: Point, equation: ContinuousEquation) -> None:
        missed = ~matches(point.value(equation.expr), self.values[name], equation.unit)
        self.found.log_weight[missed & self._rows(~self._dense[name])] = -np.inf

    def _keep(self, solution: Solution) -> None:
        self.noise.drawn |= solution.noise
        self.found.log_weight += solution.log_weight
        for site, rows in solution.pinned.items():
            self.found.pinned[site] = self.found.pinned.get(site, False) | rows

    def _any(self, rows: Array) -> Array:
        return np.asarray(rows.reshape(-1, self.group).any(axis=1))

    def _rows(self, groups: Array) -> Array:
        return np.repeat(groups, self.group)

    def _point(self, names: Collection[str], laws: Mapping[str, Law]) -> Point:
        """Compute `names`. A fault may lie in a row that the evidence rules out, so none is raised yet."""
        system = self.scope.system
        values = self.values
        queue = sorted(name for name in names if name not in laws)
        evaluator = TiedEvaluator(values, self.noise.rows, self.noise, ())
        while queue:
            name = queue.pop()
            if name in values:
                continue
            if missing := [parent for parent in system.equations[name].names if parent not in values]:
                queue += [name, *missing]
            else:
                evaluator.ties = self.inversion.ties(name, self.found.solved)
                values[name] = evaluator.result(system.equations[name], system.declared.get(name))
        self.found.met_fault |= bool(evaluator.faults)
        given = {name: self.noise(name, laws[name], ()) if name in laws else values[name] for name in names}
        return Point(given, self.noise.rows, self.noise)
