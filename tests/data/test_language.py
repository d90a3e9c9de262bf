import os
import pickle

import pytest
import transformers

from k3.config.client import LanguageModelConfig
from k3.config.data import RephraseConfig
from k3.data import rephrase as fidelity
from k3.data.clean.dedup import EvaluationSets
from k3.data.corpus import CorpusEntry
from k3.data.rephrase import Rephraser, chunks
from k3.errors import UserError
from k3.infer.client import LanguageModelError, RequestRefused, open_language_model
from k3.records.message import Message, Tool, ToolCall

ASKED = [Message("user", "Hello")]
SOURCE = "The lighthouse at Skarvik was built in 1874. It stands 31 metres tall above the harbour."
FAITHFUL = "Built in 1874, the lighthouse of Skarvik rises 31 metres over its harbour."


def at(endpoint, **settings):
    return LanguageModelConfig(url=endpoint.url, model="m", **settings)


def test_a_request_carries_its_settings_and_the_reply_its_calls(endpoint, monkeypatch):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    endpoint.answer = lambda _: {"content": None, "reasoning_content": "hm", "tool_calls": [call]}
    model = pickle.loads(pickle.dumps(open_language_model(at(endpoint, api_key_env="K3_TEST_KEY"))))
    with pytest.raises(UserError, match="K3_TEST_KEY is not set"):
        model(ASKED)
    monkeypatch.setenv("K3_TEST_KEY", "abc")
    reply = model(ASKED, tools=[Tool("f", "", {})], temperature=0.5, seed=7, max_tokens=9)
    assert reply == Message("assistant", "", "hm", (ToolCall("f", {"x": 1}, "1"),))
    [sent] = endpoint.requests
    assert [sent[k] for k in ("temperature", "seed", "max_tokens", "key")] == [
        0.5,
        7,
        9,
        "Bearer abc",
    ]
    assert sent["tools"][0]["function"]["name"] == "f"


def test_passing_faults_are_retried_with_growing_waits(endpoint, monkeypatch):
    answers, waits = iter([429, 503, 408, "at last"]), []
    endpoint.answer = lambda _: next(answers)
    monkeypatch.setattr("time.sleep", waits.append)
    assert open_language_model(at(endpoint))(ASKED).text == "at last"
    assert waits == pytest.approx([0.5, 1, 2], rel=0.25)


def test_an_endpoint_gets_no_key_that_was_not_named_for_it(endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    endpoint.answer = lambda _: None
    with pytest.raises(LanguageModelError, match="no chat completion"):
        open_language_model(at(endpoint))(ASKED)
    assert endpoint.requests[0]["key"] is None


@pytest.mark.parametrize(
    ("status", "error", "tries"),
    [(500, LanguageModelError, 3), (400, RequestRefused, 1), (401, UserError, 1)],
)
def test_each_kind_of_failure_has_its_exception(endpoint, status, error, tries):
    endpoint.answer = lambda _: status
    with pytest.raises(error, match=f"status {status}") as raised:
        open_language_model(at(endpoint, retries=2))(ASKED)
    assert (raised.type, len(endpoint.requests)) == (error, tries)


def test_a_memo_answers_what_was_asked_before_unless_it_is_half_written(endpoint, tmp_path):
    endpoint.answer = lambda _: f"answer {len(endpoint.requests)}"

    def ask(seed):
        return open_language_model(at(endpoint), tmp_path)(ASKED, seed=seed).text

    assert [ask(1), ask(2), ask(1)] == ["answer 1", "answer 2", "answer 1"]
    for file in tmp_path.rglob("*.json"):
        file.write_text('{"role": "assi')
    assert ask(1) == "answer 3"


def test_a_model_in_a_folder_samples_by_its_seed(published):
    folder = str(published("gpt2", max_position_embeddings=64))
    model = open_language_model(LanguageModelConfig(folder=folder, temperature=1))
    assert model(ASKED, seed=1) == model(ASKED, seed=1) != model(ASKED, seed=2)
    with pytest.raises(RequestRefused, match="context of 64"):
        model([Message("user", "x" * 70)])


@pytest.mark.parametrize("causal", [True, False])
def test_a_model_in_a_folder_answers_as_in_transformers(published, tmp_path, causal):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := published())
    if causal:
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
        asked = [{"role": "user", "content": "Hello"}]
        text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    else:
        shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "initializer_factor": 9.0}
        config = transformers.T5Config(vocab_size=384, decoder_start_token_id=0, **shape)
        transformers.set_seed(0)
        reference, text = transformers.T5ForConditionalGeneration(config).eval(), "Hello"
        for part in (reference, tokenizer):
            part.save_pretrained(folder := tmp_path)
    prompt = tokenizer(text, return_tensors="pt").input_ids
    written = reference.generate(prompt, max_new_tokens=8)[0, prompt.shape[1] * causal :]
    reply = open_language_model(LanguageModelConfig(folder=str(folder), max_tokens=8))(ASKED)
    assert reply.text.strip() == tokenizer.decode(written, skip_special_tokens=True).strip() != ""


@pytest.mark.parametrize(
    ("rewritten", "fault"),
    [
        (FAITHFUL, None),
        (FAITHFUL.replace("31", "13"), "numbers lost or invented"),
        (FAITHFUL.replace("Skarvik", "Bergen"), "names lost or invented"),
        (
            "In 1874 some 31 people in Skarvik decided never again to drink any coffee.",
            "says something else",
        ),
        (FAITHFUL.removesuffix(" harbour."), "cut off"),
        ("A lighthouse.", "too short or too long"),
        (SOURCE, "a copy"),
    ],
)
def test_only_a_faithful_rewrite_passes(rewritten, fault):
    assert fidelity.fault(SOURCE, rewritten) == fault


def test_a_judge_has_the_last_word():
    for verdict, fault in (("Yes.", None), ("No, yes is wrong.", "refused by the judge")):
        reply = Message("assistant", verdict)
        assert fidelity.fault(SOURCE, FAITHFUL, lambda *_, reply=reply, **__: reply) == fault


def test_chunks_lose_no_word(prose):
    page = prose.page() + prose.page()
    parts = list(chunks(page, 150))
    assert " ".join(parts).split() == page.split() and max(map(len, parts)) <= 150


def test_rephrasing_keeps_faithful_chunks_and_resumes_after_an_outage(endpoint, tmp_path):
    paragraphs = [SOURCE.replace("1874", str(year)) for year in range(1871, 1876)]
    special = {"1873": "Nonsense.", "1874": 400, "1875": 503}

    def answer(request):
        year = request["messages"][-1]["content"].split(".")[0][-4:]
        return special.get(year, FAITHFUL.replace("1874", year))

    endpoint.answer = answer
    config = RephraseConfig(model=at(endpoint, retries=0), styles=["x"], chunk_characters=100)
    rephraser = Rephraser(config, EvaluationSets(()), str(tmp_path), 0)
    entries = [CorpusEntry("\n\n".join(paragraphs), "knowledge")]
    with pytest.raises(LanguageModelError):
        rephraser.batch(entries)
    del special["1875"], endpoint.requests[:]
    made, tally = rephraser.batch(entries)
    one, two, five = (FAITHFUL.replace("1874", year) for year in ("1871", "1872", "1875"))
    assert [entry.text for entry in made] == [f"{one}\n\n{two}", five]
    assert (tally.records, tally.kept, tally.dropped.total(), len(endpoint.requests)) == (
        5,
        3,
        2,
        2,
    )


@pytest.mark.skipif("K3_TEST_MODEL" not in os.environ, reason="names an instruction model to fetch")
def test_a_real_instruction_model_writes_some_faithful_passages(tmp_path):
    passages = [
        SOURCE,
        "Water boils at 100 degrees Celsius at sea level. On a mountain the air pressure is lower, "
        "so it boils at a lower temperature.",
        "A prime number has exactly two divisors. Every whole number greater than one is a product "
        "of primes, and that product is unique apart from its order.",
        "Bees collect nectar from flowers and carry it to the hive. There they fan it with their "
        "wings until most of the water is gone and it has become honey.",
    ]
    model = LanguageModelConfig(model=os.environ["K3_TEST_MODEL"], max_tokens=96, temperature=0.7)
    rephraser = Rephraser(RephraseConfig(model=model), EvaluationSets(()), str(tmp_path), 0)
    made, tally = rephraser.batch([CorpusEntry(passage) for passage in passages])
    print(tally.summary(), *made, *tally.examples.items(), sep="\n")
    assert made
