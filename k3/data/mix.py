"""The text of a pretraining step. It depends on the seed and the step's number alone.

So a loader has no state to save, and resumes exactly on any number of ranks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from random import Random

from k3.chat import Tokenizer
from k3.config.data import TEXT_DOMAINS, TextDomain
from k3.config.supervised import Phase
from k3.data.shards import Tokens, TokenShard, shard_files, shuffled
from k3.data.synthetic import scattered_facts
from k3.errors import UserError
from k3.seeds import derive

WindowReader = Callable[[int, int, int], list[Tokens]]
"""From the first window's number, a count and a seed, to the sequences in those windows."""


def train_shard(domain: str) -> str:
    return f"train-{domain}"


class DataMixture:
    def __init__(self, pack: Path, tokenizer: Tokenizer, phase: Phase, key: str = "phase") -> None:
        """`key` names the phase in a message."""
        present = (d for d in TEXT_DOMAINS if (pack / shard_files(train_shard(d))[0]).exists())
        shards = {domain: TokenShard(pack, train_shard(domain)) for domain in present}
        rates = phase.rates or {domain: len(shard.tokens) for domain, shard in shards.items()}
        rates = {domain: rates[domain] for domain in TEXT_DOMAINS if rates.get(domain)}
        if missing := sorted(rates.keys() - shards.keys()):
            raise UserError(f"{key}: rates: the training split holds no {missing[0]} text")
        self.streams: dict[str, tuple[Fraction, WindowReader]] = {}
        context = phase.context

        def add(kind: str, share: Fraction, streams: Mapping[TextDomain, WindowReader]) -> None:
            weights = {domain: Fraction(str(rates[domain])) for domain in streams if share > 0}
            for domain, weight in weights.items():
                own = share * weight / sum(weights.values())
                self.streams[f"{domain} {kind}"] = own, streams[domain]

        long, facts = Fraction(str(phase.long_share)), Fraction(str(phase.fact_share))
        starts = {d: at for d in rates if long and len(at := shards[d].long_starts(context))}
        if long and not starts:
            raise UserError(f"{key}: long_share: no training document has {context} tokens")
        add("text", 1 - long - facts, {d: partial(shards[d].windows, context) for d in rates})
        add("long", long, {d: partial(_long, shards[d], starts[d], context) for d in starts})
        add("facts", facts, {d: partial(_facts, shards[d], tokenizer, context) for d in rates})

    def windows(self, first: int, count: int, seed: int) -> list[Tokens]:
        """Windows `first` to `first + count` of the endless mix."""
        shares = [share for share, _ in self.streams.values()]
        spans = zip(apportion(first, shares), apportion(first + count, shares), strict=True)
        return [
            sequence
            for (name, (_, stream)), (start, end) in zip(self.streams.items(), spans, strict=True)
            for sequence in stream(start, end - start, derive(seed, name))
        ]


def apportion(total: int, shares: Sequence[Fraction]) -> Iterator[int]:
    """How many of the first `total` windows each stream has.

    Each takes its part of what those before it left, so no count ever falls as `total` grows.
    """
    rest = sum(shares)
    for share in shares:
        yield (own := int(total * share / rest))
        total, rest = total - own, rest - share


def _long(
    shard: TokenShard, starts: Tokens, context: int, first: int, count: int, seed: int
) -> list[Tokens]:
    chosen = starts[shuffled(len(starts), first, count, seed)]
    return [shard.tokens[start : start + context + 1] for start in chosen]


def _facts(
    shard: TokenShard, tokenizer: Tokenizer, context: int, first: int, count: int, seed: int
) -> list[Tokens]:
    numbers = range(first, first + count)
    return [scattered_facts(shard, tokenizer, context, Random(derive(seed, n))) for n in numbers]
