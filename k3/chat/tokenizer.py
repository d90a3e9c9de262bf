"""K3's tokenizer: byte-level BPE, followed by 256 reserved ids."""

import ast
import base64
import json
from collections.abc import Iterable
from enum import IntEnum
from itertools import pairwise
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from k3.errors import UserError

# The 256 ids that end every vocabulary, and that no text can produce.

RESERVED_IDS = 256


class Reserved(IntEnum):
    """The named ones, by their offset from the first reserved id."""

    BOS = 0
    EOS = 1
    END_OF_MSG = 2
    OPEN = 3
    CLOSE = 4
    SEP = 5
    MEDIA_BEGIN = 18
    MEDIA_CONTENT = 19
    MEDIA_END = 20
    MEDIA_PAD = 21
    UNK = 254
    PAD = 255

    @property
    def spelling(self) -> str:
        if self in (Reserved.BOS, Reserved.EOS, Reserved.UNK, Reserved.PAD):
            return f"[{self.name}]"
        return f"<|{self.name.lower()}|>"


def reserved_spellings(first_id: int) -> list[str]:
    spellings = [f"<|reserved_token_{first_id + offset}|>" for offset in range(RESERVED_IDS)]
    for token in Reserved:
        spellings[token] = token.spelling
    return spellings


# Byte-level BPE as the `tokenizers` library spells it.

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


# The released vocabulary, `tiktoken.model`, as a `tokenizers` BPE that encodes identically.

RANKS_FILE = "tiktoken.model"
PATTERN_FILE = "tokenization_kimi.py"


def read_tiktoken(folder: Path) -> tokenizers.Tokenizer:
    pattern = _read_pattern(folder / PATTERN_FILE)
    ranks = _read_ranks(folder / RANKS_FILE)
    merges = [
        (spell(parts[0]), spell(parts[1]))
        for token in sorted(ranks, key=ranks.__getitem__)
        if len(parts := _before_last_merge(token, ranks)) == 2
    ]
    vocab = {spell(token): rank for token, rank in ranks.items()}
    # Like tiktoken, look a whole word up before merging anything.
    return byte_level_bpe(models.BPE(vocab, merges, ignore_merges=True), pattern)


def _before_last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The two parts that tiktoken joins into `token`, or more if merging never gets there.

    tiktoken joins the neighbours whose union ranks lowest. Whatever surrounds a token, its own
    bytes are joined in the same order, so this one pair is the only merge that it needs.
    """
    parts = [token[i : i + 1] for i in range(len(token))]
    while len(parts) > 2:
        unions = [ranks.get(left + right, len(ranks)) for left, right in pairwise(parts)]
        lowest = min(unions)
        if lowest == len(ranks):
            break
        at = unions.index(lowest)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise UserError(f"{path}: line {number}: expected a base64 token and a rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise UserError(f"{path}: the ranks must count from 0, with no gap and no token twice")
    for byte in range(256):
        if bytes([byte]) not in ranks:
            raise UserError(f"{path}: the byte {byte:#04x} has no token")
    return ranks


def _read_pattern(path: Path) -> str:
    """The file came with a download, so it is parsed and never run."""
    try:
        module = ast.parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; it holds {RANKS_FILE}'s pattern") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path}: not Python: {error}") from None
    for node in ast.walk(module):
        match node:
            case ast.Assign(targets=[ast.Name("pat_str")], value=value):
                place = f"{path}: line {node.lineno}"
                pattern = _literal_text(value, place)
                try:
                    tokenizers.Regex(pattern)
                except Exception as error:  # The library has no narrower type.
                    raise UserError(f"{place}: pat_str is not a pattern: {error}") from None
                return pattern
    raise UserError(f"{path}: nothing is assigned to pat_str")


def _literal_text(node: ast.expr, place: str) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(ast.Attribute(glue, "join"), [ast.List(parts) | ast.Tuple(parts)]):
            return _literal_text(glue, place).join(_literal_text(part, place) for part in parts)
    raise UserError(f"{place}: pat_str must be a literal string, or a join of literal strings")


# Text to ids and back.

TOKENIZER_FILE = "tokenizer.json"
TRANSFORMERS_FILE = "tokenizer_config.json"

# Marks of two noncharacters each, which a saved tokenizer removes.
HIDE = "\ufdd0\ufdef"
"""Inside the spelling of a special token, it makes that plain text."""
CUT = "\ufdd2\ufdef"
"""The text on either side of it is tokenised alone."""
_MARKS = {
    "normalizer": ("normalizers", {"type": "Replace", "pattern": {"String": HIDE}, "content": ""}),
    "pre_tokenizer": (
        "pretokenizers",
        {"type": "Split", "pattern": {"String": CUT}, "behavior": "Removed", "invert": False},
    ),
}
"""For two stages of tokenizer.json: the key of their steps, and the step that obeys a mark."""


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

    def is_special(self, token: int) -> bool:
        return token >= self.first_reserved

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
        stored = json.loads(self._bpe.to_str())
        for stage, (key, mark) in _MARKS.items():
            own = stored[stage] or {key: []}
            stored[stage] = {"type": "Sequence", key: [mark, *own.get(key, [own])]}
        whole = tokenizers.Tokenizer.from_str(json.dumps(stored))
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
    for stage, (key, mark) in _MARKS.items():
        if mark in (steps := (stored[stage] or {}).get(key, [])):
            steps.remove(mark)
            stored[stage] = stored[stage] if steps else None
    stored.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (TOKENIZER_FILE, RANKS_FILE, TRANSFORMERS_FILE))
