"""Structural causal models: equations, noise, interventions, queries and graphs."""

from collections.abc import Callable

# The models that `SCM.load` knows by name, beside the textbook's. `woulda/__init__.py` fills it, and says why.
named_models: dict[str, Callable[..., object]] = {}
