"""General: problems from word sums to competition counting, or from a file."""
