import json
import pickle

import pytest
import tokenizers

from k3.chat import Tokenizer, train_tokenizer
from k3.errors import UserError

OFFSETS = {
    "[BOS]": 0,
    "[EOS]": 1,
    "<|end_of_msg|>": 2,
    "<|open|>": 3,
    "<|close|>": 4,
    "<|sep|>": 5,
    "<|media_begin|>": 18,
    "<|media_content|>": 19,
    "<|media_end|>": 20,
    "<|media_pad|>": 21,
    "[UNK]": 254,
    "[PAD]": 255,
}
TEXT = "def parse_args(self):\r\n\treturn 'naïve' + 中文 🚀 \x00 12345  \n\n"


@pytest.mark.parametrize("texts", [[], ["too few pairs"], [str(n) for n in range(1000)]])
def test_reserved_ids_end_a_vocabulary_of_exactly_the_size_asked(texts, tmp_path):
    tokenizer = train_tokenizer(texts, 700)
    tokenizer.save(tmp_path)
    stored = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    assert tokenizer.vocab_size == 700
    assert sorted(stored.get_vocab().values()) == list(range(700))
    assert {name: stored.token_to_id(name) - 444 for name in OFFSETS} == OFFSETS
    named = ["bos", "eos", "end_of_msg", "open", "close", "sep", "media_pad", "pad"]
    assert [getattr(tokenizer, name) - 444 for name in named] == [0, 1, 2, 3, 4, 5, 21, 255]


def test_vocabulary_too_small_for_the_bytes_is_refused():
    with pytest.raises(UserError, match=r"vocab_size is 511.*need 512"):
        train_tokenizer(["text"], 511)


def test_training_gives_the_same_file_in_any_order_of_texts(corpus, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "a")
    train_tokenizer(reversed(corpus), 1024).save(tmp_path / "b")
    first, second = (tmp_path / name / "tokenizer.json" for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_merges_stop_at_three_digits_and_at_han_characters():
    text = "1234567 camelCase中文字abc it's\n\n"
    tokenizer = train_tokenizer([text], 1024)
    words = [tokenizer.decode([token]) for token in tokenizer.encode(text)]
    assert words == ["123", "456", "7", " camel", "Case", "中文字", "abc", " it's", "\n\n"]


def test_batch_equals_texts_encoded_alone(tokenizer):
    texts = [TEXT, "", "<|open|>", "\ud800"]
    assert tokenizer.encode_batch(texts) == [tokenizer.encode(text) for text in texts]


def test_half_a_surrogate_pair_becomes_the_replacement_character(tokenizer):
    assert tokenizer.decode(tokenizer.encode(json.loads(r'"a\ud83db"'))) == "a\ufffdb"


def test_spelling_a_reserved_token_never_yields_it_even_in_a_copy(tmp_path):
    text = "".join(OFFSETS) + "<|reserved_token_800|>"
    trained = train_tokenizer([text] * 10, 1024)
    trained.save(tmp_path)
    for tokenizer in (trained, Tokenizer.load(tmp_path), pickle.loads(pickle.dumps(trained))):
        ids = tokenizer.encode(text)
        assert max(ids) < 768
        assert ids == trained.encode(text)
        assert tokenizer.decode(ids) == text


def test_transformers_reads_the_saved_tokenizer(tokenizer, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)

    ids = [tokenizer.open, *tokenizer.encode(TEXT), tokenizer.end_of_msg]
    assert theirs.encode(f"<|open|>{TEXT}<|end_of_msg|>") == ids
    assert theirs.decode(ids) == tokenizer.decode(ids)
    assert (len(theirs), theirs.bos_token_id, theirs.pad_token_id) == (1024, 768, 1023)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "not a tokenizer"),
        (lambda text: text.replace("[BOS]", "<s>"), r"\[BOS\] is missing"),
        (lambda text: text.replace('"id":771', '"id":900'), "id 900, but K3 expects 771"),
        (
            lambda text: text.replace('"decoder":{"type":"ByteLevel"', '"decoder":{"type":"Fuse"'),
            "not a byte-level",
        ),
    ],
)
def test_foreign_or_damaged_tokenizer_is_refused_by_name(tokenizer, tmp_path, damage, cause):
    tokenizer.save(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_text(damage(path.read_text("utf-8")), "utf-8")
    with pytest.raises(UserError, match=rf"tokenizer\.json: .*{cause}"):
        Tokenizer.load(tmp_path)


def test_folder_without_a_tokenizer_names_both_files(tmp_path):
    with pytest.raises(UserError, match=r"tokenizer\.json nor tiktoken\.model"):
        Tokenizer.load(tmp_path)
