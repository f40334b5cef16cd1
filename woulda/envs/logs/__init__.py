"""Tables of past decisions: reading them, naming their columns, and collecting them from a problem."""
