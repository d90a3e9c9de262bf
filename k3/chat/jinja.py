"""K3's markup as a Jinja chat template, for runtimes that have no k3.

A runtime tokenises a template's output in one go, where `markup` tokenises each piece alone and
never reads a reserved token out of text. So in the few places where that differs, the template
writes a mark that the saved tokenizer obeys and removes.
"""

import json

from k3.chat import markup
from k3.chat.markup import Bodies
from k3.chat.openai import MAX_DEPTH
from k3.chat.tokenizer import CUT, HIDE

TEMPLATE_FILE = "chat_template.jinja"

_JSON = r"""
{%- macro compact(value) %}
    {%- if value is mapping %}
        {{- "{" }}
        {%- for key, item in value | dictsort(true) %}
            {{- ("" if loop.first else ",") ~ (key | tojson) ~ ":" ~ compact(item) }}
        {%- endfor %}
        {{- "}" }}
    {%- elif value is iterable and value is not string %}
        {{- "[" }}
        {%- for item in value %}{{ ("" if loop.first else ",") ~ compact(item) }}{% endfor %}
        {{- "]" }}
    {%- else %}
        {{- value | tojson }}
    {%- endif %}
{%- endmacro %}

{#- OpenAI's API gives a call's arguments as text, and Jinja has no filter that reads JSON. #}
{%- macro put(read, value) %}
    {%- if read.outer | length > max_depth %}
        {%- set read.valid = false %}
    {%- elif "key" in read.wants and value is string or "value" in read.wants %}
        {%- set read.wants = [":"] if "key" in read.wants else [",", read.closer] %}
        {%- set read.found = read.found + [value] %}
    {%- else %}
        {%- set read.valid = false %}
    {%- endif %}
{%- endmacro %}
{%- macro put_word(read, word) %}
    {%- set constants = {"true": true, "false": false, "null": none} %}
    {%- set parts = (word[1:] if word[0] == "-" else word).replace("E", "e").split("e") %}
    {%- set digits = parts[0].split(".") %}
    {%- set number = word | float(none) %}
    {%- if word in constants %}
        {{- put(read, constants[word]) }}
    {%- elif number is none or not (digits[0].isdigit() and digits[-1].isdigit())
        or digits[0][0] == "0" and digits[0] != "0" %}
        {%- set read.valid = false %}
    {%- elif parts | length == 1 and digits | length == 1 %}
        {{- put(read, word | int) }}
    {%- else %}
        {%- set read.valid = read.valid and number - number == 0 %}
        {{- put(read, number) }}
    {%- endif %}
{%- endmacro %}
{%- macro unescape(read) %}
    {%- set at = '"\\/bfnrt'.find(read.escape[0]) %}
    {%- if at >= 0 %}
        {%- set read.text, read.escape = read.text ~ '"\\/\b\f\n\r\t'[at], none %}
    {%- elif read.escape[0] != "u" or read.escape[1:].strip("0123456789abcdefABCDEF") %}
        {%- set read.valid = false %}
    {%- elif read.escape | length == 5 %}
        {%- set code = read.escape[1:] | int(0, 16) %}
        {%- if code // 1024 == 55 and read.high %}
            {%- set read.text = read.text[:-1] %}
            {%- set code = 65536 + read.high % 1024 * 1024 + code % 1024 %}
        {%- endif %}
        {%- set read.high = code if code // 1024 == 54 else 0 %}
        {%- set read.text = read.text ~ "%c" % (65533 if code // 2048 == 27 else code) %}
        {%- set read.escape = none %}
    {%- endif %}
{%- endmacro %}
{%- macro read_json(read, source) %}
    {%- set read.found, read.outer, read.closer, read.wants = [], [], "", ["value"] %}
    {%- set read.text, read.escape, read.high, read.word, read.valid = none, none, 0, "", true %}
    {%- for c in source ~ " " %}
        {%- if not read.valid %}
        {%- elif read.escape is not none %}
            {%- set read.escape = read.escape ~ c %}
            {%- set read.high = read.high if read.escape[0] == "u" else 0 %}
            {{- unescape(read) }}
        {%- elif read.text is not none and c == "\\" %}
            {%- set read.escape = "" %}
        {%- elif read.text is not none and c == '"' %}
            {{- put(read, read.text) }}
            {%- set read.text, read.high = none, 0 %}
        {%- elif read.text is not none %}
            {%- set read.text, read.high, read.valid = read.text ~ c, 0, c >= " " %}
        {%- elif c in "0123456789+-.Eaeflnrstu" %}
            {%- set read.word = read.word ~ c %}
        {%- else %}
            {{- put_word(read, read.word) if read.word else "" }}
            {%- set read.word = "" %}
            {%- if c == '"' %}
                {%- set read.text = "" %}
            {%- elif c in "{[" and "value" in read.wants %}
                {%- set read.outer = read.outer + [[read.found, read.closer]] %}
                {%- set read.found, read.wants = [], ["key", "}"] if c == "{" else ["value", "]"] %}
                {%- set read.closer = read.wants[1] %}
            {%- elif c not in read.wants %}
                {%- set read.valid = read.valid and c in " \t\n\r" %}
            {%- elif c in ",:" %}
                {%- set read.wants = ["key"] if c == "," and read.closer == "}" else ["value"] %}
            {%- else %}
                {%- set value = dict(read.found | batch(2)) if c == "}" else read.found %}
                {%- set read.found, read.closer = read.outer[-1] %}
                {%- set read.outer, read.wants = read.outer[:-1], ["value"] %}
                {{- put(read, value) }}
            {%- endif %}
        {%- endif %}
    {%- endfor %}
    {%- set read.valid = read.valid and read.text is none and not read.outer
        and read.found | length == 1 and read.wants[0] == "," and read.found[0] is mapping %}
{%- endmacro %}
"""

_MARKUP = r"""
{%- macro text(value) %}
    {{- value.replace("<|", "<" ~ hide ~ "|").replace("[BOS]", "[" ~ hide ~ "BOS]")
        .replace("[EOS]", "[" ~ hide ~ "EOS]").replace("[UNK]", "[" ~ hide ~ "UNK]")
        .replace("[PAD]", "[" ~ hide ~ "PAD]") }}
{%- endmacro %}
{%- macro attribute(key, value) %}
    {%- set plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789" %}
    {%- set edge = "" if value and value[0] in plain and value[-1] in plain else cut %}
    {{- " " ~ key ~ '="' ~ edge ~ text(value.replace("&", "&amp;").replace('"', "&quot;")) }}
    {{- edge ~ '"' }}
{%- endmacro %}
{%- macro element(tag, attributes, body) %}
    {{- "<|open|>" ~ tag ~ attributes ~ "<|sep|>" ~ body ~ "<|close|>" ~ tag ~ "<|sep|>" }}
{%- endmacro %}
{%- macro option(kind, body) %}
    {{- element("message", ' role="system"' ~ attribute("type", kind), text(body)) }}
    {{- "<|end_of_msg|>" }}
{%- endmacro %}
{%- macro speaker(role, name) %}
    {{- attribute("role", role) ~ (attribute("name", name) if name else "") }}
{%- endmacro %}
{%- macro content(parts) %}
    {%- if parts is string %}
        {{- text(parts) }}
    {%- elif parts %}
        {%- for part in parts %}
            {%- if part.type == "text" %}
                {{- "" if loop.first or loop.previtem.type != "text" else cut }}
                {{- text(part.text) }}
            {%- elif part.type not in ["image", "image_url"] %}
                {{- raise_exception("a part of a message is text or an image, not " ~ part.type) }}
            {%- elif part.get("width") %}
                {{- "<|media_begin|>image " ~ part.width ~ "x" ~ part.height }}
                {{- "<|media_content|><|media_pad|><|media_end|>" }}
            {%- else %}
                {{- "<|kimi_image_placeholder|>" }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- macro declare(declared, wording) %}
    {%- if bodies.short %}
        {%- set body %}
            {%- for tool in declared %}
                {%- set function = tool.get("function") or tool %}
                {%- set properties = (function.get("parameters") or {}).get("properties") or {} %}
                {{- ("" if loop.first else " ") ~ function.name ~ "(" }}
                {%- for key in properties %}{{ ("" if loop.first else ",") ~ key }}{% endfor %}
                {{- ")" }}
            {%- endfor %}
        {%- endset %}
        {{- option("tool-declare", body) }}
    {%- else %}
        {{- option("tool-declare", wording.replace("{}", compact(declared))) }}
    {%- endif %}
{%- endmacro %}
{%- macro arguments(given) %}
    {%- set read = namespace(valid=true, found=[given or {}]) %}
    {{- read_json(read, given.strip() or "{}") if given is string else "" }}
    {%- if not read.valid %}
        {{- element("json", ' type="object"', text(given)) }}
    {%- else %}
        {%- for key, value in read.found[0] | items %}
            {%- set kind = "string" if value is string else "boolean" if value is boolean
                else "number" if value is number else "null" if value is none
                else "object" if value is mapping else "array" %}
            {%- set written = text(value if value is string else value | tojson) %}
            {{- element("argument", attribute("key", key) ~ attribute("type", kind), written) }}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- macro reply_prompt(name) %}
    {{- "<|open|>message" ~ speaker("assistant", name) ~ "<|sep|>" }}
    {{- "<|open|>think<|sep|>" if thinks else "<|open|>response<|sep|>" }}
{%- endmacro %}
{%- macro reply(message, calls) %}
    {%- if thinks %}
        {%- set thought = message.get("reasoning_content") or message.get("reasoning") or "" %}
        {{- text(thought) if thought.strip() else "" }}
        {{- "<|close|>think<|sep|><|open|>response<|sep|>" }}
    {%- endif %}
    {{- content(message.get("content")) ~ "<|close|>response<|sep|>" }}
    {%- for each in calls %}
        {%- set function = each.get("function") or each %}
        {%- set named = attribute("tool", function.name) ~ ' index="' ~ loop.index ~ '"' %}
        {{- "<|open|>tools<|sep|>" if loop.first else "" }}
        {{- element("call", named, arguments(function.get("arguments"))) }}
        {{- "<|close|>tools<|sep|>" if loop.last else "" }}
    {%- endfor %}
    {{- "<|close|>message<|sep|><|end_of_msg|>" }}
{%- endmacro %}
{%- macro result(turn, message, name) %}
    {%- if not name and turn.answered >= turn.calls | length %}
        {{- raise_exception("a tool result has no call and no name") }}
    {%- endif %}
    {%- set called = {"name": name} if name else turn.calls[turn.answered] %}
    {%- set tool = (called.get("function") or called).name %}
    {%- set turn.answered = turn.answered + 1 %}
    {%- set named = ' role="tool"' ~ attribute("tool", tool) ~ ' index="' ~ turn.answered ~ '"' %}
    {{- element("message", named, content(message.get("content"))) ~ "<|end_of_msg|>" }}
{%- endmacro %}
{#- They follow the order of the calls if each names one. #}
{%- macro results(turn) %}
    {%- set seen = namespace(ids=[], matched=true) %}
    {%- for each in turn.calls %}{% set seen.ids = seen.ids + [each.get("id")] %}{% endfor %}
    {%- for message in turn.results %}
        {%- set id = message.get("tool_call_id") %}
        {%- set seen.matched = seen.matched and id and id in seen.ids %}
    {%- endfor %}
    {%- for each in (turn.calls if seen.matched else []) %}
        {%- if each.get("id") not in seen.ids[:loop.index0] %}
            {%- for message in turn.results if message.tool_call_id == each.get("id") %}
                {{- result(turn, message, (each.get("function") or each).name) }}
            {%- endfor %}
        {%- endif %}
    {%- endfor %}
    {%- for message in ([] if seen.matched else turn.results) %}
        {{- result(turn, message, message.get("tool") or message.get("name")) }}
    {%- endfor %}
    {%- set turn.results = [] %}
{%- endmacro %}
"""

_CONVERSATION = r"""
{{- declare(tools, bodies.tools) if tools else "" }}
{%- set asked = thinking_effort if thinking_effort is defined else reasoning_effort or "max" %}
{%- set effort = bodies.aliases.get(asked, asked) if asked else none %}
{%- if thinks and effort %}
    {%- if effort not in bodies.efforts %}
        {{- raise_exception("the effort is low, high or max, not " ~ effort) }}
    {%- endif %}
    {{- option("thinking-effort", bodies.efforts[effort]) }}
{%- endif %}
{%- set turn = namespace(calls=[], results=[], answered=0) %}
{%- for message in messages %}
    {%- set role = "system" if message.role == "developer" else message.role %}
    {%- if role in ["tool", "function"] %}
        {%- set turn.results = turn.results + [message] %}
        {{- results(turn) if loop.last or loop.nextitem.role not in ["tool", "function"] else "" }}
    {%- elif role == "assistant" %}
        {%- set older = [message.function_call] if message.get("function_call") else [] %}
        {%- set turn.calls = message.get("tool_calls") or older %}
        {%- set turn.answered = 0 %}
        {{- reply_prompt(message.get("name")) }}
        {%- generation %}{{ reply(message, turn.calls) }}{% endgeneration %}
    {%- elif role in ["system", "user"] %}
        {{- declare(message.tools, bodies.late_tools) if message.get("tools") else "" }}
        {%- if message.get("content") or not message.get("tools") %}
            {%- set said = content(message.get("content")) %}
            {{- element("message", speaker(role, message.get("name")), said) ~ "<|end_of_msg|>" }}
        {%- endif %}
    {%- else %}
        {{- raise_exception("a role is system, user, assistant or tool, not " ~ role) }}
    {%- endif %}
{%- endfor %}
{%- if tool_choice and tool_choice != "auto" %}
    {{- option("tool-choice", bodies.choices["none" if tool_choice == "none" else "required"]) }}
{%- endif %}
{%- set wanted = response_format if response_format is mapping else {"type": response_format} %}
{%- if wanted.type == "json_object" %}
    {{- option("response-format", bodies.json_object) }}
{%- elif wanted.type == "json_schema" %}
    {%- set given = wanted.get("json_schema") %}
    {%- set schema = given.get("schema", given.get("json_schema", given))
        if given is mapping else given %}
    {{- option("response-format", bodies.json_schema.replace("{}", compact(schema))) }}
{%- endif %}
{{- reply_prompt(none) if add_generation_prompt else "" }}"""

_SETTINGS = r"""
{#- Runtimes that do not read tokenizer.json, such as llama.cpp, define no pad_token. #}
{%- set hide = marks[0] if pad_token is defined else "" %}
{%- set cut = marks[1] if pad_token is defined else "" %}
{%- set thinks = thinking is not false and enable_thinking is not false
    and not (reasoning_effort is string and reasoning_effort == "none") %}"""


def chat_template(bodies: Bodies = "official") -> str:
    """Its variables are `render`'s arguments, with `thinking_effort` for `effort`."""
    empty_schema = {"type": "json_schema", "json_schema": {}}
    wording = {
        "short": bodies == "short",
        "tools": markup.TOOLS_BODY,
        "late_tools": markup.LATE_TOOLS_BODY,
        "aliases": markup.EFFORT_ALIASES,
        "efforts": {effort: markup.effort_body(effort, bodies) for effort in markup.EFFORTS},
        "choices": {duty: markup.tool_choice_body(duty, bodies) for duty in ("required", "none")},
        "json_object": markup.response_format_body("json_object", bodies),
        "json_schema": markup.response_format_body(empty_schema, bodies),
    }
    constants = {"bodies": wording, "marks": [HIDE, CUT], "max_depth": MAX_DEPTH}
    head = "".join(
        f"{{%- set {name} = {json.dumps(value, indent=2, ensure_ascii=False)} %}}\n"
        for name, value in constants.items()
    )
    return (
        "{#- K3's chat format, version 1. #}\n" + head + _SETTINGS + _JSON + _MARKUP + _CONVERSATION
    )
