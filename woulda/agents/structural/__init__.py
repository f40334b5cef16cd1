"""Bandit agents that use what is known of the causal structure: logs, intent, or the law of the reward's parents."""
