"""Models as programs for a few fixed kernels: tables for what is finite, and arithmetic for the rest."""
