"""Coding environments. No verdict is reached in a process that runs the model's code."""
