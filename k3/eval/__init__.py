"""Measurements on held-out data, each with its sample size and 95% interval."""
