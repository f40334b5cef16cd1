"""The `woulda` command. Each sub-command imports its work inside its function, so that `--help` starts at once."""
