"""Questions on all three rungs of the causal ladder, and the methods that answer them. `asking.py` picks one."""
