"""Input past a stated limit is refused in one message, under a cap on memory and time."""

import errno
import gzip
import json
import os
import resource
import subprocess
import sys

import pytest

from k3.checkpoint.hub import read_options
from k3.config.load import load_recipe
from k3.data.read.documents import read_documents
from k3.errors import UserError
from k3.pipeline.mistakes import passing_fault

# Each line of standard input is one command, so that all share one start.
CAPPED = """
import json, resource, signal, sys
from k3.cli.main import main

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for line in sys.stdin:
    signal.setitimer(signal.ITIMER_PROF, 20)
    try:
        main(json.loads(line))
    except SystemExit as end:
        print(end.code)
"""


def test_files_that_would_exhaust_the_machine_are_refused_in_one_line_each(save):
    aliases = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]\n" for n in range(12))
    chain = "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(300))
    recipes = {
        "100,000 values": "k0: &k0 0\n" + aliases,
        "nested over the limit of 64": "name: " + "{a: " * 5000,
        "limit of 64 levels": "k0: &k0 0\n" + chain,
        "1 MiB": "#" * 2**21,
        "`model.layers` should be less than or equal to 1024": "model: {layers: 1e9}",
        "`model.moe.experts`": "model: {moe: {experts: 100000000}}",
        "`model.width`": "model: {width: 3200000000000}",
        "`rl.problems` should be less than or equal to 2147483647": "rl: {problems: 1e15}",
    }
    commands = {
        cause: ["plan", save(f"{n}.yaml", f"extends: smoke\n{text}")]
        for n, (cause, text) in enumerate(recipes.items())
    }
    files = {
        "over the limit of 64 MiB plus": ("a.txt.gz", gzip.compress(b"word " * 2**21) * 400),
        "tags open at once": ("a.html", "<body>" + "<div>word <p>more" * 200_000),
        "never closed": ("a.csv", "text,n\nfine,1\n" + 'a","b\n' * 50_000),
        "nested over": ("a.json", "[" * 500_000 + "]" * 500_000),
        "a\\x1b[2J\\r.jsonl:1": ("a\x1b[2J\r.jsonl", "{"),
    }
    commands |= {cause: ["data", "preview", save(*file)] for cause, file in files.items()}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input="\n".join(map(json.dumps, commands.values())),
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["2"] * len(commands), done.stderr[-2000:]
    for cause, line in zip(commands, done.stderr.splitlines(), strict=True):
        assert cause in line


def test_aliases_and_deep_pages_within_the_limits_are_read(save):
    recipe = "extends: smoke\nsft: {optimizer: &own {lr: 0.25}}\nrl: {optimizer: *own}"
    assert load_recipe(save("a.yaml", recipe)).rl.optimizer.lr == 0.25
    page = "<body>" + "<div>" * 200 + "<p><span>word</span><br>" * 2000
    assert read_documents(save("a.html", page))[0].text.count("word") == 2000


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts", "hidden_size", "n_head"])
def test_a_checkpoint_that_declares_an_absurd_size_is_refused(save, tmp_path, key):
    save("config.json", json.dumps({"model_type": "any", "text_config": {key: 10**9}}))
    with pytest.raises(UserError, match=rf"config\.json: {key} is over the limit"):
        read_options(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name: "\\U99999999"', "an escape names no character"),
        ('name: "\\ud800"', "cannot stand in a text"),
        ('data: {text: "a\\0b"}', "cannot stand in a text"),
        ("data: {text: ~nobody-by-this-name/a}", "cannot be a path"),
        ("base: " + "x" * 300, "cannot be a path"),
        ("seed: " + "9" * 5000, "should be a whole number"),
    ],
    ids=range(6),
)
def test_what_fuzzing_found_in_recipes_is_a_mistake_with_its_place(save, text, cause):
    with pytest.raises(UserError, match=rf"a\.yaml.*{cause}"):
        load_recipe(save("a.yaml", f"extends: smoke\n{text}"))


def test_each_writers_failure_at_a_file_size_limit_is_told_as_such(tmp_path):
    import sqlite3

    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from safetensors.numpy import save_file

    data = np.random.default_rng(0).random(2**19)
    writers = [
        lambda path: path.write_bytes(data.tobytes()),
        lambda path: data.tofile(path),
        lambda path: pq.write_table(pa.table({"a": data}), path),
        lambda path: save_file({"a": data}, path),
        lambda path: sqlite3.connect(path).execute("create table a as select zeroblob(4e6)"),
    ]
    before, faults = resource.getrlimit(resource.RLIMIT_FSIZE), []
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        for number, write in enumerate(writers):
            with pytest.raises(Exception) as caught:
                write(tmp_path / str(number))
            faults.append(passing_fault(caught.value) or repr(caught.value))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not [fault for fault in faults if "size limit of 1,048,576 bytes" not in fault]


def test_a_full_disk_is_told_as_such_under_another_error():
    error = RuntimeError("the writer failed")
    error.__cause__ = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "shard-3")
    assert passing_fault(error).startswith("the disk is full at shard-3")
