"""Running and judging agents: the runner, its results and reports, the studies and the suite."""
