"""The policy loss: K3's, and GRPO, Dr. GRPO, DAPO, GSPO, CISPO and RLOO from the same parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from k3.config.inputs import resolve
from k3.config.rl import Algorithm, PolicyConfig
from k3.errors import UserError
from k3.kernels.head import log_probs
from k3.model.causal import CausalLM
from k3.records.batch import Batch
from k3.train import Loss
from k3.train.batching import Examples, summaries

LARGEST_LOG_RATIO = 30
"""A ratio far outside any range must not overflow: ∞ · 0 would spoil the masked gradient."""


@dataclass(frozen=True)
class SampledTokens:
    """What a loss reads. Each tensor has an entry for each sampled token of a micro-batch."""

    log_probs: Tensor
    """Under the policy that is being trained. Only these carry a gradient."""
    old_log_probs: Tensor
    """Under the weights that sampled each token."""
    advantages: Tensor
    lengths: Tensor
    """How many tokens were sampled in each token's sequence."""
    sequence_sum: Callable[[Tensor], Tensor]
    """Gives each token the sum of a value over its sequence."""


def surrogate(tokens: SampledTokens, algorithm: Algorithm) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its importance ratio was clipped."""
    log_ratio, advantages = tokens.log_probs - tokens.old_log_probs, tokens.advantages
    if algorithm.ratio != "token":
        log_ratio = tokens.sequence_sum(log_ratio)
    if algorithm.ratio == "sequence":
        log_ratio = log_ratio / tokens.lengths
    ratio, low, high = _exp(log_ratio), algorithm.ratio_low, algorithm.ratio_high
    match algorithm.clipping:
        case "mask":
            keep = (low <= ratio) & (ratio <= high)
            return -(keep * ratio * advantages), ~keep
        case "ppo":
            free, bounded = ratio * advantages, ratio.clamp(low, high) * advantages
            return -free.minimum(bounded), bounded < free
        case "truncate":
            return -ratio.detach().clamp(max=high) * advantages * tokens.log_probs, ratio > high


def kl_estimate(sampled: Tensor, other: Tensor) -> Tensor:
    """KL(p ‖ q) from log p and log q of tokens drawn from p: q/p − 1 − log(q/p), never negative."""
    return _exp(other - sampled) - (other - sampled) - 1


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()


@dataclass(frozen=True)
class PolicyLoss:
    """Its count is always of tokens. Other averages weigh each token by the update's mean length,
    which is known before the first micro-batch, so that gradient accumulation stays exact."""

    config: PolicyConfig
    mean_length: float = 1.0
    max_tokens: int = 1

    @classmethod
    def over(cls, examples: Examples, config: PolicyConfig, max_tokens: int) -> Self:
        """For one update. An example's weight says how many responses it stands for."""
        every = summaries(examples)
        responses = sum(own.responses for own in every)
        return cls(config, sum(own.weight for own in every) / (responses or 1), max_tokens)

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        config, algorithm = self.config, self.config.resolved
        assert batch.log_probs is not None and batch.advantages is not None
        output = model(batch if config.replay_experts else replace(batch, experts=None))
        used = batch.weights.nonzero()[:, 0]
        targets, weights, old, advantages = (
            x[used] for x in (batch.targets, batch.weights, batch.log_probs, batch.advantages)
        )
        owners, sums = batch.sequences[used], dict[str, Tensor]()

        def sequence_sum(values: Tensor) -> Tensor:
            return sequence_sums(batch, used, values)[owners]

        lengths = sequence_sum(torch.ones_like(old))
        shares = weights * self._shares(lengths)

        def score(logits: Tensor, rows: slice) -> Tensor:
            columns = [log_probs(logits, targets[rows], config.temperature)]
            if config.entropy:
                every = (logits.float() / config.temperature).log_softmax(-1)
                columns.append(-(every.exp() * every).sum(-1))
            return torch.stack(columns, 1)

        def loss(scores: Tensor, rows: slice) -> Tensor:
            new = scores[:, 0]
            tokens = SampledTokens(new, old[rows], advantages[rows], lengths[rows], sequence_sum)
            log_ratio = new - old[rows]
            measured = {"log_prob_gap": log_ratio.abs()}
            if config.loss:
                losses = _own_loss(config.loss, tokens)
            else:
                losses, measured["clipped"] = surrogate(tokens, algorithm)
            losses = losses + algorithm.regularizer * log_ratio.square()
            if config.kl:
                assert batch.reference_log_probs is not None
                # Without the ratio, the estimate's gradient would not be the divergence's.
                reference = batch.reference_log_probs[used[rows]]
                measured["kl"] = kl_estimate(new, reference) * _exp(log_ratio)
                losses = losses + config.kl * measured["kl"]
            for name, values in measured.items():
                sums[name] = sums.get(name, 0) + (values.detach() * weights[rows]).sum()
            total = (losses * shares[rows]).sum()
            if config.entropy:
                total = total - config.entropy * (scores[:, 1] * weights[rows]).sum()
            return total

        hidden = output.hidden.index_select(0, used)
        if algorithm.ratio == "token" and not config.loss:
            total = model.head_loss(hidden, lambda logits, rows: loss(score(logits, rows), rows))
        else:
            total = joint_head_loss(model, hidden, score, lambda scores: loss(scores, slice(None)))
        return Loss(total, weights.sum(), output.signals, sums)

    def _shares(self, lengths: Tensor) -> Tensor | float:
        match self.config.resolved.average:
            case "tokens":
                return 1.0
            case "sequences":
                return self.mean_length / lengths
            case "constant":
                return self.mean_length / self.max_tokens


def _own_loss(path: str, tokens: SampledTokens) -> Tensor:
    losses = resolve(path, "policy.loss")(tokens)
    if not isinstance(losses, Tensor) or losses.shape != tokens.log_probs.shape:
        got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
        raise UserError(
            f"policy.loss: {path} must return a tensor with a loss for each token, of the shape "
            f"{list(tokens.log_probs.shape)}; it returned {got}"
        )
    return losses


def sequence_sums(batch: Batch, used: Tensor, values: Tensor) -> Tensor:
    """values: [used positions] -> [sequences], also of sequences that are cut among ranks."""
    spread = values.new_zeros(len(batch.tokens)).index_copy(0, used, values)
    lengths = batch.cu_seqlens.diff().to(values.device)
    return torch.segment_reduce(batch.whole(spread), "sum", lengths=lengths)


def joint_head_loss(
    model: CausalLM,
    hidden: Tensor,
    score: Callable[[Tensor, slice], Tensor],
    loss: Callable[[Tensor], Tensor],
) -> Tensor:
    """A loss that reads all tokens' scores at once, still without holding all their logits.

    The head runs twice: for the scores, and to pass back the loss's slope at each of them.
    """
    parts = []

    def collect(logits: Tensor, rows: slice) -> Tensor:
        parts.append(score(logits, rows))
        return logits.new_zeros(())

    with torch.no_grad():
        model.head_loss(hidden, collect)
        # A rank may hold no sampled token, and must still take part in the others' sums.
        scores = torch.cat(parts or [score(hidden.new_zeros(0, model.vocab_size), slice(0))])
    if not torch.is_grad_enabled():
        return loss(scores)
    value = loss(scores.requires_grad_())
    (slopes,) = torch.autograd.grad(value, scores)
    linear = model.head_loss(
        hidden, lambda logits, rows: (score(logits, rows) * slopes[rows]).sum()
    )
    return value.detach() + (linear - linear.detach())
