import io
import json
import re
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from random import Random

import numpy as np
import pytest
import tokenizers
from PIL import Image, ImageColor

from k3.chat import ChatFormat
from k3.chat.vocabulary import adopt_tokenizer
from k3.config import load_recipe
from k3.config.data import TokenShards
from k3.config.supervised import Phase
from k3.data import shards as ready
from k3.data.mix import DataMixture, apportion
from k3.data.shards import ShardWriter, TokenShard
from k3.data.synthetic import captioned_drawing, drawing, drill, scattered_facts
from k3.errors import UserError
from k3.pipeline.graph import stages
from k3.pipeline.keys import KeyedStage


def shard_of(folder, name, documents):
    with ShardWriter(folder, name) as writer:
        for document in documents:
            writer.add(document)
    return TokenShard(folder, name)


def test_an_epoch_predicts_each_token_once_and_never_across_documents(tmp_path):
    documents = [range(0, 5), range(100, 140), range(200, 202), range(300, 318)]
    shard = shard_of(tmp_path, "train", documents)
    windows = shard.windows(8, 0, 3, seed=1) + shard.windows(8, 3, 5, seed=1)
    pairs = sorted(pair for window in windows for pair in pairwise(window.tolist()))
    assert pairs == [pair for document in documents for pair in pairwise(document)]
    assert max(map(len, windows)) == 9


@pytest.fixture
def mix(tmp_path, chat):
    """A token says which kind of document it is from."""
    shard_of(tmp_path, "train-web", [[1] * 10] * 900 + [[2] * 600])
    shard_of(tmp_path, "train-code", [[3] * 10] * 320)
    return lambda **settings: DataMixture(tmp_path, chat.tokenizer, Phase(steps=1, **settings))


def shares(windows):
    counts = Counter(token for window in windows for token in window.tolist())
    return [counts[token] / counts.total() for token in (1, 2, 3)]


def test_domains_are_drawn_at_their_rates_or_else_by_size(mix):
    assert shares(mix(context=20).windows(0, 400, 0))[2] == pytest.approx(0.25, abs=0.01)
    rated = mix(context=20, rates={"web": 1, "code": 4})
    assert shares(rated.windows(0, 400, 0))[2] == pytest.approx(0.8, abs=0.01)
    with pytest.raises(UserError, match="holds no math text"):
        mix(context=20, rates={"math": 1})


def test_long_documents_are_upsampled_in_whole_windows(mix):
    windows = mix(context=100, long_share=0.5, rates={"web": 1}).windows(0, 200, 0)
    assert shares(windows)[1] == pytest.approx(0.5 + 0.5 / 16, abs=0.02)
    assert [len(w) for w in mix(context=100, long_share=1).windows(0, 9, 0)] == [101] * 9
    with pytest.raises(UserError, match="no training document has 600 tokens"):
        mix(context=600, long_share=0.1)


def test_a_loader_resumes_anywhere_and_any_ranks_share_a_step_exactly(mix):
    def read(*spans):
        loader = mix(context=256, long_share=0.2, fact_share=0.3)
        return Counter(w.tobytes() for a, b in spans for w in loader.windows(a, b - a, seed=3))

    for ranks in (2, 3, 12):
        assert read(*pairwise(range(120, 133, 12 // ranks))) == read((120, 132))
    assert read((0, 120), (120, 132)) == read((0, 132))


@pytest.mark.parametrize("seed", range(5))
def test_apportioning_is_complete_monotone_and_close(seed):
    weights = [Fraction(w) for w in Random(seed).choices(range(1, 99), k=6)]
    counts = np.array([list(apportion(total, weights)) for total in range(300)])
    assert (counts.sum(1) == np.arange(300)).all() and (np.diff(counts, axis=0) >= 0).all()
    assert np.abs(counts[-1] - [299 * float(w / sum(weights)) for w in weights]).max() < 3


@pytest.mark.parametrize("seed", range(18))
def test_scattered_facts_fill_the_context_and_give_their_answer(tmp_path, chat, seed):
    tokenizer, context = chat.tokenizer, (256, 2048)[seed % 2]
    text = shard_of(
        tmp_path, "a", [[tokenizer.bos, *tokenizer.encode("filler " * 9), tokenizer.eos]]
    )
    tokens = scattered_facts(text, tokenizer, context, Random(seed))
    assert len(tokens) == context + 1 and (tokens[1:-1] < tokenizer.first_reserved).all()
    *lines, question, answer = tokenizer.decode(tokens[1:-1]).split("\n")
    facts = dict(re.findall(r"(?m)^(\w{6}) holds (?:what )?(\w+)", "\n".join(lines)))
    values = []
    for value in re.findall(r"\b[a-z]{6}\b", question):
        while value in facts:
            value = facts[value]
        values.append(int(value))
    expected = [sum(values)] if "together" in question else values
    assert [int(number) for number in answer.split("=")[-1].split(",")] == expected
    places = [at / len(lines) for at, line in enumerate(lines) if " holds " in line]
    assert context == 256 or (places[0] < 0.2 and places[-1] > 0.8)


@pytest.mark.parametrize("seed", range(20))
def test_a_drawing_has_its_parts_where_its_caption_says(seed):
    file, caption = captioned_drawing(Random(seed))
    pixels, made = np.asarray(Image.open(io.BytesIO(file))), drawing(Random(seed))
    for name, box in made.boxes.items():
        rows, columns = np.nonzero((pixels == ImageColor.getrgb(name.split()[0])).all(2))
        seen = np.array([columns.min(), rows.min(), columns.max(), rows.max()])
        assert tuple(seen) == box
        if caption != made.code:
            said = json.loads(re.search(rf"{name} is at (\[.*?\])", caption)[1])
            scale = 1 if "pixels" in caption else np.array(pixels.shape[1::-1] * 2)
            assert np.allclose(said, seen / scale, atol=0.0051)


def test_drills_are_true():
    facts = drill(Random(0)).split(",")
    assert len(facts) == 200
    assert all(eval(fact.replace("=", "==")) for fact in facts)


def test_another_models_tokenizer_keeps_its_ids(tmp_path):
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(["some words, some more words"], 280, 1, False, ["<|endoftext|>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ChatFormat(adopt_tokenizer(tmp_path, 600, "mine")).save(tmp_path / "saved")
    ours = ChatFormat.load(tmp_path / "saved").tokenizer
    assert (
        ours.vocab_size == 600 and ours.encode("some é words") == theirs.encode("some é words").ids
    )
    assert 0 not in (ids := ours.encode("<|endoftext|>[BOS]")) and ours.bos not in ids
    assert adopt_tokenizer(tmp_path / "saved", 600, "mine").bos == ours.bos
    with pytest.raises(UserError, match=r"mine: .*model\.vocab_size of at least"):
        adopt_tokenizer(tmp_path, 512, "mine")


@pytest.mark.parametrize("ids", [[9, 1, 2, 3, 9, 4, 9, 9, 5, 6], [1, 2, 3, 9, 4, 9, 5, 6, 9]])
@pytest.mark.parametrize("name", ["a.npy", "a.bin"])
def test_ready_tokens_become_framed_documents(tmp_path, chat, monkeypatch, ids, name):
    monkeypatch.setattr(ready, "BLOCK", 4)
    array, tokenizer = np.array(ids, np.uint16), chat.tokenizer
    (np.save if name == "a.npy" else lambda path, a: a.tofile(path))(tmp_path / name, array)
    config = TokenShards(path=str(tmp_path / name), separator=9, dtype="uint16")
    with ShardWriter(tmp_path, "out") as writer:
        ready.copy_ready(config, tokenizer, writer)
    shard = TokenShard(tmp_path, "out")
    documents = [shard.document(index).tolist() for index in range(len(shard))]
    assert documents == [[tokenizer.bos, *d, tokenizer.eos] for d in ([1, 2, 3], [4], [5, 6])]


def test_ready_tokens_of_the_wrong_type_are_refused(save, chat, tmp_path):
    config = TokenShards(path=save("a.bin", bytes([1, 0, 2, 0])), separator=0, dtype="uint32")
    with (
        pytest.raises(UserError, match="token 0 has the id 131073"),
        ShardWriter(tmp_path, "o") as out,
    ):
        ready.copy_ready(config, chat.tokenizer, out)


def test_each_users_file_is_in_the_keys_of_the_stages_that_read_it(save):
    names = ["text", "exam", "tokenizer", "tokens", "chats"]
    paths = {name: save(name, name) for name in names}

    def keys(url="http://127.0.0.1:1/v1"):
        data = {
            "text": paths["text"],
            "evaluation_sets": [paths["exam"]],
            "tokenizer": paths["tokenizer"],
            "tokens": [{"path": paths["tokens"], "separator": 0}],
            "rephrase": {"model": {"url": url, "model": "m"}, "domains": ["general"]},
        }
        files = [{"path": paths["chats"], "per_step": 1}]
        recipe = load_recipe(
            "smoke", [f"data={json.dumps(data)}", f"sft.files={json.dumps(files)}"]
        )
        graph, wanted = stages(recipe), ("data", "tokenizer", "pack", "sft")
        return {
            name: KeyedStage.of(graph[name], recipe, "fp32").identity().settings for name in wanted
        }

    before, changed = keys(), {}
    assert keys("http://127.0.0.1:2/v1") == before
    for name in names:
        save(name, "edited")
        changed[name] = [stage for stage, key in keys().items() if key != before[stage]]
        paths[name] = save(f"moved/{name}", name)
    assert changed == {
        "text": ["data"],
        "exam": ["data", "sft"],
        "tokenizer": ["tokenizer"],
        "tokens": ["pack"],
        "chats": ["sft"],
    }


def test_a_recipe_may_hold_only_a_users_own_pictures_and_conversations(save):
    files = json.dumps([{"path": save("chats.jsonl", ""), "per_step": 1}])
    own = ["data.pictures=null", "sft.conversations={general: 0, agent: 0, coding: 0}"]
    recipe = load_recipe("smoke", [*own, "data.drawings=5", f"sft.files={files}"])
    assert recipe.pretrain.batch_pictures and not any(recipe.sft.conversations.values())
    with pytest.raises(UserError, match=r"phases\.1\.rates: no source is code"):
        load_recipe("smoke", ["pretrain.phases.1.rates={general: 1, web: 0, code: 1}"])
