"""Structural causal models: equations, noise, interventions, queries and graphs."""

from collections.abc import Callable
from typing import Any

named_models: dict[str, Callable[..., Any]] = {}  # further names for `SCM.load`, which the catalogue adds
