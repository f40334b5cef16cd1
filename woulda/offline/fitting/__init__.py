"""From a table and a causal graph to a model."""
