"""Bandit agents for continuous observations or actions."""
