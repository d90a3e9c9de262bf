"""What a reply says beyond its request. RL soon finds any verifier that forgets to ask."""

import re
from collections.abc import Sequence

from k3.records.message import Message

COPIED_RUN = 4
"""Words in a row that count as copied."""


def words(text: str) -> list[str]:
    """In lower case, and without punctuation or emphasis."""
    return re.findall(r"[^\W_]+(?:['’][^\W_]+)?", text.casefold())


def copied(request: str, reply: str) -> list[bool]:
    """For each word of the reply, whether it stands in a run that the request has too."""
    asked, said = words(request), words(reply)
    run = max(1, min(COPIED_RUN, len(asked)))
    runs = {tuple(asked[i : i + run]) for i in range(len(asked) - run + 1)}
    marks = [False] * len(said)
    for i in range(len(said) - run + 1):
        if tuple(said[i : i + run]) in runs:
            marks[i : i + run] = [True] * run
    return marks


def repeats_request(request: str, reply: str) -> bool:
    """Over half of the reply is copied from the request, or the reply holds nearly all of it."""
    ours, theirs = copied(request, reply), copied(reply, request)
    whole = len(theirs) > COPIED_RUN <= len(ours) and sum(theirs) >= 0.8 * len(theirs)
    return whole or 2 * sum(ours) > len(ours)


def repeats(conversation: Sequence[Message]) -> bool:
    """Whether the assistant's last turn repeats the user's turn before it."""
    request, verdict = "", False
    for message in conversation:
        if message.role == "user":
            request = message.text
        elif message.role == "assistant":
            verdict = repeats_request(request, message.text)
    return verdict
