"""Agents that learn from what would have happened in their own episodes."""
