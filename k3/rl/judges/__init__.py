"""Scores for work that no verifier can check."""

from k3.rl.judges.choice import open_judge
from k3.rl.judges.judge import Judge, score
from k3.rl.judges.tournament import Contest, tournaments

__all__ = ["Contest", "Judge", "open_judge", "score", "tournaments"]
