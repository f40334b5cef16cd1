import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.overrides import TorchFunctionMode

import woulda
from woulda import WouldaError
from woulda.agents.networks._batched import BatchedNetwork, device_named, minibatches, quick_tanh
from woulda.agents.registry import AgentSpec
from woulda.envs.observations import as_objects
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play

PICTURE = spaces.Box(0, 255, (16, 20, 3), np.uint8)
SPACES = {
    "index": spaces.Discrete(5),
    "vector": spaces.Box(-1, 1, (3,)),
    "image": PICTURE,
    "dict": spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 255, (2, 17, 16), np.uint8), c=spaces.Box(-1, 1, (2,))),
}


def generators(runs):
    return [np.random.default_rng(run) for run in runs]


def drawn(space, rows):
    space.seed(0)
    points = [space.sample() for _ in range(rows)]
    return as_objects(points) if isinstance(space, spaces.Dict) else np.array(points)


def test_each_run_is_the_network_that_torch_builds_from_its_weights():
    network = BatchedNetwork(PICTURE, 2, generators(range(3)), hidden=[8])
    pictures = drawn(PICTURE, 12).reshape(3, 4, *PICTURE.shape)
    outputs = network(network.encode(pictures))
    for run in range(3):
        convolutions = [nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        plain = nn.Sequential(*convolutions, nn.Linear(16 * 4 * 5, 8), nn.ReLU(), nn.Linear(8, 2))
        left = network.weights[run].detach()
        for each in plain.parameters():
            each.data = left[: each.numel()].reshape(*each.shape[1:], -1).movedim(-1, 0)
            left = left[each.numel() :]
        expected = plain(torch.tensor(pictures[run]).permute(0, 3, 1, 2) / 255 - 0.5)
        assert torch.allclose(outputs[run], expected, atol=1e-6)


def test_few_indices_give_the_outputs_and_gradients_of_one_row_at_a_time():
    network = BatchedNetwork(SPACES["index"], 2, generators(range(3)), hidden=[8], activation=quick_tanh)
    inputs = drawn(SPACES["index"], 24).reshape(3, 8)
    together = network(inputs)
    network.activation = torch.tanh
    apart = torch.cat([network(inputs[:, [row]]) for row in range(8)], dim=1)
    assert torch.allclose(together, apart, atol=1e-6)
    gradients = [torch.autograd.grad(each.square().sum(), network.weights)[0] for each in (together, apart)]
    assert torch.allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("kind", SPACES)
def test_a_run_learns_the_same_in_any_batch(kind):
    def trained(runs):
        rngs = generators(runs)
        network = BatchedNetwork(SPACES[kind], 1, rngs, hidden=[16])
        inputs = network.encode(drawn(SPACES[kind], 24).reshape(3, 8, *SPACES[kind].shape or ()))[runs]
        network.standardise(list(inputs))
        optimiser = torch.optim.Adam([network.weights], 0.01)
        losses = []
        for _ in range(10):
            optimiser.zero_grad()
            losses.append((network(inputs) - 1).square().sum(dim=(1, 2)))
            losses[-1].sum().backward()
            optimiser.step()
        assert (losses[-1] < losses[0] * 0.7).all()
        return network(inputs)[-1]

    assert torch.allclose(trained([0, 1, 2]), trained([2]), atol=1e-4)


def test_each_run_draws_its_own_rows_by_their_weights():
    run, weight = np.array([0, 0, 0, 1, 1]), np.array([1.0, 0.0, 3.0, 2.0, 2.0])
    rows = np.array(list(minibatches(run, weight, generators(range(2)), size=100, count=100)))
    assert (run[rows] == np.arange(2)[:, None]).all()
    assert np.bincount(rows.ravel()) / 10_000 == pytest.approx([0.25, 0, 0.75, 0.5, 0.5], abs=0.02)


def test_a_space_of_no_fixed_size_is_refused():
    with pytest.raises(WouldaError, match="no fixed size"):
        BatchedNetwork(spaces.Sequence(spaces.Discrete(2)), 1, generators([0]))


@pytest.mark.parametrize("name", ["cloning", "causal-cloning", "offline-dqn", "causal-dqn"])
def test_an_agent_refuses_a_device_that_is_absent(name):
    agent = {"name": name, "device": "cuda:99"} | ({"policy": "network"} if "cloning" in name else {})
    coin = woulda.Problem(woulda.SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y")
    with pytest.raises(WouldaError, match=r"no device 'cuda:99' here.* finds only 'cpu'"):
        woulda.run(coin, [agent], runs=1, steps=1, logs={"observational": 10})


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_device_is_one_that_torch_finds(monkeypatch, gpus):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    assert device_named("auto").type == ("cuda" if gpus else "cpu")
    for name in ["cuda", "cuda:1"] if gpus else ["cpu"]:
        assert device_named(name) == torch.device(name)
    for name in ["meta", "gpu", "", "cuda:2" if gpus else "cuda"]:
        with pytest.raises(WouldaError, match="no device"):
            device_named(name)


class OnGpu(torch.Tensor):
    """A tensor that `PretendedGpu` takes to be elsewhere."""


class PretendedGpu(TorchFunctionMode):
    """It computes on the CPU, but refuses what a GPU would: tensors of both devices together, and NumPy's views."""

    device = torch.device("cuda")
    moves = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_there = bool(args) and isinstance(args[0], OnGpu)
        if func == torch.Tensor.device.__get__ and is_there:
            return self.device
        if func == torch.Tensor.grad.__get__ and is_there:
            return None if args[0].grad is None else args[0].grad.as_subclass(OnGpu)
        if func is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        if func is torch.Tensor.to and args[1] == self.device:
            return args[0].as_subclass(OnGpu)
        if kwargs.get("device") == self.device or (is_there and func.__name__.startswith("new_")):
            self.moves += 1
            made = func(*args, **kwargs | {"device": "cpu"})
            return made.detach().as_subclass(OnGpu).requires_grad_(made.requires_grad)
        assert not (is_there and func in (torch.Tensor.numpy, torch.Tensor.__array__)) or kwargs.get("force")
        listed = [each for given in args for each in (given if isinstance(given, list | tuple) else [given])]
        places = {isinstance(each, OnGpu) for each in listed if isinstance(each, torch.Tensor) and each.ndim}
        assert len(places) < 2, func
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    ("problem", "agent"),
    [
        ("medical", {"name": "fast-ppo", "n_epochs": 1, "ent_coef": 0.1}),
        ("shaky-hand", {"name": "fast-ppo", "n_epochs": 1}),
        ("medical", {"name": "cloning", "policy": "network", "updates": 2}),
        ("shaky-hand", {"name": "cloning", "updates": 2}),
        ("medical", {"name": "causal-dqn", "updates": 2}),
    ],
)
def test_an_agent_keeps_its_tensors_on_the_device(problem, agent, monkeypatch):
    def finals(device):
        setting = Setting(short, AgentSpec.parse({**agent, "device": device}), 64, logs=LogSizes(observational=5))
        return {metric: values.tolist() for metric, values in play(setting, range(2)).finals.items()}

    short = woulda.Problem.load(problem, **{"time_limit" if problem == "medical" else "horizon": 5})
    on_cpu = finals("cpu")
    monkeypatch.setattr("woulda.agents.networks._batched.device_named", torch.device)
    with PretendedGpu() as gpu:
        assert finals("cuda") == on_cpu
    assert gpu.moves
