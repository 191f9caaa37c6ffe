"""What could make a data set's scores mislead: duplicates, shortcuts and failed crops."""
