"""A reward model, trained on preference pairs.

It is a K3 like any other. Its score is the logit of a reserved token that no conversation holds,
after the conversation's last token, so it needs no weight and no file format of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from k3 import checkpoint
from k3.chat import Renderer, load_renderer
from k3.chat.pictures import patchify
from k3.config.compute import Compute
from k3.envs import Work
from k3.model import K3
from k3.model.device import autocast, prepare
from k3.model.k3 import Output
from k3.records.batch import Batch, Example, micro_batches
from k3.records.message import Message, Tool
from k3.rl.judges import Case
from k3.train import Loss


def score_token(chat: Renderer) -> int:
    return chat.tokenizer.pad


def to_score(chat: Renderer, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Example:
    """Without the thinking, which a judge is never shown."""
    rendered = chat.render(messages, tools=tools, thinking=False, prompt=False)
    weights = np.zeros(len(rendered.tokens), np.float32)
    weights[-1] = 1
    pictures = [patchify(picture) for picture in rendered.pictures]
    return Example([*rendered.tokens, score_token(chat)], weights, pictures)


def _scores(model: K3, batch: Batch, output: Output) -> Tensor:
    """[sequences]"""
    last = (batch.cu_seqlens[1:] - 1).to(output.hidden.device)
    rows = model.lm_head.weight[batch.whole(batch.targets)[last]]
    return (batch.whole(output.hidden)[last].float() * rows.float()).sum(-1)


@dataclass(frozen=True)
class BradleyTerry:
    """−log σ(chosen − rejected), over a batch that holds each chosen one before its rejected."""

    centring: float

    def __call__(self, model: K3, batch: Batch) -> Loss:
        output = model(batch)
        chosen, rejected = _scores(model, batch, output).view(-1, 2).unbind(1)
        losses = torch.nn.functional.softplus(rejected - chosen)
        total = (losses + self.centring * (chosen + rejected).square()).sum()
        right = (chosen > rejected).sum().float()
        return Loss(total, total.new_tensor(len(chosen)), output.signals, {"accuracy": right})


@dataclass(frozen=True)
class RewardModel:
    model: K3
    chat: Renderer
    compute: Compute

    @classmethod
    def load(cls, folder: Path, compute: Compute) -> Self:
        model = checkpoint.load_frozen(folder, prepare(compute))
        return cls(model, load_renderer(folder), compute)

    def scores(self, examples: Sequence[Example]) -> Tensor:
        parts = [torch.empty(0)]
        with self.model.frozen(), autocast(self.compute):
            for packed in micro_batches(examples, self.compute.micro_batch_tokens):
                batch = packed.to(self.model.device)
                parts.append(_scores(self.model, batch, self.model(batch)).cpu())
        return torch.cat(parts)

    def marks(self, cases: Sequence[Case]) -> list[list[float] | None]:
        """A mark is the chance of being preferred to an output that scores 0."""
        works = list(dict.fromkeys(work for case in cases for work in case))
        scores = self.scores([to_score(self.chat, _conversation(work)) for work in works])
        mark = dict(zip(works, scores.double().sigmoid().tolist(), strict=True))
        rows = ([mark[work] for work in case] for case in cases)
        return [row if np.isfinite(row).all() else None for row in rows]


def _conversation(work: Work) -> list[Message]:
    """Like the pairs that it learned from, which have neither criteria nor an output's pictures."""
    return [Message("user", work.task), Message("assistant", work.text)]
