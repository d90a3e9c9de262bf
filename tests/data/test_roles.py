"""Each field of a record reaches its role, in every tool's form, or is named in a warning."""

import json
from datetime import date, datetime
from decimal import Decimal
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from k3.cli.main import main
from k3.config.data import CorpusConfig
from k3.config.supervised import ConversationFiles
from k3.data.chats import Chats
from k3.data.clean.dedup import EvaluationSets
from k3.data.preview import previews
from k3.data.read import fields
from k3.data.read.conversations import read_conversations, read_pairs
from k3.data.read.problems import KEYS, problem_of, read_prompts
from k3.data.read.records import Reading, read_records
from k3.data.text import TextPipeline
from k3.errors import UserError
from k3.records.message import Message, ToolCall


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def conversation(save):
    return lambda record, **options: read_conversations(save("a.jsonl", [record]), **options)[0]


@pytest.fixture
def problem(save):
    return lambda record: read_records(save("a.jsonl", [record]), problem_of, KEYS)[0]


def trained_text(path, chat, folder, **settings):
    config = ConversationFiles(path=path, per_step=1, held_out=0, **settings)
    chats = Chats(config, chat, EvaluationSets(()), folder / "scratch", vision=False)
    examples = list(chats)
    return "".join(chat.decode(e.tokens[1:][e.weights > 0].tolist()) for e in examples), chats.tally


BEFORE = [user("Name a moon."), assistant("WRONG"), user("Again.")]
MARKS = [{"weight": 0.0}, {"train": False}, {"Loss": "false"}, {"loss_mask": 0}, {"masked": True}]


@pytest.mark.parametrize(
    "record",
    [
        *({"messages": [BEFORE[0], BEFORE[1] | m, BEFORE[2], assistant("Io")]} for m in MARKS),
        {"prompt": BEFORE, "completion": "Io"},
        {"prompt": BEFORE, "chosen": [assistant("Io")], "rejected": [assistant("WRONG")]},
        {"chosen": [*BEFORE, assistant("Io")], "rejected": [*BEFORE, assistant("WRONG")]},
        {
            "prompt": "Human: A moon?\n\nAssistant: WRONG\n\nHuman: No.\n\nAssistant:",
            "response": "Io",
        },
    ],
)
def test_a_reply_that_is_context_or_marked_takes_no_loss(save, chat, tmp_path, record):
    path = save("a.jsonl", [record])
    text, _ = trained_text(path, chat, tmp_path)
    [shown] = previews(path, "chat", Reading())
    assert "Io" in text and "WRONG" not in text
    assert ["Io" in span for span in shown.data["trained"]] == [True]


@pytest.mark.parametrize("flags", [("True", "False"), ("1", "0"), ("yes", "NO")])
def test_a_row_labelled_as_bad_is_counted_and_not_trained_on(save, chat, tmp_path, caplog, flags):
    table = "prompt,completion,label\nA moon?,Io,{}\nA moon?,WRONG,{}\n".format(*flags)
    text, tally = trained_text(save("a.csv", table), chat, tmp_path)
    assert "Io" in text and "WRONG" not in text
    assert tally.dropped == {("read", "labelled as a bad example"): 1}
    assert "a.csv:3: labelled as a bad example" in caplog.text


CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'
PORT = {"port": "Brest"}


@pytest.mark.parametrize(
    "turns",
    [
        [assistant(f"<think>hm</think>\n<tool_call>\n{CALL}\n</tool_call>")],
        [assistant(f"hm\n</think>\n<tool_call>{json.loads(CALL)!r}</tool_call>")],
        [{"from": "function_call", "value": f"<think>\nhm\n</think>\n\n{CALL}"}],
        [{"from": "reasoning", "value": "hm"}, {"from": "function_call", "value": CALL}],
        [assistant(None, thinking="hm", tool_calls=[{"name": "tide", "args": PORT}])],
        [assistant("", reasoning="hm", function_call={"name": "tide", "parameters": str(PORT)})],
        [
            assistant(
                [
                    {"type": "thinking", "thinking": "hm"},
                    {"type": "tool_use", "name": "tide", "input": PORT},
                ]
            )
        ],
    ],
)
def test_thinking_and_a_call_are_read_in_every_form(conversation, turns):
    result = {"from": "tool", "value": "<tool_response>\nlow\n</tool_response>"}
    assert conversation({"messages": [user("Q"), *turns, result]}).messages[1:] == (
        Message("assistant", "", "hm", (ToolCall("tide", PORT),)),
        Message("tool", "low"),
    )


def test_a_written_out_conversation_is_split_into_turns(conversation):
    glaive = (
        "USER: Tide?\n\n\nASSISTANT: <functioncall> "
        """{"name": "tide", "arguments": '{"port": "Brest"}'} <|endoftext|>\n\n\n"""
        "FUNCTION RESPONSE: low\n\n\nASSISTANT: Low. <|endoftext|>\n"
    )
    assert conversation({"system": "SYSTEM: Help.", "chat": glaive}).messages == (
        Message("system", "Help."),
        Message("user", "Tide?"),
        Message("assistant", tool_calls=(ToolCall("tide", PORT),)),
        Message("tool", "low"),
        Message("assistant", "Low."),
    )
    start = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: "
    pair = conversation({"chosen": start + "good", "rejected": start + "bad"})
    assert [m.text for m in pair.prompt] == ["a", "b", "c"] and pair.untrained == {0}
    assert (pair.messages[3].text, pair.rejected[3].text) == ("good", "bad")


@pytest.mark.parametrize(
    "reply",
    [
        '{"role": "assistant", "content": "a message, as was asked for"}',
        '{"from": "Lyon", "to": "Nice"}',
        json.dumps([user("a dialogue"), assistant("as was asked for")]),
        "Close it with `</think>` and go on.",
        "[1, 2]",
    ],
)
def test_a_reply_that_only_looks_like_markup_stays_as_written(conversation, reply):
    assert conversation({"prompt": "Q", "completion": reply}).messages[1:] == (
        Message("assistant", reply),
    )


def test_lists_as_pandas_and_numpy_print_them_are_read_back(save):
    side = "\"[{{'content': 'Q', 'role': 'user'}}\n {{'content': '{}', 'role': 'assistant'}}]\""
    [pair] = read_pairs(save("a.csv", f"chosen,rejected\n{side.format('A')},{side.format('B')}\n"))
    assert (pair.messages[1].text, pair.rejected[1].text) == ("A", "B")
    [row] = read_records(save("b.csv", "question,choices,answer\nQ,['x' 'y'],y"), problem_of, KEYS)
    assert row.answers == ("B", "B. y")


@pytest.mark.parametrize("layout", [json.dumps, lambda r: json.dumps([r, r], indent=1)])
def test_nan_is_a_missing_value(save, layout):
    nan = float("nan")
    record = {"instruction": "Is NaN, ] a word?", "input": nan, "system": nan, "output": 7}
    read = read_conversations(save("a.json", layout(record)))[0]
    assert read.messages == (Message("user", "Is NaN, ] a word?"), Message("assistant", "7"))


def test_arrows_own_types_become_json(tmp_path):
    arguments = {"day": date(2031, 2, 9), "at": datetime(2031, 2, 9, 8), "sum": Decimal("1.5")}
    turns = [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": arguments}])]
    pq.write_table(pa.Table.from_pylist([{"messages": turns}]), tmp_path / "a.parquet")
    [call] = read_conversations(tmp_path / "a.parquet")[0].messages[1].tool_calls
    assert call.arguments == {"day": "2031-02-09", "at": "2031-02-09T08:00:00", "sum": 1.5}


def test_a_reasoning_column_is_the_thinking_and_efforts_have_servings_names(conversation):
    read = conversation({"Question": "Q", "Complex_CoT": "hm", "Response": "A", "effort": "medium"})
    assert (read.messages[1], read.effort) == (Message("assistant", "A", "hm"), "high")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [assistant("", tool_calls=[{"name": "f", "with": PORT}])]}, "has `with`"),
        ({"prompt": "Q", "completion": "[{'role': 'assistant', 'content': array("}, "Python list"),
        ({"prompt": "Q", "completion": ["one", "two"]}, "expected one reply"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(conversation, record, cause):
    with pytest.raises(UserError, match=cause):
        conversation(record)


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        (
            {"prompt": "Q", "completion": "A", "Notes": "x", "id": 3},
            "not used: `Notes` (1 record);",
        ),
        ({"messages": [user("Q"), assistant("A", draft="x")]}, "`messages.draft`"),
        ({"prompt": "Q", "completion": "<tool_call>tide(Brest)</tool_call>"}, "as plain text"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "counts as 1"),
    ],
)
def test_what_was_left_or_is_in_doubt_is_warned_of(conversation, caplog, record, warning):
    conversation(record)
    assert warning in caplog.text


ASKED = "Which is a bird?\nA. Pike\nB. Wren\nAnswer with the letter."
BIRD = {"question": "Which is a bird?"}


@pytest.mark.parametrize(
    ("record", "question", "answers"),
    [
        ({"Body": "Two owls.", "Question": "Legs?", "Answer": 4.0}, "Two owls.\n\nLegs?", ["4"]),
        ({"context": ["a.", "b."], "question": "Q", "answers": {"text": ["x", "y"]}},
         "a.\nb.\n\nQ", ["x", "y"]),
        ({"question": "Q", "answer": {"value": "x", "aliases": ["y", "x"]}}, "Q", ["x", "y"]),
        ({"prompt": [user("Q")], "reward_model": {"ground_truth": "9"}}, "Q", ["9"]),
        ({"messages": [user("Q")], "ground_truth": 9}, "Q", ["9"]),
        ({"question": "Q", "final_answer": ["9"], "solution": ["So."]}, "Q", ["9"]),
        ({"question": "Q", "answer": [3, -3]}, "Q", ["3, -3"]),
        ({"question": "Q", "solution": r"$\boxed{3}$ or $\fbox{-3}$; \boxed{3}"}, "Q", ["3, -3"]),
        ({"question": "Q", "solution": r"\boxed{1}?</think>It is $\boxed 9$."}, "Q", ["9"]),
        (BIRD | {"choices": ["Pike", "Wren"], "answer": 1}, ASKED, ["B", "B. Wren"]),
        (BIRD | {"options": {"A": "Pike", "B": "Wren"}, "answer": "Wren"}, ASKED, ["B", "B. Wren"]),
        (BIRD | {"options": ["A)Pike", "B)Wren"], "correct": "(b)"}, ASKED, ["B", "B. Wren"]),
        (BIRD | {"option1": "Pike", "option2": "Wren", "answer": "1"}, ASKED, ["A", "A. Pike"]),
        (BIRD | {"choices": {"text": ["Pike", "Wren"], "label": ["1", "2"]}, "answerKey": "1"},
         ASKED, ["A", "A. Pike"]),
    ],
)  # fmt: skip
def test_a_problem_keeps_its_whole_statement_and_gold(problem, record, question, answers):
    read = problem(record)
    assert (read.question, list(read.answers)) == (question, answers)


@pytest.mark.parametrize(
    ("table", "warned"),
    [("question;answer\nQ;0,75", True), ("question;answer\nQ;1,250", True),
     ('question,answer\nQ,"1,250"', False)],
)  # fmt: skip
def test_a_gold_that_may_have_a_decimal_comma_is_named(save, caplog, table, warned):
    read_records(save("a.csv", table), problem_of, KEYS)
    assert ("a.csv:2: an answer is ambiguous" in caplog.text) == warned


def test_assertions_are_tests(problem):
    code, test = "def one():\n    return 1\n", "assert one() == 1"
    read = problem({"prompt": "Q", "canonical_solution": code, "assertion": test})
    assert (read.tests, read.entry_point) == (test, "one")


def test_prompts_reach_rewards_as_trl_gives_them(save, caplog):
    rows = [{"prompt": '{"a": 1}', "Topic": "x", "context": "secret"}, {"prompt": [user("Q")]}]
    first, second = read_prompts(path := save("a.jsonl", rows))
    assert (first.prompt, first.columns) == ('{"a": 1}', {"Topic": "x", "context": "secret"})
    assert (second.prompt, second.columns) == ([user("Q")], {"Topic": None, "context": None})
    assert "`context` is not shown to the model" in caplog.text
    assert read_prompts(path, {"context": "context"})[0].prompt == 'secret\n\n{"a": 1}'


def test_a_recipe_gives_any_column_any_role(save, chat, tmp_path, caplog):
    path = save("a.csv", "Export\nFrage;output;Antwort;Notiz\nMond?;HM;Io;x\n")
    columns = {"Frage": "prompt", "output": "reasoning", "Antwort": "completion", "Notiz": "ignore"}
    [read] = read_conversations(path, columns=columns)
    assert read.messages == (Message("user", "Mond?"), Message("assistant", "Io", "HM"))
    assert "Io" in trained_text(path, chat, tmp_path, columns=columns)[0] and not caplog.text
    read_conversations(path, columns={"Frage": "prompt", "Antwrot": "completion"})
    assert "no record has `Antwrot`" in caplog.text


def test_preview_maps_columns_and_warns_on_standard_error(save, capsys, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    path = save("a.jsonl", [{"q": "Q", "meta": {"gold": 9}, "hint\x1b[2J": "x"}])
    main(
        ["data", "preview", path, "--column", "q=prompt", "--column", "meta.gold=answer", "--json"]
    )
    out, err = capsys.readouterr()
    assert json.loads(out) == [{"text": "Q", "answer": "9"}]
    assert "not used: `hint\\x1b[2J`" in err


def test_a_corpus_joins_the_columns_of_its_text_and_names_the_rest(save, flow, prose, tmp_path):
    records = [{"title": f"T{n}", "text": prose.page()[:200], "url": "u"} for n in range(60)]
    source = {"path": save("a.jsonl", records), "columns": {"title": "text", "text": "text"}}
    pipeline = TextPipeline(CorpusConfig(sources=[source]), EvaluationSets(()))
    [tally] = pipeline.run(flow(), tmp_path, 0, lambda *_: None)[0].values()
    texts = pq.read_table(tmp_path / "train.parquet")["text"].to_pylist()
    assert all(text.partition("\n\n")[0] in {r["title"] for r in records} for text in texts)
    assert tally.reading.unused == {"url": 60}


@pytest.mark.parametrize("seed", range(3))
def test_any_value_under_any_name_is_read_or_set_aside_and_never_lost(save, seed):
    rng = Random(seed)
    names = [*fields.TURNS, *fields.PROMPT, *fields.REPLY, *fields.CHOSEN, *fields.REJECTED]
    names += [*fields.ANSWER[:5], *fields.CHOICES, *fields.CONTEXT, *fields.REASONING, "system"]
    odd = [None, 0, 2.5, True, "[", [], [[]], [None], {}, {"a": 1}, [user(None)], [assistant([3])]]
    records = [
        {name: f"<{name}>" if rng.random() < 0.8 else rng.choice(odd) for name in chosen}
        for chosen in (rng.sample(names, 5) for _ in range(300))
    ]
    read = 0
    for kind in ("chat", "tasks"):
        reading = Reading()
        for record, shown in zip(
            records, previews(save("a.jsonl", records), kind, reading), strict=True
        ):
            if not isinstance(shown, fields.Broken):
                read += 1
                whole = json.dumps(shown.document())
                texts = [name for name, value in record.items() if value == f"<{name}>"]
                assert not [n for n in texts if f"<{n}>" not in whole and n not in reading.unused]
            reading.unused.clear()
    assert read > 100
