"""Byte-level BPE as the `tokenizers` library spells it."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

# The library keeps tokens as strings, with one printable character standing for each byte.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_CHARACTER = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_TO_BYTE = {character: byte for byte, character in _TO_CHARACTER.items()}


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_TO_CHARACTER)


def unspell(token: str) -> bytes:
    return token.translate(_TO_BYTE).encode("latin-1")


def byte_level_bpe(model: models.BPE, pattern: str) -> tokenizers.Tokenizer:
    """Split text by `pattern`, and merge the bytes of each part with `model`."""
    bpe = tokenizers.Tokenizer(model)
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    return bpe


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair and UTF-8 cannot: it becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
