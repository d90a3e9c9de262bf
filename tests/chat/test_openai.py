import base64
import io
import re

import numpy as np
import PIL.Image
import pytest

from k3.chat import message_to_openai, messages_from_openai, tool_to_openai, tools_from_openai
from k3.errors import UserError
from k3.records.message import Image, Message, Tool, ToolCall

RAIN = {"type": "function", "function": {"name": "rain", "parameters": {"type": "object"}}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def assistant(*functions):
    return {"role": "assistant", "tool_calls": [{"function": function} for function in functions]}


def test_conversation_is_read_and_written_back_unchanged():
    call = {"id": "a", "type": "function", "function": {"name": "rain", "arguments": '{"c": "Å"}'}}
    conversation = [
        {"role": "system", "content": "", "tools": [RAIN]},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}], "name": "Ada"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "4 mm", "tool_call_id": "a"},
    ]
    messages = messages_from_openai(conversation)
    assert messages == [
        Message("system", tools=(Tool("rain", "", {"type": "object"}),)),
        Message("user", ("Rain?",), name="Ada"),
        Message("assistant", "", "Hm.", (ToolCall("rain", {"c": "Å"}, "a"),)),
        Message("tool", "4 mm", tool_call_id="a"),
    ]
    assert [message_to_openai(message) for message in messages] == conversation


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"role": "assistant", "content": None, "tool_calls": None}, Message("assistant")),
        (
            {"role": "assistant", "reasoning_content": "", "reasoning": "Hm."},
            Message("assistant", thinking="Hm."),
        ),
        (
            {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
            Message("assistant", tool_calls=(ToolCall("f", {}),)),
        ),
        ({"role": "developer", "content": "Be brief."}, Message("system", "Be brief.")),
        ({"role": "function", "name": "f", "content": "1"}, Message("tool", "1", name="f")),
        ({"role": "tool", "tool": "f", "name": "g"}, Message("tool", name="f")),
    ],
)
def test_other_spellings_are_understood(given, meant):
    assert messages_from_openai([given]) == [meant]


def test_each_call_keeps_exactly_its_own_arguments():
    given = [{"a": 1}, '{"b": null}', None, "", '{"a":', "[1]"]
    [message] = messages_from_openai([assistant(*({"name": "f", "arguments": a} for a in given))])
    read = [call.arguments for call in message.tool_calls]
    assert read == [{"a": 1}, {"b": None}, {}, {}, '{"a":', "[1]"]


def test_tool_is_read_with_or_without_its_wrapper():
    wrapped, bare = tools_from_openai([RAIN, RAIN["function"]])
    assert wrapped == bare == Tool("rain", "", {"type": "object"})
    assert [tool_to_openai(wrapped), tool_to_openai(bare)] == [RAIN, RAIN["function"]]
    assert tools_from_openai(None) == []


def test_data_url_becomes_an_image():
    file = io.BytesIO()
    PIL.Image.new("RGB", (3, 2), (9, 8, 7)).save(file, "PNG")
    url = "data:image/png;base64," + base64.encodebytes(file.getvalue()).decode()
    [message] = messages_from_openai([user(image(url), {"type": "image", "image": url})])
    assert [part.frames.tolist() for part in message.content] == [[[[[9, 8, 7]] * 3] * 2]] * 2


@pytest.mark.parametrize("shape", [(1, 5, 7, 3), (1, 5, 7, 4), (3, 5, 7, 3), (4, 5, 7, 4)])
def test_image_survives_openai_json(shape):
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    [message] = messages_from_openai([message_to_openai(Message("user", (Image(frames),)))])
    np.testing.assert_array_equal(message.content[0].frames, frames)


def test_image_is_never_read_from_a_path(tmp_path):
    path = tmp_path / "secret.png"
    PIL.Image.new("RGB", (1, 1)).save(path)
    for url in (str(path), path.as_uri()):
        with pytest.raises(UserError, match="nothing is fetched"):
            messages_from_openai([user(image(url))])


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("hello", ": expected an object, got 'hello'"),
        ({"content": "x"}, ".role: expected one of system, "),
        ({"role": ["user"]}, ".role: expected a string"),
        ({"role": "user", "content": 4}, ".content: expected a string, a list of parts or null"),
        (user({"type": "text"}), ".content[0].text: expected a string, got nothing"),
        (user({"type": "input_audio"}), ".content[0].type: expected text or image_url"),
        (user(image("data:image/png;base64,?")), ".content[0].image_url: not base64"),
        (user(image("data:image/png;base64,AAAA")), ".content[0].image_url: image: not in one"),
        (assistant({"arguments": "{}"}), ".tool_calls[0].function.name: expected a name"),
        (assistant({"name": "f", "arguments": 1}), ".tool_calls[0].function.arguments: expected"),
        (assistant({"name": "f"}) | {"role": "user"}, ": only an assistant's message"),
        ({"role": "user", "tools": [RAIN]}, ": only a system message"),
        (
            {"role": "system", "tools": [{"name": "f", "parameters": {"properties": ["a"]}}]},
            ".tools[0].parameters.properties: expected an object",
        ),
    ],
)
def test_mistake_is_named_by_its_path(message, error):
    with pytest.raises(UserError, match="^" + re.escape(f"messages[1]{error}")):
        messages_from_openai([user(), message])
