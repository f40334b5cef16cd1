"""Gymnasium views of the batch simulator."""
