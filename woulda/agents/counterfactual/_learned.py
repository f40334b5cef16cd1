"""A model that an agent fits to its own episodes and its logs, with the mechanisms of `fit`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.counterfactual.lasting import require_effects_carried
from woulda.agents.counterfactual.layout import Column, ModelLayout, is_environment
from woulda.agents.protocol import require
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.problem import Hooks, Problem
from woulda.envs.replay.history import History
from woulda.envs.scenarios import abduct
from woulda.envs.simulator import Scenario
from woulda.offline.estimation import one_thread
from woulda.offline.fitting.forms import Inputs
from woulda.offline.fitting.mechanisms import LOGIT_OUTCOMES, Fitter, WhichSteps
from woulda.offline.fitting.shapes import Pieces
from woulda.offline.fitting.variables import FittedVariable, quoted
from woulda.scm_core.kernels import EPISODE, RUN
from woulda.scm_core.language.expression import Equation, current
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import AddressedNoise, Noise
from woulda.scm_core.walks import reach

MAX_LEARNED_NUMBERS = 32  # of an observation and an action. Each has a regression on the others.

_LOGGED_ROWS = 100_000  # of one log, which are sampled from a longer one
_STARTS = 256  # the first so many, that a model with a continuous state draws from
_FEW_VALUES = 20  # A reward with no more is finite.
_SMALL_TABLE = 1024  # cells, which are counted however few the rows are
_MARGIN = 0.25  # of a parent's range, past which an equation no longer extrapolates


class ModelLearner:
    """Fits problems that number their actions and observations as the briefing does.

    It refuses what it could not fit when it is built. A fitted problem rules no action out, so the mask to keep to is
    the briefing's `allowed`. Each step depends only on its observation and action: a hidden cause that lasts is left in
    the noise, where replay finds it again.

    >>> from woulda.envs.rollout import rollout
    >>> shop = Problem.load("inventory", horizon=5)
    >>> learner = ModelLearner(Briefing.of(shop, runs=1, steps=1))
    >>> model = learner.fit([rollout(shop, "uniform", range(2000), seed=0)], np.random.default_rng(0))
    >>> abs(model.optimum.interventional - shop.optimum.interventional) < 0.1
    True
    """

    growth = 1.6  # of the rows, at which a fit is worth making again

    def __init__(self, briefing: Briefing) -> None:
        require(
            not briefing.blank_graph,
            'a graph with edges, or none, to learn a model. List them, or write graph = "unknown"',
        )
        remedy = "Use 'q-learning' or 'ppo', which need no model"
        if not is_environment(briefing):
            remedy += ", or grant one"
        arms = briefing.arms
        self._width = 1 if arms.bounds is None or arms.stages else arms.bounds.shape[1]
        require(
            briefing.observations.width + self._width <= MAX_LEARNED_NUMBERS,
            f"at most {MAX_LEARNED_NUMBERS} numbers in an observation and an action, to learn a model. {remedy}",
        )
        require(
            not briefing.masked or briefing.allowed is not None,
            "finite observations that tell which actions are allowed, to learn a model. "
            + ("Use an agent that needs none" if is_environment(briefing) else "Grant one"),
        )
        require(self._width == 1 or not briefing.intent, "an intent of one number to learn a model. Set intent = false")
        require_effects_carried(briefing)
        self.briefing = briefing
        self.layout = ModelLayout(briefing)
        for column in [*self.layout.start, *self.layout.chain]:
            if _size(column) > LOGIT_OUTCOMES and _is_fitted(column):
                require(
                    0 < _size(column) * math.prod(map(_size, column.parents)) <= MAX_OBJECTS,
                    f"a table of at most {MAX_OBJECTS:,} numbers for {column.name!r}, which has too many values for a "
                    f"regression. {remedy}",
                )

    def logs(self, run: int, rng: np.random.Generator) -> list[Episodes]:
        """The logs of a run of the batch that come from the problem's own domain, with each episode counting once."""
        logs = self.briefing.logs
        found = []
        for part in (logs.observational, logs.experimental) if logs else ():
            own = np.flatnonzero(part.run[part.starts] == run)
            weights = part.weight[part.starts[own]]
            rows = float(weights @ part.lengths[own])
            shares = weights * min(_LOGGED_ROWS / max(rows, 1), 1)
            counts = np.floor(shares + rng.random(len(own))).astype(int)
            found += [part.take(np.repeat(own, counts))] if counts.any() else []
        return found

    def fit(self, parts: Sequence[Episodes], rng: np.random.Generator) -> Problem:
        """The model of one run's episodes and `logs`. Several decisions must have all been made in each.

        A natural action counts only for the equations that the graph shows it cannot bias.
        """
        layout = self.layout
        natural = np.concatenate([each.natural[layout.rows(each)] for each in parts])
        first = np.concatenate([each.steps.t[layout.rows(each)] == 0 for each in parts])
        taken = set(layout.taken)
        numbers = {column: self._numbers(column, parts) for column in [*layout.chain, *layout.start]}
        values = self._values(numbers)
        step, start = (_Equations(numbers, values, Fitter("auto", "auto", rng, taken, quick=True)) for _ in range(2))
        with one_thread():
            for column in layout.chain:
                step.add(column, ~(natural & column.is_confounded), "all")
            if all(column in values for column in layout.start):
                for column in layout.start:
                    start.add(column, first, "before")
            else:
                start.add_as_seen(layout.start, np.flatnonzero(first)[:_STARTS])
        scm = SCM(
            name="learned",
            equations=step.texts | step.fitter.helpers,
            noise=step.fitter.noise,
            initial=start.fitter.noise | start.fitter.helpers | start.texts,
            values={column.name: own.tolist() for column, own in values.items() if column.role != "input"},
            constants=step.fitter.constants | start.fitter.constants,
            hidden=list(step.fitter.helpers),
        )
        shapes = step.fitter.shapes
        if not shapes:
            return Problem(scm, hooks=None, **layout.roles)
        plain = replace(scm, equations={**scm.equations, **{name: quoted(draw) for name, (draw, _) in shapes.items()}})
        posterior = partial(_by_residuals, Problem(plain, hooks=None, **layout.roles), dict(shapes.values()))
        return Problem(scm, hooks=Hooks(posterior=posterior), **layout.roles)

    def actions(self, actions: Array) -> Array:
        """The agent's actions as a fitted problem takes them. Only a vector of several amounts differs."""
        return actions if self._width == 1 else np.hstack([np.ones_like(actions), actions])

    def history(self, model: Problem, episodes: Episodes) -> History:
        """The agent's own episodes, as evidence in a fitted problem."""
        steps = episodes.steps
        feedback = {own: steps.feedback[name] for name, own in self.layout.feedback.items()}
        if ended := self.layout.roles.get("terminal"):  # As a seen value, its draw is solved for, with no particles.
            feedback[str(ended)] = (steps.terminated & (steps.t + 1 != self.briefing.horizon)).astype(int)
        steps = steps._replace(action=self.actions(steps.action), feedback=feedback)
        return History.of(model, replace(episodes, steps=steps))

    def forget_undrawn(self, model: Problem, episodes: Episodes, scenario: Scenario) -> None:
        """Leave to the prior the observation after an episode terminated, which only repeats the one before."""
        scm = model.scm
        unseen = {*scm.hidden, *scm.noise}
        drawn = [each.name for each in self.layout.drawn]
        behind = reach(drawn, lambda name: unseen.intersection(scm.system.equations[name].names))
        (over,) = np.nonzero(episodes.steps.terminated[episodes.ends])
        for site in {site for name in behind for site in scm.system.equations[name].sites} & scenario.noise.keys():
            scenario.noise[site][over, episodes.lengths[over] - 1] = np.nan

    def _numbers(self, column: Column, parts: Sequence[Episodes]) -> Array:
        found = [(column.read(each), each.count if self.briefing.arms.stages else each.rows) for each in parts]
        return np.concatenate([np.full(rows, np.nan) if own is None else own for own, rows in found], dtype=float)

    def _values(self, numbers: dict[Column, Array]) -> dict[Column, Array]:
        """Those of each finite column. The `numbers` of one that the rows show to be finite become positions."""
        layout = self.layout
        values = {column: column.values for column in numbers if column.values is not None}
        unknown = [column for column in layout.observed if column.values is None]
        flags = [each.name for each in unknown if _is_flag(numbers[each])]
        if len(flags) < len(unknown):  # Otherwise the model's observations would be indices, and not vectors.
            for column in numbers:
                if current(column.name) in flags:
                    values[column] = np.arange(2)
                    numbers[column] = numbers[column].round().clip(0, 1)
        if layout.reward not in values and layout.reward not in unknown:
            paid, places = np.unique(numbers[layout.reward], return_inverse=True)
            is_finite = math.isfinite(self.briefing.reward_range[0])
            if len(paid) <= (_FEW_VALUES if is_finite else min(_FEW_VALUES, len(places) / 2)):
                values[layout.reward], numbers[layout.reward] = paid, places.astype(float)
        return values


class _Equations:
    """The `texts` of some columns, fitted to their `numbers`."""

    def __init__(self, numbers: dict[Column, Array], values: dict[Column, Array], fitter: Fitter) -> None:
        self.fitter = fitter
        self.texts: dict[str, Equation] = {}
        self._numbers = numbers
        self._values = values
        self._bounded: dict[Column, str] = {}

    def add(self, column: Column, usable: Array, steps: WhichSteps) -> None:
        if column.copies:
            self.texts[column.name] = quoted(column.copies.name)
        elif column.role == "action":  # Nothing reads a natural action that the agent does not see.
            self.texts[column.name] = repr(column.bounds[0] if column.bounds else self._values[column][0].item())
        elif column.role != "input":
            self.texts[column.name] = self._fitted(column, usable, steps)

    def add_as_seen(self, columns: Sequence[Column], rows: Array) -> None:
        """Draw one of some rows. So few starts would not show how continuous variables go together."""
        drawn = self.fitter.fresh("start")
        self.fitter.noise[drawn] = f"categorical({[1 / len(rows)] * len(rows)})"
        for column in columns:
            table = self.fitter.fresh(f"{column.name}_starts")
            own = self._variable(column, rows)
            self.fitter.constants[table] = (own.data if own.values is None else own.values[own.data]).tolist()
            self.texts[column.name] = f"{quoted(table)}[{drawn}]"

    def _fitted(self, column: Column, usable: Array, steps: WhichSteps) -> str:
        shown = [~np.isnan(self._numbers[each]) for each in (column, *column.parents)]
        rows = np.flatnonzero(usable & np.all(shown, axis=0))
        child = self._variable(column, rows)
        if not len(rows):
            return child.literal(0) if child.size else "normal(0, 1)"
        parents = [self._variable(each, rows) for each in column.parents]
        cells = math.prod(parent.size for parent in parents)
        if child.size > LOGIT_OUTCOMES or 0 < cells <= max(_SMALL_TABLE, len(rows)):
            return replace(self.fitter, kind="tables").equation(child, Inputs(parents), steps)
        if child.size and not np.ptp(child.data):
            return child.literal(child.data[0])
        varied = {each: own for each, own in zip(column.parents, parents, strict=True) if np.ptp(own.data)}
        if len(rows) < 2 * sum(own.size if own.categorical else 1 for own in varied.values()) + 2:
            varied = {}
        parents = [own if own.size else own.renamed(self._within_range(each)) for each, own in varied.items()]
        action = next((own.name for each, own in zip(varied, parents, strict=True) if each.role == "action"), None)
        return self.fitter.equation(child, Inputs(parents, action=action), steps)

    def _variable(self, column: Column, rows: Array) -> FittedVariable:
        data = self._numbers[column][rows]
        values = self._values.get(column)
        return FittedVariable(column.name, data if values is None else data.astype(int), values, column.categorical)

    def _within_range(self, column: Column) -> str:
        """A copy of a continuous parent that stays near the rows, so that no polynomial can run away."""
        if column not in self._bounded:
            low, high = float(np.nanmin(self._numbers[column])), float(np.nanmax(self._numbers[column]))
            margin = _MARGIN * (high - low)
            name = self._bounded[column] = self.fitter.fresh(f"{current(column.name)}_bounded")
            text = self._variable(column, np.arange(0)).text
            self.fitter.helpers[name] = f"clip({text}, {low - margin!r}, {high + margin!r})"
        return self._bounded[column]


def _by_residuals(plain: Problem, shapes: Mapping[str, Pieces], history: History, noise: Noise) -> Scenario:
    """The posterior of a model whose draws have these `shapes`, from that of the `plain` one with normal noise.

    Every residual is seen, so its law has no part in finding it, and a search of each piece for a root is saved.
    """
    assert isinstance(noise, AddressedNoise)
    found = abduct(plain, history, noise.address[RUN], noise.seed, noise.address[EPISODE], thorough=True)
    sites = {site: pieces for name, pieces in shapes.items() for site in plain.scm.system.equations[name].sites}
    draws = {site: sites[site].draws(own) if site in sites else own for site, own in found.noise.items()}
    return Scenario(draws, found.start)


def _size(column: Column) -> int:
    return 0 if column.values is None else len(column.values)


def _is_flag(numbers: Array) -> bool:
    return np.array_equal(np.unique(numbers[~np.isnan(numbers)]), [0, 1])


def _is_fitted(column: Column) -> bool:
    return column.role in ("intent", "outcome") and not column.copies
