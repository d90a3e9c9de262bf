"""Demonstrations as tokens."""

from collections.abc import Iterable
from random import Random

import numpy as np

from k3.chat import ChatFormat
from k3.chat.pictures import patchify
from k3.envs import Problem
from k3.envs.demonstrations import demonstrate
from k3.records.batch import Example


def demonstrations(chat: ChatFormat, problems: Iterable[Problem], rng: Random) -> list[Example]:
    """With loss on the assistant's tokens."""
    examples = []
    for problem in problems:
        shown = demonstrate(problem, rng)
        rendered = chat.render(shown.messages, tools=shown.tools, effort=shown.effort, prompt=False)
        weights = np.array(rendered.mask[1:], np.float32)
        examples.append(Example(rendered.tokens, weights, [patchify(p) for p in rendered.pictures]))
    return examples
