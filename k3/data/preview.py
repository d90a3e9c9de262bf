"""Records as the pipeline reads them, in a form to show."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from statistics import mode
from typing import Any, Literal

from k3.chat.markup import render_spans, render_text
from k3.chat.openai import message_to_openai, tool_to_openai
from k3.data.read import conversations, problems
from k3.data.read.documents import TEXT_KEYS, document_files, source_documents
from k3.data.read.files import Broken, FileRecord, Place
from k3.data.read.records import file_records, holds_records, parsed, source_records

Kind = Literal["text", "chat", "tasks"]

_OF_A_TASK = {*problems.TESTS, *problems.ANSWER} - {"output", "label", "target"}
"""The last three hold an answer only in a file that is said to hold tasks."""


@dataclass(frozen=True)
class Preview:
    place: Place
    spans: list[tuple[str, bool]]
    """Its text, and whether each part is under a chat's loss."""
    notes: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """What only `--json` shows."""

    def document(self) -> dict[str, Any]:
        """Without the place, so that two savings of the same records compare equal."""
        return {"text": "".join(text for text, _ in self.spans), **self.notes, **self.data}


def detect_kind(source: str) -> Kind:
    """What most of the first records look like."""
    tables = [file for file in document_files(source)[0] if holds_records(file)]
    known = conversations.KEYS | problems.KEYS | set(TEXT_KEYS)
    records = islice(file_records(tables[0], known), 100) if tables else ()
    kinds = (_kind(set(record.fields)) for record in records if isinstance(record, FileRecord))
    return mode([kind for kind in kinds if kind] or ["text"])


def _kind(keys: set[str]) -> Kind | None:
    if keys & {*conversations.TURNS, *conversations.CHOSEN}:
        return "chat"
    if keys & set(problems.QUESTION) and keys & _OF_A_TASK:
        return "tasks"
    if keys & set(conversations.PROMPT) and keys & set(conversations.REPLY):
        return "tasks" if "solution" in keys else "chat"
    return "text" if keys & set(TEXT_KEYS) else None


def previews(source: str, kind: Kind, field: str | None = None) -> Iterator[Preview | Broken]:
    if kind == "chat":
        return parsed(source_records(source, conversations.KEYS), _chat, "not a conversation")
    if kind == "tasks":
        return parsed(source_records(source, problems.KEYS), _task, "not a problem")
    return (
        found if isinstance(found, Broken) else Preview(found.place, [(found.text, False)])
        for found in source_documents(source, field)
        if isinstance(found, Broken) or found.text.strip()
    )


def _chat(record: FileRecord) -> Preview:
    chat = conversations.conversation_of(record)
    settings = {"tools": chat.tools, "effort": chat.effort or "max", "prompt": False}
    spans, turn = [], -1
    for text, sampled in render_spans(chat.messages, **settings):
        turn += sampled
        spans.append((text, sampled and turn not in chat.untrained))
    data: dict[str, Any] = {"messages": [message_to_openai(message) for message in chat.messages]}
    data["trained"] = [text for text, trained in spans if trained]
    notes = {} if data["trained"] else {"warning": "no assistant tokens, so it is not trained on"}
    if chat.tools:
        data["tools"] = [tool_to_openai(tool) for tool in chat.tools]
    if chat.rejected:
        notes["rejected_text"] = render_text(chat.rejected, **settings)
        data["rejected"] = [message_to_openai(message) for message in chat.rejected]
    return Preview(chat.place, spans, notes, data)


def _task(record: FileRecord) -> Preview:
    problem = problems.problem_of(record)
    shown = ("answer", "working", "entry_point", "tests", "solution")
    notes = {key: value for key, value in asdict(problem).items() if key in shown and value}
    return Preview(problem.place, [(problem.question, False)], notes)
