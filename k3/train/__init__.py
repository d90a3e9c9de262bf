"""One learner, and the offline objectives."""

from k3.train.learner import Learner, Loss, Objective

__all__ = ["Learner", "Loss", "Objective"]
