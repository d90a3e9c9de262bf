"""What training, evaluation and serving ask of a chat format: K3's XTML or a model's template."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from k3.records.message import Image, Message, Tool, ToolCall

ResponseFormat = Mapping[str, Any] | str


@dataclass(frozen=True)
class Rendered:
    """`mask` is true on the tokens that an assistant would sample."""

    tokens: list[int]
    mask: list[bool]
    images: list[Image]

    @property
    def pictures(self) -> list[Image]:
        """`images`, by its name in the first release."""
        return self.images


@dataclass(frozen=True)
class Reply:
    """`message` is what could be recovered, even if the reply is not `well_formed`."""

    message: Message
    well_formed: bool
    thinking_tokens: int

    def says(self, message: Message) -> bool:
        """Whether it is well formed and is `message`, but for ids and the space around texts."""
        gists = [
            (m.text.strip(), m.thinking.strip(), [(c.name, c.arguments) for c in m.tool_calls])
            for m in (self.message, message)
        ]
        return self.well_formed and gists[0] == gists[1]


@dataclass(frozen=True)
class Delta:
    """What some tokens added: only whole characters, and only whole calls."""

    thinking: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class TokenizerLike(Protocol):
    """Plain text to ids and back. No text encodes to a special token, and none is added."""

    vocab_size: int
    bos: int
    """What stands before a document: `eos`, in a vocabulary that has no token for it."""
    eos: int
    pad: int

    @property
    def token_bytes(self) -> Sequence[bytes]: ...

    def is_special(self, token: int) -> bool:
        """Also true of the ids by which a model's head is wider than the vocabulary."""

    def encode(self, text: str) -> list[int]: ...

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]: ...

    def decode(self, ids: Iterable[int]) -> str: ...


class StreamParser(Protocol):
    """Reads the tokens that follow the prompt for a reply, as they arrive. It never raises."""

    def feed(self, tokens: Iterable[int], final: bool = False) -> Delta:
        """`final` says that no more will come, so that nothing is held back any longer."""

    def reply(self) -> Reply:
        """The sum of the deltas so far: a character or a call that was cut short is left out."""


class Renderer(Protocol):
    tokenizer: TokenizerLike
    stop_ids: tuple[int, ...]
    """Any of them ends a reply, and is its last token."""
    default_effort: str | None
    """What to ask for on behalf of someone who names no effort."""

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        effort: str | None = ...,
        thinking: bool = True,
        prompt: bool = True,
        tool_choice: str | None = None,
        response_format: ResponseFormat | None = None,
        untrained: Collection[int] = (),
    ) -> Rendered:
        """With `prompt`, the tokens end where the assistant's next reply starts.

        An `effort` of None asks for none, and one left out is `default_effort`. `thinking` lets a
        model think that can. `untrained` numbers the assistant's turns to leave out of the mask.
        """

    def continuation(
        self,
        reply: Message,
        messages: Sequence[Message],
        *,
        thinking: bool = True,
        tools: Sequence[Tool] = (),
    ) -> Rendered:
        """What follows the sampled tokens of `reply`: `messages`, then the next prompt.

        `tools` are those that the conversation opened with.
        """

    def parser(self, thinking: bool = True, tools: Sequence[Tool] = ()) -> StreamParser:
        """Some forms need the declared `tools` to tell a call from text, or 1 from "1"."""

    def save(self, folder: Path | str) -> None: ...

    def parse(
        self, tokens: Iterable[int], thinking: bool = True, tools: Sequence[Tool] = ()
    ) -> Reply:
        parser = self.parser(thinking, tools)
        parser.feed(tokens, final=True)
        return parser.reply()

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(ids)
