"""What an experiment measured: blocks of scores, the folder that keeps them, statistics and tables."""
