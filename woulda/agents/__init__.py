"""Learners and planners. They know a problem only through its briefing."""
