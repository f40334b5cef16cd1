"""Off-policy evaluation: what another policy would have earned, from a log of past decisions."""
