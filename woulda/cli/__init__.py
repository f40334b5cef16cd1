"""The `woulda` command."""
