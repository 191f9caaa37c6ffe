"""Plans an experiment's cells, trains them, and collects their predictions."""
