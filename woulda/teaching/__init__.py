"""Teaching: a game to play by hand, and what opens, checks and exports the lessons."""
