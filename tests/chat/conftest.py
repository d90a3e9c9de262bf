import argparse
import inspect
import re
from collections.abc import Callable

import pytest

from k3.chat import ChatFormat, Tokenizer, train_tokenizer


@pytest.fixture(scope="session")
def corpus() -> list[str]:
    return [inspect.getsource(argparse)[:30_000], "中文 naïve 2024 think response " * 50]


@pytest.fixture(scope="session")
def tokenizer(corpus: list[str]) -> Tokenizer:
    return train_tokenizer(corpus, 1024)


@pytest.fixture(scope="session")
def chat(tokenizer: Tokenizer) -> ChatFormat:
    return ChatFormat(tokenizer)


@pytest.fixture(scope="session")
def tokens_of(tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    """Tokens from a shorthand: `<` is open, `</` close, `>` sep and `$` end_of_msg.

    `|` is no token, but ends a piece of text.
    """
    marks = {"<": tokenizer.open, "</": tokenizer.close, ">": tokenizer.sep}
    marks["$"] = tokenizer.end_of_msg

    def tokens(shorthand: str) -> list[int]:
        parts = re.split(r"(</|[<>$])|\|", shorthand)
        pieces = [[marks[p]] if p in marks else tokenizer.encode(p) for p in parts if p]
        return [token for piece in pieces for token in piece]

    return tokens
