"""Learning from preference pairs: reading them, and the loss of direct preference optimisation."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from k3.chat import Renderer
from k3.chat.images import patchify
from k3.config.rl import DPOConfig, PairsConfig
from k3.data.read.conversations import Conversation, read_pairs
from k3.data.shards import shuffled
from k3.errors import UserError
from k3.kernels.head import log_probs
from k3.model import CausalLM
from k3.records.batch import Batch, Example
from k3.records.message import Message
from k3.rl.loss import joint_head_loss, sequence_sums
from k3.seeds import derive
from k3.train import Loss

Pair = tuple[Example, Example]
"""The chosen conversation and the rejected one, which stay in one micro-batch."""


@dataclass(frozen=True)
class Pairs:
    train: list[Pair]
    held_out: list[Pair]
    """They share no prompt with the others."""
    left_out: int
    config: PairsConfig

    @classmethod
    def read(
        cls,
        config: PairsConfig,
        model: CausalLM,
        render: Callable[[Conversation, Sequence[Message]], Example],
    ) -> Self:
        records = read_pairs(config.pairs, config.columns)
        longest = min(config.max_tokens, model.context or config.max_tokens)
        by_prompt: dict[int, list[Pair]] = {}
        for record in records:
            chosen, rejected = render(record, record.messages), render(record, record.rejected)
            if (chosen.pictures or rejected.pictures) and not model.takes_images:
                raise UserError(f"{record.place}: it holds an image, and the model has no vision")
            fits = max(len(chosen.tokens), len(rejected.tokens)) <= longest
            if fits and (chosen.tokens != rejected.tokens or chosen.pictures):
                prompt = next((m.text for m in record.messages if m.role == "user"), "")
                pair = chosen, replace(rejected, joined=True)
                by_prompt.setdefault(derive(prompt), []).append(pair)
        if not by_prompt:
            raise UserError(f"{config.pairs}: all {len(records)} pairs {_why_left_out(config)}")
        # In the order of their hashes, which is as good as random and ignores the file's.
        groups = [by_prompt[draw] for draw in sorted(by_prompt)]
        held_out: list[Pair] = []
        for _ in range(min(len(groups) - 1, math.ceil(config.held_out * len(groups)))):
            if held_out and len(held_out) + len(groups[-1]) > config.validation_pairs:
                break
            held_out += groups.pop()
        train = list(chain(*groups))
        return cls(train, held_out, len(records) - len(train) - len(held_out), config)

    @property
    def steps(self) -> int:
        config = self.config
        return config.steps or math.ceil(
            (config.epochs or 1) * len(self.train) / config.batch_pairs
        )

    @property
    def warning(self) -> str | None:
        text = f"{self.config.pairs}: left out {self.left_out} pairs that"
        return f"{text} {_why_left_out(self.config)}" if self.left_out else None

    @property
    def counts(self) -> dict[str, float]:
        return {"pairs": len(self.train), "held_out_pairs": len(self.held_out)}

    def drawn(self, step: int, seed: int) -> list[int]:
        """Places in `train`."""
        count = self.config.batch_pairs
        return shuffled(len(self.train), step * count, count, seed)


def _why_left_out(config: PairsConfig) -> str:
    limit = f"max_tokens ({config.max_tokens}) or the model's context"
    return f"are longer than {limit}, or have the same reply twice"


def flat(pairs: Iterable[Pair]) -> list[Example]:
    return list(chain(*pairs))


def replies(chat: Renderer, record: Conversation, side: Sequence[Message]) -> Example:
    """With a weight on the replies in which the two sides differ, and on none of the prompt's."""
    effort = record.effort or chat.default_effort
    rendered = chat.render(
        side, tools=record.tools, effort=effort, prompt=False, untrained=record.untrained
    )
    weights = np.array(rendered.mask[1:], np.float32)
    return Example(rendered.tokens, weights, [patchify(image) for image in rendered.images])


@dataclass(frozen=True)
class DPO:
    """−log σ(β · (chosen − rejected)), where each is a reply's log(π / π_reference)."""

    config: DPOConfig

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        assert batch.reference_log_probs is not None
        beta, output, used = self.config.beta, model(batch), batch.weights.nonzero()[:, 0]
        targets, reference = batch.targets[used], batch.reference_log_probs[used]
        lengths = sequence_sums(batch, used, torch.ones_like(reference)).clamp(min=1).view(-1, 2)
        sums: dict[str, Tensor] = {}

        def loss(scores: Tensor) -> Tensor:
            log_ratios = sequence_sums(batch, used, scores - reference).view(-1, 2)
            chosen, rejected = (beta * log_ratios).unbind(1)
            measured = {
                "accuracy": chosen > rejected,
                "margin": chosen - rejected,
                "chosen_reward": chosen,
                "rejected_reward": rejected,
            }
            sums.update({name: values.detach().float().sum() for name, values in measured.items()})
            match self.config.loss:
                case "sigmoid":
                    return torch.nn.functional.softplus(rejected - chosen).sum()
                case "hinge":
                    return (1 - (chosen - rejected)).relu().sum()
                case "ipo":
                    chosen, rejected = (log_ratios / lengths).unbind(1)
                    return (chosen - rejected - 1 / (2 * beta)).square().sum()

        hidden = output.hidden.index_select(0, used)
        total = joint_head_loss(
            model, hidden, lambda logits, rows: log_probs(logits, targets[rows]), loss
        )
        return Loss(total, total.new_tensor(len(lengths)), output.signals, sums)
