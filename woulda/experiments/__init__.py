"""Running and judging agents: experiments, results, off-policy evaluation, plots and the command line."""
