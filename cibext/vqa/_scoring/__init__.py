"""Predictions against the true answers."""
