"""Treatment regimes: `evaluate` on a log of several decisions, each of which is a one-step task given its history."""
