"""Agents that treat every step as a bandit round."""
