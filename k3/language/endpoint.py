"""A model behind an OpenAI-compatible endpoint."""

import logging
import os
import random
import time
from dataclasses import dataclass
from typing import Any

from k3.chat.openai import messages_from_openai
from k3.config.language import LanguageModelConfig
from k3.errors import UserError
from k3.language.request import LanguageModelError, Request, RequestRefused
from k3.records.message import Message

LONGEST_WAIT = 60.0
_ABOUT_THE_REQUEST = (400, 413, 422)
_PASSING = (408, 409, 425, 429)


@dataclass
class _Setback(Exception):
    cause: str
    retry_after: float = 0.0


class Endpoint:
    def __init__(self, config: LanguageModelConfig) -> None:
        assert config.url and config.model
        self.config, self.name = config, config.model
        self.url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"

    def answer(self, request: Request) -> Message:
        return self.complete(request)[0]

    def complete(self, request: Request) -> tuple[Message, dict[str, Any]]:
        """The reply, and the whole document that it came in."""
        tries = 0
        while True:
            try:
                return self._try(request)
            except _Setback as setback:
                if (tries := tries + 1) > self.config.retries:
                    raise LanguageModelError(
                        f"{self.url}: no answer in {tries} tries: {setback.cause}"
                    ) from None
                # The jitter keeps workers that failed together from returning together.
                wait = self.config.backoff_seconds * 2 ** (tries - 1) * random.uniform(0.75, 1.25)
                wait = min(LONGEST_WAIT, max(wait, setback.retry_after))
                logging.getLogger(__name__).warning(
                    "%s: %s; trying again in %.0f s", self.url, setback.cause, wait
                )
                time.sleep(wait)

    def _try(self, request: Request) -> tuple[Message, dict[str, Any]]:
        import requests

        key = self._key()
        try:
            response = requests.post(
                self.url,
                json=request,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=self.config.timeout_seconds,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise _Setback(type(error).__name__) from None
        status = response.status_code
        if status != 200:
            text = response.text.replace(key, "<key>") if key else response.text
            cause = f"status {status}: {' '.join(text.split())[:300]}"
            if status in _PASSING or status >= 500:
                after = response.headers.get("Retry-After", "")
                raise _Setback(cause, float(after) if after.isdecimal() else 0.0)
            if status in _ABOUT_THE_REQUEST:
                raise RequestRefused(f"{self.url}: {cause}")
            raise UserError(f"{self.url}: {cause}; check url, model and api_key_env")
        try:
            document = response.json()
            reply = document["choices"][0]["message"]
            return messages_from_openai([reply | {"role": "assistant"}], "reply")[0], document
        except (ValueError, LookupError, TypeError, UserError) as error:
            raise _Setback(f"the answer is no chat completion: {error!r}") from None

    def _key(self) -> str:
        name = self.config.api_key_env
        key = os.environ.get(name, "").strip() if name else ""
        if name and not key:
            raise UserError(f"api_key_env: the environment variable {name} is not set")
        return key
