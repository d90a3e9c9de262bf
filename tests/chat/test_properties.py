import json
from itertools import compress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from k3.chat import ReplyParser, message_to_openai, messages_from_openai
from k3.records.message import Message, ToolCall

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)

MARKUP = ["<|open|>", "<|sep|>", "<|end_of_msg|>", "<|media_pad|>", "[EOS]", '"', "&", "&quot;"]
texts = st.lists(st.text(max_size=6) | st.sampled_from(MARKUP), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
calls = st.builds(
    ToolCall,
    name=texts.map("f{}".format),
    arguments=st.dictionaries(texts, values, max_size=3) | texts.map("not JSON {}".format),
)
replies = st.builds(
    Message,
    role=st.just("assistant"),
    content=texts,
    thinking=texts.filter(lambda text: not text.isspace()),
    tool_calls=st.lists(calls, max_size=3).map(tuple),
)

TAGS = ["think", "response", "tools", "call", "argument", "json", "message"]
scraps = st.sampled_from(
    [
        *(f"<{tag}>" for tag in TAGS),
        *(f"</{tag}>" for tag in TAGS),
        '<call tool="f" index="1">',
        '<argument key="k" type="array">',
        *["<", "</", ">", "$", "[1]", "é🚀"],
    ]
)


def sampled(chat, message):
    rendered = chat.render([message], effort=None)
    return list(compress(rendered.tokens, rendered.mask))


@seeded
@given(message=replies)
def test_parsing_a_rendered_message_gives_it_back(chat, message):
    reply = chat.parse(sampled(chat, message))
    assert repr(reply.message) == repr(message)  # `==` would take True for 1, and ignore order.
    assert reply.well_formed
    assert reply.thinking_tokens == len(chat.tokenizer.encode(message.thinking))


@seeded
@given(message=replies)
def test_message_survives_openai_json(message):
    assert messages_from_openai(json.loads(json.dumps([message_to_openai(message)]))) == [message]


@seeded
@given(text=texts, name=texts, role=st.sampled_from(["system", "user", "tool"]))
def test_no_text_yields_a_reserved_token(chat, tokenizer, text, name, role):
    tokens = chat.render([Message(role, text, name=f"n{name}")], effort=None, prompt=False).tokens
    frame = [tokenizer.open, tokenizer.sep, tokenizer.close, tokenizer.sep, tokenizer.end_of_msg]
    assert [token for token in tokens if token >= tokenizer.bos] == frame
    body = tokens[tokens.index(tokenizer.sep) + 1 : tokens.index(tokenizer.close)]
    assert tokenizer.decode(body) == text


@settings(seeded, max_examples=200)
@given(parts=st.lists(scraps | st.integers(-1, 1024), min_size=8, max_size=40), thinking=...)
def test_streamed_deltas_add_up_to_the_parse_of_anything(chat, tokens_of, parts, thinking: bool):
    tokens = [t for part in parts for t in (tokens_of(part) if isinstance(part, str) else [part])]
    parser = ReplyParser(chat.tokenizer, thinking)
    deltas = [parser.feed([token]) for token in tokens]
    reply = chat.parse(tokens, thinking)

    assert parser.reply() == reply
    assert reply.message == Message(
        "assistant",
        "".join(delta.content for delta in deltas),
        "".join(delta.thinking for delta in deltas),
        tuple(call for delta in deltas for call in delta.tool_calls),
    )
    # Whatever was recovered can go back into the conversation.
    assert chat.parse(sampled(chat, reply.message)).well_formed


@seeded
@given(message=replies, data=st.data())
def test_dropping_any_reserved_token_is_noticed(chat, message, data):
    tokens = sampled(chat, message)
    reserved = [place for place, token in enumerate(tokens) if token >= chat.tokenizer.bos]
    del tokens[data.draw(st.sampled_from(reserved))]
    assert not chat.parse(tokens).well_formed
