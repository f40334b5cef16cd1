"""One small network for each run of a batch, all held in one tensor and trained in one pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, listing

_SMALLEST_IMAGE = 16  # pixels a side. A smaller grid is read as a vector.
_LAST_SIDE = 6  # Convolutions halve an image until no side is longer.
_CHANNELS = 16
_KERNEL = 3
_ALIGNMENT = 64  # Each run's weights start at a multiple of it, so vector instructions treat all runs alike.
_DRAWN_TOGETHER = 64  # minibatches


class _Image(NamedTuple):
    """Where an image stands in a flat input, and its shape there."""

    columns: slice
    shape: tuple[int, ...]

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] < self.shape[0]

    @property
    def planes(self) -> tuple[int, ...]:
        """Its channels, height and width."""
        return (self.shape[2], *self.shape[:2]) if self.channels_last else (1, *self.shape)[-3:]


class BatchedNetwork:
    """For each of some `generators`, a network from the points of a Gymnasium `space` to so many `outputs`.

    Images pass through convolutions, and join the rest before the `hidden` layers. `weights` has a row for each run.
    So with a loss that is a sum over runs, and an optimiser that treats each number alone, as Adam does, no run
    affects another. Only rounding can depend on the size of the batch. The weights and the outputs are on the `device`.
    With `orthogonal`, layers start as orthogonal matrices times the root of 2, and the last times that gain.
    Networks that are too large for a batch of `most_runs` are refused in a smaller one too.

    >>> network = BatchedNetwork(spaces.Discrete(3), 2, [np.random.default_rng(run) for run in range(5)])
    >>> inputs = network.encode(np.zeros((5, 7), int))
    >>> inputs.shape, tuple(network(inputs).shape)
    ((5, 7), (5, 7, 2))
    """

    def __init__(
        self,
        space: spaces.Space[Any],
        outputs: int,
        generators: Sequence[np.random.Generator],
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[Tensor], Tensor] = torch.relu,
        device: str = "cpu",
        orthogonal: float | None = None,
        most_runs: int = 1,
    ) -> None:
        if not space.is_np_flattenable:
            raise WouldaError(f"A network cannot read {space!s:.200}. Use a wrapper to drop what has no fixed size.")
        self.space = space
        self.activation = activation
        self._images = list(_images_in(space))
        is_pixel = np.zeros(spaces.flatdim(space), bool)
        self._layers: list[tuple[int, ...]] = []  # the shape of each layer's weights. Its outputs come last.
        self._depths = []  # of each image's convolutions
        width = 0
        for image in self._images:
            is_pixel[image.columns] = True
            channels, *sides = image.planes
            first = len(self._layers)
            while max(sides) > _LAST_SIDE:
                self._layers.append((channels, _KERNEL, _KERNEL, _CHANNELS))
                channels, sides = _CHANNELS, [math.ceil(side / 2) for side in sides]
            self._depths.append(len(self._layers) - first)
            width += channels * math.prod(sides)
        self._plain = np.flatnonzero(~is_pixel)
        widths = [width + len(self._plain), *hidden]
        self._layers += zip(widths, [*hidden, outputs], strict=True)
        self._sizes = [size for layer in self._layers for size in (math.prod(layer), layer[-1])]
        self._sizes.append(-sum(self._sizes) % _ALIGNMENT)
        if sum(self._sizes) * max(len(generators), most_runs) > MAX_TABLE_NUMBERS:
            raise WouldaError(f"Its networks would have over {MAX_TABLE_NUMBERS:,} weights. Use smaller layers.")
        first_weights = np.array([self._first_weights(rng, orthogonal) for rng in generators], np.float32)
        self.weights = torch.tensor(first_weights, device=device_named(device), requires_grad=True)
        self._standard: Tensor | None = None  # [2, run, 1, plain column]: the mean and the scale

    def encode(self, obs: Array) -> Array:
        """Observations, with any leading axes, as inputs. Indices stay so, and all else is flat. Bytes stay bytes."""
        if isinstance(self.space, spaces.Discrete):
            return obs.astype(np.int64)
        if obs.dtype == object:
            flat = np.array([spaces.flatten(self.space, point) for point in obs.ravel()]).reshape(*obs.shape, -1)
        else:
            flat = obs.reshape(*obs.shape[: obs.ndim - len(self.space.shape or ())], -1)
        return flat if flat.dtype == np.uint8 else flat.astype(np.float32)

    def standardise(self, inputs: Sequence[Array]) -> None:
        """From now on, give mean 0 and variance 1 to all but the pixels of these inputs, which are each run's."""
        if not isinstance(self.space, spaces.Discrete):
            moments = np.array([standard_of(own[:, self._plain]) for own in inputs], np.float32)
            self._standard = torch.tensor(moments.swapaxes(0, 1)[:, :, None], device=self.weights.device)

    def __call__(self, inputs: Array | Tensor, weights: Tensor | None = None) -> Tensor:
        """The outputs `[run, row, output]` at encoded inputs `[run, row]`. Other `weights` serve a target network."""
        given = torch.as_tensor(inputs, device=self.weights.device)
        parts = (self.weights if weights is None else weights).split(self._sizes, dim=1)  # type: ignore[no-untyped-call]
        layers = [(parts[2 * k].unflatten(1, shape), parts[2 * k + 1]) for k, shape in enumerate(self._layers)]
        (matrix, bias), *later = layers[sum(self._depths) :]
        is_index = isinstance(self.space, spaces.Discrete)
        tabulates = is_index and matrix.shape[1] <= given.shape[1]  # With few indices, each is worked out once.
        if is_index:
            values = (matrix if tabulates else _rows_at(matrix, given)) + bias[:, None]
        else:
            values = torch.baddbmm(bias[:, None], self._features(given.float(), layers), matrix)
        for matrix, bias in later:
            values = torch.baddbmm(bias[:, None], self.activation(values), matrix)
        return _rows_at(values, given) if tabulates else values

    def _features(self, inputs: Tensor, layers: list[tuple[Tensor, Tensor]]) -> Tensor:
        """What the first dense layer reads."""
        plain = inputs[..., self._plain] if self._images else inputs
        if self._standard is not None:
            plain = (plain - self._standard[0]) / self._standard[1]
        if not self._images:
            return plain
        runs, rows, _ = inputs.shape
        features = [plain]
        remaining = iter(layers)
        for image, depth in zip(self._images, self._depths, strict=True):
            pixels = inputs[..., image.columns].unflatten(2, image.shape) / 255 - 0.5  # type: ignore[no-untyped-call]
            pixels = pixels.movedim(-1, 2) if image.channels_last else pixels
            planes = pixels.transpose(0, 1).reshape(rows, -1, *image.planes[1:])  # Each run's are a group of channels.
            for _ in range(depth):
                kernel, bias = next(remaining)
                filters = kernel.movedim(-1, 1).flatten(0, 1)
                planes = torch.relu(functional.conv2d(planes, filters, bias.flatten(), 2, _KERNEL // 2, groups=runs))
            features.append(planes.reshape(rows, runs, -1).transpose(0, 1))
        return torch.cat(features, dim=2)

    def _first_weights(self, rng: np.random.Generator, orthogonal: float | None) -> Array:
        """As torch's own layers start, but from the run's generator and not the global one."""
        parts = []
        for number, (*read, outputs) in enumerate(self._layers, 1):
            inputs = math.prod(read)
            if orthogonal is None:
                parts += [rng.uniform(-1, 1, size) / math.sqrt(inputs) for size in (inputs * outputs, outputs)]
            else:
                gain = orthogonal if number == len(self._layers) else math.sqrt(2)
                parts += [gain * _orthogonal(inputs, outputs, rng).ravel(), np.zeros(outputs)]
        return np.concatenate([*parts, np.zeros(self._sizes[-1])])


def _rows_at(tables: Tensor, indices: Tensor) -> Tensor:
    """The rows of each run's table at its `indices`."""
    return tables[torch.arange(len(tables), device=tables.device)[:, None], indices]


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> Array:
    """A uniform draw among the matrices whose rows, or columns if those are fewer, are orthonormal."""
    basis, triangle = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    basis *= np.sign(triangle.diagonal())
    return basis if rows >= columns else basis.T


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        result = quick_tanh(values.detach())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def quick_tanh(values: Tensor) -> Tensor:
    """tanh by way of the sigmoid, which torch computes several times as fast on some processors."""
    if not values.requires_grad:
        return values.mul(2).sigmoid_().mul_(2).sub_(1)
    result: Tensor = _Tanh.apply(values)  # type: ignore[no-untyped-call]
    return result


def device_named(name: str) -> torch.device:
    """The device that torch calls so, if this machine has it. "auto" is its accelerator, or failing that the CPU."""
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    present = ["cpu"]
    if accelerator is not None:
        present += [accelerator.type, *(f"{accelerator.type}:{k}" for k in range(torch.accelerator.device_count()))]
    if name == "auto":
        return accelerator or torch.device("cpu")
    if name not in present:
        raise WouldaError(
            f"There is no device {name!r:.40} here: torch {torch.__version__} finds only {listing(present)}. Name "
            "another device, or 'auto'. A GPU needs its driver, and a build of torch for it."
        )
    return torch.device(name)


def _images_in(space: spaces.Space[Any], first: int = 0) -> Iterator[_Image]:
    """The boxes of bytes that are large enough for convolutions, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _images_in(part, first)
            first += spaces.flatdim(part)
    elif isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3):
        image = _Image(slice(first, first + spaces.flatdim(space)), space.shape)
        if min(image.planes[1:]) >= _SMALLEST_IMAGE:
            yield image


def standard_of(columns: Array) -> tuple[Array, Array]:
    """The mean of each column, and its standard deviation, or 1 if it is constant."""
    spread = columns.std(axis=0, dtype=float)
    return columns.mean(axis=0, dtype=float), np.where(columns.max(axis=0) > columns.min(axis=0), spread, 1.0)


def minibatches(
    run: Array, weight: Array, generators: Sequence[np.random.Generator], size: int, count: int
) -> Iterator[Array]:
    """So many minibatches `[run, size]` of row numbers. Each run draws among its own rows, by their weights."""
    own = [np.flatnonzero(run == number) for number in range(len(generators))]
    totals = [None if np.ptp(weight[rows]) == 0 else np.cumsum(weight[rows]) for rows in own]
    for first in range(0, count, _DRAWN_TOGETHER):
        shape = min(_DRAWN_TOGETHER, count - first), size
        drawn = [
            rows[rng.integers(len(rows), size=shape)]
            if total is None
            else rows[np.searchsorted(total, rng.random(shape) * total[-1], "right")]
            for rows, total, rng in zip(own, totals, generators, strict=True)
        ]
        yield from np.stack(drawn, axis=1)
