"""The options of `fast-ppo`."""

import numbers
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

from pydantic import Field, PlainValidator, field_validator, model_validator

from woulda._base.files import Schema
from woulda.errors import listing

RUNS_TOGETHER = 32
_ACTIVATIONS = ("Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU")  # Each treats every number alone.

Count = Annotated[int, Field(ge=1, le=10**7)]
Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[float, Field(ge=0, allow_inf_nan=True)]
Weight = Annotated[float, Field(ge=0)]
Widths = tuple[Annotated[int, Field(ge=1, le=4096)], ...]


def _schedule(given: object) -> object:
    if not (callable(given) or (isinstance(given, numbers.Real) and float(given) >= 0)):
        raise ValueError("give a number from 0 up, or a function of the share of the run that is left")
    return given


Schedule = Annotated[float | Callable[[float], float], PlainValidator(_schedule)]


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

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: object) -> object:
        if isinstance(given, Mapping) and not given.keys() <= cls.model_fields.keys():
            raise ValueError(f"use 'ppo', or give only {listing(cls.model_fields)}")
        return given

    @field_validator("net_arch", mode="before")
    @classmethod
    def _for_both(cls, given: object) -> object:
        if given is None:
            return cls.model_fields["net_arch"].default
        if not isinstance(given, list | tuple):
            return given
        if not any(isinstance(each, Mapping) for each in given):
            return {"pi": given, "vf": given}
        if len(given) > 1:
            raise ValueError("the two networks share no layers, so give a list of widths, or one each as 'pi' and 'vf'")
        return given[0]

    @field_validator("activation_fn", mode="before")
    @classmethod
    def _by_name(cls, given: object) -> object:
        name = given.__name__ if isinstance(given, type) and given.__module__.startswith("torch.nn.") else given
        if name not in _ACTIVATIONS:
            raise ValueError(f"use 'ppo', or give the name or torch's class of one of {listing(_ACTIVATIONS)}")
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
