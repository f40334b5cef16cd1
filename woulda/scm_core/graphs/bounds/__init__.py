"""Bounds on any query, from a causal graph and data: by canonical response types, and by neural causal models."""
