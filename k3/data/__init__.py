"""From a user's files to the examples of a pretraining step."""
