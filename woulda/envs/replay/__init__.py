"""The posterior of the exogenous noise behind episodes that happened.

There is no second engine for counterfactuals: a posterior gives a `Scenario`, and the ordinary simulator plays it.
"""
