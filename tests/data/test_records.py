import bz2
import gzip
import json
import lzma
import subprocess
import sys
from random import Random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from k3.data.read import documents
from k3.data.read import files as limits
from k3.data.read.documents import document_files, read_documents, source_documents
from k3.data.read.fields import Broken
from k3.data.read.files import list_files
from k3.errors import UserError

TEXTS = ["Café “one”, and; more\n\n\n\nsecond line", "two"]
LINES = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)
TABLE = f'id,text\n1,"{TEXTS[0]}"\n2,two\n'


def texts(source):
    return [document.text for document in read_documents(source, max_broken=0)]


def outcomes(source):
    found = source_documents(source)
    return [(d.place.line, d.reason if isinstance(d, Broken) else d.text) for d in found]


def arrow(write):
    sink = pa.BufferOutputStream()
    write(pa.table({"Text": TEXTS}), sink)
    return sink.getvalue().to_pybytes()


def ipc(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)


SAVED = {
    "clean.jsonl": LINES,
    "bom.JSONL": LINES.encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-le"),
    "windows.jsonl": LINES.encode("cp1252"),
    "blank.jsonl": LINES.replace("\n", "\r\n\r\n"),
    "escaped.jsonl": LINES.replace("\\n", "\\r\\n"),
    "case.jsonl": LINES.replace('"text"', '" TEXT"').rstrip(),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "array.jsonl": json.dumps([{"content": t} for t in [*TEXTS, None, " "]], indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 2, "data": [{"text": t} for t in TEXTS], "next": []}),
    "a.jsonl.gz": gzip.compress(LINES[:9].encode()) + gzip.compress(LINES[9:].encode()),
    "unpacked.jsonl.gz": LINES,
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "pasted.jsonl": f"```json\n// exported today\n{LINES}# end\n```",
    "comma.jsonl": LINES.replace("}", ", }"),
    "typed.json": f"[\n{LINES.replace('}', ',},')}]",
    "no-commas.json": f"[\n{LINES}]",
    "pretty.jsonl": ",\n".join(json.dumps({"text": t}, indent=2) for t in TEXTS),
    "glued.jsonl": LINES.replace("\n", "", 1) + '{"text": null}',
    "clean.csv": TABLE,
    "pasted.csv": f"```csv\n{TABLE}```\n",
    "spaced.csv": f'id, text\n1, "{TEXTS[0]}"\n2, two\n',
    "excel.csv": f'My corpus;\r\n;\r\nID;Text\r\n1;"{TEXTS[0]}"\r\n;\r\n2;two\r\n'.encode("cp1252"),
    "hint.csv": f'sep=|\nid|text\n1|"{TEXTS[0]}"\nid|text\n2|two',
    "tabs.tsv": f'text\tid\n"{TEXTS[0]}"\t1\ntwo\t2\n'.encode("utf-16"),
    "column.csv": f'Export, May\n\ntext\n"{TEXTS[0]}"\ntwo\n',
    "a.parquet": arrow(pq.write_table),
    "a.arrow": arrow(ipc),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(save, name):
    assert texts(save(name, SAVED[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["São João não é", "Perché è così?", "It is 20° and £5", "año"])
def test_a_short_text_is_not_taken_for_another_encoding(save, text, encoding):
    assert texts(save("a.txt", text.encode(encoding))) == [text]


def test_an_accent_after_a_long_run_of_ascii_decides_the_encoding(save, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK", 64)
    text = "plain words\n" * 100 + "mañana\n"
    assert texts(save("a.txt", text.encode("cp1252"))) == [text]


def test_another_script_in_a_legacy_encoding_is_recognised_and_said_so(save, caplog):
    text = "Все счастливые семьи похожи друг на друга, каждая несчастлива по-своему.\n" * 3
    assert texts(save("a.txt", text.encode("cp1251"))) == [text]
    assert "not UTF-8" in caplog.text


BROKEN = {
    "a.jsonl": (
        b'"\xc3\xa9\xc3\xa9"\n\n{"text": "cut\nnotes\n{"body2": 1}\n'
        b'{"text": "\xff"}\n5\n{"text": "z"}',
        [(1, "éé"), (3, "not valid JSON"), (4, "not valid JSON"), (5, "no text"),
         (6, "damaged text"), (7, "not a record"), (8, "z")],
    ),
    "a.json": (
        '[\n  {\n    "text": "a" "b",\n    "x": [\n      {}\n    ]\n  },\n'
        '  {\n    "text": "z"\n  }\n]',
        [(2, "not valid JSON"), (8, "z")],
    ),
    "last.json": ('[\n  "a",\n  {\n    "text": oops\n  }\n]\n', [(2, "a"), (3, "not valid JSON")]),
    "cut.json": ('[\n"a",\n', [(2, "a"), (3, "not valid JSON")]),
    "deep.jsonl": (
        '"a"\n{"x": ' + "[" * 100_000 + '\n{"text": ' + "[" * 70 + "]" * 70 + '}\n"z"',
        [(1, "a"), (2, limits.TOO_DEEP), (3, limits.TOO_DEEP), (4, "z")],
    ),
    "number.json": (
        '[\n{"text": "a", "n": ' + "9" * 5000 + '},\n{"text": "' + "9" * 5000 + '"}\n]',
        [(2, "not valid JSON"), (3, "9" * 5000)],
    ),
    "half.jsonl": ('"a\\ud83d b \\ud83d\\ude00"', [(1, "a\ufffd b 😀")]),
    "a.csv": (
        'id,text\n1,"never closed\n2,a\n3,b,c\n4,"z"\n5,y\n6,x\n',
        [(2, "not valid CSV"), (3, "a"), (4, "not valid CSV"), (5, "z"), (6, "y"), (7, "x")],
    ),
    "quotes.tsv": (
        'id\ttext\n1\t"Hi," she said\n2\t"open\n3\t5" tall\n',
        [(2, '"Hi," she said'), (3, '"open'), (4, '5" tall')],
    ),
    "zero.txt": ("one stray zero is no binary\0", [(1, "one stray zero is no binary\0")]),
    "binary.txt": (b"PK\x03\x04\x00", [(1, "not readable")]),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_record_is_set_aside_with_its_line_and_costs_no_other(save, name):
    content, expected = BROKEN[name]
    assert outcomes(save(name, content)) == expected


def test_too_many_broken_records_fail_with_the_first(save, caplog):
    path = save("a.jsonl", '"a"\n' * 8 + "{oops\n" * 2)
    with pytest.raises(UserError, match=r"a\.jsonl:9: not valid JSON.*2 of 10 records are broken"):
        read_documents(path, max_broken=0.1)
    assert len(read_documents(path, max_broken=0.2)) == 8
    assert "a.jsonl:10: not valid JSON" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '["a", {oops}, "b"]', r":1: not valid JSON.*cannot be told apart"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cut short"),
        ("a.parquet", b"PAR1 no", "damaged or cut short"),
        ("a.csv", "text,Text\na,b", ":1: two columns are called `text`"),
        ("a.jsonl", "\n\n", "holds no records"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "second array"),
    ],
    ids=range(6),
)
def test_damage_that_would_lose_records_uncounted_is_an_error(save, name, content, message):
    with pytest.raises(UserError, match=message):
        read_documents(save(name, content), max_broken=1)


def test_no_damaged_byte_of_an_arrow_file_ends_the_process(save):
    whole, refused = SAVED["a.arrow"], 0
    for at in range(len(whole)):
        try:
            outcomes(save("a.arrow", whole[:at] + b"\xf7" + whole[at + 1 :]))
        except UserError:
            refused += 1
    assert refused > 50


def test_a_record_over_the_limit_is_set_aside(save, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_SIZE", 50_000)
    monkeypatch.setattr(limits, "CHUNK", 1000)
    path = save("a.jsonl", [{"text": "a"}, {"text": "x" * 10**6}, {"text": "z"}])
    assert outcomes(path) == [(1, "a"), (2, limits.TOO_LARGE), (3, "z")]


def test_a_decompression_bomb_is_refused_near_its_start(save, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**20)
    path = save("a.jsonl.gz", gzip.compress(b"\n" * 2**20) * 10)
    with pytest.raises(UserError, match="over the limit"):
        read_documents(path)


@pytest.mark.parametrize("seed", range(12))
def test_records_and_lines_do_not_depend_on_where_the_buffer_ends(save, monkeypatch, seed):
    rng = Random(seed)
    monkeypatch.setattr(limits, "CHUNK", rng.randint(8, 90))
    wanted = [
        "a" + "".join(rng.choices('é"\\\n{}[], 😀x', k=rng.randrange(200))) for _ in range(30)
    ]
    records = [{"n": -1.5e-7, "ok": False, "text": text} for text in wanted]
    dump = json.JSONEncoder(indent=rng.choice([None, 2]), ensure_ascii=seed % 3 == 0).encode
    content = dump(records) if seed % 2 else "\r\n".join(map(dump, records))
    starts = [content.count("\n", 0, at) + 1 for at in range(len(content)) if _starts(content, at)]
    assert outcomes(save("a.json", content)) == list(zip(starts, wanted, strict=True))


def _starts(content, at):
    return content[at] == "{" and content[at + 1 : at + 12].lstrip().startswith('"n"')


def test_a_huge_text_file_is_read_in_parts_that_lose_nothing(save, monkeypatch):
    monkeypatch.setattr(documents, "PART", 100)
    text = "".join(f"line {i}\n" for i in range(1, 200))
    parts = read_documents(save("a.txt", text))
    assert "".join(part.text for part in parts) == text
    assert all(part.text.startswith(f"line {part.place.line}\n") for part in parts[1:])


def test_folders_globs_and_urls_name_the_same_files(save, tmp_path):
    memory = fsspec.filesystem("memory")
    for name in ("a.md", "sub/b.py", "sub/c.pdf", ".git/d.txt"):
        save(f"x[1]/{name}", name)
        memory.pipe(f"/{tmp_path.name}/{name}", name.encode())
    for source in (tmp_path / "x[1]", f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/*"):
        assert texts(source) == ["a.md", "sub/b.py"]
        assert [file.name for file in document_files(source)[1]] == ["sub/c.pdf"]
    assert texts(f"{tmp_path}/**/*.py") == ["sub/b.py"]
    with pytest.raises(UserError, match="no such file"):
        list_files(f"{tmp_path}/*.csv")


def test_a_data_set_on_the_hub_is_read_without_its_card(monkeypatch, tmp_path):
    from fsspec.implementations.memory import MemoryFileSystem
    from fsspec.registry import _registry

    class Hub(MemoryFileSystem):
        protocol = "hf"
        store, pseudo_dirs = {}, [""]
        _strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("hf://").strip("/"))

    monkeypatch.setitem(_registry, "hf", Hub)
    Hub().pipe({"datasets/a/b/README.md": b"card", "datasets/a/b/x.parquet": SAVED["a.parquet"]})
    assert texts("hf://datasets/a/b") == TEXTS


def test_the_standard_library_is_read_without_tests_or_installed_packages():
    names = [file.name for file in list_files("python-stdlib")]
    assert {"argparse.py", "json/decoder.py"} <= set(names)
    assert not any("site-packages" in name or name.startswith("test/") for name in names)


PAGE = (
    '<html><head><meta charset="windows-1252"><script>var x</script></head><body>'
    "<nav><a href=/>Home</a></nav><main><p>Café &amp; tea</p></main></body></html>"
).encode("cp1252")


def response(status, kind, body, extra=b""):
    http = b"HTTP/1.1 %d X\r\nContent-Type: %b\r\n%b\r\n%b" % (status, kind, extra, body)
    head = b"WARC/1.0\r\nWARC-Type: response\r\nContent-Type: application/http; msgtype=response"
    return gzip.compress(head + b"\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n" % (len(http), http))


def test_pages_and_web_archives_give_their_main_text(save):
    assert texts(save("a.html", PAGE)) == ["Café & tea"]
    archive = response(200, b"text/html", PAGE) + response(404, b"text/html", PAGE)
    archive += response(200, b"image/png", b"\x89PNG")
    archive += response(200, b"text/plain", gzip.compress(b"plain"), b"Content-Encoding: gzip\r\n")
    assert outcomes(save("a.warc.gz", archive)) == [
        (1, "Café & tea"),
        (2, ""),
        (3, ""),
        (4, "plain"),
    ]
    for name, damaged in (("b.warc.gz", archive[:-30]), ("c.warc", b"no archive\n" * 9)):
        with pytest.raises(UserError, match=name):
            outcomes(save(name, damaged))


def test_a_book_is_one_record(shared):
    book = shared / "data" / "moby-dick.txt"
    assert texts(book) == [book.read_text("utf-8-sig")]


def test_reading_and_asking_need_neither_ray_nor_torch():
    code = (
        "import sys, k3.infer.client, k3.data.preview, k3.pipeline.keys;"
        "assert not {'ray', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
