"""What could make a data set's scores mislead: copies, shortcuts and failed crops."""
