"""Formats other than reading a model file: BIF, writing, and the notebook view."""
