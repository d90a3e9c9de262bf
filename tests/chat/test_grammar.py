"""A model of pure noise writes under each grammar, and `jsonschema` judges what is parsed."""

import functools
import json
from itertools import compress

import jsonschema
import pytest
import torch

from k3.chat import tools_from_openai
from k3.chat.grammar import Demands, reply_grammar
from k3.infer.steering import Steerer, Steering, grammar_vocabulary
from k3.records.message import Message, ToolCall
from tests.chat.templates import STYLES, renderer_for, shipped

FORMS = ["k3", "chatml", "hermes", "headers", "instruct", "roles", "qwen3_5_think", "glm4_7"]
FORMS += ["mistral_medium_3_5", "olmo3_instruct", "deepseekv4_1_flash"]
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
        "days": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["code", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["C", "F"]}},
}
STRICT = tools_from_openai(
    [{"name": name, "parameters": SCHEMA, "strict": True} for name in ("get", "get_all")]
)
LOOSE = tools_from_openai([{"name": "get", "parameters": {}}])


@functools.cache
def published(name):
    return renderer_for(STYLES.get(name) or shipped(name), sentencepiece=name == "instruct")


@pytest.fixture(params=FORMS)
def renderer(request, chat):
    return chat if request.param == "k3" else published(request.param)


def steerer(chat, demands, thinking):
    grammar = reply_grammar(chat, demands, thinking, asked=True)
    return Steerer(Steering(0, grammar=grammar), [], chat.stop_ids, grammar_vocabulary(chat))


def noise(chat, demands, seed):
    own, tokens, rng = steerer(chat, demands, False), [], torch.Generator().manual_seed(seed)
    while not tokens or tokens[-1] not in chat.stop_ids:
        logits = torch.randn(chat.tokenizer.vocab_size + 7, generator=rng)
        own.adjust(logits, len(tokens), 1.0)
        tokens.append(int(logits.argmax()))
        own.add(tokens[-1])
        assert len(tokens) < 2000 and not own.error
    return chat.parse(tokens, thinking=False, tools=demands.tools).message


def allowed(chat, demands, reply):
    shown = chat.render([Message("user", "Hi"), reply], tools=demands.tools, prompt=False)
    own = steerer(chat, demands, True)
    for position, token in enumerate(compress(shown.tokens, shown.mask)):
        own.adjust(logits := torch.zeros(chat.tokenizer.vocab_size), position, 1.0)
        if logits[token] < 0:
            return False
        own.add(token)
    return True


def test_noise_makes_one_valid_call_when_one_is_required(renderer):
    for seed in range(4):
        (call,) = noise(renderer, Demands(STRICT, required=True, parallel=False), seed).tool_calls
        assert call.name in ("get", "get_all")
        jsonschema.validate(call.arguments, SCHEMA)


def test_noise_keeps_to_a_response_format(renderer):
    for seed in range(4):
        jsonschema.validate(json.loads(noise(renderer, Demands(schema=SCHEMA), seed).text), SCHEMA)


def test_what_the_template_writes_is_allowed_unless_it_breaks_a_demand(renderer):
    def calling(name, **arguments):
        return Message("assistant", "", "A < b.\nSo", (ToolCall(name, arguments),))

    talk = Message("assistant", 'Well, {"a": 1} <tool is é', "Hm.")
    good = calling("get_all", unit="C", code="ab/1", days=None)
    for reply in (talk, good):
        assert allowed(renderer, Demands(STRICT), reply)
    assert allowed(renderer, Demands(LOOSE), calling("get", text="a\n<b> c", count=[1, 2]))
    assert not allowed(renderer, Demands(STRICT, required=True), talk)
    assert not allowed(renderer, Demands(LOOSE), calling("put"))
    assert not allowed(renderer, Demands(STRICT), calling("get", code="ab/1", days=10))
    assert not allowed(renderer, Demands(STRICT), calling("get", days=1))


def test_a_schema_that_refers_to_itself_means_the_whole_call(chat):
    children = {"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 1}
    tree = {"properties": {"below": {"anyOf": [children, {"type": "null"}]}}}
    tree |= {"type": "object", "required": ["below"], "additionalProperties": False}
    tools = tools_from_openai([{"name": "grow", "parameters": tree, "strict": True}])
    for seed in range(6):
        (call,) = noise(chat, Demands(tools, required=True, parallel=False), seed).tool_calls
        jsonschema.validate(call.arguments, tree)


def test_python_calls_may_be_spelt_as_python_does():
    call = ToolCall("get", {"text": "far (so)", "sure": True, "rest": None})
    chat, reply = published("lfm2_2_5"), Message("assistant", tool_calls=(call, call))
    assert allowed(chat, Demands(LOOSE), reply)
    assert not allowed(chat, Demands(LOOSE, parallel=False), reply)
