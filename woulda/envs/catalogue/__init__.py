"""The catalogue: every file in a sub-folder is a problem, named after the file.

A `.toml` file is a model file. A `.py` file, for a model whose very shape has parameters, has a docstring and a
function `build(**parameters)` that returns the `Problem`. Files that start with `_` are not problems.
"""
