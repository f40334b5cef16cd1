"""One variable's equation, in the form that does best on held-out rows, written in the expression language."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError, listing
from woulda.offline.fitting.check import correction
from woulda.offline.fitting.forms import CURVES, INTERACTIONS, LINEAR, NETWORK, Folds, FormLadder, Inputs
from woulda.offline.fitting.regression import Correction, Link, Predictor, Target
from woulda.offline.fitting.shapes import CountTables, Pieces
from woulda.offline.fitting.tables import Cells
from woulda.offline.fitting.variables import TABLE_CELLS, FittedVariable, quoted
from woulda.scm_core.fitted import Form, WeightedSum

WhichSteps: TypeAlias = Literal["all", "before", "first", "later"]

LOGIT_OUTCOMES = MAX_OBJECTS // 2000  # Each has a regression, and a list with an item for every other.
_CONSTANT, _TABLE, _LOG = "constant", "table", "log-"
_FEWEST_ROWS = 50  # that can tell forms apart
_FEW_CELLS = 16
_AMPLE_ROWS = 500  # a cell. No regression could do much better than such a table.
_CLEAR_GAIN = 4.0  # in held-out log-likelihood, that it takes to displace a table or normal noise
_LEAST_SPREAD = 1e-5  # of noise, as a share of the variable's. It covers the rounding of the weights.
_WILDEST = 300  # times its fitted spread, that a residual may be
_RARE_DRAW = -5.0  # standard deviations


class TableGap(NamedTuple):
    """Which cells of a variable's table are `empty`, and the `steps` of an episode at which the table applies.

    If it `is_filled`, chance explains those cells, and they hold a fit without interactions.
    """

    child: str
    parents: Sequence[FittedVariable]
    empty: Array
    steps: WhichSteps
    is_filled: bool

    def __str__(self) -> str:
        stand_in = "a fit without interactions" if self.is_filled else "its overall distribution"
        return (
            f"{self.child}: no row shows {self.empty.sum():,} of the {self.empty.size:,} combinations of its parents. "
            f"There it takes {stand_in}."
        )


@dataclass
class Fitter:
    """Fits equations, and gathers what they need and what is known of them. `taken` holds the names in use.

    A `quick` one serves an agent that fits again and again. It chooses forms on one fold of fewer rows, does not check
    them against a doubly robust estimate, and only adds noise to an amount, so that replay infers it at once.
    """

    kind: str
    coupling: str
    rng: np.random.Generator
    taken: set[str]
    quick: bool = False
    constants: dict[str, object] = field(default_factory=dict)
    noise: dict[str, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[str, Pieces]] = field(default_factory=dict)  # of each helper that is noise, with its draw
    gaps: list[TableGap] = field(default_factory=list)
    forms: dict[str, Form] = field(default_factory=dict)
    counts: dict[str, object] = field(default_factory=dict)
    errors: dict[str, object] = field(default_factory=dict)
    sums: list[WeightedSum] = field(default_factory=list)

    def fresh(self, name: str) -> str:
        """A name that nothing else in the model has."""
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def equation(self, child: FittedVariable, inputs: Inputs, steps: WhichSteps = "all") -> str:
        """The expression of a variable."""
        if not len(child.data):
            raise WouldaError(f"No row shows {child.name!r} together with its parents {_names(inputs)}. Add some.")
        if child.size == 1:
            return child.literal(0)
        cells = math.prod(parent.size for parent in inputs.parents)
        if self.kind == "tables" and not 0 < cells * max(child.size, 1) <= TABLE_CELLS:
            raise WouldaError(
                f"{child.name!r} cannot be a table: its parents {_names(inputs)} are continuous, or have too many "
                "values. Round them, or use the kind 'auto'."
            )
        part = _Part(self, child.name, inputs, Folds.of(len(child.data), inputs, self.rng, self.quick), steps)
        if child.span:
            return part.count(child.counted())
        if child.size:
            return part.count(child) if child.is_count and self.kind != "linear" else part.choice(child)
        return part.amount(child.data) if self.kind == "linear" or self.quick else part.amount_or_atom(child.data)


class _Mean(NamedTuple):
    """A fitted mean's expression, its value in each row, and whether it is looked up in a table."""

    text: str
    values: Array
    is_table: bool


@dataclass
class _Part:
    """An equation, or a part of one that has a form of its own: the `aspect`."""

    fitter: Fitter
    name: str
    inputs: Inputs
    folds: Folds
    steps: WhichSteps
    aspect: str = ""

    def choice(self, child: FittedVariable) -> str:
        """A table, or a continuation-ratio logit: a regression for each value, on the rows that passed the others."""
        cells = self._cells(child.size)
        regresses = self._regresses(cells, child.size) and (child.size <= LOGIT_OUTCOMES or cells is None)
        if regresses and child.size > LOGIT_OUTCOMES:
            raise WouldaError(f"{child.name!r} has over {LOGIT_OUTCOMES} values, too many to regress. Merge some.")
        order = np.arange(child.size)
        if (
            child.labelled and child.size > 2
        ):  # The commonest comes last, so that the fit does not depend on how labels are sorted.
            order = np.argsort(-np.bincount(child.data, minlength=child.size), kind="stable")
        ladders: dict[int, FormLadder] = {}
        for place in order[:0:-1].tolist() if regresses else []:
            rows = np.flatnonzero(~np.isin(child.data, list(ladders)))
            rows = rows if len(rows) else np.zeros(1, int)
            target = Target((child.data[rows] == place).astype(float), "logit")
            ladders[place] = FormLadder(
                target, self.inputs[rows], self.folds[rows], self._forms("logit"), self.fitter.rng
            )
        forms = self._forms("logit") if ladders else ()
        losses = {form: sum(ladder.losses[form] for ladder in ladders.values()) for form in forms}
        table = cells.log_loss(child.data, child.size, self.folds) if cells else None
        form = self._choose(losses, table, Cells([], len(child.data)).log_loss(child.data, child.size, self.folds), 1)
        if cells and form not in losses:
            return self._frequencies(child, cells)
        chances = {place: f"sigmoid({self._sum(ladder, form)[0]})" for place, ladder in ladders.items()}
        if child.size == 2:
            return f"bernoulli({chances[1]})"
        # One draw can be inferred at once. Each factor gives a value its chance, and those still to come the rest.
        factors = []
        is_passed = np.zeros(child.size, int)
        for place, chance in chances.items():
            own = np.eye(child.size, dtype=int)[place]
            factors.append(f"({(1 - own).tolist()} + {(2 * own + is_passed - 1).tolist()} * {chance})")
            is_passed += own
        return f"{self._coupling(child)}({' * '.join(factors)})"

    def count(self, child: FittedVariable) -> str:
        """A table; or a mean, and a random one of the two distributions whose means lie on either side of it."""
        assert child.values is not None
        cells = self._cells(child.size)
        mean = self._regressed(child.amounts, self._links(child.values[0] >= 0), cells, outcomes=child.size)
        if mean is None:
            assert cells is not None
            return self._frequencies(child, cells)
        found = CountTables.of(child.values, child.data, mean.values)
        name = self._constant("table", found.tables, Cells([], 0), whole=True)
        return f"{self._coupling(child)}({quoted(name)}[{found.place(mean.text)}])"

    def amount_or_atom(self, values: Array) -> str:
        """A hurdle (Cragg, 1971), if one value is far commoner than the others."""
        atom = _atom(values)
        if atom is None:
            return self.amount(values)
        rows = np.flatnonzero(values != atom)
        is_other = FittedVariable(self.name, (values != atom).astype(int), np.arange(2))
        hurdle = self._another(f"not {atom:g}", slice(None)).choice(is_other)
        other = self._another(self.aspect, rows)
        return f"({other.amount(values[rows], reports_gaps=False)}) if {hurdle} else {atom!r}"

    def amount(self, values: Array, reports_gaps: bool = True) -> str:
        """A mean with noise added; or where that could turn a positive number negative, multiplied."""
        is_plain = self.fitter.kind == "linear"
        keeps_sign = not (is_plain or self.fitter.quick)
        if values.min() < 0 >= values.max() and keeps_sign:
            return f"-({self.amount(-values, reports_gaps)})"
        is_positive = values.min() >= 0 < values.max() and keeps_sign
        cells = self._cells(1)
        mean = self._mean(values, self._links(is_positive), cells, reports_gaps)
        residuals = values - mean.values
        least = _LEAST_SPREAD * float(values.std()) or 1e-9 * float(np.abs(values).max()) or 1e-9
        is_exact = residuals.std() < 10 * least
        sizes = np.maximum(np.abs(residuals), least)
        part = self._another("spread", slice(None))
        part.inputs = Inputs([], [] if is_plain or is_exact else self.inputs.variables)
        if mean.is_table and self.inputs.parents:
            part.inputs = self.inputs
        shrunk = sizes if not part.inputs.parents else (9 * sizes + sizes.mean()) / 10  # A cell may have one row.
        spreads = part._spread(shrunk)
        if (sizes > _WILDEST * spreads.values).any() and spreads.text:  # One such row would set the scale of all.
            self.fitter.forms.pop(part.title, None)
            part.inputs = Inputs([])
            spreads = part._spread(sizes)
        scale = math.sqrt(np.mean(np.maximum(residuals**2, least**2) / spreads.values**2))
        pieces = None if is_plain or is_exact else self._shape(residuals / spreads.values / scale)
        lowest = mean.values + scale * spreads.values * (pieces.at(_RARE_DRAW) if pieces else _RARE_DRAW)
        if is_positive and lowest.min() < 0:
            return self._multiplied(values, mean)
        spread = part._spread_text(spreads, scale)
        return f"{mean.text} + {spread} * {self._noise(pieces)}" if pieces else f"normal({mean.text}, {spread})"

    def _multiplied(self, values: Array, mean: _Mean) -> str:
        floor = float(f"{np.quantile(values[values > 0], 0.01):.2g}")
        is_floored = not mean.text.startswith("exp(") and (not mean.is_table or mean.values.min() <= 0)
        means = np.maximum(mean.values, floor if is_floored else 1e-300)
        self.fitter.forms.pop(self._another("spread", slice(0)).title, None)
        self._record("noise", Form(chosen="positive, and multiplies the mean"))
        # A floor raises the mean, so all of it is scaled back.
        text = f"{values.sum() / means.sum():.6g} * max({mean.text}, {floor!r})" if is_floored else mean.text
        return f"{text} * {self._noise(Pieces.of(values / means, weights=means))}"

    def _shape(self, noise: Array) -> Pieces | None:
        """That of some noise of variance 1, unless it is as good as normal."""
        if len(noise) < _FEWEST_ROWS:
            return None
        sample = noise[self.folds.searched]
        gain, rows = 0.0, 0
        for held_out in self.folds.held_out():
            if not held_out.all():
                scored = sample[held_out]
                gain += float(np.sum(Pieces.of(sample[~held_out]).log_densities(scored) + scored.clip(-8, 8) ** 2 / 2))
                rows += len(scored)
        scores = {"normal": 0.0, "as logged": -math.expm1(-2 * gain / max(rows, 1))}
        self._record("noise", Form(chosen="as logged" if gain > _CLEAR_GAIN else "normal", scores=_short(scores)))
        return Pieces.of(noise) if gain > _CLEAR_GAIN else None

    def _noise(self, pieces: Pieces) -> str:
        draw, noise = (self.fitter.fresh(f"{self.name}_{word}") for word in ("draw", "noise"))
        self.fitter.noise[draw] = "normal(0, 1)"
        self.fitter.helpers[noise] = pieces.written(quoted(draw))
        self.fitter.shapes[noise] = draw, pieces.rounded()
        return quoted(noise)

    def _spread(self, sizes: Array) -> _Mean:
        """The mean size of the residuals. It has no text if it is that of the cells."""
        cells = self._cells(1)
        found = self._regressed(sizes, ["log"], cells, forms=(LINEAR, CURVES)) if self.inputs.companions else None
        assert cells is not None
        return found or _Mean("", cells.means(sizes)[cells.cell], is_table=True)

    def _spread_text(self, spreads: _Mean, scale: float) -> str:
        if spreads.text:
            return f"{scale:.6g} * {spreads.text}"
        cells = Cells(self.inputs.parents, len(spreads.values))
        table = scale * cells.means(spreads.values)
        name = self._constant("sd", table, cells)
        self.fitter.errors[name] = cells.shaped(table / np.sqrt(2 * cells.counts.clip(18)), digits=3)
        return cells.looked_up(name)

    def _mean(self, values: Array, links: Sequence[Link], cells: Cells | None, reports_gaps: bool) -> _Mean:
        found = self._regressed(values, links, cells)
        if found:
            return found
        assert cells is not None
        if reports_gaps:
            self._report_gaps(cells)
        means = cells.means(values)
        name = self._constant("mean", means, cells)
        self.fitter.errors[name] = cells.shaped(cells.errors(values), digits=3)
        return _Mean(cells.looked_up(name), means[cells.cell], is_table=True)

    def _regressed(
        self, values: Array, links: Sequence[Link], cells: Cells | None, outcomes: int = 1, forms: Sequence[str] = ()
    ) -> _Mean | None:
        """The best regression of a mean, or None if the table of `cells` is as good."""
        ladders = {}
        losses = {}
        for link in links if self._regresses(cells, outcomes) else ():
            own = forms or self._forms(link)
            ladder = FormLadder(Target(values, link), self.inputs, self.folds, own, self.fitter.rng)
            for form, loss in ladder.losses.items():
                title = _LOG + form if link == "log" and len(links) > 1 else form
                ladders[title], losses[title] = (ladder, form), loss
        constant = Cells([], len(values)).squared_loss(values, self.folds)
        table = cells.squared_loss(values, self.folds) if cells else None
        scored = sum(int(held_out.sum()) for held_out in self.folds.held_out())
        title = self._choose(losses, table, constant, 2 * (table or 0) / max(scored, 1))
        if title not in ladders:
            return None
        ladder, form = ladders[title]
        text, sums = self._sum(ladder, form)
        if ladder.target.link == "identity":
            return _Mean(text, sums, is_table=False)
        top = round(float(sums.max()) + 1, 1)
        return _Mean(f"exp(min({text}, {top!r}))", np.exp(sums), is_table=False)

    def _choose(self, losses: Mapping[str, float], table: float | None, constant: float, nat: float) -> str:
        """The simplest form of the least loss. A table has no bias, so it stays unless it is clearly worse."""
        losses = dict(losses)
        best = min(losses, key=losses.__getitem__, default=_TABLE)
        if table is not None:
            name = _TABLE if self.inputs.parents else _CONSTANT
            margin = _CLEAR_GAIN * nat if self.inputs.parents else 1e-6 * table
            best = best if losses and losses[best] < table - margin else name
            losses = {name: table} | losses
        scores = {form: 1 - loss / constant if constant else 0.0 for form, loss in losses.items()}
        if best != _CONSTANT:
            self._record("", Form(chosen=best, scores=_short(scores)))
        return best

    def _cells(self, outcomes: int) -> Cells | None:
        """Those of a table, if there can be one."""
        parents = self.inputs.parents
        count = math.prod(parent.size for parent in parents)
        rows = len(self.folds.fold)
        suits = count <= max(64, rows / 2) or outcomes > LOGIT_OUTCOMES or self.fitter.kind == "tables"
        is_allowed = self.fitter.kind != "linear" or not parents
        if not (0 < count * outcomes <= TABLE_CELLS and suits and is_allowed):
            return None
        fills = self.fitter.kind != "tables" and rows >= _FEWEST_ROWS
        return Cells(parents, rows, self._is_thin(count), self.inputs.action, fills)

    def _is_thin(self, cells: int) -> bool:
        """Whether a table may have too few rows for its many cells."""
        return self.fitter.kind != "tables" and cells > _FEW_CELLS and len(self.folds.fold) < _AMPLE_ROWS * cells

    def _regresses(self, cells: Cells | None, outcomes: int) -> bool:
        """Whether a regression is worth trying."""
        rows = len(self.folds.fold)
        if cells is None:
            return True
        if self.fitter.kind == "tables" or rows < _FEWEST_ROWS:
            return False
        return bool(self.inputs.companions) or self._is_thin(len(cells.counts))

    def _links(self, is_positive: bool) -> list[Link]:
        """Companions form a long chain, in which exponentials could explode."""
        return ["identity", "log"] if is_positive and self.inputs.parents else ["identity"]

    def _forms(self, link: Link) -> tuple[str, ...]:
        if self.fitter.kind == "linear":
            return (LINEAR,)
        if not self.inputs.parents:
            return LINEAR, CURVES
        if self.fitter.kind == "neural" and (link == "identity" or (link == "logit" and self.aspect)):
            return LINEAR, NETWORK
        return LINEAR, CURVES, INTERACTIONS

    def _sum(self, ladder: FormLadder, form: str) -> tuple[str, Array]:
        rows = len(ladder.target.values)
        if ladder.target.link != "logit" and rows <= len(ladder.terms(form)) + 1:
            raise WouldaError(f"{rows} rows are too few to fit {self.name!r} to its parents. Add rows.")

        def check(predict: Predictor) -> Correction | None:
            if self.fitter.kind == "linear" or self.fitter.quick or self.aspect == "spread":
                return None
            needed = correction(ladder.inputs, ladder.target, predict, self.fitter.rng)
            if needed and needed.shifts.any():
                self._record("effect", Form(chosen="moved to a doubly robust estimate, which the form missed"))
            return needed

        found = ladder.fitted(form, check)
        self.fitter.sums.append(found.sum)
        return str(found.sum), found.values

    def _frequencies(self, child: FittedVariable, cells: Cells) -> str:
        self._report_gaps(cells)
        name = self._constant("table", cells.frequencies(child.data, child.size, child.is_count), cells)
        self.fitter.counts[name] = cells.shaped(cells.counts)
        if self.aspect:
            return f"bernoulli({cells.looked_up(name)}[1])"
        return f"{self._coupling(child)}({cells.looked_up(name)})"

    def _coupling(self, child: FittedVariable) -> str:
        if self.fitter.coupling != "auto":
            return self.fitter.coupling
        is_unordered = child.labelled and child.size > 2  # Their order is only that of the alphabet, or of a table.
        return "gumbel_max" if is_unordered else "categorical"

    def _report_gaps(self, cells: Cells) -> None:
        if not cells.counts.all():
            empty = cells.counts.reshape(cells.shape) == 0
            self.fitter.gaps.append(TableGap(self.name, cells.parents, empty, self.steps, cells.is_filled))

    def _constant(self, word: str, table: Array, cells: Cells, whole: bool = False) -> str:
        """The name of a new constant, which has an entry for each of the cells."""
        name = self.fitter.fresh(f"{self.name}_{word}")
        self.fitter.constants[name] = cells.shaped(table[None] if whole else table)
        return name

    def _another(self, aspect: str, rows: Array | slice) -> "_Part":
        return _Part(self.fitter, self.name, self.inputs[rows], self.folds[rows], self.steps, aspect)

    @property
    def title(self) -> str:
        """What its form is listed under."""
        when = {"before": "initial", "first": "first step"}.get(self.steps)
        return ", ".join(filter(None, [self.name, when, self.aspect]))

    def _record(self, aspect: str, form: Form) -> None:
        self.fitter.forms[f"{self.title}, {aspect}" if aspect else self.title] = form


def _atom(values: Array) -> float | None:
    """Zero, if it repeats beyond its neighbours; or another value that is far commoner than any other."""
    distinct, counts = np.unique(values[:: max(len(values) // 20_000, 1)], return_counts=True)
    if len(distinct) < 3:
        return None
    second, first = np.sort(counts)[-2:]
    zeros = counts[distinct == 0].sum()
    if zeros >= 3 and (0 in distinct[[0, -1]] or zeros >= 3 * second):
        return 0.0
    return float(distinct[counts.argmax()]) if first >= max(5 * second, 0.02 * counts.sum()) else None


def _short(scores: Mapping[str, float]) -> dict[str, float]:
    return {form: round(max(score, -99.0), 4) for form, score in scores.items()}


def _names(inputs: Inputs) -> str:
    return listing(parent.name for parent in inputs.parents)
