"""The expression language: its syntax, and its meaning on a batch of rows."""
