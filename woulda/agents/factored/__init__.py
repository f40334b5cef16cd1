"""Agents that learn each variable's mechanism in an MDP or a sequence of decisions, and plan on those tables."""
