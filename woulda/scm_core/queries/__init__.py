"""Queries on all three rungs of the causal ladder.

`syntax` cuts a query's text into parts, and `twin` builds one system of all its worlds. `methods` then takes the first
of `exact`, `gaussian` and `importance` that applies, and each gives an `answer`.
"""
