"""Damaged replies in every form. `K3_FUZZ_ROUNDS=5000` makes a search of it."""

import functools
import json
import os
from itertools import compress
from random import Random

import pytest

from k3.chat import message_to_openai, messages_from_openai
from k3.errors import UserError
from k3.records.message import Message, Tool, ToolCall
from tests.chat.templates import STYLES, renderer_for, shipped, shipped_response_template

ROUNDS = int(os.environ.get("K3_FUZZ_ROUNDS", 40))
FORMS = ["k3", "chatml", "headers", "instruct", "roles", "qwen3_5_think", "glm4_7", "gptoss"]
FORMS += ["mistral_medium_3_5", "lfm2_2_5", "olmo3_instruct", "gemma4_v5"]
TOOLS = [Tool("get", "Gets.", {"type": "object", "properties": {"a": {"type": "string"}}})]
ASKED = Message("user", "Hi")
CALL = ToolCall("get", {"a": 'x "é"', "b": [1, {"c": None}], "d": 5}, "abcdefgh1")
SCRAPS = [*"{}[]()<>\"'\\,:= \n\0", "\\ud800", "1e999", "NaN", "-", "null", "**", "\ufdd10\ufdee"]
SCRAPS += ["[" * 70 + "]" * 70, "9" * 4400, "\ufdd0\ufdef", "1j", "\r\n"]
TEMPLATES_OWN_RULES = (
    "both content and thinking in an assistant message with tool calls",
    "Assistant message must have a string",
    "arguments must be a JSON object",
)
"""What gpt-oss, Mistral and Gemma refuse in a history. An episode never renders its own again."""


@functools.cache
def published(name):
    declared = name == "gemma4_v5" and {"response_template": shipped_response_template("gemma4")}
    return renderer_for(STYLES.get(name) or shipped(name), name == "instruct", **declared or {})


@pytest.fixture(params=FORMS)
def renderer(request, chat):
    return chat if request.param == "k3" else published(request.param)


def sampled(chat, reply):
    shown = chat.render([ASKED, reply], tools=TOOLS, prompt=False)
    return list(compress(shown.tokens, shown.mask))


def damaged(chat, rng, rounds):
    said = [Message("assistant", "Voilà 中", "Hm."), Message("assistant", "", "Hm.", (CALL,))]
    seeds, scraps = [sampled(chat, reply) for reply in said], [*map(chat.encode, SCRAPS)]
    for _ in range(rounds):
        tokens = list(seeds[rng.random() < 0.8])
        for _ in range(rng.randint(1, 3)):
            source, at = rng.choice(seeds), rng.randrange(len(tokens) + 1)
            start, anything = (
                rng.randrange(len(source)),
                rng.randrange(chat.tokenizer.vocab_size + 9),
            )
            choices = [
                [],
                rng.choice(scraps),
                source[start : start + rng.randrange(40)],
                [anything],
            ]
            tokens[at : at + rng.choice([0, 0, 1, 2, 9])] = rng.choice(choices)
        yield tokens


def check(chat, tokens):
    reply, parser = chat.parse(tokens, tools=TOOLS), chat.parser(tools=TOOLS)
    deltas = [parser.feed([token]) for token in tokens] + [parser.feed([], final=True)]
    message = reply.message
    assert parser.reply() == reply
    assert "".join(delta.content for delta in deltas) == message.text
    assert "".join(delta.thinking for delta in deltas) == message.thinking
    assert tuple(call for delta in deltas for call in delta.tool_calls) == message.tool_calls
    assert 0 <= reply.thinking_tokens <= len(tokens)
    # What was read can be stored, and the episode and the conversation can go on from it.
    stored = json.dumps(message_to_openai(message), ensure_ascii=False, allow_nan=False).encode()
    (again,) = messages_from_openai([json.loads(stored)])
    assert again.text == message.text and len(again.tool_calls) == len(message.tool_calls)
    answers = [Message("tool", "1") for _ in message.tool_calls] or [ASKED]
    assert chat.continuation(message, answers, tools=TOOLS).tokens
    try:
        assert chat.render([ASKED, again, *answers], tools=TOOLS).tokens
    except UserError as error:
        assert any(rule in str(error) for rule in TEMPLATES_OWN_RULES)


def test_any_reply_is_read_the_same_in_any_chunks_and_can_be_stored_and_answered(renderer):
    for tokens in damaged(renderer, Random(0), ROUNDS):
        check(renderer, tokens)


FOUND = {
    "half a character": '"\\ud800"',
    "deep nesting": "[" * 600 + "]" * 600,
    "a number too long to print": "9" * 4400,
    "the renderer's own marks": '"\ufdd10\ufdee"',
}


@pytest.mark.parametrize("value", FOUND)
def test_arguments_that_once_broke_what_follows_a_reply(renderer, value):
    call = ToolCall("get", {"b": [4321]}, "abcdefgh1")
    tokens = sampled(renderer, Message("assistant", "", "Hm.", (call,)))
    start = next(at for at in range(len(tokens)) if renderer.decode(tokens[at:]).startswith("4321"))
    end = next(at for at in range(start, len(tokens)) if "4321" in renderer.decode(tokens[:at]))
    check(renderer, tokens[:start] + renderer.encode(FOUND[value]) + tokens[end:])
