"""Finite equations as tables: building them, running them in a kernel, and summing over them."""
