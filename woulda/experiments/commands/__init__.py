"""One module for each sub-command. They import their work inside `command`, so that `--help` starts at once."""
