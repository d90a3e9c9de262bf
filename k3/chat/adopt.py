"""Another model's tokenizer as K3's: the same ids for text, and K3's reserved ids after them."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from k3.chat.reserved import RESERVED_IDS, Reserved
from k3.chat.tiktoken_model import RANKS_FILE
from k3.chat.tokenizer import TOKENIZER_FILE, Tokenizer
from k3.errors import UserError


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
