"""Training data that is made, not found."""
