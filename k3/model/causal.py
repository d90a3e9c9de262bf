"""What training, sampling and the stages ask of a model: K3, or any of `transformers`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from k3.config.compute import ParallelConfig
from k3.config.model import LoRAConfig
from k3.errors import UserError
from k3.kernels.head import ChunkLoss, head_log_probs, head_loss
from k3.model.balance import Balancer, SignalTotals
from k3.model.layer import Signals, Taps
from k3.model.moe import Quantization
from k3.model.parallel.mesh import Mesh
from k3.records.batch import Batch

Blocks = Callable[[Tensor], tuple[Tensor, ...]]
"""Views a parameter as stacks [blocks, rows, columns] of the matrices that Muon orthogonalises."""


def whole(x: Tensor) -> tuple[Tensor, ...]:
    return (x if x.dim() == 3 else x.flatten(1)[None],)


def by_head(heads: int, *rows: int) -> Blocks:
    """`rows` cuts each head's block further."""
    return lambda x: x.view(heads, -1, x.shape[1]).split(list(rows) or len(x), 1)


@dataclass(frozen=True)
class Output:
    hidden: Tensor
    """[tokens, hidden_size]: the head's input."""
    taps: Taps
    """What an EAGLE-3 draft reads."""
    signals: Signals = field(default_factory=Signals)

    @property
    def experts(self) -> Tensor:
        """[tokens, MoE layers, top_k], as `Batch.experts` takes them. Only K3 reports any."""
        chosen = [routing.experts for routing in self.signals.routings.values()]
        return (torch.stack(chosen, 1) if chosen else self.hidden[:, :0, None]).short()

    def map(self, function: Callable[[Tensor], Tensor]) -> "Output":
        """The same change to the rows of `hidden` and of each tap."""
        low, middle, final = map(function, self.taps)
        return Output(function(self.hidden), (low, middle, final), self.signals)


class CausalLM(nn.Module, ABC):
    """`model(batch)` runs all but the head, so that only tokens with a weight need reach it."""

    embed_tokens: nn.Module
    layers: nn.ModuleList
    lm_head: nn.Module
    """[tokens, hidden_size] -> logits, with any bias, scale and soft cap."""

    def __init__(self, hidden_size: int, vocab_size: int, context: int | None = None) -> None:
        super().__init__()
        self.hidden_size, self.vocab_size = hidden_size, vocab_size
        self.context = context
        """The most tokens in a sequence, if the model has a limit."""
        self.takes_images = False
        self.precision = Quantization()
        self.mesh = Mesh.of(ParallelConfig())

    @abstractmethod
    def forward(self, batch: Batch) -> Output: ...

    @abstractmethod
    def logits(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, grid_thws: Tensor | None = None
    ) -> Tensor:
        """[batch, time] -> [batch, time, vocabulary]."""

    def head_loss(self, hidden: Tensor, loss: ChunkLoss) -> Tensor:
        """The sum of `loss(logits, rows)` over chunks of hidden: [tokens, hidden_size]."""
        return head_loss(hidden, self.get_parameter("lm_head.weight"), loss)

    def head_log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[tokens], without a gradient."""
        return head_log_probs(hidden, self.get_parameter("lm_head.weight"), targets, temperature)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def quantize(self, precision: Quantization) -> None:
        """From now on the model computes with MX roundings, through which gradients pass."""

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """A promise that the weights stand still, so that they are rounded and laid out only once.

        It leaves autograd's mode alone, so it may be entered and left from different calls.
        If it is entered under autocast on a GPU, they are also cast only once.
        """

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Inference with weights that stand still."""
        with torch.no_grad(), self.held():
            yield

    @abstractmethod
    def add_adapters(self, config: LoRAConfig, seed: int) -> None:
        """The model's part of `add_lora`."""

    @abstractmethod
    def merge_adapters(self) -> None:
        """The model's part of `merge_lora`."""

    @abstractmethod
    def muon_blocks(self, per_head: bool) -> dict[str, Blocks]:
        """The parameters that are Muon's, by name. AdamW takes the others."""

    @abstractmethod
    def flops_per_token(self, context: int) -> float:
        """Of the text model's forward and backward pass, on sequences of this length."""

    def changing_state(self) -> dict[str, Tensor]:
        """All that training may change, and so a training checkpoint holds."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def balance_with(self, balancer: Balancer | None) -> None:
        if balancer:
            raise UserError("only K3's routers can be balanced; for this model leave `balance` out")

    def after_step(self, totals: SignalTotals, qk_clip: float) -> dict[str, float]:
        """Follows each update of the weights, on all ranks together. Returns metrics."""
        return {}
