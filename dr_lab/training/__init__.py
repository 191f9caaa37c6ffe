"""Trains cells: from a fit task to a saved model and its probabilities."""
