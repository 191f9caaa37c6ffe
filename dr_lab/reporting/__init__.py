"""The pages that people read: the report of a run, and the inspection of a data set."""
