"""Typed recipes and sites."""
