"""Formats, strict tools, penalties, scored prompts and begun replies, as a client sees them."""

import json

import jsonschema
import numpy as np
import pytest
import torch
import transformers

import k3
from k3.chat import ChatFormat

SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
STRICT = [{"type": "function", "function": {"name": "get", "parameters": SCHEMA, "strict": True}}]
BRISK = {"reasoning_effort": "none", "temperature": 1.5, "n": 4, "seed": 0, "max_tokens": 300}


@pytest.fixture(scope="module")
def plain(open_server):
    with open_server({"prefix_cache_mb": 0}, draft=False) as running:
        yield running


def test_a_model_that_never_saw_json_keeps_to_a_schema_with_or_without_its_draft(server, plain):
    def texts(on):
        return [c.message.content for c in on.ask("hi", response_format=FORMAT, **BRISK).choices]

    written = texts(server)
    assert written == texts(plain)
    for text in written:
        jsonschema.validate(json.loads(text), SCHEMA)
    completion = server.complete("hi", max_tokens=99, extra_body={"response_format": FORMAT})
    jsonschema.validate(json.loads(completion.choices[0].text), SCHEMA)


def test_a_strict_tool_gets_valid_arguments_with_or_without_the_draft(server, plain):
    def calls(on):
        options = BRISK | {"tool_choice": "required", "parallel_tool_calls": False}
        choices = on.ask("twice 21", tools=STRICT, **options).choices
        return [call.function for choice in choices for call in choice.message.tool_calls]

    made = calls(server)
    assert made == calls(plain)
    assert [call.name for call in made] == ["get"] * 4
    for call in made:
        jsonschema.validate(json.loads(call.arguments), SCHEMA)


def test_the_draft_still_saves_passes_under_a_grammar(start, tools):
    served = start()
    written = served.ask("both", tools=tools).usage.completion_tokens
    served.until("k3_tokens_total", written, kind="completion")
    assert served.metric("k3_passes_total") < 0.8 * written


def test_only_a_declared_tool_is_ever_called(server, tools):
    def called(**options):
        choices = server.ask("both", temperature=1, n=16, seed=0, **options).choices
        return {call.function.name for c in choices for call in c.message.tool_calls or []}

    assert called(tools=tools) == {"double", "negate"}
    assert called(tools=tools[:1]) == {"double"}
    assert called() == called(tools=tools, tool_choice="none") == set()


def test_penalties_and_a_bias_give_the_tokens_of_a_plain_loop(server, folder):
    tokenizer, model = ChatFormat.load(folder).tokenizer, k3.load(folder)
    tokens = tokenizer.encode(" la la")
    start, bias = len(tokens), {tokenizer.end_of_msg: -100, tokenizer.eos: -100, 70: 3}
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for _ in range(24):
        ids = torch.tensor([tokens])
        (logits,) = repetition(ids, model.logits(ids)[:, -1].detach())
        counts = torch.bincount(ids[0, start:], minlength=len(logits))
        logits -= 0.5 * (counts > 0) + 1.5 * counts
        logits[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int(logits.argmax()))
    options = {"presence_penalty": 0.5, "frequency_penalty": 1.5, "logit_bias": bias}
    response = server.complete(
        " la la", max_tokens=24, extra_body={"repetition_penalty": 1.3}, **options
    )
    assert response.choices[0].text == tokenizer.decode(tokens[start:]) != " la" * 24


def test_min_p_keeps_the_tokens_that_transformers_keeps(server, folder):
    tokenizer, model = ChatFormat.load(folder).tokenizer, k3.load(folder)
    ids = torch.tensor([tokenizer.encode("zq")])
    logits = transformers.MinPLogitsWarper(0.4)(ids, model.logits(ids)[:, -1].detach() / 2)
    expected = logits[0].log_softmax(0).sort(descending=True).values
    options = {"temperature": 2, "max_tokens": 1, "logprobs": 20, "extra_body": {"min_p": 0.4}}
    (top,) = server.complete("zq", **options).choices[0].logprobs.top_logprobs
    kept = [score for score in top.values() if score > -9999]
    np.testing.assert_allclose(kept, expected[expected.isfinite()][:20], atol=0.02)


@pytest.mark.parametrize("more", [0, 2])
def test_echo_scores_the_prompt_as_the_model_does_even_when_it_is_cached(server, folder, more):
    prompt = "Hello there, la" + " la" * 300
    ids = torch.tensor(ChatFormat.load(folder).encode(prompt))
    expected = k3.load(folder).logits(ids[None])[0, :-1].log_softmax(1).detach()
    server.complete(prompt)
    (choice,) = server.complete(prompt, echo=True, logprobs=1, max_tokens=more).choices
    first, *scores = choice.logprobs.token_logprobs
    assert (first, len(scores), choice.text) == (None, len(ids) - 1 + more, prompt + " la" * more)
    own = expected.gather(1, ids[1:, None])[:, 0]
    np.testing.assert_allclose(scores[: len(own)], own, atol=0.05)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(ids)]]
    np.testing.assert_allclose(best, expected.max(1).values, atol=0.05)


def test_a_completion_ends_with_the_document(server, folder):
    bias = {ChatFormat.load(folder).tokenizer.eos: 100}
    (choice,) = server.complete(" la", logit_bias=bias).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    "switch", [{"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_switched_off(server, switch):
    message = server.ask("hi", extra_body=switch).choices[0].message
    assert message.content.startswith("Hello there") and not hasattr(message, "reasoning_content")


@pytest.mark.parametrize("thinking", [True, False])
def test_a_begun_reply_is_continued(server, thinking):
    begun = {"role": "assistant", "content": "Hello there,"}
    messages = [{"role": "user", "content": "hi"}, begun | {"reasoning": "I should greet back."}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    (choice,) = server.ask(messages, extra_body=options | {"enable_thinking": thinking}).choices
    assert (choice.message.content, choice.finish_reason) == (" 世界! How are you?", "stop")
