"""Two models, which variables of one stand for which of the other, and the checks on what a user says of them."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.envs.problem import Problem, open_model
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.abstraction.laws import PairLaws, laws_under
from woulda.scm_core.base import require_one_step
from woulda.scm_core.language.labels import positions
from woulda.scm_core.model import SCM

ModelLike: TypeAlias = SCM | Problem | str | PathLike[str]
Variables: TypeAlias = str | Sequence[str]
ValueMap: TypeAlias = Sequence[object] | Mapping[object, object] | Callable[..., object]
Pair: TypeAlias = tuple[tuple[str, ...], tuple[str, ...]]


class TwoLevels:
    """The arguments of an `Abstraction`, once they are checked.

    Attributes:
        problems: The problem of each model, if it came with one.
        variables: The base variables behind each abstract one.
        keys: For each abstract variable, their values in order, as tuples if there are several variables.
        sizes: How many values each abstract variable has.
        given: The maps of values, as the user wrote them.
    """

    def __init__(
        self,
        base: ModelLike,
        abstract: ModelLike,
        variables: Mapping[str, Variables] | None,
        values: Mapping[str, ValueMap] | None,
        pairs: Sequence[tuple[Variables, Variables]] | None,
    ) -> None:
        (self.base, base_problem), (self.abstract, abstract_problem) = _opened(base), _opened(abstract)
        self.problems = base_problem, abstract_problem
        named = _by_name("variables", variables, self.abstract.observed)
        self.variables = {
            name: _names(named.get(name, name), self.base.observed, f"In `variables`, {name} stands for")
            for name in self.abstract.observed
        }
        behind = [name for names in self.variables.values() for name in names]
        if len(set(behind)) < len(behind) or not all(self.variables.values()):
            raise WouldaError("Each abstract variable needs base variables of its own. Mend `variables`.")
        for scm, names in ((self.base, behind), (self.abstract, list(self.variables))):
            if loose := [name for name in names if not scm.network.covers([name])]:
                raise WouldaError(
                    f"An abstraction is between finite models, but in {scm.name!r}, {listing(loose)} or a cause is "
                    "continuous. Write its law with bernoulli or categorical."
                )
        self.sizes = {name: len(self.abstract.network.values[name]) for name in self.variables}
        self.keys = {name: self._keys(name) for name in self.variables}
        self.given = _by_name("values", values, list(self.variables))
        self.pairs = self._causal_pairs() if pairs is None else self._given_pairs(pairs)

    def image(self, name: str) -> Array:
        """The position of each base value's image, by the map that was given, or else as itself."""
        keys, listed = self.keys[name], self.abstract.network.values[name]
        given = self.given.get(name, keys)
        if callable(given):
            try:
                given = [given(*key) if isinstance(key, tuple) else given(key) for key in keys]
            except Exception as error:
                raise WouldaError(
                    f"In `values`, the function of {name} raised {error!r}. Let it take every value of "
                    f"{listing(self.variables[name])}."
                ) from error
        elif isinstance(given, Mapping):
            given = [given.get(key) for key in keys]
        if isinstance(given, str) or not isinstance(given, Iterable) or len(images := list(given)) != len(keys):
            raise WouldaError(f"In `values`, {name} needs an image for each of {listing(keys)}. Give {len(keys)}.")
        found = np.array([int(positions(listed, [each])[0]) if np.isscalar(each) else -1 for each in images])
        if found.min() < 0:
            raise WouldaError(
                f"The base value {keys[found.argmin()]!r} has no image among the values of {name}, which are "
                f"{listing(listed.tolist())}. Give one in `values`, or use Abstraction.search."
            )
        if missed := np.delete(listed, found).tolist():
            raise WouldaError(f"In `values`, no base value has the image {name} = {missed[0]!r}. Map one onto it.")
        return found

    def laws(self, causes: tuple[str, ...], effects: tuple[str, ...]) -> PairLaws:
        """Those of some abstract variables under others, at both levels."""
        behind = ([each for name in names for each in self.variables[name]] for names in (causes, effects))
        tables = laws_under(self.base, *behind), laws_under(self.abstract, causes, effects)
        return PairLaws(causes, effects, *tables, self.sizes)

    def _keys(self, name: str) -> list[object]:
        listed = [self.base.network.values[each].tolist() for each in self.variables[name]]
        count = math.prod(map(len, listed))
        if not self.sizes[name] <= count <= MAX_OBJECTS:
            raise WouldaError(
                f"{name} has {self.sizes[name]} values, so what it stands for needs that many to {MAX_OBJECTS:,}, not "
                f"{count:,}. Give the detailed model first, or mend `variables`."
            )
        return list(itertools.product(*listed)) if len(listed) > 1 else listed[0]

    def _causal_pairs(self) -> list[Pair]:
        """If nothing causes anything, the one pair compares the laws under no intervention."""
        pairs: list[Pair] = []
        for name, behind in self.variables.items():
            above, below = self.abstract.graph.ancestors(name), self.base.graph.ancestors(behind)
            causes = [
                each for each, own in self.variables.items() if each != name and (each in above or below & {*own})
            ]
            pairs += [((cause,), (name,)) for cause in causes] + [(tuple(causes), (name,))] * (len(causes) > 1)
        return pairs or [((), tuple(self.variables))]

    def _given_pairs(self, given: Sequence[tuple[Variables, Variables]]) -> list[Pair]:
        pairs = []
        if isinstance(given, list | tuple) and all(isinstance(each, list | tuple) and len(each) == 2 for each in given):
            known = list(self.variables)
            pairs = [(_names(one, known, "A pair sets"), _names(other, known, "A pair reads")) for one, other in given]
        if not pairs or any(not effects or {*causes} & {*effects} for causes, effects in pairs):
            raise WouldaError('`pairs` lists what is set with other variables that respond. Write [("X", "Y")].')
        return pairs


def _opened(source: ModelLike) -> tuple[SCM, Problem | None]:
    if isinstance(source, str | PathLike):
        scm, problem = open_model(fspath(source), {})
    elif isinstance(source, SCM | Problem):
        scm, problem = (source, None) if isinstance(source, SCM) else (source.scm, source)
    else:
        raise WouldaError(f"{source!r:.60} is not a model. Give an SCM, a Problem, a file or a catalogue name.")
    require_one_step(scm, "Abstract")
    if scm.evidence:
        raise WouldaError(f"{scm.name!r} holds evidence, which an abstraction cannot map. Use the model without it.")
    return scm, problem


def _by_name(argument: str, given: Mapping[str, Any] | None, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise WouldaError(f"`{argument}` must be a dict from the abstract variables, not {given!r:.60}.")
    _names(list(given or ()), known, f"`{argument}` names")
    return dict(given or {})


def _names(given: object, known: Sequence[str], lead: str) -> tuple[str, ...]:
    names = list(given) if isinstance(given, list | tuple) else [given]
    for name in names:
        if name not in known:
            raise WouldaError(f"{lead} {name!r:.60}, which is no observed variable there. {suggest(name, known)}")
    return tuple(dict.fromkeys(map(str, names)))
