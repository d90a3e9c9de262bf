"""Answers on disk, so that an interrupted stage does not pay for them twice."""

import json
from collections.abc import Callable
from contextlib import suppress

from k3.artifacts.digest import digest
from k3.chat.openai import message_to_openai, messages_from_openai
from k3.language.request import Request
from k3.records.message import Message

VERSION = 1


class Memo:
    """One file an answer, so that any number of workers can share a folder or a bucket."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, self._root = fsspec.url_to_fs(url)

    def answer(self, request: Request, ask: Callable[[Request], Message]) -> Message:
        key = digest(request)
        folder = f"{self._root}/v{VERSION}/{key[:2]}"
        path = f"{folder}/{key}.json"
        # A file that a killed process left half written is no JSON, and is asked for again.
        with suppress(FileNotFoundError, ValueError):
            return messages_from_openai([json.loads(self._fs.cat_file(path))])[0]
        reply = ask(request)
        self._fs.makedirs(folder, exist_ok=True)
        self._fs.pipe_file(path, json.dumps(message_to_openai(reply)).encode())
        return reply
