"""What an experiment measured: blocks of scores, the folder that keeps them, and their tables, plots and report."""
