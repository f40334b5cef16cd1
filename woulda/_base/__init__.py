"""What every room needs: files, tables, limits, figures and the kernels' cache."""
