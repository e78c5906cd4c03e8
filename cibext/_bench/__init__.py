"""Timing the ops against plain PyTorch, and checking an installation: `cibext bench` and `cibext doctor`."""
