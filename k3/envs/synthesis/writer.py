"""A language model that is asked for JSON."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from k3.language import LanguageModel, RequestRefused
from k3.records.message import Message

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Writer:
    model: LanguageModel
    concurrency: int = 8

    def text(self, instruction: str, seed: int, **material: object) -> str:
        """The corpus goes in as JSON in a message of its own, apart from the instruction."""
        messages = [
            Message("system", instruction),
            Message("user", json.dumps(material, ensure_ascii=False)),
        ]
        try:
            return self.model(messages, seed=seed).text
        except RequestRefused as error:
            logging.getLogger(__name__).warning("a request is skipped: %s", error)
            return ""

    def fields(self, instruction: str, seed: int, **material: object) -> dict[str, Any]:
        """The first object in the reply, whatever fence or prose surrounds it; else nothing."""
        reply = self.text(instruction, seed, **material)
        for brace in re.finditer(r'\{\s*"', reply):
            try:
                return dict(json.JSONDecoder(strict=False).raw_decode(reply, brace.start())[0])
            except (ValueError, RecursionError):
                continue
        return {}

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(work, items))
