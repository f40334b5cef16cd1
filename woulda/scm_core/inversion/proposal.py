"""Defensive importance sampling (Hesterberg, 1995) of the draws that are not solved for.

If no row has a rare cause, all rows can weigh the same, and nothing shows that it is missing. So some rows are drawn
from a wide law, in which every outcome is as likely and tails are long, and all are weighted back to the prior.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.inversion.isolation import ContinuousEquation
from woulda.scm_core.inversion.posterior import noise_given, outcome_probabilities, prior_noise
from woulda.scm_core.inversion.weighting import KeptNoise, NoiseInversion
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr
from woulda.scm_core.language.families import CONTINUOUS
from woulda.scm_core.system import PROBE_ROWS, System, blame, probe_noise

_FEW = 2  # draws that are wide, on average, in a row where not all are
_SPREAD = 4  # of a wide normal draw, and of the log odds of a wide uniform one
_LEAST = 1e-15  # A uniform draw cannot tell smaller probabilities apart.
_ROWS_A_CASE = 32  # With so many wide rows for each combination of outcomes, none is missed.


class DefensiveProposal:
    """The wide law of the single draws behind some evidence, and behind the variables that are `handed_on`.

    A `share` of the rows is wide: half of them in all draws, and half in only a few.
    Continuous draws stay as they are if the `model` has a Python equation, which may fail on values that it never gets.
    """

    def __init__(self, inversion: NoiseInversion, model: System, share: float, handed_on: Collection[str] = ()) -> None:
        self.inversion = inversion
        self.share = share
        scope = inversion.scope
        equations = scope.system.equations
        kept = set(inversion.taken)  # the sites that are not widened, or not again
        for observation in inversion.observations:
            equation = observation.equation
            if not isinstance(equation, ContinuousEquation) or (equation.always_moves and len(equation.sites) == 1):
                kept |= observation.sites
        observed = [observation.name for observation in inversion.observations]
        read = scope.behind([*observed, *filter(scope.is_hidden, handed_on)])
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
        self._needed = scope.behind([name for draw in discrete for name in draw.names if scope.is_hidden(name)])

    @np.errstate(all="ignore")
    def apply(self, known: Mapping[str, Array], noise: KeptNoise) -> Array:
        """Widen `noise`, and return each row's weight: its prior density over the one that it is drawn from."""
        if not self.count:
            return np.ones(noise.rows)
        system = self.inversion.scope.system
        values = dict(known)
        evaluator = Evaluator(values, noise.rows, noise, lenient=True)
        level = noise.uniform("@wide")
        rows = np.flatnonzero(level < self.share)
        few = min(_FEW / self.count, 1)
        every = np.ones(noise.rows)  # each row's density if all draws are wide, over its prior one
        some = np.ones(noise.rows)  # likewise, if each draw is wide with probability `few`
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
        wide_ratio = (every + some) / 2 if few < 1 else every
        return 1 / (1 - self.share + self.share * wide_ratio)

    def missed(self, least_noise: Mapping[str, Array], rows: int) -> dict[str, Array]:
        """For each value, the groups in which all `rows` need such a far draw that a cause may have been missed.

        That is a draw as rare as 1 in `rows` squared, unless every combination of the other causes was tried.
        """
        far = {name: size > 2 * math.sqrt(math.log(rows)) for name, size in least_noise.items()}
        tried = rows * self.share / _ROWS_A_CASE
        return {name: groups for name, groups in far.items() if groups.any() and self._cases(name) > tried}

    def _cases(self, name: str) -> float:
        """How many combinations a value's causes have, beside its own draw."""
        scope = self.inversion.scope
        exprs = [scope.system.equations[each] for each in scope.behind([name])]
        if any(read not in scope.known and not scope.is_hidden(read) for expr in exprs for read in expr.names):
            return math.inf
        own = next(each.sites for each in self.inversion.observations if each.name == name)
        others = {site for expr in exprs for site in expr.sites} - (own if len(own) == 1 else set())
        return math.prod(self._outcomes.get(site, math.inf) for site in others) if others else 0

    def _note(self, draw: Expr) -> bool:
        """Whether a draw is a single one. The outcomes of a discrete one are then counted."""
        examples = Evaluator(self.inversion.scope.probe, PROBE_ROWS, probe_noise, lenient=True)
        if examples.unchecked(draw).ndim > 1:
            return False
        if draw.op in DISCRETE:
            self._outcomes[draw.value.name] = outcome_probabilities(draw, examples).shape[-1]
        return True


def _widen_discrete(draw: Expr, evaluator: Evaluator, noise: KeptNoise, wide: Array) -> Array:
    """Make all possible outcomes as likely in the `wide` rows. Returns each row's wide density over its prior one."""
    site = draw.value.name
    p = outcome_probabilities(draw, evaluator)
    places = np.cumsum(p > _LEAST, axis=-1)
    p, places = (np.broadcast_to(each, (noise.rows, p.shape[-1])) for each in (p, places))
    drawn = prior_noise(noise, draw.op, site, p.shape[-1])
    chosen = (places[wide] <= (noise.uniform(f"{site}@outcome")[wide] * places[wide, -1])[:, None]).sum(axis=-1)
    drawn[wide] = noise_given(draw.op, p[wide], chosen, drawn[wide])
    probability = p[np.arange(noise.rows), evaluator.result(draw)]
    return np.where(probability > _LEAST, 1 / (places[:, -1] * probability), 0)


def _widen_continuous(draw: Expr, noise: KeptNoise, wide: Array) -> Array:
    """Spread the `wide` rows' noise. Returns each row's wide density over its prior one."""
    if draw.op == "normal" or draw.op in CONTINUOUS:
        z = noise(draw.value.name, "normal", ())
        z[wide] *= _SPREAD
        return np.asarray(np.exp(z * z * (0.5 - 0.5 / _SPREAD**2)) / _SPREAD)
    u = noise(draw.value.name, "uniform", ())
    u[wide] = np.clip(1 / (1 + (1 / u[wide] - 1) ** _SPREAD), _LEAST, 1 - _LEAST)
    odds = (1 / u - 1) ** (1 / _SPREAD)
    return np.asarray(odds / (1 + odds) ** 2 / (_SPREAD * u * (1 - u)))
