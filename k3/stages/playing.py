"""Episodes under the model that a stage trains, shared out among its ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from k3.chat import ChatFormat
from k3.eval.exam import Examinee, Local
from k3.train import Learner


@contextmanager
def player_of(learner: Learner, chat: ChatFormat) -> Iterator[Local]:
    """For the weights as they are now. All ranks call this, and the player's `play`, together."""
    with Examinee(learner.replica(), chat, learner.compute).playing() as alone:
        yield replace(alone, ranks=learner.mesh.world)
