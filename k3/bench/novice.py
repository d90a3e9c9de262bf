"""A very small model that answers the quiz, mostly by guessing."""

from random import Random

import numpy as np

from k3.bench.quiz import Quiz, answer
from k3.chat import ChatFormat, text_pieces, train_tokenizer
from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.model import K3
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message
from k3.train import Learner
from k3.train.next_token import NextToken

EXACT_STEPS = 0.6
"""The share of the steps in which the teacher is always right."""
KNOWN = 0.3
"""The share of its answers that the teacher does not guess afterwards."""

SHAPE = {
    "vocab_size": 576,
    "width": 64,
    "layers": 4,
    "block_size": 2,
    "dense_hidden": 128,
    "kda": {"heads": 2, "head_dim": 32},
    "mla": {
        **{"heads": 2, "q_rank": 32, "kv_rank": 32},
        **{"key_dim": 16, "shared_key_dim": 16, "value_dim": 32},
    },
    "moe": {"experts": 8, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32},
}


def novice(compute: Compute, steps: int) -> tuple[K3, ChatFormat]:
    """It learns the rule, and then to guess in spite of it, which leaves RL much to draw out."""
    rng = Random(0)

    def lesson(known: float) -> list[Message]:
        messages = []
        for digit in Quiz().generate(rng)["digits"]:
            said = answer(digit if rng.random() < known else rng.randrange(10))
            messages += [Message("user", str(digit)), Message("assistant", said)]
        return messages

    config = ModelConfig.model_validate(SHAPE)
    pieces = text_pieces(lesson(1), bodies="short")
    chat = ChatFormat(train_tokenizer(pieces, config.vocab_size), "short")
    model = K3(config)
    initialize(model, 0)
    model.to(prepare(compute))
    learner = Learner(model, OptimizerConfig(lr=1e-2, weight_decay=0), steps, compute)
    for step in range(steps):
        known = 1 if step < EXACT_STEPS * steps else KNOWN
        rendered = (chat.render(lesson(known), prompt=False) for _ in range(8))
        examples = [Example(r.tokens, np.array(r.mask[1:], np.float32)) for r in rendered]
        learner.step(NextToken(), examples)
    return model, chat
