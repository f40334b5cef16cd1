"""Noise inversion: the exogenous noise that explains observed values, and how likely it was. Replay uses it too.

From the bottom up:

- `posterior`: the noise behind a discrete outcome, and when two fractions count as equal.
- `roots`: the slopes and roots of an expression in one draw.
- `isolation`: the draws that one observed value is solved for.
- `likelihood`: the noise and the weight that one observed value gives.
- `weighting`: the order in which all observed values are solved, and their joint weight.
- `proposal`: a wider distribution of the other draws, so that rare causes come up.
"""
