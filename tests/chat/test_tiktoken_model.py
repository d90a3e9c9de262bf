import base64
import random
from itertools import product

import pytest
import tiktoken

from k3.chat import Tokenizer
from k3.chat.vocabulary import KIMI_PATTERN
from k3.errors import UserError

BYTES = [bytes([byte]) for byte in range(256)]


def write_release(folder, tokens, pattern=KIMI_PATTERN):
    """Writes the two files, and returns what tiktoken makes of the same vocabulary."""
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text(
        "raise SystemExit('this file must not run')\n"
        "class TikTokenTokenizer:\n"
        f"    pat_str = '|'.join({pattern.split('|')!r})\n"
    )
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def test_learned_vocabulary_encodes_as_tiktoken_does(tokenizer, corpus, tmp_path):
    reference = write_release(tmp_path, tokenizer.token_bytes[:-256])
    ours = Tokenizer.load(tmp_path)
    rng = random.Random(0)
    scraps = [*"aEé中々〇ひДǅ٣\u0301²1 \t\r\n\u00a0\u3000\x85\x1c'.🚀\ud800", "'S", "self", "[BOS]"]
    texts = corpus + ["".join(rng.choices(scraps, k=20)) for _ in range(500)]

    assert ours.encode_batch(texts) == [reference.encode_ordinary(text) for text in texts]
    assert ours.bos == reference.n_vocab


@pytest.mark.parametrize("seed", range(5))
def test_arbitrary_ranks_encode_as_tiktoken_does_also_after_saving(seed, tmp_path):
    """Here tokens outrank their own parts, split in several ways, or cannot be merged at all."""
    rng = random.Random(seed)
    words = [bytes(word) for length in range(2, 7) for word in product(b"ab", repeat=length)]
    reference = write_release(tmp_path, BYTES + rng.sample(words, 60), pattern=r"\w+|\W")
    converted = Tokenizer.load(tmp_path)
    converted.save(tmp_path / "saved")
    texts = ["".join(rng.choices("aaabbb ", k=40)) for _ in range(200)]

    expected = [reference.encode_ordinary(text) for text in texts]
    assert converted.encode_batch(texts) == expected
    assert Tokenizer.load(tmp_path / "saved").encode_batch(texts) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tiktoken.model", "YQ== 0\nversion https://git-lfs\n", "line 2: expected a base64"),
        ("tiktoken.model", "YQ== 0\nYg== 2\n", "no gap"),
        ("tiktoken.model", "YQ== 0\n", "the byte 0x00 has no token"),
        ("tokenization_kimi.py", None, "No such file"),
        ("tokenization_kimi.py", "class :", "not Python"),
        ("tokenization_kimi.py", "pattern = 'a'", "nothing is assigned to pat_str"),
        ("tokenization_kimi.py", "\npat_str = input()", "line 2: pat_str must be a literal"),
        ("tokenization_kimi.py", "pat_str = '('", "line 1: pat_str is not a pattern"),
    ],
)
def test_damaged_release_is_refused_by_name(tmp_path, name, text, cause):
    write_release(tmp_path, BYTES)
    (tmp_path / name).unlink()
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        Tokenizer.load(tmp_path)
