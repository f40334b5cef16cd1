"""The point estimators, and the models that they lean on."""
