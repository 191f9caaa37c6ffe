"""Metrics, decision rules and statistics: pure functions of predictions, with no Lightning and no files."""
