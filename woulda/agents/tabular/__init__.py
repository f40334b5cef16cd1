"""Learners and planners for sequential problems with finite observations."""
