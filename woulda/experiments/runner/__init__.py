"""From an experiment to its results: the file format, the grid of cells, tuning, and the workers that play it."""
