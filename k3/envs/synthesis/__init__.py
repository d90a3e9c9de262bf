"""Writes checkable questions from a corpus, along a graph of its concepts."""
