"""The fixed suite of `woulda bench`, and its scores."""
