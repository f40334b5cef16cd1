"""Neural causal models: a hidden cause for each clique of `<->` edges, and a network for each variable.

Xia, Lee, Bengio and Bareinboim (2021), "The Causal-Neural Connection". Here each hidden cause takes a few values, with
chances that are learned too. So every probability is an exact sum, and a trained model can be written as tables.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import networkx
import numpy as np
import torch

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS
from woulda._base.progress import ProgressBar
from woulda._base.threads import one_torch_thread
from woulda.errors import WouldaError, listing, whole
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.bounds.expansion import Drawn, Ratio
from woulda.scm_core.graphs.bounds.records import GraphRecords, c_components
from woulda.scm_core.graphs.bounds.response_types import Event, TooManyTypes
from woulda.scm_core.graphs.bounds.result import NeuralTest

_UNITS = 32  # in each of two hidden layers
_LEVELS = (1, 32, 12, 6, 4, 4)  # of each hidden cause, by how many a c-component has
_GAIN = 1.5  # of the first weights, so that the hidden causes matter from the start
_RATE = 0.02
_FIT_STEPS = 500
_TEST_STEPS = 1000
_PAIRS = 4  # of a minimised and a maximised model
_FIRST_PULL, _LAST_PULL = 0.25, 1e-3  # the query's weight against the divergence. More traps runs in a misfit.
_MISFIT = 1e-4  # A run whose divergence is further above the least is discarded.
_SMALL_GAP = 0.015  # as a share of the query's range, so 0.03 for an effect on a binary outcome
_OPERATIONS_A_STEP = MAX_OPERATIONS // 16
_OPERATIONS_A_NETWORK = 2**21  # as many as take the time of its calls to torch
_PRIOR = 0.5  # Jeffreys's count for each cell of a redrawn copy
_TINY = 1e-30


class NeuralComponent:
    """The networks of one c-component, in a batch of `runs`. They are read for the probabilities of some `events`.

    `causes` lists the effects of each hidden cause. With `alike`, all runs start from the same weights.
    """

    def __init__(
        self,
        records: GraphRecords,
        members: Nodes,
        asked: Iterable[Event],
        runs: int,
        rng: torch.Generator,
        alike: bool,
    ) -> None:
        graph, sizes = records.graph, records.sizes
        self.names = graph.in_order(members)
        try:
            self.frequencies = list(records.frequencies(members))
        except TooManyTypes:
            raise _too_large(self.names) from None
        own = [event for event in asked if event[0][0][0] in members]
        self.causes = _cliques(graph, self.names, is_crossed=any(len(event) > 1 for event in own))
        self.levels = _LEVELS[len(self.causes)]
        self._cells = {name: [sizes[each] for each in (*graph.parents(name), name)] for name in self.names}
        self.shapes = {
            name: [*(self.levels for effects in self.causes if name in effects), *self._cells[name][:-1]]
            for name in self.names
        }
        seen = (event for each in self.frequencies for event in (*each.events, *each.given))
        self.events = {event: place for place, event in enumerate(dict.fromkeys([*seen, *own]))}
        entries = sum(map(math.prod, self._cells.values()))
        self.operations = runs * self.levels ** len(self.causes) * entries * len(self.events)
        for name, shape in self.shapes.items():
            self.operations += _OPERATIONS_A_NETWORK + runs * math.prod(shape) * _UNITS * (sum(shape) + _UNITS)
            self.operations += runs * math.prod(shape) * _UNITS * sizes[name]
        _require_room([self])

        def weights(rows: int, columns: int, scale: float) -> torch.Tensor:
            drawn = torch.randn(1 if alike else runs, rows, columns, generator=rng) * scale
            return drawn.expand(runs, -1, -1).clone().requires_grad_()

        self._chances = weights(len(self.causes), self.levels, 0.0)
        self._inputs = {name: _one_hot(shape) for name, shape in self.shapes.items()}
        self._layers = {
            name: [
                weights(inputs.shape[1], _UNITS, _GAIN / math.sqrt(1 + len(self.shapes[name]))),
                weights(_UNITS, _UNITS, _GAIN / math.sqrt(_UNITS)),
                weights(_UNITS, sizes[name], _GAIN / math.sqrt(_UNITS)),
            ]
            for name, inputs in self._inputs.items()
        }
        self.parameters = [self._chances, *itertools.chain(*self._layers.values())]
        starts = dict(zip(self.names, np.cumsum([0, *map(math.prod, self._cells.values())]), strict=False))
        self._reads = torch.zeros(entries, len(self.events))
        for event, place in self.events.items():
            for (name, cell), value in event:
                self._reads[starts[name] + np.ravel_multi_index((*cell, value), self._cells[name]), place] = 1

    def log_chances(self) -> torch.Tensor:
        """Of each hidden cause's values, as `[run, cause, value]`."""
        return self._chances.log_softmax(-1)

    def log_table(self, name: str) -> torch.Tensor:
        """Of a variable's values, as `[run, combination of its hidden causes and parents, value]`."""
        first, second, last = self._layers[name]
        return (((self._inputs[name] @ first).tanh() @ second).tanh() @ last).log_softmax(-1)

    def probabilities(self) -> torch.Tensor:
        """Of the `events`, as `[run, event]`. Given the hidden causes, all cells are independent."""
        runs = len(self._chances)
        grid = [self.levels] * len(self.causes)
        tables = []
        for name in self.names:
            axes = [self.levels if name in effects else 1 for effects in self.causes]
            tables.append(self.log_table(name).reshape(runs, *axes, -1).expand(runs, *grid, -1))
        prior = torch.zeros(runs, 1)
        for chances in self.log_chances().unbind(1):
            prior = (prior[:, :, None] + chances[:, None]).flatten(1)
        given = torch.cat(tables, -1).reshape(runs, prior.shape[1], -1) @ self._reads
        return (given + prior[..., None]).exp().sum(1)


class NeuralModels:
    """A batch of neural causal models of some c-components. Each run is trained on the data, or on a redrawn copy."""

    def __init__(
        self,
        records: GraphRecords,
        components: Iterable[Nodes],
        asked: Sequence[Event],
        runs: int,
        seed: int,
        redraws: bool,
    ) -> None:
        rng = torch.Generator().manual_seed(whole("seed", seed, 2**63 - 1, least=0))
        self.components: list[NeuralComponent] = []
        for members in components:
            self.components.append(NeuralComponent(records, members, asked, runs, rng, alike=redraws))
            _require_room(self.components)
        listed = (event for part in self.components for event in part.events)
        self.places = {event: place for place, event in enumerate(listed)}
        frequencies = [each for part in self.components for each in part.frequencies]
        self._events = torch.tensor(
            [self.places[event] for each in frequencies for event in each.events], dtype=torch.int64
        )
        self._given = torch.tensor(
            [self.places[event] for each in frequencies for event in each.given], dtype=torch.int64
        )
        weights, shares = (
            np.concatenate([np.zeros(0), *parts])
            for parts in ([each.hits / each.rows for each in frequencies], [each.shares for each in frequencies])
        )
        self._entropy = -float(weights @ np.log(shares.clip(_TINY)))
        batch = np.tile(weights, (runs, 1))
        if redraws:
            draws = np.random.default_rng(seed)
            batch[1:] = np.hstack(
                [draws.gamma(each.hits + _PRIOR, size=(runs - 1, len(each.hits))) / each.rows for each in frequencies]
            )
        self._weights = torch.tensor(batch, dtype=torch.float32)

    def evaluate(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each run's probabilities, by the `places` of events, and its divergence from the data."""
        found = torch.cat([part.probabilities() for part in self.components], 1)
        logs = found.clamp(_TINY).log()
        return found, ((logs[:, self._given] - logs[:, self._events]) * self._weights).sum(1) - self._entropy

    def train(self, steps: int, penalty: Callable[[torch.Tensor, float], torch.Tensor] | None = None) -> None:
        """Minimise the divergence, plus a `penalty` of the probabilities and of the share of the steps gone."""
        parameters = [each for part in self.components for each in part.parameters if each.numel()]
        optimiser = torch.optim.Adam(parameters, _RATE, betas=(0.9, 0.99), fused=True)
        with one_torch_thread(), torch.enable_grad(), contextlib.closing(ProgressBar(steps, "Training", True)) as bar:
            for step in range(steps):
                optimiser.param_groups[0]["lr"] = _RATE * math.cos(math.pi / 2 * step / steps) ** 2
                found, divergence = self.evaluate()
                optimiser.zero_grad()
                torch.autograd.backward((divergence + penalty(found, step / steps) if penalty else divergence).sum())
                optimiser.step()
                bar.advance(1)


def fitted_models(records: GraphRecords, refits: int, seed: int) -> tuple[NeuralModels, float]:
    """A model of the whole graph and then some `refits`, and the first one's divergence from the data."""
    components = c_components(records.graph, records.graph.nodes)
    models = NeuralModels(records, components, (), 1 + refits, seed, redraws=True)
    models.train(_FIT_STEPS)
    return models, float(models.evaluate()[1][0].detach())


class IdentifiabilityTest:
    """Pulls some models' answers down and others' up, while all fit the data. A size too large is refused at once."""

    def __init__(self, ratio: Ratio, records: GraphRecords, seed: int) -> None:
        self._ratio = ratio
        events = ratio.events
        if not events:
            raise WouldaError("The query is a constant, so there is nothing for a neural causal model to test.")
        read = {name for event in events for (name, _), _ in event}
        components = [members for members in c_components(records.graph, records.graph.nodes) if members & read]
        self._models = NeuralModels(records, components, events, 2 * _PAIRS, seed, redraws=False)
        self._top, self._bottom = map(self._polynomial, (ratio.top, ratio.bottom))

    def run(self) -> NeuralTest:
        """Train the models, and compare those that fit."""
        width = self._ratio.span[1] - self._ratio.span[0] or 1.0
        signs = torch.tensor([1.0, -1.0]).repeat_interleave(_PAIRS)

        def penalty(found: torch.Tensor, gone: float) -> torch.Tensor:
            pull: float = _FIRST_PULL * (_LAST_PULL / _FIRST_PULL) ** gone
            return pull / width * signs * self._value(found)

        self._models.train(_TEST_STEPS, penalty)
        found, divergence = (each.detach() for each in self._models.evaluate())
        values = self._value(found).double().numpy()
        fits = (divergence <= divergence.min() + _MISFIT).numpy()
        gaps = np.abs(values[_PAIRS:] - values[:_PAIRS])[fits[_PAIRS:] & fits[:_PAIRS]]
        low, high = (self._ratio.offset + float(end) for end in (values[fits].min(), values[fits].max()))
        if len(gaps) < 2:
            return NeuralTest(low, high, None, None)
        gap = float(gaps.mean() + 1.65 * gaps.std(ddof=1) / math.sqrt(len(gaps)))
        return NeuralTest(low, high, gap, gap <= _SMALL_GAP * width)

    def _polynomial(self, drawn: Drawn) -> tuple[torch.Tensor, torch.Tensor]:
        """Each term's weight, and the places of its events. Short terms are filled with the sure event."""
        places = self._models.places
        degree = max(map(len, drawn), default=0)
        filled = [[*map(places.get, term), *[-1] * (degree - len(term))] for term in drawn]
        weights = torch.tensor([each[0] for each in drawn.values()], dtype=torch.float32)
        return weights, torch.tensor(filled, dtype=torch.int64).reshape(len(drawn), degree)

    def _value(self, found: torch.Tensor) -> torch.Tensor:
        found = torch.cat([found, torch.ones(len(found), 1)], 1)
        top, bottom = (found[:, places].prod(-1) @ weights for weights, places in (self._top, self._bottom))
        return top / bottom.clamp(_TINY)


def _cliques(graph: ADMG, names: Sequence[str], is_crossed: bool) -> list[tuple[str, ...]]:
    """The effects of each hidden cause. A lone variable needs one only if it `is_crossed`: read in several worlds."""
    if len(names) == 1:
        return [tuple(names)] if is_crossed else []
    cliques = networkx.find_cliques(networkx.Graph({name: graph.spouses(name) for name in names}))
    found = sorted(map(graph.in_order, itertools.islice(cliques, len(_LEVELS))))
    if len(found) == len(_LEVELS):
        raise WouldaError(
            f"{listing(names)} are joined by over {len(_LEVELS) - 1} hidden causes, too many for a neural causal "
            "model. Add `<->` edges among them, so that fewer causes cover all."
        )
    return found


def _one_hot(shape: Sequence[int]) -> torch.Tensor:
    """A row for each combination of some inputs, with a constant for the bias."""
    codes: Array = np.indices(shape).reshape(len(shape), math.prod(shape))
    columns = [np.eye(size)[code] for size, code in zip(shape, codes, strict=True)]
    return torch.tensor(np.hstack([np.ones((math.prod(shape), 1)), *columns]), dtype=torch.float32)


def _require_room(components: Collection[NeuralComponent]) -> None:
    if sum(each.operations for each in components) > _OPERATIONS_A_STEP:
        raise _too_large(max(components, key=lambda each: each.operations).names)


def _too_large(names: Sequence[str]) -> WouldaError:
    return WouldaError(
        f"A neural causal model of this size would train too long. Its largest part is {listing(names)}, with their "
        "parents. Put many-valued variables into bins, or hide some with graph.project(keep)."
    )
