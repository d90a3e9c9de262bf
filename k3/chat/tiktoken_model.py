"""The released vocabulary, `tiktoken.model`, as a `tokenizers` BPE that encodes identically."""

import ast
import base64
from itertools import pairwise
from pathlib import Path

import tokenizers
from tokenizers import models

from k3.chat.byte_level import byte_level_bpe, spell
from k3.errors import UserError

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
