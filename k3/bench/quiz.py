"""A long-tailed environment that a very small model can learn, and such a model."""

from random import Random

import numpy as np

from k3.chat import ChatFormat, text_pieces, train_tokenizer
from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.tasks import DomainConfig, EnvConfig
from k3.envs import Content, Env, Step, Task
from k3.model import K3
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message
from k3.train import Learner
from k3.train.next_token import NextToken

MEDIAN_TURNS, SPREAD, MOST_TURNS = 2.0, 1.2, 48
KNOWN = 0.3
"""The share of its answers that the teacher of the starting model does not guess."""

TASK = Task("agent", DomainConfig(envs=(EnvConfig(name=f"{__name__}:Quiz"),), max_tokens=1024))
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


class Quiz(Env):
    """Each turn shows a digit and wants the next one. The number of turns is log-normal."""

    def generate(self, rng: Random) -> Content:
        turns = min(MOST_TURNS, max(1, round(MEDIAN_TURNS * rng.lognormvariate(0, SPREAD))))
        # The number tells short quizzes apart, so that every split has the same lengths.
        return {"digits": rng.choices(range(10), k=turns), "number": rng.getrandbits(32)}

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", str(problem["digits"][0]))]

    def start(self, problem: Content) -> list[Message]:
        return super().start(problem | {"right": []})

    def step(self, reply: Message) -> Step:
        digits, right = self.state["digits"], self.state["right"]
        right.append(reply.text == _answer(digits[len(right)]))
        if len(right) == len(digits):
            return Step(reward=sum(right) / len(right))
        return Step((Message("user", str(digits[len(right)])),))


def novice(compute: Compute, steps: int) -> tuple[K3, ChatFormat]:
    """Fine-tuned from nothing on a teacher who mostly guesses, which leaves RL much to learn."""
    rng = Random(0)

    def lesson() -> list[Message]:
        messages = []
        for digit in Quiz().generate(rng)["digits"][:12]:
            said = _answer(digit if rng.random() < KNOWN else rng.randrange(10))
            messages += [Message("user", str(digit)), Message("assistant", said)]
        return messages

    config = ModelConfig.model_validate(SHAPE)
    pieces = text_pieces(lesson(), bodies="short")
    chat = ChatFormat(train_tokenizer(pieces, config.vocab_size), "short")
    model = K3(config)
    initialize(model, 0)
    model.to(prepare(compute))
    learner = Learner(model, OptimizerConfig(lr=1e-2, weight_decay=0), steps, compute)
    for _ in range(steps):
        rendered = (chat.render(lesson(), prompt=False) for _ in range(8))
        examples = [Example(r.tokens, np.array(r.mask[1:], np.float32)) for r in rendered]
        learner.step(NextToken(), examples)
    return model, chat


def _answer(digit: int) -> str:
    return str((digit + 1) % 10)
