"""The experiment file: its typed schema and how it is read."""
