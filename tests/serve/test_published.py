"""`k3 chat` and `k3 serve` on published models. The reference is `transformers` alone."""

import io
import json

import jsonschema
import pytest
import torch
import transformers

from k3.cli.main import main
from tests.serve.commands import command

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def generated(source, messages, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    (row,) = model.generate(**prompt, max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(row[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def holds_to_schemas(server, **options):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    text = server.ask(ASKED, response_format=wanted, **options).choices[0].message.content
    jsonschema.validate(json.loads(text), SCHEMA)
    tool = {"type": "function", "function": {"name": "go", "parameters": SCHEMA, "strict": True}}
    named = {"type": "function", "function": {"name": "go"}}
    (call,) = (
        server.ask(ASKED, tools=[tool], tool_choice=named, **options).choices[0].message.tool_calls
    )
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_folder_is_served_with_the_prefix_cache_and_grammars(start, published, architecture):
    server = start(folder=(folder := published(architecture)))
    first, again = (server.ask(ASKED, max_tokens=12) for _ in range(2))
    texts = [response.choices[0].message.content for response in (first, again)]
    assert texts == [generated(folder, ASKED, 12)] * 2
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens
    holds_to_schemas(server)


def test_a_begun_reply_is_continued_from_the_ids_that_transformers_gives(start, published):
    server, messages = start(folder=published()), [*ASKED, {"role": "assistant", "content": "The"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(published())
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    response = server.ask(messages, max_tokens=8, extra_body={"continue_final_message": True})
    assert response.usage.prompt_tokens == len(ids)
    assert response.choices[0].message.content == server.complete(ids, max_tokens=8).choices[0].text


def test_lm_eval_gets_the_figures_that_it_gets_from_transformers(start, published):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    folder = str(published())
    url = f"{start(folder=published()).url}/v1/completions"
    served = LocalCompletionsAPI(url, model="parrot", tokenizer=folder, batch_size=2)
    reference = HFLM(folder, device="cpu")

    def both(kind, *arguments):
        asked = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return [getattr(model, kind)(asked) for model in (served, reference)]

    limits = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False}
    ours, theirs = both("generate_until", ("The answer is", limits), ("Hello there", limits))
    assert ours == theirs
    pairs = [("What is the sum", " of 12 and 30?"), ("Hello", " there"), ("The answer", " is 42")]
    ours, theirs = both("loglikelihood", *pairs)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_k3_chat_holds_a_conversation_with_a_folder(published, monkeypatch, capsys):
    replies = []
    monkeypatch.setattr("k3.cli.models.print_reply", lambda reply: replies.append(reply.text))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nAnd you?\n"))
    main(["chat", str(published()), "--max-tokens", "6"])
    said = zip(("user", "assistant", "user"), ("Hello", replies[0], "And you?"), strict=True)
    messages = [{"role": role, "content": text} for role, text in said]
    assert replies == [generated(published(), messages[:end], 6) for end in (1, 3)]
    with pytest.raises(SystemExit):
        main(["chat", str(published()), "--prompt", "Hello " * 3000])
    assert "context of 2048" in capsys.readouterr().err


@pytest.mark.real
def test_smollm2_is_chatted_with_and_served_by_its_hub_name(connect, capsys):
    expected = generated(SMOL, ASKED, 40)
    assert "Paris" in expected
    main(["chat", SMOL, "--prompt", ASKED[0]["content"], "--max-tokens", "40"])
    assert capsys.readouterr().out.strip() == expected
    with command(SMOL) as (_, url):
        server = connect(url)
        first = server.ask(ASKED, model=SMOL, max_tokens=40)
        assert first.choices[0].message.content == expected
        later = [*ASKED, first.choices[0].message, {"role": "user", "content": "And of Peru?"}]
        second = server.ask(later, model=SMOL, max_tokens=16)
        assert "Lima" in second.choices[0].message.content
        assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
        holds_to_schemas(server, model=SMOL)
