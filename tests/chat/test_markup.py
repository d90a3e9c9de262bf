"""What the official encoder writes, with `<tag>`, `</tag>` and `$` for its reserved tokens."""

import numpy as np
import pytest

from k3.chat import render_text, text_pieces, tools_from_openai
from k3.errors import UserError
from k3.records.message import Image, Message, Tool, ToolCall

ASK = Message("user", "Rain?")
ASKED = '<message role="user">Rain?</message>$'
PROMPT = '<message role="assistant"><think>'
RAIN = Tool("rain", "Regn på", {"type": "object", "properties": {"day": {}, "city": {}}})
RAIN_JSON = (
    '```json\n[{"function":{"description":"Regn på","name":"rain","parameters":'
    '{"properties":{"city":{},"day":{}},"type":"object"}},"type":"function"}]\n```'
)
RAW_JSON = (
    "Your response must be raw JSON data without markdown code blocks (```json) or any "
    "additional formatting."
)
TWO_CALLS = Message("assistant", tool_calls=(ToolCall("f", {}, "a"), ToolCall("g", {}, "b")))


def written(messages=(), *, effort=None, prompt=False, **settings):
    text = render_text(messages, effort=effort, prompt=prompt, **settings)
    for name, mark in {"open": "<", "close": "</", "sep": ">", "end_of_msg": "$"}.items():
        text = text.replace(f"<|{name}|>", mark)
    return text


def option(kind, body):
    return f'<message role="system" type="{kind}">{body}</message>$'


def result(tool, index, body):
    return f'<message role="tool" tool="{tool}" index="{index}">{body}</message>$'


def test_turns_keep_their_thinking_and_end_with_the_prompt():
    call = ToolCall("rain", {"city": "Oslo"})
    messages = [ASK, Message("assistant", "", "Look it up.", (call,)), Message("tool", "4 mm")]
    assert written(messages, prompt=True) == (
        f"{ASKED}{PROMPT}Look it up.</think><response></response>"
        '<tools><call tool="rain" index="1"><argument key="city" type="string">Oslo</argument>'
        f"</call></tools></message>${result('rain', 1, '4 mm')}{PROMPT}"
    )


def test_thinking_off_drops_the_effort_and_every_think_channel():
    messages = [ASK, Message("assistant", "No.", "Dry.")]
    opened = '<message role="assistant"><response>'
    assert written(messages, effort="max", thinking=False, prompt=True) == (
        f"{ASKED}{opened}No.</response></message>${opened}"
    )


def test_blank_thinking_counts_as_empty():
    assert written([Message("assistant", " ", " \n")]) == (
        f"{PROMPT}</think><response> </response></message>$"
    )


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_name_follows_role_and_only_attributes_are_escaped(role):
    text = written([Message(role, '"&"', name='R&D "x"')])
    assert text.startswith(f'<message role="{role}" name="R&amp;D &quot;x&quot;">')
    assert '>"&"</' in text


@pytest.mark.parametrize(
    ("value", "kind", "body"),
    [
        ('a "b"\n', "string", 'a "b"\n'),
        (-7, "number", "-7"),
        (2.5, "number", "2.5"),
        (False, "boolean", "false"),
        (None, "null", "null"),
        ({"z": "å", "a": 1}, "object", '{"z": "å", "a": 1}'),
        ([1, "x"], "array", '[1, "x"]'),
    ],
)
def test_argument_states_its_type(value, kind, body):
    text = written([Message("assistant", tool_calls=(ToolCall("f", {"k": value}),))])
    assert f'index="1"><argument key="k" type="{kind}">{body}</argument></call>' in text


@pytest.mark.parametrize(
    ("arguments", "body"),
    [
        ('{"k":3}', '<argument key="k" type="number">3</argument>'),
        ('{"k":', '<json type="object">{"k":</json>'),
        (" ", ""),
    ],
)
def test_arguments_given_as_text_are_read_or_kept_whole(arguments, body):
    text = written([Message("assistant", tool_calls=(ToolCall("f", arguments),))])
    assert f'<call tool="f" index="1">{body}</call>' in text


def test_results_are_put_in_the_order_of_their_calls_and_take_their_names():
    late = Message("tool", "G", name="old", tool_call_id="b")
    text = written([TWO_CALLS, late, Message("tool", "F", tool_call_id="a")])
    assert text.endswith(result("f", 1, "F") + result("g", 2, "G"))


def test_one_unmatched_id_leaves_all_results_where_they_are():
    results = [Message("tool", "1", tool_call_id="b"), Message("tool", "2", name="h")]
    assert written([TWO_CALLS, *results]).endswith(result("f", 1, "1") + result("h", 2, "2"))


def test_repeated_id_means_its_first_call():
    calls = Message("assistant", tool_calls=(ToolCall("f", {}, "a"), ToolCall("g", {}, "a")))
    assert written([calls, Message("tool", "", tool_call_id="a")]).endswith(result("f", 1, ""))


def test_results_are_counted_from_the_last_assistant_turn():
    answer = Message("tool", "x")
    assert written([TWO_CALLS, answer, TWO_CALLS, answer, ASK, answer]).endswith(
        result("f", 1, "x") + ASKED + result("g", 2, "x")
    )


def test_result_without_a_call_needs_a_name():
    assert written([Message("tool", "x", name="f")]) == result("f", 1, "x")
    with pytest.raises(UserError, match=r"messages\[1\]: .*no call and no name"):
        written([ASK, Message("tool", "x")])


def test_lasting_options_come_first_and_those_of_one_request_last():
    text = written(
        [ASK],
        tools=[RAIN],
        effort="low",
        tool_choice="required",
        response_format={"type": "json_object"},
        prompt=True,
    )
    assert text == "".join(
        [
            option(
                "tool-declare",
                f"# Tools\nHere are the available tools, described in JSONSchema.\n\n{RAIN_JSON}",
            ),
            option(
                "thinking-effort",
                "`thinking_effort` guides on how much to think in your thinking channel (not "
                "including the response channel), supported values include `low`, `medium`, "
                "`high`, and `max`.\nNow the system is invoked with `thinking_effort=low`.",
            ),
            ASKED,
            option(
                "tool-choice",
                "The system is invoked with `tool_choice=required`.\n"
                "You MUST call tools in the next message.",
            ),
            option(
                "response-format",
                f"The system is invoked with `response_format=json_object`.\n{RAW_JSON}",
            ),
            PROMPT,
        ]
    )


def test_effort_is_max_by_default():
    assert "`thinking_effort=max`" in render_text([ASK])


def test_tools_can_be_forbidden():
    assert written(tool_choice="none") == option(
        "tool-choice",
        "The system is invoked with `tool_choice=none`.\n"
        "You MUST NOT call any tools in the next message.",
    )


def test_options_that_ask_for_nothing_write_nothing():
    assert written([ASK], tools=[], tool_choice="auto", response_format={"type": "text"}) == ASKED


@pytest.mark.parametrize("wrapper", ["schema", "json_schema", None])
def test_response_schema_is_unwrapped_and_sorted(wrapper):
    schema = {"type": "array", "items": {}}
    wanted = {"type": "json_schema", "json_schema": {wrapper: schema} if wrapper else schema}
    assert written(response_format=wanted) == option(
        "response-format",
        f"The system is invoked with `response_format=json_schema`.\n{RAW_JSON}\n"
        'The JSON data must match the following schema:\n```json\n{"items":{},"type":"array"}\n```',
    )


def test_late_tools_are_declared_where_they_appear():
    declared = option(
        "tool-declare",
        "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
        "You have access to all existing and extended tools.\n"
        f"Here are the specs for the extended tools.\n\n{RAIN_JSON}",
    )
    assert written([ASK, Message("system", tools=(RAIN,)), ASK]) == ASKED + declared + ASKED
    assert written([Message("system", "Use it.", tools=(RAIN,))]) == (
        declared + '<message role="system">Use it.</message>$'
    )


def test_declaration_gains_and_loses_no_key():
    tools = tools_from_openai([{"type": "function", "function": {"strict": True, "name": "f"}}])
    assert '\n[{"function":{"name":"f","strict":true},"type":"function"}]\n' in written(tools=tools)


def test_short_bodies_are_bare_values_and_signatures():
    tools = [RAIN, Tool("stop", "Ends it.", {})]
    settings = {"effort": "high", "tool_choice": "none", "response_format": "json_object"}
    assert written(bodies="short", tools=tools, **settings) == (
        option("tool-declare", "rain(day,city) stop()")
        + option("thinking-effort", "high")
        + option("tool-choice", "none")
        + option("response-format", "json")
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [("effort", "medium"), ("tool_choice", {"type": "function"}), ("response_format", "yaml")],
)
def test_unknown_option_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=f"^{key}: expected"):
        written(**{key: value})


def test_image_states_its_width_then_its_height():
    image = Image(np.zeros((1, 48, 64, 3), np.uint8))
    assert written([Message("user", ("a", image, "b"))]) == (
        '<message role="user">a<|media_begin|>image 64x48<|media_content|><|media_pad|>'
        "<|media_end|>b</message>$"
    )


def test_pieces_are_the_parts_of_tags_and_of_content():
    pieces = text_pieces([Message("user", ("a ", "", "b"))], effort=None, prompt=False)
    assert pieces == ["message", " role", '="', "user", '"', "a ", "b", "message"]
