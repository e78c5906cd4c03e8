"""Data readers, metrics, models and training for visual question answering."""
