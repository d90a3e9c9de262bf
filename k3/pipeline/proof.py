"""The proof of an export: it is opened in the runtime that it is for, and set against its source.

The source answers held-out conversations greedily. Each difference that the runtime is known to
have is then measured alone, and taken away. What is left must be no more than fp32's noise.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from random import Random
from typing import Any, Protocol

import torch
from torch import Tensor

from k3.chat import Renderer, TemplateRenderer, message_to_openai, tool_to_openai
from k3.chat.tokenizer import Reserved
from k3.config.compute import Compute
from k3.config.supervised import ConversationFiles
from k3.config.tasks import TasksConfig
from k3.data.clean.dedup import Words
from k3.data.read import conversations, records
from k3.data.read.fields import Broken
from k3.envs import Problem
from k3.envs.task import tasks_of
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model import CausalLM
from k3.records.batch import Batch
from k3.records.manifest import Manifest
from k3.records.message import Message, Tool
from k3.seeds import derive

CONVERSATIONS, PROMPT_TOKENS, REPLY_TOKENS = 8, 992, 32
CALIBRATION_TOKENS, PASSAGE_TOKENS = 4096, 128
RECORDS = 2000
"""Of a file, only the first are read."""
UNEXPLAINED = 1e-4
"""The most KL that may be left, in nats a token. llama.cpp's table for GELU alone costs some."""


@dataclass(frozen=True)
class Dialogue:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()

    def unanswered(self) -> "Dialogue":
        ends = [n for n, message in enumerate(self.messages, 1) if message.role != "assistant"]
        return replace(self, messages=self.messages[: max(ends, default=0)])


def _dialogue(*texts: str) -> Dialogue:
    roles: Any = ("user", "assistant") * len(texts)
    return Dialogue(tuple(map(Message, roles, texts)))


GENERAL = (
    _dialogue("What is 17 + 25?", "It is 42.", "Now halve it, and explain how."),
    _dialogue("Translate « où est la gare ? » into English.\n\nThen into 中文 🚆"),
    _dialogue("Write a Python function that reverses a list."),
    _dialogue("Why is the sky blue?"),
)
"""They make up the number of a recipe that holds out too few."""


@dataclass(frozen=True)
class Data:
    """A recipe's conversations, split as its stages split them."""

    train: list[Dialogue]
    held_out: list[Dialogue]

    @classmethod
    def of_file(cls, config: ConversationFiles) -> "Data":
        reading, data = records.Reading(config.columns), cls([], [])
        found = records.source_records(config.path, reading.keys(conversations.KEYS))
        read = records.parsed(found, conversations.conversation_of, "not a conversation", reading)
        tried = list(islice(read, RECORDS))
        for record in (record for record in tried if not isinstance(record, Broken)):
            request = next((m.text for m in record.messages if m.role == "user"), "")
            held = derive("held out", repr(Words(request).words)) / 2**63 < config.held_out
            (data.held_out if held else data.train).append(Dialogue(record.messages, record.tools))
        if not (data.train or data.held_out):
            raise UserError(
                f"{config.path}: holds no conversation: {next(iter(tried), 'is empty')}"
            )
        return data

    @classmethod
    def of_recipe(cls, ancestry: Sequence[Manifest], compute: Compute, train: bool) -> "Data":
        """From the stages' files and tasks, each in turn. Problems to `train` on only if asked."""
        files: dict[str, ConversationFiles] = {}
        domains: dict[str, Any] = {}
        for manifest in ancestry:
            settings: Any = manifest.config
            config = settings.get("config") or {}
            files |= {own["path"]: ConversationFiles(**own) for own in config.get("files", ())}
            if path := config.get("pairs"):  # These are split by another rule, so none is held out.
                files[path] = ConversationFiles(path=path, columns=config["columns"], held_out=0)
            domains |= settings.get("tasks") or {}
            domains |= {settings["domain"]: settings["task"]} if "task" in settings else {}
        parts: list[Data] = []
        try:
            parts += map(cls.of_file, files.values())
            for task in tasks_of(TasksConfig.model_validate(domains), compute.sandbox):
                drawn = task.sample(64, Random(0)) if train else []
                splits = (drawn, task.distinct("dev", CONVERSATIONS)[:CONVERSATIONS])
                parts.append(cls(*([_opening(p, compute) for p in own] for own in splits)))
        except (UserError, ValueError) as error:
            logging.getLogger(__name__).warning(
                "not all of the recipe's data can be read, and --data could name some: %s", error
            )
        return cls(_in_turn(p.train for p in parts), _in_turn(p.held_out for p in parts))


def _opening(problem: Problem, compute: Compute) -> Dialogue:
    env, messages = problem.start(compute.sandbox)
    with env:
        return Dialogue(tuple(messages), tuple(env.tools))


def _in_turn(lists: Iterable[list[Dialogue]]) -> list[Dialogue]:
    return [dialogue for some in zip_longest(*lists) for dialogue in some if dialogue]


def _rendered(
    chat: Renderer, dialogues: Iterable[Dialogue], longest: int
) -> Iterator[tuple[Dialogue, list[int]]]:
    """Those that are text, and short enough."""
    for dialogue in dialogues:
        messages = dialogue.messages
        if not messages or any(message.images or message.tools for message in messages):
            continue
        prompt = messages[-1].role != "assistant"
        tokens = chat.render(messages, tools=dialogue.tools, prompt=prompt).tokens
        if len(tokens) <= longest:
            yield dialogue, tokens


def _spells_markup(chat: Renderer, dialogue: Dialogue) -> bool:
    """k3 keeps such text as text, and other runtimes take it for special tokens."""
    text = "".join(message.text + message.thinking for message in dialogue.messages)
    if isinstance(chat, TemplateRenderer):
        return any(spelling in text for spelling in chat.tokenizer.markup.values())
    return any(token.spelling in text for token in Reserved)


def _longest_prompt(model: CausalLM) -> int:
    return min(PROMPT_TOKENS, model.context - REPLY_TOKENS) if model.context else PROMPT_TOKENS


def calibration_text(model: CausalLM, chat: Renderer, data: Data) -> list[list[int]]:
    """The model answers a prompt that has no answer, and writes passages where data runs out."""
    sequences, requests, room = [], [], CALIBRATION_TOKENS
    for dialogue, tokens in _rendered(chat, data.train, _longest_prompt(model)):
        if dialogue.messages[-1].role == "assistant":
            sequences.append(tokens)
        else:
            requests.append(Request(tokens, REPLY_TOKENS))
        if (room := room - len(tokens)) <= 0:
            break
    passage = Request([chat.tokenizer.bos], min(PASSAGE_TOKENS, _longest_prompt(model)))
    requests += [passage] * max(0, room // PASSAGE_TOKENS)
    replies = BuiltinEngine(model, Compute()).generate(requests, Sampling(chat.stop_ids))
    return sequences + [[*q.tokens, *a.tokens] for q, a in zip(requests, replies, strict=True)]


class Runtime(Protocol):
    def prompt(self, messages: list[Any], tools: list[Any] | None) -> list[int]:
        """The ids of a request in OpenAI's form."""

    def stops_at(self, token: int) -> bool: ...

    def logits(self, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
        """[reply, vocabulary]: before each of its tokens."""


@dataclass(frozen=True)
class Transformers:
    model: Any
    tokenizer: Any

    def prompt(self, messages: list[Any], tools: list[Any] | None) -> list[int]:
        encoded = self.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
        return list(encoded["input_ids"])

    def stops_at(self, token: int) -> bool:
        stops = self.model.generation_config.eos_token_id
        return token in (stops if isinstance(stops, list) else [stops])

    @torch.no_grad()
    def logits(self, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
        tokens = torch.tensor([[*prompt, *reply[:-1]]])
        logits: Tensor = self.model(tokens, attention_mask=torch.ones_like(tokens)).logits
        return logits[0, len(prompt) - 1 :]


def divergence(ours: Tensor, theirs: Tensor) -> float:
    """KL(ours ‖ theirs) a token, of logits: [tokens, vocabulary]."""
    total = 0.0
    for p, q in zip(ours.split(64), theirs.split(64), strict=True):
        p, q = p.double().log_softmax(1), q.double().log_softmax(1)
        total += float((p.exp() * (p - q)).sum())
    return max(total / len(ours), 0.0)  # In this order a NaN stays one.


@dataclass(frozen=True)
class Difference:
    name: str
    cause: str
    kl: float


@dataclass(frozen=True)
class Proof:
    runtime: str
    conversations: int
    tokens: int
    same_ids: int
    same_replies: int
    kl: float
    unexplained_kl: float
    known: Sequence[Difference] = ()
    baselines: Sequence[Difference] = ()

    @property
    def metrics(self) -> dict[str, float]:
        own = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        return own | {f"{d.name}_kl": d.kl for d in (*self.known, *self.baselines)}

    def markdown(self) -> str:
        rows = {
            "prompts with the same token ids": f"{self.same_ids} of {self.conversations}",
            "equal greedy replies": f"{self.same_replies} of {self.conversations}",
            "KL from the source": f"{self.kl:.2g}",
            **{f"KL of {own.cause} alone": f"{own.kl:.2g}" for own in self.known},
            "KL that is unexplained": f"{self.unexplained_kl:.2g}, of at most {UNEXPLAINED:g}",
            **{f"KL of {own.cause}, to compare": f"{own.kl:.2g}" for own in self.baselines},
        }
        text = (
            f"Opened again in {self.runtime}, and compared with the source on "
            f"{self.conversations} held-out conversations. A KL is in nats a token, over the "
            f"{self.tokens} tokens of the source's greedy replies.\n\n"
            "| check | result |\n|---|---|\n"
        )
        text += "".join(f"| {name} | {value} |\n" for name, value in rows.items())
        if self.same_ids < self.conversations:
            text += (
                "\nThe other prompts have the same text in other tokens: llama.cpp does not split "
                "words at capitals, nor text at the edges of K3's attributes.\n"
            )
        return text


@dataclass
class Comparison:
    """The source's greedy replies, along which all else is measured."""

    chat: Renderer
    dialogues: Sequence[Dialogue]
    prompts: Sequence[list[int]]
    replies: Sequence[list[int]]
    source: Tensor = field(init=False)
    """Its logits, as all others here: [tokens of all replies, vocabulary]."""

    @classmethod
    def of(cls, model: CausalLM, chat: Renderer, held_out: Sequence[Dialogue]) -> "Comparison":
        own = [dialogue.unanswered() for dialogue in held_out if not _spells_markup(chat, dialogue)]
        chosen = list(islice(_rendered(chat, own, _longest_prompt(model)), CONVERSATIONS - 2))
        chosen += list(_rendered(chat, GENERAL, _longest_prompt(model)))
        if not chosen:
            raise UserError("no conversation fits the model's context; export it with --no-proof")
        dialogues, prompts = zip(*chosen[:CONVERSATIONS], strict=True)
        requests = [Request(prompt, REPLY_TOKENS) for prompt in prompts]
        sampling = Sampling(chat.stop_ids, temperature=0)
        replies = BuiltinEngine(model, Compute()).generate(requests, sampling)
        comparison = cls(chat, dialogues, prompts, [reply.tokens for reply in replies])
        comparison.source = comparison.in_k3(model)
        return comparison

    def in_k3(self, model: CausalLM) -> Tensor:
        # As a K3 runs in `transformers`: MXFP8 would magnify any other order of summing.
        with torch.no_grad():
            rows = [
                model(Batch.of([prompt + reply[:-1]])).hidden[len(prompt) - 1 :]
                for prompt, reply in zip(self.prompts, self.replies, strict=True)
            ]
            logits: Tensor = model.lm_head(torch.cat(rows))
        return logits

    def in_runtime(self, runtime: Runtime) -> Tensor:
        return torch.cat(list(map(runtime.logits, self.prompts, self.replies)))

    def same_ids(self, runtime: Runtime, name: str, *, splits_otherwise: bool = False) -> int:
        """Fails on other ids, unless the runtime is known to split the same text otherwise."""
        chat, same = self.chat, 0
        if missed := [stop for stop in chat.stop_ids if not runtime.stops_at(stop)]:
            raise UserError(f"{name} would not end a reply at {chat.decode(missed[:1])}")
        for dialogue, ours in zip(self.dialogues, self.prompts, strict=True):
            messages = [self._entry(message) for message in dialogue.messages]
            theirs = runtime.prompt(messages, list(map(tool_to_openai, dialogue.tools)) or None)
            same += ours == theirs
            if ours != theirs and not (
                splits_otherwise and chat.decode(ours) == chat.decode(theirs)
            ):
                at = next(i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
                a, b = ([chat.decode([t]) for t in ids[at : at + 6]] for ids in (ours, theirs))
                raise UserError(f"{name} reads {b} from a prompt's token {at} on, and k3 reads {a}")
        return same

    def _entry(self, message: Message) -> dict[str, Any]:
        """Most templates take a call's arguments as an object, which is how servers pass them."""
        entry = message_to_openai(replace(message, content=message.text))
        if isinstance(self.chat, TemplateRenderer):
            for call, own in zip(entry.get("tool_calls", ()), message.tool_calls, strict=True):
                call["function"]["arguments"] = own.arguments
        return entry

    def verdict(
        self,
        runtime: str,
        same_ids: int,
        exported: Tensor,
        unexplained: float,
        known: Sequence[Difference] = (),
    ) -> Proof:
        if not unexplained <= UNEXPLAINED:
            raise UserError(
                f"in {runtime} the export is not the model: a KL of {unexplained:.2g} a token is "
                f"unexplained, where {UNEXPLAINED:g} would pass; --no-proof writes it all the same"
            )
        if not exported.isfinite().all():
            raise UserError(f"in {runtime} the export's logits overflow; try a wider --type")
        # Replies that agree on the likeliest token at every place are equal.
        agree = (exported.argmax(1) == self.source.argmax(1)).split(list(map(len, self.replies)))
        same, kl = sum(bool(own.all()) for own in agree), divergence(self.source, exported)
        return Proof(runtime, len(agree), len(exported), same_ids, same, kl, unexplained, known)
