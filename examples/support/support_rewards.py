"""A reward in TRL's form. Its arguments after `completions` are columns of prompts.jsonl."""

import re
from collections.abc import Callable

RULES: dict[str, Callable[[str, str], bool]] = {
    "mention": lambda reply, value: value in words(reply),
    "opening": lambda reply, value: words(reply)[:1] == [value.lower()],
    "short": lambda reply, value: len(words(reply)) <= int(value),
    "no-commas": lambda reply, _: "," not in reply,
    "question": lambda reply, _: reply.rstrip('"').endswith("?"),
    "exclamation": lambda reply, _: reply.rstrip('"').endswith("!"),
    "quoted": lambda reply, _: reply.startswith('"') and reply.endswith('"'),
    "lowercase": lambda reply, _: reply.islower(),
}


def obeys(
    prompts: list[str], completions: list[str], rule: list[str], value: list[str], topic: list[str]
) -> list[float]:
    """1 for a reply that keeps its rule and says something, and else 0."""
    rows = zip(prompts, map(str.strip, completions), rule, value, topic, strict=True)
    return [
        float(RULES[name](reply, argument) and ends(reply) and has_content(request, reply, subject))
        for request, reply, name, argument, subject in rows
    ]


def ends(reply: str) -> bool:
    """One that is cut off in mid-sentence does not."""
    return reply.rstrip('"').endswith((".", "!", "?"))


def has_content(request: str, reply: str, topic: str) -> bool:
    """Without this, RL soon learns to repeat the request, or to say nothing."""
    asked, said = words(request), words(reply)
    return (
        any(word.startswith(topic[:5]) for word in said)
        and len(set(said) - set(asked)) >= 6
        and runs(said).isdisjoint(runs(asked))
    )


def words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())


def runs(tokens: list[str], length: int = 4) -> set[tuple[str, ...]]:
    return {tuple(tokens[i : i + length]) for i in range(len(tokens) - length + 1)}
