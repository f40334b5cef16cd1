"""The Stable-Baselines3 bridge, and a PPO for many runs at once. They need the `deep` extra."""
