"""The stages: each a function from a slice of the recipe and its parents to one artifact."""
