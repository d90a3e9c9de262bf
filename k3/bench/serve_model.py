"""The questions that the serving benchmark asks, and a small model that can answer them."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from k3 import checkpoint
from k3.chat import ChatFormat, text_pieces, train_tokenizer
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.config.parallel import ParallelConfig
from k3.data.splits import Split
from k3.envs.task import draw
from k3.model import K3, Quantization
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message, Tool
from k3.train import Learner
from k3.train.acceptance import Acceptance
from k3.train.next_token import NextToken

STEPS, DRAFT_STEPS, BATCH, UNROLL = 100, 50, 4, 4


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: tuple[Tool, ...]
    answer: Message


def questions(split: Split, count: int) -> list[Question]:
    """The first turns of `nano`'s general and agent tasks, in turn."""
    tasks, found = load_recipe("nano").tasks, []
    sources = [draw(tasks.of(domain).envs[0], split, Random(0)) for domain in ("general", "agent")]
    for index in range(count):
        env, messages = (problem := next(sources[index % 2])).start()
        with env:
            found.append(Question(messages, env.tools, env.demonstrate(problem.content, "long")[0]))
    return found


def train_stand_in(folder: Path, compute: Compute) -> None:
    """A release of `smoke`'s shape, in seconds. It learns the form of an answer, not the sums."""
    compute = compute.model_copy(update={"parallel": ParallelConfig()})
    config = load_recipe("smoke").model.model_copy(update={"vision": None})
    lessons = questions("train", STEPS * BATCH)
    turns = [([*lesson.messages, lesson.answer], lesson.tools) for lesson in lessons]
    pieces = [p for said, tools in turns for p in text_pieces(said, tools=tools, bodies="short")]
    chat = ChatFormat(train_tokenizer(pieces, config.vocab_size), "short")
    texts = [chat.render(said, tools=tools, prompt=False) for said, tools in turns]
    examples = [Example(text.tokens, np.array(text.mask[1:], np.float32)) for text in texts]

    model = K3(config)
    initialize(model, 0)
    model.to(prepare(compute)).quantize(Quantization(True, True))

    def fit(objective: NextToken | Acceptance, steps: int) -> None:
        learner = Learner(model, OptimizerConfig(lr=1e-2, weight_decay=0), steps, compute)
        for step in range(steps):
            learner.step(objective, examples[step * BATCH : (step + 1) * BATCH])

    fit(NextToken(mtp_weight=0.3), STEPS)
    assert model.mtp
    model.mtp.add_fusion()
    model.requires_grad_(False)
    model.mtp.requires_grad_(True)
    fit(Acceptance(UNROLL), DRAFT_STEPS)
    checkpoint.save(model, folder, packed=True)
    chat.save(folder)
