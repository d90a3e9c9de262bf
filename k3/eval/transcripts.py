"""A few episodes to read."""

import json
from collections.abc import Iterator

from k3.eval.environments import Marks, by_environment
from k3.eval.exam import Exam
from k3.records.message import Message
from k3.records.results import Transcript, Turn

CHARACTERS = 4000
TURNS = 40


def transcripts(exam: Exam, marks: Marks) -> Iterator[Transcript]:
    """Of each environment: its first problem at every effort, and its first failure at `max`."""
    for label, places in by_environment(exam).items():
        worst = min(places, key=lambda place: marks.sampled["max"].attempts[place].reward)
        for effort, answers in marks.sampled.items():
            for place in sorted({places[0], worst} if effort == "max" else {places[0]}):
                attempt = answers.attempts[place]
                turns = [_turn(message) for message in attempt.messages]
                if (more := len(turns) - TURNS) > 0:
                    turns[TURNS // 2 : -TURNS // 2] = [Turn("system", f"[{more} more turns]")]
                tokens = int(attempt.written)
                yield Transcript(marks.domain, label, effort, attempt.reward, tokens, tuple(turns))


def _turn(message: Message) -> Turn:
    parts = (message.content,) if isinstance(message.content, str) else message.content
    lines = ["".join(part if isinstance(part, str) else "[picture]" for part in parts)]
    lines += [
        f"{c.name}({json.dumps(c.arguments, ensure_ascii=False)})" for c in message.tool_calls
    ]
    return Turn(message.role, _cut("\n".join(filter(None, lines))), _cut(message.thinking))


def _cut(text: str) -> str:
    # A tool's output may hold half of a surrogate pair, which JSON in UTF-8 cannot.
    text, half = text.encode(errors="replace").decode(), CHARACTERS // 2
    return text if len(text) <= CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
