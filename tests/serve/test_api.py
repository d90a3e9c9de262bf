"""What the official client sees."""

import base64
import io
import json

import numpy as np
import PIL.Image
import pytest
import torch

import k3
from k3.chat import ChatFormat
from k3.records.message import Message

GREETING = "Hello there, 世界! How are you?"
WILD = {"temperature": 2, "max_tokens": 30}


def image(shade):
    PIL.Image.new("RGB", (8, 8), (shade,) * 3).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "shade"}]


def calls(choice):
    made = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == ["parrot"]
    assert server.client.models.retrieve("parrot").object == "model"


def test_a_reply_has_thinking_an_answer_and_the_usage_of_its_tokens(server, folder):
    response, chat = server.ask("hi"), ChatFormat.load(folder)
    (choice,), usage = response.choices, response.usage
    said = Message("assistant", GREETING, "I should greet back.")
    assert (choice.message.content, choice.message.reasoning_content) == (said.text, said.thinking)
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    whole = chat.render([Message("user", "hi"), said], prompt=False)
    assert (usage.completion_tokens, usage.total_tokens) == (sum(whole.mask), len(whole.tokens))
    thought = chat.tokenizer.encode(said.thinking)
    assert usage.completion_tokens_details.reasoning_tokens == len(thought)


@pytest.mark.parametrize(
    ("effort", "thought"),
    [("max", "I should greet back."), ("low", "Greet."), ("minimal", "Greet."), ("none", None)],
)
def test_the_effort_reaches_the_model(server, effort, thought):
    message = server.ask("hi", reasoning_effort=effort).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == (GREETING, thought)


@pytest.mark.parametrize("text", ["hi", "both", "something else"])
def test_a_stream_adds_up_to_the_whole_response(server, tools, text):
    options = {"model": "parrot", "messages": [{"role": "user", "content": text}], "seed": 1}
    options |= {"n": 2, "max_tokens": 100} | ({"tools": tools} if text == "both" else {})
    whole = server.client.chat.completions.create(**options)
    state = pytest.importorskip("openai.lib.streaming.chat").ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in server.client.chat.completions.create(
        **options, stream=True, stream_options=usage
    ):
        state.handle_chunk(chunk)
    summed = state.current_completion_snapshot

    def said(choice):
        message = choice.message
        made = [(c.function.name, c.function.arguments) for c in message.tool_calls or []]
        thought = getattr(message, "reasoning_content", None)
        return message.content or "", thought, made, choice.finish_reason

    assert list(map(said, summed.choices)) == list(map(said, whole.choices))
    assert summed.usage.total_tokens == whole.usage.total_tokens


def test_a_tool_is_called_and_its_result_is_read_from_the_cache_on(server, tools):
    messages = [{"role": "user", "content": "twice 21"}]
    first = server.ask(messages, tools=tools)
    (choice,) = first.choices
    assert (calls(choice), choice.finish_reason) == ([("double", {"a": 21})], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "42"}
    second = server.ask([*messages, choice.message, result], tools=tools)
    assert second.choices[0].message.content == "It is 42."
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_parallel_calls_can_be_switched_off(server, tools):
    both, one = (server.ask("both", tools=tools, parallel_tool_calls=on) for on in (True, False))
    assert calls(both.choices[0]) == [("negate", {"a": 21}), ("double", {"a": 21})]
    assert calls(one.choices[0]) == [("negate", {"a": 21})]


def test_the_choice_of_tool_is_enforced_on_a_model_that_disobeys(server, tools):
    def names(choice):
        (answer,) = server.ask("twice 21", tools=tools, tool_choice=choice).choices
        assert answer.message.reasoning_content == "Use a tool."
        return [name for name, _ in calls(answer)], answer.finish_reason

    assert names("none") == ([], "stop")
    assert names("required")[1] == "tool_calls"
    for name in ("double", "negate"):
        assert names({"type": "function", "function": {"name": name}}) == ([name], "tool_calls")


@pytest.mark.parametrize("limit", [1, 3, 8, 14])
def test_a_required_call_keeps_to_max_tokens(server, tools, limit):
    response = server.ask("twice 21", tools=tools, tool_choice="required", max_tokens=limit)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (
        limit,
        "length",
    )


def test_the_model_sees_an_image(server):
    answers = [server.ask(image(shade)).choices[0].message.content for shade in (0, 255, 0)]
    assert answers == ["dark", "light", "dark"]


@pytest.mark.parametrize(
    ("stop", "text"),
    [("界! H", "Hello there, 世"), (["you", "e, "], "Hello ther"), ("you?!", GREETING)],
)
def test_a_stop_string_cuts_the_answer_across_tokens(server, stop, text):
    (choice,) = server.ask("hi", stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    deltas = [chunk.choices[0].delta for chunk in server.ask("hi", stop=stop, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == text


def test_a_seed_gives_the_same_text_without_the_draft_and_the_cache(server, start):
    def texts(on, seed):
        return [c.text for c in on.complete("Hello", seed=seed, n=3, **WILD).choices]

    plain = start({"prefix_cache_mb": 0}, draft=False)
    assert texts(server, 1) == texts(server, 1) == texts(plain, 1)
    assert len({*texts(server, 1), *texts(server, 2), *texts(server, None)}) > 6
    assert plain.complete("Hello").usage.prompt_tokens_details.cached_tokens == 0


def test_the_draft_saves_passes(start):
    served = start()
    served.complete(" la", max_tokens=60)
    served.until("k3_tokens_total", 60, kind="completion")
    assert served.metric("k3_passes_total") < 30


def test_a_chats_log_probabilities_are_the_models(server, folder):
    chat, model = ChatFormat.load(folder), k3.load(folder)
    options = {"reasoning_effort": "none", "logprobs": True, "top_logprobs": 3}
    scores = server.ask("hi", **options).choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == GREETING
    prompt = chat.render([Message("user", "hi")], thinking=False).tokens
    tokens = torch.tensor([prompt + chat.tokenizer.encode(GREETING)])
    expected = model.logits(tokens)[0, len(prompt) - 1 : -1].log_softmax(-1).topk(3).values.detach()
    likeliest = [[top.logprob for top in score.top_logprobs] for score in scores]
    np.testing.assert_allclose(likeliest, expected, atol=0.05)
    np.testing.assert_allclose([score.logprob for score in scores], expected[:, 0], atol=1e-3)


def test_completions_take_text_ids_and_lists_of_them(server, folder):
    ids = ChatFormat.load(folder).tokenizer.encode(" la la")
    for prompt, count in [(" la la", 1), (ids, 1), ([" la la", " la"], 2), ([ids, ids], 2)]:
        choices = server.complete(prompt, max_tokens=3, logprobs=2).choices
        assert [(c.text, c.finish_reason) for c in choices] == [(" la la la", "length")] * count
    scores = choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == ([" la"] * 3, [0, 3, 6])
    assert [max(top.values()) for top in scores.top_logprobs] == pytest.approx(
        scores.token_logprobs, abs=1e-5
    )
    assert "".join(c.choices[0].text for c in server.complete(ids, stream=True)) == " la" * 16


def test_markup_in_a_message_stays_text(server, folder):
    tokenizer = ChatFormat.load(folder).tokenizer
    text = tokenizer.decode([tokenizer.media_pad, tokenizer.end_of_msg])
    extra = server.ask(text).usage.prompt_tokens - server.ask("").usage.prompt_tokens
    assert extra == len(tokenizer.encode(text)) > 2
