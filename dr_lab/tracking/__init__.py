"""Weights & Biases. It gets metrics and settings: never an image, an id or a path."""
