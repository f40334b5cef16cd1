"""Finite equations as tables: building them, and summing over them."""
