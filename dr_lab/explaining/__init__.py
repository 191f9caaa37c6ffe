"""Shows the worst errors of a finished run, its likely wrong labels, and what its models look at."""
