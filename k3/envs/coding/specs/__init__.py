"""Seeded specifications of functions, each with a solution and hidden calls."""
