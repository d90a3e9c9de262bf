import json
from collections import Counter
from itertools import pairwise
from random import Random

import pytest

from k3.config.data import DataConfig
from k3.data import reader
from k3.data.corpus import build_corpus
from k3.data.drills import drill
from k3.data.reader import read_documents
from k3.data.shards import Shard, write_shard
from k3.data.sources import passed_over, source_files
from k3.errors import UserError

TEXTS = ["Café “one”\n\n\n\nsecond line", "two"]
LINES = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("cp1252"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.replace("\\n", "\\r\\n").encode(),
        LINES.replace('"text"', '"Text"').rstrip().encode(),
        b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
        json.dumps([{"content": t} for t in [*TEXTS, None, " "]], indent=2).encode(),
    ],
)
def test_jsonl_as_people_save_it_reads_like_the_clean_file(tmp_path, saved):
    (path := tmp_path / "corpus.JSONL").write_bytes(saved)
    assert read_documents(path) == TEXTS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b"\n', r":3: not valid JSON"),
        (b'{"text": "a"}\n{"body": "b"}', r""":2: no "text" .*\['body'\]"""),
        (b'[{"text": "a"}, {"text": 5}]', r":1: record 2: the text must be a string"),
        (b"[" * 100_000, r":1: JSON nested too deeply"),
        ('"é"\n"'.encode() + b'\xff"', r":2: damaged text"),
        (b"PK\x03\x04\x00", r": byte 4 is zero"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, saved, message):
    (path := tmp_path / "bad.jsonl").write_bytes(saved)
    with pytest.raises(UserError, match=rf"bad\.jsonl{message}"):
        read_documents(path)


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 3)
    (path := tmp_path / "big.txt").write_text("four")
    with pytest.raises(UserError, match="over the limit"):
        read_documents(path)


def test_a_folder_is_deduplicated_and_split_without_losing_text(tmp_path):
    texts = [f"document {i}" for i in range(40)]
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "hidden.txt").write_text("hidden")
    (tmp_path / "scan.pdf").write_text("%PDF")
    (tmp_path / "copy.md").write_text(texts[0])
    (tmp_path / "all.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    corpus = build_corpus(DataConfig(text=str(tmp_path), held_out=0.1), 0)
    assert sorted(t for split in corpus.splits.values() for t in split) == sorted(texts)
    assert [len(corpus.splits[s]) for s in ("train", "dev", "test")] == [32, 4, 4]
    assert corpus.duplicates == 1
    assert passed_over(str(tmp_path)) == [tmp_path / "scan.pdf"]


def test_one_book_is_cut_so_that_some_can_be_held_out(shared):
    book = shared / "data" / "moby-dick.txt"
    parts = build_corpus(DataConfig(text=str(book)), 0).splits
    assert all(parts.values())
    joined = "".join(t for split in parts.values() for t in split)
    assert Counter(joined) == Counter(book.read_text("utf-8-sig"))


def test_too_little_text_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no file that ends in"):
        source_files(str(tmp_path))
    (tmp_path / "one.txt").write_text("hello")
    with pytest.raises(UserError, match="gives 1 distinct documents"):
        build_corpus(DataConfig(text=str(tmp_path)), 0)


def test_the_standard_library_is_read_without_tests_or_installed_packages():
    names = [name for name, _ in source_files("python-stdlib")]
    assert {"argparse.py", "json/decoder.py"} <= set(names)
    assert not any("site-packages" in name or name.startswith("test/") for name in names)


def test_an_epoch_predicts_each_token_once_and_never_across_documents(tmp_path):
    documents = [range(0, 5), range(100, 140), range(200, 202), range(300, 318)]
    write_shard(tmp_path, "train", documents)
    shard = Shard(tmp_path, "train")
    windows = shard.windows(8, 0, 3, seed=1) + shard.windows(8, 3, 5, seed=1)
    pairs = sorted(pair for window in windows for pair in pairwise(window.tolist()))
    assert pairs == [pair for document in documents for pair in pairwise(document)]
    assert max(map(len, windows)) == 9


def test_drills_are_true():
    facts = drill(Random(0)).split(",")
    assert len(facts) == 200
    assert all(eval(fact.replace("=", "==")) for fact in facts)
