"""Typed recipes and sites."""

from k3.config.load import load_recipe, load_site

__all__ = ["load_recipe", "load_site"]
