"""What a request demands of a reply, as a grammar of the model's own form, for llguidance."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from k3.chat.markup import escape
from k3.chat.openai import JSON_TYPES, SCHEMA_NOTES, Schema, schema_variants, tool_to_openai
from k3.chat.renderer import Renderer
from k3.chat.replies import ANY, CallForm, JsonCall, NamedJsonCall, PythonCall, TaggedCall
from k3.chat.template import TemplateRenderer
from k3.chat.tokenizer import Reserved
from k3.errors import UserError
from k3.records.message import Tool

OBJECT: Schema = {"type": "object"}
# With free white space, a model that is at a loss writes it until its tokens run out.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PYTHON = {"null": '"None"', "boolean": '"True" | "False"'}
"""As Jinja prints them, and so as models with tagged arguments may have learnt them."""
_KEYWORDS = r"""/([^()"'\n]|"([^"\\]|\\.)*"|'([^'\\]|\\.)*')*/"""
_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Demands:
    tools: Sequence[Tool] = ()
    """Those that may be called."""
    required: bool = False
    parallel: bool = True
    schema: Schema | None = None
    """Of the content."""

    @property
    def binding(self) -> bool:
        """Whether it takes more than to drop calls of tools that were not declared."""
        return self.required or self.schema is not None or any(map(is_strict, self.tools))


def reply_grammar(chat: Renderer, demands: Demands, thinking: bool, asked: bool) -> str | None:
    """It covers a reply up to its stop token. None if the model's form of a call is not known.

    `asked` says that thinking was asked for, and not merely left to the model.
    """
    if isinstance(chat, TemplateRenderer):
        calls = chat.forms[thinking].calls
        if demands.tools and not (calls and (calls.tag or calls.bare_start)):
            return None
        markup = {spelling: token for token, spelling in chat.tokenizer.markup.items()}
        lark = _Lark(markup, chat.forms[thinking].lead.startswith(" "))
        return lark.whole(_template_reply(lark, chat, demands, thinking, asked))
    lark = _Lark({token.spelling: chat.tokenizer.bos + token for token in Reserved})
    return lark.whole(_xtml_reply(lark, demands, thinking))


def json_grammar(schema: Schema) -> str:
    lark = _Lark({})
    return lark.whole(lark.json(schema))


class _Lark:
    """Each method returns an expression. What a client wrote enters only as JSON."""

    def __init__(self, markup: Mapping[str, int], spaced: bool = False) -> None:
        """`spaced`: the tokenizer may start the text after a token of markup with a space."""
        self._space = ' " "?' * spaced
        self.markup, self._rules = markup, dict[tuple[str, str], str]()
        longest_first = sorted(markup, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, [*longest_first, ANY]))})")

    def whole(self, start: str) -> str:
        rules = (f"{name}{how}: {body}" for (body, how), name in self._rules.items())
        # Forcing would hold the model to one way of cutting a known text into tokens.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules])

    def rule(self, body: str, how: str = "") -> str:
        return self._rules.setdefault((body, how), f"r{len(self._rules)}")

    def either(self, *choices: str) -> str:
        return self.rule(" | ".join(choice.strip() or '""' for choice in choices))

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def words(self, words: str) -> str:
        """A format's own, in which markup is tokens."""
        return " ".join(map(self._part, filter(None, self._tokens.split(words))))

    def _part(self, part: str) -> str:
        if part == ANY:
            return r"/[\w.\-]{1,64}/"
        return f"<[{self.markup[part]}]>{self._space}" if part in self.markup else self.text(part)

    def until(self, words: str, body: str = _TEXT) -> str:
        """`body`, a regular expression, up to the first `words`."""
        first = self._tokens.split(words)[0]
        if not first.strip():
            return f"{body} {self.words(words.lstrip())}"
        head = self.rule(f"{body} {self.text(first)}", "[lazy]")
        return f"{head} {self.words(words.removeprefix(first))}"

    def terminal(self, body: str) -> str:
        return self._rules.setdefault((body, ""), f"T{len(self._rules)}")

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        return self.rule("%json " + json.dumps({**shared, **schema, "x-guidance": _COMPACT}))


def _xtml_reply(lark: _Lark, demands: Demands, thinking: bool) -> str:
    def tags(*names: str) -> str:
        marks = (
            ("<|close|>", name[1:]) if name[0] == "/" else ("<|open|>", name) for name in names
        )
        return lark.words("".join(f"{mark}{name}<|sep|>" for mark, name in marks))

    def argument(key: str, kind: str, value: str) -> str:
        opening, typed = lark.words('<|open|>argument key="'), lark.words(f'" type="{kind}"<|sep|>')
        return f"{opening} {key} {typed} {value} {tags('/argument')}"

    def arguments(tool: Tool) -> str:
        def own(key: str, kind: str, value: str) -> str:
            return argument(lark.text(escape(key)), kind, value)

        schema = _arguments_schema(tool)
        whole = f"""{tags('json type="object"')} {lark.json(schema)} {tags("/json")}"""
        if not is_strict(tool):
            values = {k: _TEXT if k == "string" else lark.json({"type": k}) for k in JSON_TYPES}
            any_one = lark.either(*(argument('/[^"]+/', *each) for each in values.items()))
            return lark.either(f"{any_one}*", whole)
        return _tagged_arguments(lark, schema, own, {}) or whole

    def call(tool: Tool) -> str:
        head = f"""{lark.words('<|open|>call tool="')} {lark.text(escape(tool.name))}"""
        index = f"""{lark.text('" index="')} /[1-9][0-9]?/ {lark.words('"<|sep|>')}"""
        return f"{head} {index} {arguments(tool)} {tags('/call')}"

    content = _TEXT if demands.schema is None else lark.json(demands.schema)
    choices = [] if demands.required else [f"{content} {tags('/response')}"]
    if demands.tools:
        said = "" if demands.required or demands.schema is not None else _TEXT
        calls = lark.either(*map(call, demands.tools)) + "+" * demands.parallel
        choices.append(f"{said} {tags('/response', 'tools')} {calls} {tags('/tools')}")
    thought = f"{_TEXT} {tags('/think', 'response')}" if thinking else ""
    return f"{thought} {lark.either(*choices)} {tags('/message')}"


def _template_reply(
    lark: _Lark, chat: TemplateRenderer, demands: Demands, thinking: bool, asked: bool
) -> str:
    form, space = chat.forms[thinking], r"/[ \n]{0,2}/"
    lead, trail = lark.words(form.lead.strip()), lark.words(form.trail.strip())
    content, choices = _TEXT, []
    if demands.tools and (calls := form.calls):
        start = calls.first.lstrip() + _call_start(calls)
        # Free text ends where the parser would see a call begin.
        if calls.tag:
            seen = f"{_TEXT} {lark.text(calls.tag)} {_TEXT}"
            head, start = calls.tag, start.removeprefix(calls.tag)
        else:
            as_json = isinstance(calls.call, JsonCall) and not calls.first.strip()
            opening = (
                r'"{" /\s*/ ' + lark.text(start[1:-3]) if as_json else lark.text(calls.bare_start)
            )
            seen = rf"/\s*/ {opening} {_TEXT}"
            head, start = start, ""
        content = lark.terminal(f"{_TEXT} & ~({seen})")
        free = calls.tag and not demands.required and demands.schema is None
        before = (content if calls.tag in lark.markup else _TEXT) if free else space
        one = lark.either(*(_template_call(lark, calls, tool) for tool in demands.tools))
        more = ""
        if demands.parallel and calls.between is not None:
            more = f"({lark.words(calls.between + _call_start(calls))} {one})*"
        choices.append(
            f"{lark.until(head, before)} {lark.words(start)} {one} {more} {lark.words(calls.last)}"
        )
    if not demands.required:
        said = content if demands.schema is None else f"{space} {lark.json(demands.schema)}"
        choices.append(f"{lead} {said} {trail}")
    answer = lark.either(*choices)
    if form.in_thinking:
        return f"{lark.until(form.closer)} {answer}"
    # Offered plain-text tags, a model that never thinks could take them for want of better.
    if thinking and form.opener and (asked or any(tag in form.opener for tag in lark.markup)):
        return lark.either(
            f"{lark.until(form.opener, space)} {lark.until(form.closer)} {answer}", answer
        )
    return answer


def _call_start(form: CallForm) -> str:
    return f'{{"{form.call.name_key}": "' if isinstance(form.call, JsonCall) else ""


def _template_call(lark: _Lark, form: CallForm, tool: Tool) -> str:
    """From its name on."""
    schema, name, call = _arguments_schema(tool), lark.text(tool.name), form.call
    match call:
        case JsonCall():
            named = lark.text(f'{json.dumps(tool.name)[1:]}, "{call.arguments_key}": ')
            call_id = lark.words(f', "id": "{ANY}"') if call.has_id else '""'
            return f'{named} {lark.json(schema)} ({call_id})? "}}"'
        case NamedJsonCall():
            return f"{name} {lark.words(call.middle)} {lark.json(schema)}"
        case PythonCall():
            arguments = _keyword_arguments(lark, schema) if is_strict(tool) else _KEYWORDS
            written = arguments and f'{name} "(" {arguments} ")"'
        case TaggedCall():

            def argument(key: str, kind: str, value: str) -> str:
                opening = f"{lark.words(call.before_key)} {key}"
                if kind != "string":
                    closing = lark.words(call.after_value)
                    return f"{opening} {lark.words(call.before_json)} {value} {closing}"
                value = lark.until(call.after_value, value)
                return f"{opening} {lark.words(call.before_text)} {value}"

            arguments = _tagged_arguments(
                lark, schema, lambda k, *v: argument(lark.text(k), *v), _PYTHON
            )
            if not is_strict(tool):
                kinds = [("string", _TEXT), ("any", lark.json({}))]
                kinds = kinds[: 1 + (call.before_json != call.before_text)]
                arguments = lark.either(*(argument(r"/[\w.\-]+/", *kind) for kind in kinds)) + "*"
            written = arguments and f"{name} {lark.words(call.after_name)} {arguments}"
    if not written:
        raise UserError(
            f"tools: {tool.name}: this model's form of a call cannot hold to its schema"
        )
    return written


def _keyword_arguments(lark: _Lark, schema: Schema) -> str | None:
    if (properties := _properties(schema)) is None:
        return None
    # From each property on: with none written yet, and after one.
    first = rest = '""'
    for key, own in reversed(properties.items()):
        one = f"{lark.text(f'{key}=')} {lark.json(own, schema)}"
        needed = key in schema.get("required", ())
        first = lark.either(f"{one} {rest}", *([] if needed else [first]))
        rest = lark.rule(f'(", " {one}){"" if needed else "?"} {rest}')
    return first


def _tagged_arguments(
    lark: _Lark, schema: Schema, argument: Callable[[str, str, str], str], spelt: Mapping[str, str]
) -> str | None:
    """One element a property, in their order. None if the schema says more than that can."""
    if (properties := _properties(schema)) is None:
        return None
    parts = ['""']
    for key, own in properties.items():
        choices = []
        for kind, variant in schema_variants(own, schema):
            value = _bare_string(lark, variant) if kind == "string" else lark.json(variant, schema)
            if kind in spelt and not variant.keys() & {"enum", "const"}:
                value = f"({value} | {spelt[kind]})"
            if value is None:
                return None
            choices.append(argument(key, kind, value))
        if not choices:
            return None
        parts.append(lark.either(*choices) + "?" * (key not in schema.get("required", ())))
    return " ".join(parts)


def _properties(schema: Schema) -> dict[str, Schema] | None:
    properties = schema.get("properties") or {}
    plain = schema.keys() <= SCHEMA_NOTES | {"properties", "required", "additionalProperties"}
    # A property's schema is compiled alone, where only the definitions can be referred to.
    plain &= not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema))
    known = all(key in properties for key in schema.get("required", ()))
    if plain and known and all(isinstance(own, dict) for own in properties.values()):
        return dict(properties)
    return None


def _bare_string(lark: _Lark, schema: Schema) -> str | None:
    """A string without quotes, as a regular expression."""
    if schema.keys() - SCHEMA_NOTES - {"enum", "const", "pattern", "minLength", "maxLength"}:
        return None
    least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    conditions = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
    if listed := schema.get("enum", [schema["const"]] if "const" in schema else None):
        texts = (lark.text(value) or '""' for value in listed if isinstance(value, str))
        conditions.append(f"({' | '.join(texts)})")
    if pattern := schema.get("pattern"):
        start, end = "(?s:.*)" * (pattern[0] != "^"), "(?s:.*)" * (pattern[-1] != "$")
        inner = pattern.removeprefix("^").removesuffix("$").replace("\n", r"\n")
        inner = re.sub(r"(\\.)|/", lambda found: found[1] or r"\/", inner)
        conditions.append(f"/{start}(?:{inner}){end}/")
    return lark.terminal(" & ".join(conditions))


def is_strict(tool: Tool) -> bool:
    declared = tool_to_openai(tool)
    return declared.get("function", declared).get("strict") is True


def _arguments_schema(tool: Tool) -> Schema:
    return {**OBJECT, **tool.parameters} if is_strict(tool) else OBJECT
