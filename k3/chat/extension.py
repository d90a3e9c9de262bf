"""Adds to a chat template what it lacks: tools, thinking, efforts, a system role, or everything.

The addition is Jinja that rewrites `messages` before the model's own template sees them. So it
travels with the model, and a conversation that uses none of it renders as it did.
"""

import json
import re
from dataclasses import asdict, dataclass, replace

from k3.chat import probe
from k3.chat.probe import ANSWER, RESULTS, SYSTEM, THOUGHT, TOOLS, USER, shown
from k3.chat.published import ChatTemplate, TransformersTokenizer

_MARK = "{#- Extended by k3, version 1."

_PLAIN = r"""
{%- for message in messages %}
    {{- message.role | capitalize ~ ": " ~ message.content }}
    {{- eos_token ~ "\n" if message.role == "assistant" else "\n\n" }}
{%- endfor %}
{{- "Assistant:" if add_generation_prompt else "" }}"""

_PRELUDE = r"""
{%- set k3 = namespace(messages=[], notes=[], answering=false, final="") %}
{%- if k3_adds.efforts and thinking_effort is defined and thinking_effort %}
    {%- set k3.notes = ["Effort: " ~ thinking_effort] %}
{%- endif %}
{%- if k3_adds.tools and tools %}
    {%- set k3_tools %}
        {{- "Tools:" }}
        {%- for tool in tools %}
            {%- set tool = tool.function if tool.function is defined else tool %}
            {%- set schema = tool.get("parameters") or {} %}
            {{- "\n" ~ tool.name ~ (": " ~ tool.description if tool.get("description") else "") }}
            {%- for key, value in (schema.get("properties") or {}).items() %}
                {%- set value = value if value is mapping else {} %}
                {{- "\n- " ~ key ~ " (" ~ value.get("type", "any") }}
                {{- "" if key in (schema.get("required") or []) else ", optional" }}
                {%- for word, detail in value.items() %}
                    {%- if word not in ("type", "description", "title") %}
                        {{- ", " ~ word ~ " " ~ detail | tojson }}
                    {%- endif %}
                {%- endfor %}
                {{- ")" ~ (": " ~ value["description"] if value.get("description") else "") }}
            {%- endfor %}
            {{- "\n$defs " ~ schema["$defs"] | tojson if "$defs" in schema else "" }}
        {%- endfor %}
        {{- '\nTo call: <tool_call>{"name": ..., "arguments": {...}}</tool_call>' }}
    {%- endset %}
    {%- set k3.notes = k3.notes + [k3_tools] %}
    {%- set tools = none %}
{%- endif %}
{%- set k3_system = messages[0].role == "system" and (k3.notes or k3_adds.system) %}
{%- if k3_system %}
    {%- set k3.notes = [messages[0].content] + k3.notes %}
{%- endif %}
{%- if k3.notes and not k3_adds.system %}
    {%- set k3.messages = [{"role": "system", "content": k3.notes | join("\n\n")}] %}
    {%- set k3.notes = [] %}
{%- endif %}
{%- for message in (messages[1:] if k3_system else messages) %}
    {%- set turn = namespace(role=message.role, text=message.get("content") or "", own=false) %}
    {%- if k3_adds.calls and message.get("tool_calls") %}
        {%- set turn.own = true %}
        {%- for call in message.tool_calls %}
            {%- set call = call.function if call.function is defined else call %}
            {%- set given = call.arguments %}
            {%- set given = given if given is string else given | tojson %}
            {%- set turn.text = turn.text ~ k3_adds.calls[0 if loop.first else 1]
                ~ '{"name": ' ~ call.name | tojson ~ ', "arguments": ' ~ given ~ "}"
                ~ (k3_adds.calls[2] if loop.last else "") %}
        {%- endfor %}
    {%- endif %}
    {%- set thought = message.get("reasoning_content") if k3_adds.thinking else none %}
    {%- if k3_adds.results and message.role == "tool" %}
        {%- set turn.role, turn.own = "user", true %}
        {%- set turn.text = "<tool_response>" ~ turn.text ~ "</tool_response>" %}
    {%- elif k3_adds.system and message.role == "system" %}
        {%- set turn.role, turn.own = "user", true %}
    {%- elif thought and not k3_adds.final %}
        {%- set turn.text, turn.own = "<think>" ~ thought ~ "</think>" ~ turn.text, true %}
    {%- endif %}
    {%- if k3.notes and turn.role == "user" %}
        {%- set turn.text, turn.own = (k3.notes + [turn.text]) | join("\n\n"), true %}
        {%- set k3.notes = [] %}
    {%- endif %}
    {%- set rewritten = turn.role != message.role %}
    {%- if thought and k3_adds.final and loop.last and not add_generation_prompt
        and (turn.own or not message.get("tool_calls")) %}
        {%- set k3.final = k3_adds.final[0] ~ thought ~ "\n</think>\n\n" ~ turn.text
            ~ k3_adds.final[1] %}
    {%- elif turn.role == "user" and (rewritten or k3.answering) and k3.messages
        and k3.messages[-1].role == "user" %}
        {%- set joined = {"role": "user", "content": k3.messages[-1].content ~ "\n" ~ turn.text} %}
        {%- set k3.messages = k3.messages[:-1] + [joined] %}
    {%- elif turn.own %}
        {%- set kept = {} if k3_adds.thinking or not message.get("reasoning_content")
            else {"reasoning_content": message.reasoning_content} %}
        {%- set kept = kept if k3_adds.calls or not message.get("tool_calls")
            else dict(kept, tool_calls=message.tool_calls) %}
        {%- set k3.messages = k3.messages + [dict(kept, role=turn.role, content=turn.text)] %}
    {%- else %}
        {%- set k3.messages = k3.messages + [message] %}
    {%- endif %}
    {%- set k3.answering = rewritten %}
{%- endfor %}
{%- set messages = k3.messages %}
{%- set add_generation_prompt = add_generation_prompt or k3.final != "" %}
{#- The model's own template follows. #}
"""


@dataclass(frozen=True)
class _Additions:
    system: bool
    efforts: bool
    tools: bool
    """Their declaration."""
    calls: tuple[str, str, str] | None
    """What stands before the first call, between two, and after the last."""
    results: bool
    thinking: bool
    final: tuple[str, str] | None
    """Around a last reply with thinking, for a template that would cut the thinking out of it."""


_TAGGED_CALLS = ("<tool_call>", "</tool_call><tool_call>", "</tool_call>")


def own_template(tokenizer: TransformersTokenizer) -> ChatTemplate:
    """The model's, as one text, or a plain one if it has none."""
    source = tokenizer.original.chat_template
    if isinstance(source, dict):
        default = source.get("default", "").removesuffix("\n")
        if with_tools := source.get("tool_use", "").removesuffix("\n"):
            default = f"{{% if tools %}}\n{with_tools}{{% else %}}\n{default}{{% endif %}}"
        source = default
    if not source:
        framed = tokenizer.original.encode("a")[0] == tokenizer.original.bos_token_id
        source = "{{- bos_token }}" * framed + _PLAIN
    return probe.with_call_habits(ChatTemplate(tokenizer, source))


def extended(template: ChatTemplate, end: str) -> ChatTemplate:
    """`end` spells the token that ends a reply. A model keeps the extension it was trained with."""
    if template.source.startswith(_MARK):
        return template
    adds = _lacking(template, end)
    if not any(asdict(adds).values()):
        return template
    settings = json.dumps({key: value or False for key, value in asdict(adds).items()})
    head = f"{_MARK} #}}\n{{%- set k3_adds = {settings} %}}{_PRELUDE}"
    # Jinja drops a template's last line break, but not one that something follows.
    body = template.source.removesuffix("\n") + "{{ k3.final }}" if adds.final else template.source
    return replace(template, source=head + body)


def _lacking(template: ChatTemplate, end: str) -> _Additions:
    declaration = shown(template, [USER], TOOLS, prompt=True)
    declares, calls = "Qpurpose" in declaration, None
    if not (declares and "Qvalue" in shown(template, probe.calling(1), TOOLS)):
        # One that writes no calls may still tell the model how to, by a token of its own.
        markup = template.tokenizer.markup.values()
        told = [m for m in markup if m in declaration and re.search(r"tool_calls?\W", m, re.I)]
        if declares and "</tool_call>" in declaration:
            calls = _TAGGED_CALLS
        elif declares and len(told) == 1:
            calls = (f"{told[0]}[", ", ", "]")
        else:
            declares, calls = False, _TAGGED_CALLS
    answered = shown(template, [USER, ANSWER, *RESULTS] if calls else probe.calling(1), TOOLS)

    thinking, final = "Qthought" not in shown(template, [USER, THOUGHT]), None
    inline = replace(ANSWER, content="<think>Qthought</think>Qanswer")
    if thinking and "Qthought" not in shown(template, [USER, inline]):
        prompt = shown(template, [USER], prompt=True).rstrip()
        thinking = not prompt.endswith("</think>")
        final = ("" if prompt.endswith("<think>") else "<think>\n", end) if thinking else None
    return _Additions(
        system="Qsystem" not in shown(template, [SYSTEM, USER], prompt=True),
        efforts=probe.effort_variable(template) is None,
        tools=not declares,
        calls=calls,
        results="Qresult" not in answered,
        thinking=thinking,
        final=final,
    )
