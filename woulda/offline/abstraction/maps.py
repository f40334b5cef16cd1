"""`Abstraction`: a map from a detailed model onto a coarser one."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_OPERATIONS
from woulda._base.tables import TableLike
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, suggest, whole
from woulda.offline.abstraction.bandits import base_bandit
from woulda.offline.abstraction.latents import LatentCauses, recover
from woulda.offline.abstraction.levels import ModelLike, Pair, TwoLevels, ValueMap, Variables
from woulda.offline.abstraction.search import best_maps, onto_maps

MAX_EXACT_CELLS = MAX_OPERATIONS // 8
_A_TABLE = 2**16  # cells that take as long as the least work on one table
_WAYS = ("optimum", "imitation", "expectation")


class Abstraction:
    """A map from the variables and values of a finite model onto those of a coarser one (Rischel, 2020).

    Args:
        base: The detailed model: an `SCM`, a `Problem`, a file or a name in the catalogue.
        abstract: The coarse one, likewise.
        variables: For each abstract variable, the base variable that it stands for, or a list of them. By default each
            stands for the one of its own name.
        values: For each abstract variable, the image of each base value: a list in their order, a dict, or a function.
            Several base variables have tuples as keys, and are a function's arguments. By default a value is its own
            image. Every abstract value must be an image.
        pairs: The interventions to compare, each as the abstract variables that are set and those that respond. By
            default, each variable responds to each of its causes in either model, and to all of them together.

    Attributes:
        ties: After a `search`, how many other maps have as small an error.

    >>> from woulda import SCM
    >>> tar = {"S": "bernoulli(0.2)", "T": "bernoulli(0.8 * S)", "C": "bernoulli(0.1 + 0.3 * T)"}
    >>> blind = {"S": "bernoulli(0.2)", "C": "bernoulli(0.148)"}
    >>> round(Abstraction(SCM(equations=tar), SCM(equations=blind)).error, 6)
    0.159741
    """

    def __init__(
        self,
        base: ModelLike,
        abstract: ModelLike,
        variables: Mapping[str, Variables] | None = None,
        values: Mapping[str, ValueMap] | None = None,
        pairs: Sequence[tuple[Variables, Variables]] | None = None,
    ) -> None:
        self._levels = levels = TwoLevels(base, abstract, variables, values, pairs)
        self._images = {name: levels.image(name) for name in levels.variables}
        self.ties = 0

    @classmethod
    def search(
        cls,
        base: ModelLike,
        abstract: ModelLike,
        variables: Mapping[str, Variables] | None = None,
        values: Mapping[str, ValueMap] | None = None,
        pairs: Sequence[tuple[Variables, Variables]] | None = None,
        *,
        progress: bool = True,
    ) -> "Abstraction":
        """Try every map of values, and keep one with the least error (the task of Zennaro et al., 2023).

        Args:
            base: The detailed model.
            abstract: The coarse one.
            variables: What each abstract variable stands for, which is not searched.
            values: The maps that are known. The others are searched.
            pairs: The interventions to compare.
            progress: Whether a slow search shows a bar.

        Returns:
            The first of the best maps, in dictionary order. Its `ties` count the rest.
        """
        levels = TwoLevels(base, abstract, variables, values, pairs)
        candidates = {
            name: levels.image(name)[None] if name in levels.given else onto_maps(name, len(keys), levels.sizes[name])
            for name, keys in levels.keys.items()
        }
        images, count = best_maps(candidates, [levels.laws(*pair) for pair in levels.pairs], progress)
        found = cls.__new__(cls)
        found._levels, found._images, found.ties = levels, images, count - 1
        return found

    @classmethod
    def latent_causes(
        cls,
        observed: Log | TableLike,
        intervened: Sequence[Log | TableLike],
        *,
        columns: Sequence[str] | None = None,
        progress: bool = True,
    ) -> LatentCauses:
        """Recover the variables of a linear model from linear mixtures of them (Squires et al., 2023).

        Args:
            observed: Rows with no intervention.
            intervened: For each latent cause, in any order, rows in which it was cut off from its own causes and drawn
                afresh.
            columns: The mixtures. By default they are all the columns of `observed`.
            progress: Whether a slow recovery shows a bar.

        Returns:
            The latent causes, up to scale. `Zk` is the target of the k-th table, from 0.
        """
        return recover(observed, intervened, columns, progress)

    @property
    def variables(self) -> dict[str, tuple[str, ...]]:
        """The base variables that each abstract one stands for."""
        return dict(self._levels.variables)

    @property
    def values(self) -> dict[str, dict[object, object]]:
        """For each abstract variable, the image of each base value."""
        listed = self._levels.abstract.network.values
        return {
            name: dict(zip(self._levels.keys[name], listed[name][image].tolist(), strict=True))
            for name, image in self._images.items()
        }

    @cached_property
    def errors(self) -> dict[Pair, float]:
        """For each pair, the largest Jensen-Shannon distance between the two models' laws, over the base settings."""
        return {pair: float(self._distances(*pair).max()) for pair in self._levels.pairs}

    @property
    def error(self) -> float:
        """The largest of the `errors`, from 0 to 0.833."""
        return max(self.errors.values())

    @cached_property
    def is_exact(self) -> bool:
        """Whether it is an exact transformation (Rubenstein et al., 2017).

        It must carry the joint law of all mapped variables over, under every setting of any of them, or of none.
        """
        names = list(self._images)
        if 2 ** len(names) * max(math.prod(map(len, self._images.values())), _A_TABLE) > MAX_EXACT_CELLS:
            raise WouldaError(
                f"is_exact would compare over {MAX_EXACT_CELLS:,} probabilities. Read the `error` of some pairs."
            )
        sets = (chosen for size in range(len(names)) for chosen in itertools.combinations(names, size))
        return not any(self._distances(each, tuple(n for n in names if n not in each)).any() for each in sets)

    def transfer(self, way: str = "imitation", steps: int = 1000) -> dict[str, object]:
        """Write an agent for the abstract problem, which first plays UCB on the base one (Zennaro et al., 2024).

        Both models must have been given as problems. Base arms that have no image are not played.

        Args:
            way: "optimum", "imitation" or "expectation", as the agent `transfer` describes.
            steps: How many steps each run plays on the base. They are not scored.

        Returns:
            The agent, as plain data for `woulda.run` or `woulda.train`.
        """
        if way not in _WAYS:
            raise WouldaError(f"There is no way {way!r:.60} to transfer a bandit. {suggest(way, _WAYS)}")
        steps = whole("steps", steps, MAX_OBJECTS)
        bandit = base_bandit(self._levels, self._images)
        return {"name": "transfer", "label": f"transfer ({way})", "way": way, "base_steps": steps, "base": bandit}

    def __repr__(self) -> str:
        lines = [f"Abstraction with error {self.error:.6g}" + f", as have {self.ties:,} more" * bool(self.ties)]
        for name, images in self.values.items():
            shown = [f"{key!r} -> {image!r}" for key, image in itertools.islice(images.items(), 12)]
            lines.append(
                f"{name} from {', '.join(self.variables[name])}: {', '.join(shown)}{'...' * (len(images) > 12)}"
            )
        return "\n".join(lines)

    def _distances(self, causes: tuple[str, ...], effects: tuple[str, ...]) -> Array:
        images = {name: image[None] for name, image in self._images.items()}
        return np.asarray(self._levels.laws(causes, effects).distances(images)[0])
