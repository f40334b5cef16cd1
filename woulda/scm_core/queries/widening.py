"""Defensive importance sampling (Hesterberg, 1995) of the draws that are not solved for.

If no row has a rare cause, all rows can weigh the same, and nothing shows that it is missing. So some rows are drawn
from a wide law, in which every outcome is as likely and tails are long, and all are weighted back to the prior.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.graphs.walks import reach
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr
from woulda.scm_core.noise import Law
from woulda.scm_core.queries.isolation import Continuous
from woulda.scm_core.queries.peeling import KeptNoise, Peeling
from woulda.scm_core.queries.posterior import noise_given
from woulda.scm_core.system import PROBE_ROWS, System, blame, probe_noise

_FEW = 2
_SPREAD = 4  # of a wide normal draw, and of the log odds of a wide uniform one
_LEAST = 1e-15  # A uniform draw cannot tell smaller chances apart.
_ROWS_A_CASE = 32  # With so many wide rows for each combination of outcomes, none is missed.


class Widening:
    """The wide law of the single draws behind a peeling's evidence, and behind the variables that are `handed_on`.

    A `share` of the rows is wide: half of them in all draws, and half in only a few.
    Continuous draws stay as they are if the `model` has a Python equation, which may fail on values that it never gets.
    """

    def __init__(self, peeling: Peeling, model: System, share: float, handed_on: Collection[str] = ()) -> None:
        self.peeling, self.share, scope = peeling, share, peeling.scope
        equations, kept = scope.system.equations, set(peeling.taken)
        for observation in peeling.observations:
            equation = observation.equation
            if not isinstance(equation, Continuous) or (equation.sure and len(equation.sites) == 1):
                kept |= observation.sites
        read = self._behind([*(name for name, *_ in peeling.observations), *filter(scope.is_hidden, handed_on)])
        has_python = any(expr.op == "python" for expr in model.equations.values())
        self._draws: dict[str, list[Expr]] = {name: [] for name in equations if name in read}
        self._outcomes: dict[str, int] = {}  # of each discrete draw that is widened
        for name, draws in self._draws.items():
            for draw in reversed([part for part in equations[name].walk() if part.op in DISTRIBUTIONS]):
                if draw.value.name not in kept and (draw.op in DISCRETE or not has_python):
                    kept.add(draw.value.name)
                    if self._note(draw):
                        draws.append(draw)
        self.count = sum(map(len, self._draws.values()))
        discrete = [draw for draws in self._draws.values() for draw in draws if draw.op in DISCRETE]
        self._needed = self._behind([name for draw in discrete for name in draw.names if scope.is_hidden(name)])

    @np.errstate(all="ignore")
    def apply(self, known: Mapping[str, Array], noise: KeptNoise) -> Array:
        """Widen `noise`, and return each row's weight: its prior density over the one that it is drawn from."""
        if not self.count:
            return np.ones(noise.rows)
        system, values, few = self.peeling.scope.system, dict(known), min(_FEW / self.count, 1)
        evaluator, level = Evaluator(values, noise.rows, noise, lenient=True), noise.uniform("@wide")
        rows = np.flatnonzero(level < self.share)
        every, some = np.ones(noise.rows), np.ones(noise.rows)
        for name, draws in self._draws.items():
            for draw in draws:
                wide = rows
                if few < 1:
                    wide = rows[(level[rows] < self.share / 2) | (noise.uniform(f"{draw.value.name}@wide")[rows] < few)]
                with blame(name):
                    if draw.op in DISCRETE:
                        ratio = _widen_discrete(draw, evaluator, noise, wide)
                    else:
                        ratio = _widen_continuous(draw, noise, wide)
                every *= ratio
                if few < 1:
                    some *= 1 - few + few * ratio
            if name in self._needed:
                with blame(name):
                    values[name] = evaluator.result(system.equations[name], system.declared.get(name))
        return 1 / (1 - self.share + self.share * ((every + some) / 2 if few < 1 else every))

    def missed(self, strains: Mapping[str, Array], rows: int) -> dict[str, Array]:
        """For each value, the groups in which all `rows` need such a far draw that a cause may have been missed.

        That is a draw of about 1 chance in `rows` squared, unless every combination of the other causes was tried.
        """
        far = {name: strain > 2 * math.sqrt(math.log(rows)) for name, strain in strains.items()}
        tried = rows * self.share / _ROWS_A_CASE
        return {name: groups for name, groups in far.items() if groups.any() and self._cases(name) > tried}

    def _cases(self, name: str) -> float:
        """How many combinations a value's causes have, beside its own draw."""
        scope = self.peeling.scope
        exprs = [scope.system.equations[each] for each in self._behind([name])]
        if any(read not in scope.known and not scope.is_hidden(read) for expr in exprs for read in expr.names):
            return math.inf
        own = next(each.sites for each in self.peeling.observations if each.name == name)
        others = {site for expr in exprs for site in expr.sites} - (own if len(own) == 1 else set())
        return math.prod(self._outcomes.get(site, math.inf) for site in others) if others else 0

    def _behind(self, names: Collection[str]) -> set[str]:
        """These variables, and the hidden ones that they read."""
        scope = self.peeling.scope
        return reach(names, lambda name: filter(scope.is_hidden, scope.system.equations[name].names))

    def _note(self, draw: Expr) -> bool:
        """Whether a draw is a single one. The outcomes of a discrete one are then counted."""
        examples = Evaluator(self.peeling.scope.probe, PROBE_ROWS, probe_noise, lenient=True)
        if examples.unchecked(draw).ndim > 1:
            return False
        if draw.op in DISCRETE:
            self._outcomes[draw.value.name] = 2 if draw.op == "bernoulli" else examples.parameters(draw).shape[-1]
        return True


def _widen_discrete(draw: Expr, evaluator: Evaluator, noise: KeptNoise, wide: Array) -> Array:
    """Make all possible outcomes as likely in the `wide` rows. Returns each row's wide density over its prior one."""
    site, p = draw.value.name, evaluator.parameters(draw)
    p = np.stack([1 - p, p], axis=-1) if draw.op == "bernoulli" else p
    places = np.cumsum(p > _LEAST, axis=-1)
    p, places = (np.broadcast_to(each, (noise.rows, p.shape[-1])) for each in (p, places))
    law: Law = "gumbel" if draw.op == "gumbel_max" else "uniform"
    drawn = noise(site, law, p.shape[-1:] if law == "gumbel" else ())
    chosen = (places[wide] <= (noise.uniform(f"{site}@outcome")[wide] * places[wide, -1])[:, None]).sum(axis=-1)
    drawn[wide] = noise_given(draw.op, p[wide], chosen, drawn[wide])
    chance = p[np.arange(noise.rows), evaluator.result(draw)]
    return np.where(chance > _LEAST, 1 / (places[:, -1] * chance), 0)


def _widen_continuous(draw: Expr, noise: KeptNoise, wide: Array) -> Array:
    """Spread the `wide` rows' noise. Returns each row's wide density over its prior one."""
    if draw.op == "normal":
        z = noise(draw.value.name, "normal", ())
        z[wide] *= _SPREAD
        return np.asarray(np.exp(z * z * (0.5 - 0.5 / _SPREAD**2)) / _SPREAD)
    u = noise(draw.value.name, "uniform", ())
    u[wide] = np.clip(1 / (1 + (1 / u[wide] - 1) ** _SPREAD), _LEAST, 1 - _LEAST)
    odds = (1 / u - 1) ** (1 / _SPREAD)
    return np.asarray(odds / (1 + odds) ** 2 / (_SPREAD * u * (1 - u)))
