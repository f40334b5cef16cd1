"""The options of `fast-ppo`."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from pydantic import Field, field_validator

from woulda._base.files import Schema
from woulda.errors import listing

RUNS_TOGETHER = 32
_ACTIVATIONS = ("Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU")  # Each treats every number alone.

Count = Annotated[int, Field(ge=1, le=10**7)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Schedule = Positive | Callable[[float], float]
Widths = tuple[Annotated[int, Field(ge=1, le=4096)], ...]


class Architecture(Schema):
    """The hidden layers of the policy, and of the value function."""

    pi: Widths = ()
    vf: Widths = ()


class PolicyOptions(Schema):
    """Those of the library's `policy_kwargs` that `fast-ppo` has."""

    net_arch: Architecture = Architecture(pi=(64, 64), vf=(64, 64))
    activation_fn: str = "Tanh"
    ortho_init: bool = True
    log_std_init: Annotated[float, Field(ge=-20, le=20)] = 0.0

    @field_validator("net_arch", mode="before")
    @classmethod
    def _for_both(cls, given: object) -> object:
        return {"pi": given, "vf": given} if isinstance(given, list | tuple) else given

    @field_validator("activation_fn", mode="before")
    @classmethod
    def _by_name(cls, given: object) -> object:
        name = given.__name__ if isinstance(given, type) and given.__module__.startswith("torch.nn.") else given
        if name not in _ACTIVATIONS:
            raise ValueError(f"give one of {listing(_ACTIVATIONS)}, as a name or as torch's class, or use 'ppo'")
        return name


class PpoOptions(NamedTuple):
    """How it learns. A schedule maps the share of the run that is left to a value."""

    learning_rate: Schedule
    n_steps: int
    batch_size: int
    n_epochs: int
    gamma: float
    gae_lambda: float
    clip_range: Schedule
    clip_range_vf: Schedule | None
    normalize_advantage: bool
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    policy_kwargs: PolicyOptions
    device: str
