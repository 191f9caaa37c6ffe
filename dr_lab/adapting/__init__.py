"""Adapts a finished run to another clinic, and saves the result as a run folder of its own."""
