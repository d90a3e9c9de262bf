"""Sweeps, ablations and scaling laws: which trials to run, and what they show."""
