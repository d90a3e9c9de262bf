"""Text to ids and back."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import tokenizers

from k3.chat.byte_level import encodable, unspell
from k3.chat.reserved import RESERVED_IDS, Reserved, reserved_spellings
from k3.chat.tiktoken_model import RANKS_FILE, read_tiktoken
from k3.errors import UserError

TOKENIZER_FILE = "tokenizer.json"
TRANSFORMERS_FILE = "tokenizer_config.json"


class Tokenizer:
    """A byte-level BPE, followed by the reserved ids.

    `bpe` knows only the ordinary tokens, which is why no text can encode to a reserved one.
    """

    def __init__(self, bpe: tokenizers.Tokenizer) -> None:
        self._bpe = bpe
        vocab: dict[str, int] = bpe.get_vocab()
        self.first_reserved = len(vocab)
        self.vocab_size = self.first_reserved + RESERVED_IDS
        self.token_bytes = [unspell(token) for token in sorted(vocab, key=vocab.__getitem__)]
        self.token_bytes += [name.encode() for name in reserved_spellings(self.first_reserved)]

        self.bos = self.first_reserved + Reserved.BOS
        self.eos = self.first_reserved + Reserved.EOS
        self.end_of_msg = self.first_reserved + Reserved.END_OF_MSG
        self.open = self.first_reserved + Reserved.OPEN
        self.close = self.first_reserved + Reserved.CLOSE
        self.sep = self.first_reserved + Reserved.SEP
        self.media_pad = self.first_reserved + Reserved.MEDIA_PAD
        self.pad = self.first_reserved + Reserved.PAD

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._bpe.encode(encodable(text)).ids
        return ids

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        encodings = self._bpe.encode_batch_fast([encodable(text) for text in texts])
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        """Reserved ids are spelt out, and bytes that are not UTF-8 become U+FFFD."""
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="replace")

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        whole = tokenizers.Tokenizer.from_str(self._bpe.to_str())
        whole.add_special_tokens(reserved_spellings(self.first_reserved))
        whole.save(str(folder / TOKENIZER_FILE), pretty=False)
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": Reserved.BOS.spelling,
            "eos_token": Reserved.EOS.spelling,
            "unk_token": Reserved.UNK.spelling,
            "pad_token": Reserved.PAD.spelling,
            "clean_up_tokenization_spaces": False,
        }
        (folder / TRANSFORMERS_FILE).write_text(json.dumps(settings, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        folder = Path(folder)
        if (folder / TOKENIZER_FILE).is_file():
            return cls(_read_ordinary_tokens(folder / TOKENIZER_FILE))
        if (folder / RANKS_FILE).is_file():
            return cls(read_tiktoken(folder))
        raise UserError(f"{folder}: no tokenizer: found neither {TOKENIZER_FILE} nor {RANKS_FILE}")


def _read_ordinary_tokens(path: Path) -> tokenizers.Tokenizer:
    try:
        whole = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library has no narrower type.
        raise UserError(f"{path}: not a tokenizer: {error}") from None
    stored = json.loads(whole.to_str())
    if stored["model"]["type"] != "BPE" or (stored["decoder"] or {}).get("type") != "ByteLevel":
        raise UserError(f"{path}: not a byte-level BPE")

    # Read from the file, because the library renumbers added tokens that leave gaps.
    added = json.loads(path.read_bytes()).get("added_tokens", [])
    ids = {token["content"]: token["id"] for token in added}
    first = ids.get(Reserved.BOS.spelling)
    if first is None:
        raise UserError(f"{path}: added_tokens: {Reserved.BOS.spelling} is missing")
    for token in Reserved:
        if ids.get(token.spelling, first + token) != first + token:
            raise UserError(
                f"{path}: added_tokens: {token.spelling} has the id {ids[token.spelling]}, "
                f"but K3 expects {first + token}"
            )

    vocab = {token: index for token, index in stored["model"]["vocab"].items() if index < first}
    if sorted(vocab.values()) != list(range(first)):
        raise UserError(f"{path}: vocab: the ids before {Reserved.BOS.spelling} have gaps")
    stored["model"]["vocab"] = vocab
    stored.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
    return tokenizers.Tokenizer.from_str(json.dumps(stored))
