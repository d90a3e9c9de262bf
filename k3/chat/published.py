"""A published model's tokenizer and Jinja template, with what people write kept as text."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import normalizers

from k3.chat.openai import tool_to_openai
from k3.chat.tokenizer import HIDE, encodable, unspell
from k3.errors import UserError
from k3.records.message import Message, Tool, ToolCall

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

GENERATION_FILE = "generation_config.json"

_ADDED_TAGS = "<think></think><tool_call></tool_call><tool_response></tool_response>"
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TransformersTokenizer:
    """Markup is the special tokens, and the other added tokens that the template uses as tags."""

    def __init__(self, original: "PreTrainedTokenizerFast") -> None:
        self.original = original
        self._backend: tokenizers.Tokenizer = original.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added, tags = self._backend.get_added_tokens_decoder(), f"{original.chat_template}"
        self._special = {index for index, token in added.items() if token.special}
        self.markup: dict[int, str] = {
            index: token.content
            for index, token in added.items()
            if token.special or (token.content[0] in "<[" and token.content in tags + _ADDED_TAGS)
        }
        self._any_markup = _spellings(self.markup.values())
        self._any_special = _spellings(self.markup[index] for index in self._special)
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.eos: int = original.eos_token_id
        self.bos: int = self.eos if original.bos_token_id is None else original.bos_token_id
        self.pad: int = self.eos if original.pad_token_id is None else original.pad_token_id

    @classmethod
    def load(cls, folder: Path) -> "TransformersTokenizer":
        from transformers import AutoTokenizer

        trusted = os.environ.get("K3_TRUST_REMOTE_CODE") == "1"
        try:
            original: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        except Exception as error:  # The library has no narrower type.
            raise UserError(f"{folder}: no tokenizer can be loaded from it: {error}") from None
        if not hasattr(original, "backend_tokenizer"):
            raise UserError(f"{folder}: {type(original).__name__} has no tokenizer.json form")
        if original.eos_token_id is None:
            raise UserError(f"{folder}: its tokenizer has no eos_token, so no text could end")
        return cls(original)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self._backend.to_str())["decoder"])
        table = [b""] * self.vocab_size
        for token, index in self._backend.get_vocab(with_added_tokens=False).items():
            if byte_level:
                table[index] = token.encode() if max(token, default="") > "Ń" else unspell(token)
            elif byte := _BYTE.fullmatch(token):
                table[index] = bytes.fromhex(byte[1])
            else:
                table[index] = token.replace("▁", " ").encode()
        for index, added in self._backend.get_added_tokens_decoder().items():
            text = added.content
            table[index] = (text if index in self.markup else text.replace("▁", " ")).encode()
        return table

    def is_special(self, token: int) -> bool:
        return token in self._special or not 0 <= token < self.vocab_size

    def encode(self, text: str) -> list[int]:
        return self.encode_markup(self.escape(text))[0]

    def encode_raw(self, text: str) -> list[int]:
        """As `transformers` would: with the tokens that it puts first, and markup as markup."""
        ids: list[int] = self._backend.encode(encodable(text)).ids
        return ids

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=False)
        return text

    def escape(self, value: Any, *, tags: bool = True) -> Any:
        """`value`, with no string in it spelling a special token, nor with `tags` other markup."""
        match value:
            case str():
                spellings = self._any_markup if tags else self._any_special
                return spellings.sub(rf"\g<0>{HIDE}", encodable(value))
            case dict():
                return {self.escape(key): self.escape(item) for key, item in value.items()}
            case list() | tuple():
                return [self.escape(item) for item in value]
        return value

    def encode_markup(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of a template's output, and where in `text` each token ends."""
        backend = self._unescaping if HIDE in text else self._backend
        encoding = backend.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        stored = json.loads(self._backend.to_str())
        for token in stored["added_tokens"]:
            token["normalized"] &= token["id"] not in self.markup
        backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
        steps = [normalizers.Replace(HIDE, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return backend


def _spellings(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each, so that spellings which overlap are all found."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        rests.setdefault(token[0], []).append(re.escape(token[1:]))
    choices = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile("|".join(choices) or "(?!)")


def declared_stops(folder: Path) -> list[int]:
    """The ids at which `transformers` would stop generating."""
    for path in (folder / GENERATION_FILE, folder / "config.json"):
        if path.exists():
            try:
                found = json.loads(path.read_bytes()).get("eos_token_id")
            except (ValueError, AttributeError) as error:
                raise UserError(f"{path}: not a JSON object: {error}") from None
            if found is not None:
                return found if isinstance(found, list) else [found]
    return []


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: TransformersTokenizer
    source: str
    text_arguments: bool = False
    """It wants a call's arguments as JSON text, as the OpenAI API has them."""
    short_ids: bool = False
    """It refuses a call's id unless that is nine letters or digits."""

    def apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        prompt: bool = False,
        **variables: Any,
    ) -> str:
        entries = list(self._entries(messages))
        declared = self.tokenizer.escape([tool_to_openai(tool) for tool in tools])
        try:
            text = self.tokenizer.original.apply_chat_template(
                entries,
                tools=declared or None,
                chat_template=self.source,
                add_generation_prompt=prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"messages: the model's chat template refuses them: {error}") from None
        return str(text)

    def _entries(self, messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
        escape, unanswered = self.tokenizer.escape, list[dict[str, Any]]()
        for place, message in enumerate(messages):
            if message.images:
                raise UserError(f"messages[{place}]: it shows an image, and the model reads text")
            late = [json.dumps(tool_to_openai(tool), ensure_ascii=False) for tool in message.tools]
            text = (
                "\n".join([message.text, "More tools:", *late]).lstrip() if late else message.text
            )
            # Data sets often spell an assistant's thinking or calls in its content, and mean them.
            entry = {
                "role": message.role,
                "content": escape(text, tags=message.role != "assistant"),
            }
            if message.name:
                entry["name"] = escape(message.name)
            if message.thinking.strip():
                entry["reasoning_content"] = entry["thinking"] = escape(message.thinking)
            if message.tool_calls:
                calls = enumerate(message.tool_calls)
                entry["tool_calls"] = [self._call(call, f"{place}.{i}") for i, call in calls]
                unanswered = list(entry["tool_calls"])
            elif message.role == "tool" and unanswered:
                named = message.tool_call_id and self._id(message.tool_call_id)
                call = next((c for c in unanswered if c["id"] == named), unanswered[0])
                unanswered.remove(call)
                entry |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            yield entry

    def _call(self, call: ToolCall, place: str) -> dict[str, Any]:
        arguments = call.arguments
        if self.text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = self.tokenizer.escape({"name": call.name, "arguments": arguments})
        call_id = self._id(call.id) if call.id else _short(place)
        return {"id": call_id, "type": "function", "function": function}

    def _id(self, given: str) -> str:
        fits = not self.short_ids or (len(given) == 9 and given.isalnum())
        return str(self.tokenizer.escape(given)) if fits else _short(given)


def _short(text: str) -> str:
    return hashlib.sha256(encodable(text).encode()).hexdigest()[:9]
