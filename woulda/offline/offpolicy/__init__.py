"""Off-policy evaluation: what a target policy would have earned, from the log of a behaviour policy.

`tabulation` numbers the log, `target` reads the policy on it, and `task` sets the two against each other, with the
models of `nuisance`. Each estimator turns that task into an `Estimate`, `overlap` checks it, and `api` chooses them.
"""
