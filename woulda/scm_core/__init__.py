"""Structural causal models: equations, noise, interventions, queries and graphs."""
