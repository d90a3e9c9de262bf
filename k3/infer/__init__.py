"""Sampling and scoring, and clients for other language models."""
