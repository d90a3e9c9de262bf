"""Training towards a teacher's whole next-token distribution, and replay of ordinary text.

A teacher's distribution travels with the examples, as its likeliest tokens and one share for all
the rest. So the teacher need not be loaded while the student trains, however that is sharded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from random import Random
from typing import Self

import torch
from torch import Tensor

from k3.chat import Renderer
from k3.config.compute import Compute
from k3.config.optimizer import ReplayConfig
from k3.data.read.documents import read_documents
from k3.data.shards import shuffled
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.infer.target import hidden_states
from k3.model import CausalLM
from k3.model.device import autocast
from k3.model.parallel.mesh import RankGroup
from k3.records.batch import Batch, Example, micro_batches
from k3.seeds import derive
from k3.train import Auxiliary, Loss

TOP_K = 64


@dataclass(frozen=True)
class Teacher:
    model: CausalLM
    compute: Compute
    ranks: RankGroup = RankGroup()  # noqa: RUF009
    """Those that call `label` together, with the same examples. Each labels a share."""

    def label(
        self, examples: Sequence[Example], top_k: int = TOP_K, temperature: float = 1.0
    ) -> list[Example]:
        """Each position with a weight gets its target, and then the `top_k` likeliest others."""
        own = [examples[index] for index in self.ranks.share(len(examples))]
        # The teacher has routers of its own.
        plain = [Example(e.tokens, e.weights, e.pictures) for e in own]
        labels: list[tuple[Tensor, Tensor]] = []
        with self.model.frozen(), autocast(self.compute):
            for batch in micro_batches(plain, self.compute.micro_batch_tokens):
                tokens, log_probs = self._likeliest(batch.to(self.model.device), top_k, temperature)
                lengths = batch.cu_seqlens.diff().tolist()
                labels += zip(
                    tokens.cpu().split(lengths), log_probs.cpu().split(lengths), strict=True
                )
        shares = self.ranks.gather([(tokens.numpy(), values.numpy()) for tokens, values in labels])
        return [
            replace(example, teacher_tokens=tokens, teacher_log_probs=values)
            for example, (tokens, values) in zip(examples, chain(*shares), strict=True)
        ]

    def _likeliest(self, batch: Batch, top_k: int, temperature: float) -> tuple[Tensor, Tensor]:
        # One token at least is left for the rest, whose logarithm must be finite.
        width, used = min(top_k + 1, self.model.vocab_size - 1), batch.weights.nonzero()[:, 0]
        tokens = batch.tokens.new_zeros(len(batch.tokens), width)
        log_probs = torch.zeros_like(tokens, dtype=torch.float32)

        def keep(logits: Tensor, rows: slice) -> Tensor:
            places, every = used[rows], (logits.float() / temperature).log_softmax(-1)
            tokens[places] = every.scatter(1, batch.targets[places, None], 1).topk(width).indices
            log_probs[places] = every.gather(1, tokens[places])
            return every.new_zeros(())

        hidden = hidden_states(self.model, batch, self.compute.micro_batch_tokens)
        self.model.head_loss(hidden.index_select(0, used), keep)
        return tokens, log_probs


@dataclass(frozen=True)
class SoftTargets:
    """KL(teacher ‖ model) over the tokens that `Teacher.label` chose, with the rest as one more."""

    kl: float = 1.0
    cross_entropy: float = 0.0
    """Weight of the usual next-token loss beside it."""
    temperature: float = 1.0

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        assert batch.teacher_tokens is not None and batch.teacher_log_probs is not None
        output, used = model(batch), batch.weights.nonzero()[:, 0]
        weights, tokens = batch.weights[used], batch.teacher_tokens[used]
        theirs, sums = batch.teacher_log_probs[used], dict[str, Tensor]()

        def loss(logits: Tensor, rows: slice) -> Tensor:
            logits = logits.float() / self.temperature
            rest = logits.scatter(1, tokens[rows], -torch.inf).logsumexp(-1, keepdim=True)
            ours = torch.cat([logits.gather(1, tokens[rows]), rest], 1).log_softmax(-1)
            named = theirs[rows].exp()
            shares = torch.cat([named, (1 - named.sum(-1, keepdim=True)).clamp(min=0)], 1)
            measured = {"kl": (shares.xlogy(shares) - shares * ours).sum(-1)}
            losses = self.kl * measured["kl"]
            if self.cross_entropy:
                measured["next_token_loss"] = -ours[:, 0]
                losses = losses - self.cross_entropy * ours[:, 0]
            if batch.log_probs is not None:
                measured["log_prob_gap"] = (ours[:, 0] - batch.log_probs[used[rows]]).abs()
            for name, values in measured.items():
                sums[name] = sums.get(name, 0) + (values.detach() * weights[rows]).sum()
            return (losses * weights[rows]).sum()

        total = model.head_loss(output.hidden.index_select(0, used), loss)
        return Loss(total, weights.sum(), output.signals, sums)


@dataclass(frozen=True)
class Replay:
    """Against forgetting: the model must go on predicting ordinary text as it did at the start."""

    passages: Sequence[Example]
    config: ReplayConfig
    seed: int

    @classmethod
    def of(cls, start: Teacher, chat: Renderer, config: ReplayConfig, seed: int) -> Self:
        return cls(start.label(replay_passages(start, chat, config, seed)), config, seed)

    def term(self, update: int) -> Auxiliary:
        count = self.config.per_step
        drawn = shuffled(len(self.passages), update * count, count, self.seed)
        passages = [self.passages[index] for index in drawn]
        return Auxiliary("replay_kl", SoftTargets(), passages, self.config.weight)


def replay_passages(
    start: Teacher, chat: Renderer, config: ReplayConfig, seed: int
) -> list[Example]:
    rng = Random(derive(seed, "replay"))
    if config.text is None:
        return list(map(Example, _written(start, chat, config, rng)))
    documents, size = read_documents(config.text), config.context - 1
    rng.shuffle(documents)
    windows: list[list[int]] = []
    # Many more than are kept, so that one long document does not supply them all.
    while documents and len(windows) < 16 * config.passages:
        tokens = chat.encode(documents.pop().text)
        windows += (tokens[first : first + size] for first in range(0, len(tokens), size))
    if not windows:
        raise UserError(f"replay.text: {config.text} holds no text")
    drawn = rng.sample(windows, min(len(windows), config.passages))
    return [Example([chat.tokenizer.bos, *window]) for window in drawn]


def _written(
    start: Teacher, chat: Renderer, config: ReplayConfig, rng: Random
) -> Iterable[list[int]]:
    """As in LLM-QAT, each passage goes on from a random token: here a word that can open one."""
    tokenizer = chat.tokenizer
    plain = [token for token in range(tokenizer.vocab_size) if not tokenizer.is_special(token)]
    spelled = tokenizer.token_bytes
    words = [token for token in plain if spelled[token].isalpha() and spelled[token].istitle()]
    requests = [
        Request([tokenizer.bos, word], config.context - 2, seed=rng.getrandbits(63))
        for word in rng.choices(words or plain, k=config.passages)
    ]
    own = [requests[index] for index in start.ranks.share(len(requests))]
    sampling = Sampling((tokenizer.eos, *chat.stop_ids))
    written = BuiltinEngine(start.model, start.compute).generate(own, sampling)
    shares = start.ranks.gather([completion.tokens for completion in written])
    pairs = zip(requests, chain(*shares), strict=True)
    return ([*request.tokens, *tokens] for request, tokens in pairs)
