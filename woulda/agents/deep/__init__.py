"""The Stable-Baselines3 bridge. It needs the `deep` extra."""
