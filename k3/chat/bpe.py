"""Learn a vocabulary."""

import json
from collections.abc import Iterable

from tokenizers import models, pre_tokenizers, trainers

from k3.chat.byte_level import byte_level_bpe, encodable
from k3.chat.reserved import RESERVED_IDS
from k3.chat.tokenizer import Tokenizer
from k3.errors import UserError

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"

KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Exactly `vocab_size` ids: the bytes, the merges, any that are left over, the reserved."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    ordinary = vocab_size - RESERVED_IDS
    if ordinary < len(alphabet):
        raise UserError(
            f"vocab_size is {vocab_size}, but the {len(alphabet)} bytes and the "
            f"{RESERVED_IDS} reserved ids need {len(alphabet) + RESERVED_IDS}"
        )
    learner = byte_level_bpe(models.BPE(), KIMI_PATTERN)
    trainer = trainers.BpeTrainer(
        vocab_size=ordinary, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator(map(encodable, texts), trainer)

    learned = json.loads(learner.to_str())["model"]
    # A small corpus runs out of pairs. No merge leads to a filler, so no text yields one.
    fillers = {f"<|unused_{token}|>": token for token in range(len(learned["vocab"]), ordinary)}
    merges = [(left, right) for left, right in learned["merges"]]
    return Tokenizer(byte_level_bpe(models.BPE(learned["vocab"] | fillers, merges), KIMI_PATTERN))
