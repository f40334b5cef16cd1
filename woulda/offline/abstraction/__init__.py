"""Models at two levels of detail: maps between them, and latent causes behind a table."""
