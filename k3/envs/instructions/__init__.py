"""Requests with rules that a program can check: generated ones, and IFEval's."""
