"""Episodes under the model that a stage trains, shared out among its ranks."""

from dataclasses import replace

from k3.chat import ChatFormat
from k3.eval.exam import Examinee
from k3.rl.rollout import Player
from k3.train import Learner


def player_of(learner: Learner, chat: ChatFormat) -> Player:
    """For the weights as they are now. All ranks call this, and the player's `play`, together."""
    alone = Examinee(learner.replica(), chat, learner.compute).player()
    return replace(alone, ranks=learner.mesh.world)
