"""Runs, batches, training and prediction."""
