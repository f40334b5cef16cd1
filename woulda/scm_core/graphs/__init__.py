"""Causal diagrams, and what can be read from them without a model."""
