"""Optima and regret, computed from the model."""
