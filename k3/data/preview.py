"""Records as the pipeline reads them, in a form to show."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from statistics import mode
from typing import Any, Literal

from k3.chat.markup import render_spans, render_text
from k3.chat.openai import message_to_openai, tool_to_openai
from k3.data.read import conversations, problems
from k3.data.read.documents import document_files, source_documents
from k3.data.read.fields import (
    ANSWER,
    CALLS,
    CHOICES,
    CHOSEN,
    PROMPT,
    QUESTION,
    REJECTED,
    REPLY,
    TESTS,
    TEXT,
    TOOLS,
    TURNS,
    Broken,
    FileRecord,
    Place,
)
from k3.data.read.records import Reading, file_records, holds_records, parsed, source_records

RecordKind = Literal["text", "chat", "tasks", "prompts"]

_OF_A_TASK = {*TESTS, *ANSWER, *CHOICES, "reward_model"} - {"output", "label", "target"}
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


def detect_kind(source: str, reading: Reading) -> RecordKind:
    """What most of the first records look like."""
    if set(reading.columns.values()) - {"ignore"} == {"text"}:
        return "text"
    tables = [file for file in document_files(source)[0] if holds_records(file)]
    known = reading.keys({*conversations.KEYS, *problems.KEYS, *TEXT})
    records = islice(file_records(tables[0], known), 100) if tables else ()
    readable = (r.with_columns(reading.columns) for r in records if isinstance(r, FileRecord))
    kinds = (_kind(r.fields.keys() - r.columns.keys() | set(r.columns.values())) for r in readable)
    return mode([kind for kind in kinds if kind] or ["text"])


def _kind(keys: set[str]) -> RecordKind | None:
    calls = keys & set(CALLS) or (keys & set(TOOLS) and "answers" in keys)
    if calls or keys & {*TURNS, *CHOSEN, *REJECTED, "contents"}:
        return "chat"
    if keys & set(QUESTION) and keys & _OF_A_TASK:
        return "tasks"
    if keys & set(PROMPT) and keys & set(REPLY):
        return "tasks" if "solution" in keys else "chat"
    return "text" if keys & set(TEXT) else "prompts" if keys & set(PROMPT) else None


def previews(source: str, kind: RecordKind, reading: Reading) -> Iterator[Preview | Broken]:
    if kind != "text":
        keys, parse, reason = {
            "chat": (conversations.KEYS, _chat, "not a conversation"),
            "tasks": (problems.KEYS, _task, "not a problem"),
            "prompts": (problems.KEYS, _prompt, "not a prompt"),
        }[kind]
        return parsed(source_records(source, reading.keys(keys)), parse, reason, reading)
    return (
        found if isinstance(found, Broken) else Preview(found.place, [(found.text, False)])
        for found in source_documents(source, reading)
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
    cause = "labelled as a bad example" if chat.undesirable else "no assistant tokens"
    notes = {} if data["trained"] else {"warning": f"{cause}, so it is not trained on"}
    if chat.tools:
        data["tools"] = [tool_to_openai(tool) for tool in chat.tools]
    if chat.rejected:
        notes["rejected_text"] = render_text(chat.rejected, **settings)
        data["rejected"] = [message_to_openai(message) for message in chat.rejected]
    return Preview(chat.place, spans, notes, data)


def _task(record: FileRecord) -> Preview:
    problem = problems.problem_of(record)
    shown = ("answer", "working", "entry_point", "tests", "solution")
    notes = {key: value for key in shown if (value := getattr(problem, key, ""))}
    if isinstance(problem, problems.ProblemRecord):
        problems.documents_of(record)
        if problem.earlier:
            notes["earlier"] = "\n".join(f"{m.role}: {m.text}" for m in problem.earlier)
        if problem.answers[1:]:
            notes["also_accepted"] = "\n".join(problem.answers[1:])
        if len(problem.answer) > problems.LONGEST_ANSWER:
            record.doubts["an answer is too long to compare, and environments set it aside"] = ""
    return Preview(problem.place, [(problem.question, False)], notes)


def _prompt(record: FileRecord) -> Preview:
    row = problems.prompt_of(record)
    text = "\n".join(f"{message.role}: {message.text}" for message in row.messages)
    notes = {"columns": ", ".join(sorted(row.columns))} if row.columns else {}
    return Preview(row.place, [(text, False)], notes, {"prompt": row.prompt})
