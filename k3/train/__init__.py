"""One learner, and the offline objectives."""

from k3.train.learner import Auxiliary, Learner, Loss, Objective

__all__ = ["Auxiliary", "Learner", "Loss", "Objective"]
