"""What a request does to its logits before each draw: penalties, a bias, `min_p`, a grammar."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor

from k3.chat import Renderer, TemplateRenderer

BANNED = -1e9
"""Not −∞, which would make the entropy NaN."""
LIMITS = LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Steering:
    start: int
    """Where the reply starts. A request that was resumed has a part of it in its prompt."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """As in `transformers`, this one counts the prompt's tokens too."""
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str | None = None
    """In llguidance's Lark. A stop token may come where it is satisfied, and only there."""


def grammar_vocabulary(chat: Renderer) -> LLTokenizer:
    """To a grammar, markup is tokens that no text can match."""
    tokenizer = chat.tokenizer
    markup = chat.tokenizer.markup if isinstance(chat, TemplateRenderer) else {}
    spellings = list(tokenizer.token_bytes)
    special = [t for t, text in enumerate(spellings) if t in markup or tokenizer.is_special(t)]

    class Source(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return tokenizer.encode(text.decode(errors="replace"))

    source = Source(
        tokens=spellings,
        special_token_ids=special,
        eos_token_id=chat.stop_ids[0],
        bos_token_id=None,
    )
    return LLTokenizer(TokenizerWrapper(source))


class Steerer:
    """Follows one request. It goes by position, so that it takes back what speculation discards."""

    def __init__(
        self,
        steering: Steering,
        tokens: Sequence[int],
        stops: Collection[int],
        vocabulary: LLTokenizer,
    ) -> None:
        self.steering, self._stops = steering, list(stops)
        self._prompt = set(tokens[: steering.start])
        self._written: list[int] = []
        self._counts: Counter[int] = Counter()
        self._matcher, self._matched = None, 0
        if steering.grammar is not None:
            self._matcher = LLMatcher(vocabulary, steering.grammar, log_level=0, limits=LIMITS)
        for token in tokens[steering.start :]:
            self.add(token)

    @property
    def error(self) -> str:
        """Why the grammar gave up, if it did. Then only a stop can be drawn."""
        return self._matcher.get_error() if self._matcher else ""

    def add(self, token: int) -> None:
        """The token that was drawn after the last `adjust`."""
        if self._matcher and not self._ended and token not in self._stops:
            self._matcher.consume_token(token)
            self._matched += 1
        self._written.append(token)
        self._counts[token] += 1

    def adjust(self, logits: Tensor, position: int, temperature: float) -> None:
        """In place. logits: [vocabulary], for the token at `position`."""
        steering = self.steering
        self._rewind(position - steering.start)
        if steering.repetition_penalty != 1:
            seen, factor = list(self._prompt | self._counts.keys()), steering.repetition_penalty
            logits[seen] = torch.where(
                logits[seen] > 0, logits[seen] / factor, logits[seen] * factor
            )
        if self._counts and (steering.presence_penalty or steering.frequency_penalty):
            counts = logits.new_tensor(list(self._counts.values()))
            penalties = steering.presence_penalty + steering.frequency_penalty * counts
            logits[list(self._counts)] -= penalties
        if steering.logit_bias:
            logits[list(steering.logit_bias)] += logits.new_tensor([*steering.logit_bias.values()])
        if self._matcher and not self._ended:
            logits.masked_fill_(self._banned(self._matcher, len(logits)).to(logits.device), BANNED)
        if steering.min_p:
            floor = logits.max() + temperature * math.log(steering.min_p)
            logits.masked_fill_(logits < floor, BANNED)

    @property
    def _ended(self) -> bool:
        """Speculation draws on beyond a stop."""
        return self._matched < len(self._written)

    def _rewind(self, length: int) -> None:
        if length < len(self._written):
            self._counts -= Counter(self._written[length:])
            del self._written[length:]
        if self._matcher and self._matched > length:
            self._matcher.rollback(self._matched - length)
            self._matched = length

    def _banned(self, matcher: LLMatcher, size: int) -> Tensor:
        # A model's head may be wider than its vocabulary.
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little")
        allowed[self._stops] = matcher.is_accepting() or matcher.is_error()
        return torch.from_numpy(allowed == 0)
