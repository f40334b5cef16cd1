"""Agents that copy the natural actions in logs. None of them reads a reward."""
