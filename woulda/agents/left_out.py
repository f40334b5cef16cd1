"""Digests of the attributes of a user's agent that a checkpoint cannot hold, which show whether they came back."""

import hashlib
import random
import sys
from collections import deque
from typing import Any

import numpy as np

from woulda.agents.state import Unfit, has_state_dict, plain_attributes


def digest_left_out(agent: object) -> dict[str, str]:
    """A digest of each attribute that is no plain data."""
    plain = plain_attributes(agent)
    return {name: _digest_of(agent, name) for name in getattr(agent, "__dict__", {}) if name not in plain}


def expect_left_out(agent: object, digests: dict[str, str]) -> None:
    """Refuse a restored agent in which one of those is not as it was."""
    for name, digest in digests.items():
        if _digest_of(agent, name) != digest:
            raise Unfit(
                f"Its attribute {name} changes as it plays, and is no plain data. "
                "Keep it through state_dict and load_state_dict."
            )


def _digest_of(agent: object, name: str) -> str:
    met: dict[int, tuple[str, object]] = {id(agent): ("", agent)}  # Things are held, so that their ids stay their own.

    def digest(thing: Any) -> str:
        if isinstance(thing, np.generic):
            thing = thing.item()
        if isinstance(thing, int | float | str | bytes):
            return hashlib.sha256(thing if isinstance(thing, bytes) else repr(thing).encode()).hexdigest()
        if id(thing) not in met:
            met[id(thing)] = "", thing
            parts = [digest(part) for part in _parts(thing)]
            met[id(thing)] = digest("".join(sorted(parts) if isinstance(thing, set | frozenset) else parts)), thing
        return met[id(thing)][0]

    return digest(vars(agent).get(name))


def _parts(thing: Any) -> list[Any]:
    """What a thing holds. A library's objects, such as open files and loggers, are not looked into."""
    torch = sys.modules.get("torch")
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, list | tuple | deque | set | frozenset):
        return list(thing)
    if isinstance(thing, np.ndarray):
        return list(thing.ravel()) if thing.dtype == object else [thing.tobytes()]
    if torch and isinstance(thing, torch.Tensor):
        return [thing.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()]
    if type(thing) is random.Random:
        return [thing.getstate()]
    if isinstance(thing, np.random.RandomState) or (torch and isinstance(thing, torch.Generator)):
        return [thing.get_state()]
    if isinstance(thing, np.random.Generator):
        return [thing.bit_generator.state]
    if has_state_dict(thing) and not isinstance(thing, type):
        return [thing.state_dict()]
    module = type(thing).__module__
    is_installed = "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
    is_library = is_installed or module.partition(".")[0] in {"woulda", *sys.stdlib_module_names}
    return [] if is_library and module != "types" else [getattr(thing, "__dict__", None)]
