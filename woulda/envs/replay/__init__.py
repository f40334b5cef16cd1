"""Counterfactual replay: draw the noise behind episodes that happened, and play them again with other actions.

There is no second engine. `abduct` gives a `Scenario`, and the ordinary simulator plays it.
"""
