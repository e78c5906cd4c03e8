"""Generative models: loading, prompting, training and asking them."""
