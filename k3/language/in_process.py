"""A model that runs in this process, through `transformers`."""

import functools
import re
import threading
from pathlib import Path
from typing import Any

from k3.artifacts.digest import digest, files_in
from k3.chat.arguments import read_arguments
from k3.config.extras import needs_extra
from k3.config.language import LanguageModelConfig
from k3.errors import UserError
from k3.language.request import Request, RequestRefused
from k3.records.message import Message, ToolCall

_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.DOTALL)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_ONE_AT_A_TIME = threading.Lock()
"""Sampling draws from PyTorch's global generator."""


class InProcess:
    def __init__(self, config: LanguageModelConfig) -> None:
        self.source = self.name = str(config.folder or config.model)
        if config.folder:
            # New weights in the same folder must not find the old ones' answers in a memo.
            files = [(name, path.stat()) for name, path in files_in(Path(config.folder))]
            self.name = digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in files])

    def answer(self, request: Request) -> Message:
        with _ONE_AT_A_TIME:
            tokenizer, model = _load(self.source)
            prompt = self._prompt(tokenizer, request)
            tokens = tokenizer(
                prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt"
            ).input_ids
            context = getattr(model.config, "max_position_embeddings", None) or 2**31
            if (room := context - tokens.shape[1]) <= 0:
                raise RequestRefused(
                    f"{self.source}: {tokens.shape[1]} tokens exceed its context of {context}"
                )
            written = _generate(model, tokens, min(room, request["max_tokens"]), request)
            return _message(tokenizer.decode(written, skip_special_tokens=True))

    def _prompt(self, tokenizer: Any, request: Request) -> str:
        messages, tools = request["messages"], request.get("tools")
        if not all(isinstance(message["content"], str) for message in messages):
            raise UserError(f"{self.source}: only a model behind a url can be shown pictures")
        if tools and "tools" not in str(tokenizer.chat_template):
            raise UserError(f"{self.source}: its chat template takes no tools")
        if not tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        return str(
            tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False
            )
        )


@functools.cache
def _load(source: str) -> tuple[Any, Any]:
    with needs_extra("transformers", f"running {source} in process"):
        import torch
        import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        gpu = torch.cuda.is_available()
        model = kind.from_pretrained(
            source, dtype="auto" if gpu else torch.float32, use_safetensors=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{source}: cannot be loaded: {str(error).splitlines()[0]}") from None
    return tokenizer, model.to("cuda" if gpu else "cpu")


def _generate(model: Any, tokens: Any, limit: int, request: Request) -> list[int]:
    import torch

    temperature, tokens = request["temperature"], tokens.to(model.device)
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    with torch.random.fork_rng(enabled="seed" in request):
        if "seed" in request:
            torch.manual_seed(request["seed"])
        (row,) = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=limit,
            do_sample=bool(temperature),
            **sampling,
        )
    return list(row[0 if model.config.is_encoder_decoder else tokens.shape[1] :].tolist())


def _message(text: str) -> Message:
    """Reads the `<think>` and `<tool_call>` tags that most open models write."""
    thought = _THOUGHT.match(text)
    calls = []

    def take(match: re.Match[str]) -> str:
        call = read_arguments(match[1])
        if isinstance(call, str) or not isinstance(call.get("name"), str):
            return match[0]
        calls.append(ToolCall(call["name"], call.get("arguments") or {}))
        return ""

    content = _CALL.sub(take, text[thought.end() if thought else 0 :]).strip()
    return Message("assistant", content, thought[1].strip() if thought else "", tuple(calls))
