"""English text: how requests say numbers and lists, and what a reply says beyond its request."""

import re
from collections.abc import Sequence

from k3.records.message import Message

COPIED_RUN = 4
"""Words in a row that count as copied."""
NEW_WORDS = 4
"""Different words with a meaning, none of them the request's, that a reply must bring."""

_GRAMMAR = """a about after all also am an and any are as at be because been before but by can could
did do does each for from had has have he her his how i if in into is it it's its just may me more
most much must my no not of on one only or our she should so some such than that the their them then
there these they this those to too up us very was we were what when where which while who why will
with would you your"""
_PATTER = """absolutely answer anything asked assist below certainly course else enjoy following
glad great happy hello help helpful helps here here's hi hope i'd i'll i'm information know let like
need note okay please provide question questions reply request requested response sorry sure text
thank thanks title topic write written yes"""
GRAMMAR, PATTER = frozenset(_GRAMMAR.split()), frozenset(_PATTER.split())


_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"


def spelled(number: int) -> str:
    """In letters, if it is small."""
    names = _NUMBERS.split()
    return names[number] if 0 <= number < len(names) else str(number)


def listing(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def words(text: str) -> list[str]:
    """In lower case, and without punctuation or emphasis."""
    return re.findall(r"[^\W_]+(?:['’][^\W_]+)?", text.casefold())


def content_words(text: str) -> list[str]:
    """Without English grammar, and without what an assistant says around an answer."""
    known = GRAMMAR | PATTER
    return [
        w for w in words(text.replace("’", "'")) if len(w) > 2 and w.isalpha() and w not in known
    ]


def says_something(request: str, reply: str, topic: str) -> bool:
    """Whether a reply is English about the topic, in words of its own. It may still be untrue."""
    said, new = words(reply), set(content_words(reply)) - set(words(request))
    stems = tuple(word.removesuffix("s")[:5] for word in content_words(topic) or words(topic))
    return (
        len(new) >= NEW_WORDS
        and any(word.startswith(stems) for word in said)
        and not GRAMMAR.isdisjoint(said)
        and 2 * len(set(said)) > len(said)
        and not any(copied(request, reply, COPIED_RUN + 2))
        and not repeats_request(request, reply)
    )


def copied(request: str, reply: str, run: int = COPIED_RUN) -> list[bool]:
    """For each word of the reply, whether it stands in a run that the request has too."""
    asked, said = words(request), words(reply)
    run = max(1, min(run, len(asked)))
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
