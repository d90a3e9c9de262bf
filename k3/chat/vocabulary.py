"""Trains a vocabulary, or adopts another model's."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from k3.chat.tokenizer import (
    RANKS_FILE,
    RESERVED_IDS,
    TOKENIZER_FILE,
    Reserved,
    Tokenizer,
    byte_level_bpe,
    encodable,
)
from k3.errors import UserError

# Learn a vocabulary.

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


# Another model's tokenizer as K3's: the same ids for text, and K3's reserved ids after them.


def adopt_tokenizer(folder: Path, vocab_size: int, name: str) -> Tokenizer:
    """Its special tokens, and the ids up to `vocab_size`, become ones that no text yields."""
    path = folder / TOKENIZER_FILE
    if not path.exists() and not (folder / RANKS_FILE).exists():
        raise UserError(f"{name}: holds neither {TOKENIZER_FILE} nor {RANKS_FILE}")
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        added = {token["content"]: token["id"] for token in stored.get("added_tokens", [])}
        if stored and not {Reserved.BOS.spelling, Reserved.END_OF_MSG.spelling} <= added.keys():
            return _foreign(stored, vocab_size, name)
    except UserError:
        raise
    except Exception as error:  # The library has no narrower type.
        raise UserError(f"{name}: not a tokenizer: {error!r}") from None
    tokenizer = Tokenizer.load(folder)
    if tokenizer.vocab_size != vocab_size:
        raise UserError(f"{name}: it has {tokenizer.vocab_size} ids; set model.vocab_size to that")
    return tokenizer


def _foreign(stored: dict[str, Any], vocab_size: int, name: str) -> Tokenizer:
    stored = json.loads(tokenizers.Tokenizer.from_str(json.dumps(stored)).to_str())
    if stored["model"]["type"] != "BPE" or (stored["decoder"] or {}).get("type") != "ByteLevel":
        raise UserError(f"{name}: not a byte-level BPE, such as GPT-2's, Llama 3's or Qwen's")
    vocab, ordinary = stored["model"]["vocab"], vocab_size - RESERVED_IDS
    if (needed := max(vocab.values()) + 1) > ordinary:
        raise UserError(
            f"{name}: its {needed} ids and K3's {RESERVED_IDS} reserved ones need a "
            f"model.vocab_size of at least {needed + RESERVED_IDS}"
        )
    free = sorted(set(range(ordinary)) - set(vocab.values()))
    vocab |= {f"<|unused_{token}|>": token for token in free}
    stored.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(stored)))
