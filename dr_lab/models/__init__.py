"""Backbones, heads, the one LightningModule, and the models that a run saves."""
