import re

import pytest

from k3.chat import Delta, ReplyParser
from k3.records.message import Message, ToolCall

REPLY = (
    "Look it up.</think><response>One moment.</response><tools>"
    '<call tool="rain" index="1"><argument key="city" type="string">Oslo</argument>'
    '<argument key="days" type="number">2</argument></call>'
    '<call tool="wind" index="2"><json type="object">{"city":</json></call>'
    "</tools></message>$"
)
CALLS = (ToolCall("rain", {"city": "Oslo", "days": 2}), ToolCall("wind", '{"city":'))
MESSAGE = Message("assistant", "One moment.", "Look it up.", CALLS)


def test_reply_is_split_into_its_channels(chat, tokens_of):
    reply = chat.parse(tokens_of(REPLY))
    assert (reply.message, reply.well_formed) == (MESSAGE, True)
    assert reply.thinking_tokens == len(tokens_of("Look it up."))


def test_without_thinking_the_reply_starts_in_the_response(chat, tokens_of):
    reply = chat.parse(tokens_of("No.</response></message>$"), thinking=False)
    assert (reply.message, reply.well_formed) == (Message("assistant", "No."), True)
    assert reply.thinking_tokens == 0


@pytest.mark.parametrize("text", ["on and on", "on</thi", "on<response>No.</response></message>$"])
def test_thinking_that_never_closes_counts_every_token(chat, tokens_of, text):
    assert chat.parse(tokens_of(text)).thinking_tokens == len(tokens_of(text))


@pytest.mark.parametrize(
    "omitted",
    [
        *(tag.span() for tag in re.finditer(r"</\w+>|<response>|<tools>", REPLY)),
        (REPLY.index("</json>"), REPLY.index("$")),
    ],
)
def test_omitted_tag_is_a_fault_but_loses_nothing(chat, tokens_of, omitted):
    start, end = omitted
    reply = chat.parse(tokens_of(REPLY[:start] + REPLY[end:]))
    assert (reply.message, reply.well_formed) == (MESSAGE, False)


def test_truncated_reply_returns_only_its_finished_calls(chat, tokens_of):
    tokens = tokens_of(REPLY)
    call_ends = [len(tokens_of(REPLY[: tag.end()])) for tag in re.finditer("</call>", REPLY)]
    for length in range(len(tokens)):
        reply = chat.parse(tokens[:length])
        assert not reply.well_formed
        assert reply.message.tool_calls == CALLS[: sum(end <= length for end in call_ends)]
        assert MESSAGE.thinking.startswith(reply.message.thinking)
        assert MESSAGE.text.startswith(reply.message.text)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('index="2"', 'index="3"'),
        ('tool="wind"', 'tool=""'),
        (' index="1"', ""),
        ('key="days"', 'key="city"'),
        ('type="number"', 'type="boolean"'),
        ('type="number"', 'type="integer"'),
        ('type="object"', 'type="array"'),
        ("<response>", '<response lang="en">'),
        ("<response>", "<response >"),
        ("</think>", "</think"),
        ("<tools>", "<tools> "),
        ("<tools>", "<tools><note>"),
        ("<tools>", "<tools></tools><tools>"),
        ("One moment.", "One>moment."),
        ("</response>", "</response><think>more</think>"),
        ("$", "$more"),
        ("$", "$$"),
    ],
)
def test_any_departure_from_the_grammar_is_not_well_formed(chat, tokens_of, right, wrong):
    assert not chat.parse(tokens_of(REPLY.replace(right, wrong))).well_formed


@pytest.mark.parametrize("text", ["two", "NaN", "1e999", "9" * 5000, "[" * 5000], ids=range(5))
def test_value_that_is_not_json_stays_text(chat, tokens_of, text):
    reply = chat.parse(tokens_of(REPLY.replace(">2<", f">{text}<")))
    assert reply.message.tool_calls[0].arguments == {"city": "Oslo", "days": text}
    assert not reply.well_formed


def test_stray_ids_never_reach_the_text(chat, tokenizer, tokens_of):
    for stray in (tokenizer.eos, tokenizer.media_pad, tokenizer.vocab_size, -1):
        reply = chat.parse([stray, *tokens_of(REPLY)])
        assert (reply.message, reply.well_formed) == (MESSAGE, False)


def test_character_split_across_tokens_arrives_whole(tokenizer):
    parser = ReplyParser(tokenizer)
    deltas = [parser.feed([token]) for token in tokenizer.encode("🚀")]
    assert deltas == [Delta(), Delta(), Delta(), Delta(thinking="🚀")]


def test_unfinished_character_stays_out_of_the_next_channel(chat, tokenizer, tokens_of):
    tokens = tokenizer.encode("🚀")[:2] + tokens_of("</think><response>Up.</response></message>$")
    assert chat.parse(tokens).message == Message("assistant", "Up.", "\ufffd")
