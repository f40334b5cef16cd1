"""Prediction that holds in every domain: invariant causal prediction and invariant risk minimisation."""
