import base64
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from k3.chat import render_text
from k3.chat.images import png_bytes
from k3.cli.main import main
from k3.config.supervised import ConversationFiles
from k3.data.chats import Chats
from k3.data.clean.dedup import EvaluationSets
from k3.data.read.conversations import read_conversations
from k3.data.read.problems import KEYS, problem_of
from k3.data.read.records import read_records
from k3.errors import UserError
from k3.records.message import Image, Message, ToolCall

ASK, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PLAIN = (Message("user", "Q"), Message("assistant", "A"))


def read_problems(source, max_broken=0):
    return read_records(source, problem_of, KEYS, max_broken)


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, REPLY]},
        {"MESSAGES": [{"Role": "USER", "Content": "Q"}, {"ROLE": "Assistant ", "CONTENT": "A"}]},
        {"messages": json.dumps([ASK, REPLY])},
        [ASK, REPLY],
        {"conversations": [{"from": "Human", "value": "Q"}, {"from": "GPT", "value": "A"}]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [ASK], "completion": [REPLY]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [ASK, REPLY], "rejected": [ASK, REPLY]},
        {
            "input": {"messages": [ASK]},
            "preferred_output": [REPLY],
            "non_preferred_output": [REPLY],
        },
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
    ],
)
def test_every_shape_gives_the_same_conversation(save, record):
    assert [c.messages for c in read_conversations(save("a.jsonl", [record] * 2))] == [PLAIN] * 2


def test_alpaca_keeps_its_input_system_and_history(save):
    table = 'Instruction;Input;Output;System;History\nQ;more;7;Be brief.;"[[""a"", ""b""]]"\n'
    [read] = read_conversations(save("a.csv", table))
    assert [m.text for m in read.messages] == ["Be brief.", "a", "b", "Q\n\nmore", "7"]


def test_calls_parts_and_reasoning_are_read_in_every_form(save):
    parts = {"role": "user", "content": [{"Type": "Text", "Text": "Q"}]}
    thought = {"role": "assistant", "content": "A", "reasoning_content": "hm"}
    result = {"role": "tool", "content": {"ok": 1}}
    tagged = {"from": "gpt", "value": "<think>\nhm\n</think>\n\nA"}
    turns = [{"from": "function_call", "value": '{"name": "f", "arguments": {"City": 1}}'}, result]
    records = [
        {"messages": [parts, calling("f", '{"City": 1}'), result, thought]},
        {"messages": [parts, calling("f", {"City": 1}), result, thought]},
        {"conversations": [parts, *turns, tagged]},
    ]
    expected = (
        Message("user", "Q"),
        Message("assistant", tool_calls=(ToolCall("f", {"City": 1}),)),
        Message("tool", '{"ok": 1}'),
        Message("assistant", "A", "hm"),
    )
    assert [c.messages for c in read_conversations(save("a.jsonl", records))] == [expected] * 3


def test_no_call_gains_the_keys_of_another_as_nulls(save, tmp_path):
    records = [{"messages": [ASK, calling("f", a)]} for a in ({"city": "Oslo"}, {"days": 3})]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", save("a.jsonl", records)):
        arguments = [c.messages[1].tool_calls[0].arguments for c in read_conversations(source)]
        assert arguments == [{"city": "Oslo"}, {"days": 3}]


def test_a_preference_pair_keeps_its_tool_calls(save):
    pair = {"prompt": [ASK], "chosen": [calling("f", {})], "rejected": [calling("g", {})]}
    [read] = read_conversations(save("a.jsonl", [pair | {"tools": [{"name": "f"}]}]))
    assert [side[1].tool_calls[0].name for side in (read.messages, read.rejected)] == ["f", "g"]
    assert read.tools[0].name == "f"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "Q"}, "no `messages`"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, r"messages\[0\]\.role"),
        ({"messages": [{"role": ["user"]}, 5]}, r"messages\[1\]: expected an object"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "no call and no name"),
        ({"messages": [ASK], "tools": "f(x)"}, "tools: expected JSON"),
        ({"messages": [ASK], "images": ["a.png"]}, "image_url"),
        ({"messages": [{"role": "user", "words": "Q"}]}, "turn has no `content`"),
        ({"prompt": "Q", "chosen": "A"}, "no `rejected`"),
    ],
)
def test_a_mistake_is_named_with_its_place(save, record, cause):
    with pytest.raises(UserError, match=rf"a\.jsonl:2: .*{cause}"):
        read_conversations(save("a.jsonl", [{"messages": [ASK]}, record]))


@pytest.mark.parametrize(
    ("name", "records", "calls"),
    [
        ("openai-tool-calls.jsonl", 86, 36),
        ("openai-function-call.jsonl", 100, 100),
        ("sharegpt-tools.json", 300, 211),
        ("alpaca.json", 1100, 0),
        ("alpaca-preferences.json", 1100, 0),
    ],
)
def test_public_conversations_read_whole(shared, name, records, calls):
    read = read_conversations(shared / "data" / name, max_broken=0)
    assert (len(read), sum(len(m.tool_calls) for c in read for m in c.messages)) == (records, calls)


def test_public_problems_read_whole(shared):
    questions = read_problems(shared / "data" / "gsm8k-test.jsonl", max_broken=0)
    assert len(questions) == 1319
    assert [int(q.answer.replace(",", "")) for q in questions][:3] == [18, 3, 70000]
    exercises = read_problems(shared / "data" / "HumanEval.jsonl.gz", max_broken=0)
    assert len(exercises) == 164
    assert all(e.solution.startswith(e.question) for e in exercises)
    assert all(e.tests.endswith(f"check({e.entry_point})\n") for e in exercises)


def test_problems_have_a_final_answer_or_tests_that_run(save):
    records = [
        {"question": "Q", "answer": "2+2=<<2+2=4>>4\n#### 4"},
        {"Problem": "Q", "Solution": "So \\boxed{\\frac{1}{2}}."},
        {"question": "Q", "answer": 0},
        {"text": "Q", "code": "def f(x):\r\n return x", "test_list": ["assert f(1) == 1"]},
    ]
    *questions, exercise = read_problems(save("a.jsonl", records))
    assert [q.answer for q in questions] == ["4", "\\frac{1}{2}", "0"]
    assert (questions[0].working, exercise.entry_point) == ("2+2=4", "f")
    exec(f"{exercise.solution}\n{exercise.tests}", {})
    with pytest.raises(AssertionError):
        exec(f"f = str\n{exercise.tests}", {})


def open_chats(path, chat, folder, evaluation_sets=(), **settings):
    config = ConversationFiles(**{"path": path, "per_step": 1, "held_out": 0} | settings)
    return Chats(config, chat, EvaluationSets(evaluation_sets), folder / "scratch", vision=True)


def test_what_cannot_be_trained_on_is_counted_and_never_cut(save, chat, tmp_path):
    exam = "how many eggs does the farmer have left after the market"
    records = [
        {"messages": [ASK, REPLY]},
        {"messages": [ASK]},
        {"messages": [ASK, REPLY | {"weight": 0}]},
        {"prompt": "Q", "completion": ""},
        {"prompt": "Q", "completion": "long " * 300},
        {"prompt": exam, "completion": "9"},
    ]
    evaluation_sets = [save("exam.jsonl", [{"question": exam}])]
    chats = open_chats(save("a.jsonl", records), chat, tmp_path, evaluation_sets, max_tokens=400)
    assert (chats.tally.records, chats.tally.kept) == (6, 1)
    assert {reason: n for (_, reason), n in chats.tally.dropped.items()} == {
        "without assistant tokens": 3,
        "too long": 1,
        "overlap": 1,
    }
    [example], rendered = chats, chat.render(PLAIN, effort=None, prompt=False)
    assert example.tokens.tolist() == rendered.tokens
    assert example.weights.tolist() == rendered.mask[1:]
    with pytest.raises(UserError, match=r"nothing is left to train on.*too long"):
        open_chats(save("b.jsonl", records[4:5]), chat, tmp_path, max_tokens=400)


def test_a_turn_of_weight_zero_has_no_loss_and_images_survive(save, chat, tmp_path):
    image = Image(np.arange(90, dtype=np.uint8).reshape(1, 5, 6, 3))
    url = "data:image/png;base64," + base64.b64encode(png_bytes(image)).decode()
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    wrong = {"role": "assistant", "content": "WRONG", "weight": 0}
    path = save("a.jsonl", [{"messages": [shown, wrong, ASK, REPLY]}])
    [example] = open_chats(path, chat, tmp_path)
    trained = chat.tokenizer.decode(example.tokens[1:][example.weights > 0])
    assert "A" in trained and "WRONG" not in trained
    assert np.array_equal(example.images[0].frames, image.frames)


def test_conversations_that_open_alike_are_held_out_together(save, chat, tmp_path):
    records = [{"prompt": f"Q{i % 40}?", "completion": f"A{i}"} for i in range(80)]
    chats = open_chats(save("a.jsonl", records), chat, tmp_path, held_out=0.25)
    held, trained = (
        {chat.tokenizer.decode(e.tokens).partition("?")[0] for e in examples}
        for examples in (chats.held_out(80), chats)
    )
    assert held and not held & trained and len(held | trained) == 40


def preview(capsys, *arguments):
    main(["data", "preview", *arguments])
    return capsys.readouterr().out


def test_preview_detects_the_kind_and_lists_every_record(save, capsys):
    chats = json.loads(
        preview(capsys, save("a.jsonl", [{"prompt": "Q", "completion": "A"}] * 9), "--json")
    )
    assert len(chats) == 9
    assert (chats[0]["text"], chats[0]["messages"]) == (
        render_text(PLAIN, prompt=False),
        [ASK, REPLY],
    )
    tasks = save("b.csv", "question,answer\nQ,4")
    assert json.loads(preview(capsys, tasks, "--json")) == [{"text": "Q", "answer": "4"}]
    assert json.loads(preview(capsys, tasks, "--field", "Answer", "--json")) == [{"text": "4"}]
    with pytest.raises(SystemExit, match="2"):
        preview(capsys, tasks, "--as", "text")
    assert "b.csv:2: no text" in capsys.readouterr().err


def test_one_odd_record_does_not_decide_the_kind(save, capsys):
    path = save("a.jsonl", [{"text": "notes"}] + [{"question": "Q", "answer": "4"}] * 3)
    assert "3 records, read as tasks" in preview(capsys, path, "--max-broken", "0.5")


def test_preview_does_not_read_a_large_file_to_its_end(save, capsys):
    path = save("a.jsonl", '"a"\n' * 6000 + "{oops\n" * 6000)
    assert "more than 5,000 records, read as text; 5 shown" in preview(capsys, path)


def test_preview_colours_the_loss_and_lets_no_record_steer_the_terminal(save, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = preview(capsys, save("a.jsonl", [{"prompt": "[red]\x1b[2J", "completion": "Yes"}]))
    before, green = out.split("\x1b[32m")
    assert "[red]\\x1b[2J" in before and "Yes" in green.partition("\x1b[0m")[0]
