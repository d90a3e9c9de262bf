"""Requests that a function answers: generated ones, and those of the Berkeley leaderboard."""
