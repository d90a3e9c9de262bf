"""Demonstrations as tokens."""

from collections.abc import Iterable, Sequence
from random import Random

import numpy as np

from k3.chat import Renderer
from k3.chat.images import patchify
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Effort
from k3.envs import Problem
from k3.envs.play import demonstration
from k3.records.batch import Example


def demonstrations(
    chat: Renderer,
    problems: Iterable[Problem],
    rng: Random,
    sandbox: SandboxConfig | None = None,
    efforts: Sequence[Effort] = EFFORTS,
) -> list[Example]:
    """With loss on the assistant's tokens. A problem without a demonstration is left out."""
    examples = []
    for problem in problems:
        if not (shown := demonstration(problem, rng, sandbox, efforts)):
            continue
        rendered = chat.render(shown.messages, tools=shown.tools, effort=shown.effort, prompt=False)
        weights = np.array(rendered.mask[1:], np.float32)
        examples.append(Example(rendered.tokens, weights, [patchify(p) for p in rendered.images]))
    return examples


def specimens(
    chat: Renderer, problems: Sequence[Problem], rng: Random, sandbox: SandboxConfig
) -> list[Example]:
    """Text on which to compare two models: demonstrations, or the prompts if there are none."""
    if examples := demonstrations(chat, problems, rng, sandbox):
        return examples
    for problem in problems:
        env, messages = problem.start(sandbox)
        with env:
            rendered = chat.render(messages, tools=env.tools)
        examples.append(Example(rendered.tokens, pictures=[patchify(p) for p in rendered.images]))
    return examples
