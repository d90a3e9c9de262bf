"""A reward model, trained on preference pairs.

It is a language model like any other. Its score is the logit, after a conversation's last token,
of a token that no conversation holds, so it needs no weight of its own.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from k3.chat import Renderer, load_renderer
from k3.chat.images import patchify
from k3.config.compute import Compute
from k3.envs import Work
from k3.errors import UserError
from k3.model import CausalLM
from k3.model.device import autocast
from k3.records.batch import Batch, Example, micro_batches
from k3.records.message import Message, Tool
from k3.rl.judges import Case
from k3.train import Loss, loading

FILE = "score.json"
FORMAT_VERSION = 1


def unused_token(chat: Renderer, examples: Iterable[Example]) -> int:
    """Where embeddings are tied, the row that learns to score is also that token's embedding."""
    used = {int(token) for example in examples for token in example.tokens[:-1]}
    candidates = (chat.tokenizer.pad, *reversed(range(chat.tokenizer.vocab_size)))
    return next(token for token in candidates if token not in used)


def write_token(folder: Path, token: int) -> None:
    (folder / FILE).write_text(json.dumps({"version": FORMAT_VERSION, "token": token}))


def read_token(folder: Path, chat: Renderer) -> int:
    if not (folder / FILE).exists():
        return chat.tokenizer.pad
    document = json.loads((folder / FILE).read_text())
    if (version := document.get("version")) != FORMAT_VERSION:
        raise UserError(f"{folder / FILE}: version: this k3 reads {FORMAT_VERSION}, got {version}")
    return int(document["token"])


def to_score(chat: Renderer, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Example:
    """Without the thinking, which a judge is never shown. Its last target is never read."""
    rendered = chat.render(messages, tools=tools, thinking=False, prompt=False)
    weights = np.zeros(len(rendered.tokens), np.float32)
    weights[-1] = 1
    images = [patchify(image) for image in rendered.images]
    return Example([*rendered.tokens, chat.tokenizer.pad], weights, images)


def _scores(model: CausalLM, batch: Batch, hidden: Tensor, token: int) -> Tensor:
    """[sequences]"""
    last = (batch.cu_seqlens[1:] - 1).to(hidden.device)
    logits: Tensor = model.lm_head(batch.whole(hidden)[last])
    return logits[:, token].float()


@dataclass(frozen=True)
class BradleyTerry:
    """−log σ(chosen − rejected), over a batch that holds each chosen one before its rejected."""

    token: int
    centring: float

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        output = model(batch)
        chosen, rejected = _scores(model, batch, output.hidden, self.token).view(-1, 2).unbind(1)
        losses = torch.nn.functional.softplus(rejected - chosen)
        total = (losses + self.centring * (chosen + rejected).square()).sum()
        right = (chosen > rejected).sum().float()
        return Loss(total, total.new_tensor(len(chosen)), output.signals, {"accuracy": right})


@dataclass(frozen=True)
class RewardModel:
    model: CausalLM
    chat: Renderer
    token: int
    compute: Compute

    @classmethod
    def load(cls, folder: Path, compute: Compute) -> Self:
        model = loading.frozen(folder, compute, master=False)
        chat = load_renderer(folder)
        return cls(model, chat, read_token(folder, chat), compute)

    def scores(self, examples: Sequence[Example]) -> Tensor:
        parts = [torch.empty(0)]
        with self.model.frozen(), autocast(self.compute):
            for packed in micro_batches(examples, self.compute.micro_batch_tokens):
                batch = packed.to(self.model.device)
                hidden = self.model(batch).hidden
                parts.append(_scores(self.model, batch, hidden, self.token).cpu())
        return torch.cat(parts)

    def marks(self, cases: Sequence[Case]) -> list[list[float] | None]:
        """A mark is the chance of being preferred to an output that scores 0."""
        works = list(dict.fromkeys(work for case in cases for work in case))
        scores = self.scores([to_score(self.chat, _conversation(work)) for work in works])
        mark = dict(zip(works, scores.double().sigmoid().tolist(), strict=True))
        rows = ([mark[work] for work in case] for case in cases)
        return [row if np.isfinite(row).all() else None for row in rows]


def _conversation(work: Work) -> list[Message]:
    """Like the pairs that it learned from, which have neither criteria nor an output's images."""
    return [Message("user", work.task), Message("assistant", work.text)]
