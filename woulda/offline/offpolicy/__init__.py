"""Off-policy evaluation: what a target policy would have earned, from the log of a behaviour policy.

In `preparation`, `tabulation` numbers the log, `target` reads a policy on it, and `task` sets the two against each
other, with the models of `nuisance`. Each estimator turns a task into an `Estimate`, `overlap` checks it, `question`
pairs it with another policy's, and `api` chooses the estimators.
"""
