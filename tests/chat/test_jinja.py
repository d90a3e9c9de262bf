"""K3's Jinja template, run by `transformers` on a saved folder, against our encoder."""

import json

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from k3.chat import ChatFormat, messages_from_openai, render_text, tools_from_openai
from k3.chat.jinja import chat_template
from k3.errors import UserError
from k3.records.message import Image, Message
from tests.chat.test_properties import seeded, texts, values

words = st.sampled_from(["get", "_id", "a.b", "x-", "items", "é", "7"]) | texts.map("f{}".format)
objects = st.dictionaries(words | texts, values, max_size=3)
spelt = st.builds(
    json.dumps, objects, ensure_ascii=st.booleans(), indent=st.sampled_from([None, 1])
)
functions = st.fixed_dictionaries({"name": words, "arguments": objects | spelt | texts})
ids = st.sampled_from(["a", "b", "c", None])
calls = st.fixed_dictionaries({"id": ids, "function": functions})
parameters = st.fixed_dictionaries({}, optional={"properties": objects})
bare = st.fixed_dictionaries(
    {"name": words}, optional={"description": texts, "parameters": parameters}
)
tools = st.lists(bare | bare.map(lambda f: {"type": "function", "function": f}), max_size=2)
parts = st.lists(texts.map(lambda text: {"type": "text", "text": text}), max_size=3)


def said(*roles, **optional):
    optional |= {"name": words, "content": st.none() | texts | parts}
    return st.fixed_dictionaries({"role": st.sampled_from(roles)}, optional=optional)


conversations = st.lists(
    said("user")
    | said("system", "developer", tools=tools)
    | said("assistant", reasoning_content=texts, tool_calls=st.lists(calls, max_size=3))
    | said("tool", tool_call_id=ids),
    min_size=1,
    max_size=6,
)
formats = st.sampled_from([None, "json_object", {"type": "text"}]) | objects.map(
    lambda schema: {"type": "json_schema", "json_schema": {"schema": schema}}
)
options = st.fixed_dictionaries(
    {},
    optional={
        "effort": st.sampled_from([None, "low", "high", "max"]),
        "thinking": st.booleans(),
        "tool_choice": st.sampled_from([None, "auto", "required", "none"]),
        "response_format": formats,
    },
)
HI = [{"role": "user", "content": "hi"}]
TWO_CALLS = [{"id": n, "function": {"name": f"f{n}", "arguments": '{"_x": 1e2}'}} for n in "ab"]
OUT_OF_ORDER = [{"role": "assistant", "tool_calls": TWO_CALLS}]
OUT_OF_ORDER += [{"role": "tool", "tool_call_id": n, "content": n} for n in "ba"]


@pytest.fixture(scope="module", params=["official", "short"])
def pair(request, tokenizer, tmp_path_factory):
    chat = ChatFormat(tokenizer, request.param)
    chat.save(folder := tmp_path_factory.mktemp("saved"))
    return chat, transformers.AutoTokenizer.from_pretrained(folder)


def agree(pair, messages, tools=(), prompt=True, **options):
    chat, theirs = pair
    variables = {"thinking_effort" if k == "effort" else k: v for k, v in options.items()}
    variables |= {"tools": list(tools), "add_generation_prompt": prompt}
    try:
        ours = chat.render(
            messages_from_openai(messages),
            tools=tools_from_openai([*tools]),
            prompt=prompt,
            **options,
        )
    except UserError:
        with pytest.raises(TemplateError, match="no call and no name"):
            theirs.apply_chat_template(messages, **variables)
        return
    rendered = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True, **variables)
    assert rendered["input_ids"] == ours.tokens
    assert rendered["assistant_masks"] == ours.mask


@seeded
@given(messages=conversations, tools=tools, prompt=st.booleans(), options=options)
@example(messages=OUT_OF_ORDER, tools=[], prompt=True, options={})
def test_any_conversation_has_the_encoders_ids_and_mask(pair, messages, tools, prompt, options):
    agree(pair, messages, tools, prompt, **options)


SCRAPS = [*'{}[],:"\\ \n-+.0e', '"a"', '"b":', "12", "1e999", "true", "null", "NaN", "\\n"]
SCRAPS += ["\\u00e9", "\\ud83d", "\\ude80", "\\u12", "\\x"]


@settings(seeded, max_examples=150)
@given(source=spelt, at=st.integers(0, 40), gap=st.integers(0, 2), scrap=st.sampled_from(SCRAPS))
@example(source='{"a": [-0, 0.10, 1E+2, {"b": "\\ud83d\\ude80\\/"}]}', at=0, gap=0, scrap=" ")
@example(source='{"a": ' + "[" * 63 + "1" + "]" * 63 + "}", at=0, gap=0, scrap=" ")
@example(source='{"a": ' + "[" * 64 + "1" + "]" * 64 + "}", at=0, gap=0, scrap=" ")
@example(source='{"a": 01}', at=0, gap=0, scrap=" ")
@example(source='{"a": 1},', at=0, gap=0, scrap=" ")
def test_arguments_in_damaged_json_are_read_as_the_encoder_reads_them(pair, source, at, gap, scrap):
    call = {"name": "f", "arguments": source[:at] + scrap + source[at + gap :]}
    agree(pair, [{"role": "assistant", "function_call": call}], effort=None)


def test_it_takes_the_switches_that_servers_pass(pair):
    def shown(**variables):
        return pair[1].apply_chat_template(HI, add_generation_prompt=True, **variables)

    assert shown(enable_thinking=False) == shown(reasoning_effort="none") == shown(thinking=False)
    assert shown(reasoning_effort="medium") == shown(thinking_effort="high") != shown()
    assert shown(reasoning_effort=None) == shown()
    with pytest.raises(TemplateError, match="low, high or max"):
        shown(thinking_effort="much")


def test_an_image_is_its_size_and_one_placeholder(pair):
    chat, theirs = pair
    parts = [
        {"type": "image", "width": 9, "height": 8},
        {"type": "text", "text": "?"},
    ]
    ours = Message("user", (Image(np.zeros((1, 8, 9, 3), np.uint8)), "?"))
    rendered = theirs.apply_chat_template([{"role": "user", "content": parts}])
    assert rendered["input_ids"] == chat.render([ours], prompt=False).tokens


def test_a_runtime_with_a_tokenizer_of_its_own_gets_no_marks():
    messages = [{"role": "user", "content": "[EOS]"}, *OUT_OF_ORDER]
    (text,), _ = render_jinja_template([messages], chat_template=chat_template())
    assert text == render_text(messages_from_openai(messages), prompt=False)


def test_saving_what_was_loaded_writes_the_same_files(chat, tmp_path):
    chat.save(tmp_path / "first")
    ChatFormat.load(tmp_path / "first").save(tmp_path / "second")
    for file in (tmp_path / "first").iterdir():
        assert file.read_bytes() == (tmp_path / "second" / file.name).read_bytes()
