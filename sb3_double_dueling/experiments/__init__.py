"""Studies: many runs over seeds, and their reports."""
