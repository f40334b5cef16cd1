"""Deep Q-learning from logs alone."""
