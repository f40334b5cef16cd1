"""What a log can still say when hidden causes drove both the actions and the rewards."""
