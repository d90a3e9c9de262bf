"""A run as one HTML page with no script, drawn from the store alone."""
