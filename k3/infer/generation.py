"""Text in, text out: the `generate` of a model that `k3.load` returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from k3.chat import Renderer, load_renderer, messages_from_openai
from k3.chat.images import patchify
from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model import CausalLM
from k3.records.message import Message
from k3.seeds import derive

Prompt = str | Sequence[Message] | Sequence[Mapping[str, Any]]


def generate(
    model: CausalLM,
    folder: Path,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    effort: str | None = None,
    seed: int = 0,
    chat: bool = True,
) -> str | list[str]:
    """The reply to a text or to a list of messages; to a list of those, a list of replies.

    Without `chat`, a text is continued as it stands.
    """
    if max_tokens < 1 or temperature < 0:
        raise UserError("max_tokens must be at least 1, and temperature at least 0")
    renderer = load_renderer(folder)
    is_one = isinstance(prompt, str) or any(isinstance(part, Mapping | Message) for part in prompt)
    prompts: list[Any] = [prompt] if is_one else list(prompt)
    requests = []
    for index, own in enumerate(prompts):
        tokens, images = _chat(renderer, own, effort) if chat else _plain(renderer, own)
        requests.append(Request(tokens, max_tokens, images, derive(seed, index)))
    stops = {*renderer.stop_ids, *([] if chat else [renderer.tokenizer.eos])}
    engine = BuiltinEngine(model, Compute(device=str(model.device)))
    written = [done.tokens for done in engine.generate(requests, Sampling(stops, temperature))]
    if chat:
        texts = [renderer.parse(ids).message.text for ids in written]
    else:
        texts = [renderer.decode([i for i in ids if i not in stops]) for ids in written]
    return texts[0] if is_one else texts


def _chat(renderer: Renderer, prompt: Any, effort: Any) -> tuple[Sequence[int], list[Any]]:
    messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    if not all(isinstance(message, Message) for message in messages):
        messages = messages_from_openai(list(messages), "prompt")
    rendered = renderer.render(messages, effort=effort or renderer.default_effort)
    return rendered.tokens, [patchify(image) for image in rendered.pictures]


def _plain(renderer: Renderer, prompt: Any) -> tuple[Sequence[int], list[Any]]:
    if not isinstance(prompt, str):
        raise UserError("without `chat`, a prompt must be text")
    return [renderer.tokenizer.bos, *renderer.encode(prompt)], []
