"""An agent in a loop of the user's own."""
