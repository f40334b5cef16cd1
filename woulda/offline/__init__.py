"""Learning from tables: evaluation, replay, fitting, discovery and bounds."""
