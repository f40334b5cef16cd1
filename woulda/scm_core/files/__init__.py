"""Models as files: reading TOML and BIF, writing TOML, and the notebook view."""
