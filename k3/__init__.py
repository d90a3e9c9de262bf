"""Kimi K3's whole life as one declarative pipeline."""
