"""Records laid out as public data sets lay them out, each with its right reading."""

import json
from collections import Counter

import pytest

from k3.data.preview import detect_kind, previews
from k3.data.read.conversations import read_conversations
from k3.data.read.problems import KEYS, problem_of, read_prompts
from k3.data.read.records import Reading, read_records
from k3.errors import UserError


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def outline(messages, untrained=()):
    """`role: <thinking> text call(arguments)`; a reply without loss has the role `context`."""
    lines, replies = [], 0
    for m in messages:
        role = "context" if m.role == "assistant" and replies in untrained else m.role
        replies += m.role == "assistant"
        calls = (f"{call.name}({json.dumps(call.arguments)})" for call in m.tool_calls)
        said = filter(None, (m.thinking and f"<{m.thinking}>", m.text, *calls))
        lines.append(f"{role}: {' '.join(said)}")
    return lines


SYSTEM, PORT = {"role": "system", "content": "S"}, {"port": "Brest"}
PLAIN, CALLED = ["user: Q", "assistant: A"], 'assistant: tide({"port": "Brest"})'
THOUGHT = ["user: Q", "assistant: <hm> A"]
USED_A_TOOL = ["user: Q", CALLED, 'tool: {"m": 2}', "assistant: A"]
TIDE = {"name": "tide", "arguments": PORT}
CHATML = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
ENTITIES = [{"text": "Brest", "tag": "place"}]

CHATS = {
    "xLAM": ({"query": "Q", "answers": json.dumps([TIDE] * 2), "tools": '[{"name": "tide"}]'},
             ["user: Q", f"{CALLED} {CALLED[11:]}"]),
    "a column of calls": ({"prompt": "Q", "tool_calls": [TIDE]}, ["user: Q", CALLED]),
    "Responses": ({"messages": [
        user([{"type": "input_text", "text": "Q"}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "c", "name": "tide", "arguments": json.dumps(PORT)},
        {"type": "function_call_output", "call_id": "c", "output": '{"m": 2}'},
        assistant([{"type": "output_text", "text": "A"}], type="message")]},
        ["user: Q", CALLED.replace(": ", ": <hm> ", 1), *USED_A_TOOL[2:]]),
    "Gemini": ({"systemInstruction": {"role": "system", "parts": [{"text": "S"}]}, "contents": [
        {"role": "user", "parts": [{"text": "Q"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": PORT}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"m": 2}}}]},
        {"role": "model", "parts": [{"text": "hm", "thought": True}, {"text": "A"}]}],
        "tools": [{"functionDeclarations": [{"name": "tide"}]}]},
        ["system: S", *USED_A_TOOL[:3], THOUGHT[1]]),
    "Bedrock": ({"system": [{"text": "S"}], "messages": [
        user([{"text": "Q"}]),
        assistant([{"toolUse": {"toolUseId": "c", "name": "tide", "input": PORT}}]),
        user([{"toolResult": {"toolUseId": "c", "content": {"m": 2}}}]),
        assistant([{"text": "A"}])]}, ["system: S", *USED_A_TOOL]),
    "Harmony": ({"messages": [user("Q"), assistant("hm", channel="analysis"),
                              assistant("A", channel="final")]}, THOUGHT),
    "LangChain": ({"messages": [{"type": "human", "content": "Q"}, {"type": "ai", "content": "A"}]},
                  PLAIN),
    "Capybara": ({"conversation": [{"system": "S", "input": "Q", "output": "B", "loss": False},
                                   {"input": "Q", "output": "A"}]},
                 ["system: S", "user: Q", "context: B", *PLAIN]),
    "bare turns": ({"dialog": ["Q", "A"]}, PLAIN),
    "Aya": ({"inputs": "Q", "targets": "A"}, PLAIN),
    "ChatML": ({"text": CHATML + "A<|im_end|>\n"}, ["system: S", *PLAIN]),
    "a ChatML prompt": ({"prompt": CHATML, "completion": "A"}, ["system: S", *PLAIN]),
    "OpenThoughts": ({"messages": [user("Q"), assistant(
        "<|begin_of_thought|>\nhm\n<|end_of_thought|>\n<|begin_of_solution|>\nA\n"
        "<|end_of_solution|>")]}, THOUGHT),
    "Magistral": ({"prompt": "Q", "completion": "[THINK]hm[/THINK]A"}, THOUGHT),
    "Nemotron": ({"input": [user("Q")], "output": "A", "reasoning": "off", "system_prompt": "S"},
                 ["system: S", *PLAIN]),
    "a count of calls": ({"prompt": "Q", "completion": "A", "tool_calls": 2}, PLAIN),
    "half an emoji": ({"dialog": '["Q", "\\ud83d"]'}, ["user: Q", "assistant: \ufffd"]),
    "no input": ({"instruction": "Q", "input": "<noinput>", "output": "A"}, PLAIN),
    "data in and out": ({"instruction": "Q", "input": [2, 1], "output": [1, 2]},
                        ["user: Q\n\n[2, 1]", "assistant: [1, 2]"]),
    "entities": ({"instruction": "Q", "output": ENTITIES},
                 ["user: Q", f"assistant: {json.dumps(ENTITIES)}"]),
    "MMLU": ({"question": "Q", "choices": ["x", "y"], "answer": 1},
             ["user: Q\nA. x\nB. y", "assistant: B"]),
    "a label in words": ({"prompt": "Q", "completion": "A", "label": "undesirable"},
                         ["user: Q", "context: A"]),
    "a second label": ({"messages": [user("Q"), assistant("A")], "label": "tides", "train": False},
                       ["user: Q", "context: A"]),
}  # fmt: skip


@pytest.mark.parametrize("name", CHATS)
def test_a_conversation_is_read_whole(save, name):
    record, expected = CHATS[name]
    [read] = read_conversations(path := save("a.jsonl", [record]))
    assert outline(read.messages, read.untrained) == expected
    assert [tool.name for tool in read.tools] == ["tide"] * ("tools" in record)
    assert name in ("ChatML", "MMLU") or detect_kind(path, Reading()) == "chat"


HH = "\n\nHuman: Q\n\nAssistant:"
GOOD, BAD = [user("Q"), assistant("A")], [user("Q"), assistant("B")]
PAIRS = {
    "UltraFeedback": {"prompt": "Q", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    "messages that hold a side": {"messages": GOOD, "chosen": "A", "rejected": "B"},
    "ms-swift": {"messages": GOOD, "rejected_response": "B"},
    "ms-swift's columns": {"query": "Q", "response": "A", "rejected_response": "B"},
    "Stack Exchange": {"question": "Q", "response_j": "A", "response_k": "B"},
    "a prompt and whole transcripts": {"prompt": HH, "chosen": HH + " A", "rejected": HH + " B"},
}


@pytest.mark.parametrize("system", [{}, {"system": "S"}])
@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_has_one_prompt_and_two_replies(save, caplog, name, system):
    [read] = read_conversations(save("a.jsonl", [PAIRS[name] | system]))
    prompt = ["system: S"] * len(system) + ["user: Q"]
    assert outline(read.prompt) == prompt and not caplog.text
    assert outline(read.messages, read.untrained) == [*prompt, "assistant: A"]
    assert outline(read.rejected) == [*prompt, "assistant: B"]


def test_sides_that_repeat_the_request_lose_no_part_of_the_prompt(save, caplog):
    sides = {"chosen": GOOD, "rejected": BAD}
    prompts = [[SYSTEM, user("Q")], [user("Hi"), assistant("Hello")], "Another"]
    kept, longer, _ = read_conversations(save("a.jsonl", [sides | {"prompt": p} for p in prompts]))
    assert outline(kept.messages) == ["system: S", *PLAIN]
    assert outline(longer.messages, longer.untrained) == ["user: Hi", "context: Hello", *PLAIN]
    assert "a.jsonl:3: `chosen` has a prompt of its own" in caplog.text


def problems(path, **options):
    return read_records(path, problem_of, KEYS, **options)


Q = {"question": "Q"}
CHOICES = {
    "MMLU-Pro": Q | {"options": ["pike", "wren"], "answer": "B", "answer_index": 1},
    "HellaSwag": {"ctx": "Q", "endings": ["pike", "wren"], "label": "1"},
    "WinoGrande": {"sentence": "Q", "option1": "pike", "option2": "wren", "answer": "2"},
    "COPA": Q | {"choice1": "pike", "choice2": "wren", "label": 1},
    "PIQA": {"goal": "Q", "sol1": "pike", "sol2": "wren", "label": 1},
    "MedMCQA": Q | {"opa": "pike", "opb": "wren", "cop": 1},
    "AGIEval": {"query": "Q", "choices": ["(A)pike", "(B)wren"], "gold": [1]},
    "MathQA": {"Problem": "Q", "options": "a ) pike , b ) wren", "correct": "b"},
    "a line each": Q | {"choices": "A. pike\nB. wren", "answer": "Wren"},
    "C-Eval": Q | {"A": "pike", "B": "wren", "answer": "B"},
    "ARC": {"question": {"stem": "Q", "choices": [{"text": "pike", "label": "1"},
                                                  {"text": "wren", "label": "2"}]},
            "answerKey": "2"},
    "GPQA": Q | {"Correct Answer": "wren", "Incorrect Answer 1": "pike"},
    "SciQ": Q | {"correct_answer": "wren", "distractor1": "pike"},
    "TruthfulQA": Q | {"mc1_targets": {"choices": ["wren", "pike"], "labels": [1, 0]}},
    "BIG-bench": {"input": "Q", "target_scores": {"wren": 1, "pike": 0}},
}  # fmt: skip


@pytest.mark.parametrize("name", CHOICES)
def test_a_question_shows_its_choices_and_the_gold_is_the_right_ones_letter(save, name):
    [read] = problems(save("a.jsonl", [CHOICES[name]]))
    question, *lines, _ = read.question.splitlines()
    assert question == "Q" and sorted(line[3:] for line in lines) == ["pike", "wren"]
    assert read.answers == (read.answer, f"{read.answer}. wren") and read.answers[1] in lines


def test_a_right_answer_that_is_always_listed_first_gets_every_letter(save):
    rows = [
        Q | {"correct_answer": f"r{n}", "incorrect_answers": ["x", "y", "z"]} for n in range(200)
    ]
    letters = Counter(read.answer for read in problems(save("a.jsonl", rows)))
    assert min(letters[letter] for letter in "ABCD") > 30


def test_columns_that_are_given_the_role_are_the_choices(save):
    path = save("a.csv", "question,eins,zwei,answer\nQ,pike,wren,wren\n")
    columns = {"eins": "choices", "zwei": "choices"}
    assert problems(path, columns=columns)[0].answers == ("B", "B. wren")


@pytest.mark.parametrize(
    "record",
    [
        Q | {"choices": ["x", "y", "z"], "answer": ["A", "C"]},
        Q | {"choices": ["x", "y"], "answer": 2},
        Q | {"choice1": "x", "choice2": "y", "answer": "0"},
        Q | {"choices": "x or y", "answer": "B"},
        Q | {"target_scores": {"x": 1, "y": 1, "z": 0}},
    ],
)
def test_a_gold_that_is_not_one_choice_is_refused(save, record):
    with pytest.raises(UserError, match="choice"):
        problems(save("a.jsonl", [record]))


def test_a_prompt_shows_its_choices_or_says_that_it_does_not(save, caplog):
    rows = [{key: "Q", "choices": ["x", "y"]} for key in ("question", "prompt")]
    assert [row.prompt for row in read_prompts(save("a.jsonl", rows))] == ["Q\nA. x\nB. y", "Q"]
    assert "a.jsonl:2: `choices` is not shown" in caplog.text


PASSAGES = "Owls\nThey fly.\n\nQ"
OPEN = {
    "HotpotQA": (Q | {"context": [["Owls", ["They fly."]]], "answer": "9"}, PASSAGES),
    "as columns": (Q | {"context": {"title": ["Owls"], "sentences": [["They fly."]]}, "answer": 9},
                   PASSAGES),
    "passages": (Q | {"context": [{"title": "Owls", "text": "They fly."}], "answer": 9}, PASSAGES),
    "Skywork": ({"prompt": [user("Q")], "reward_model": {"ground_truth": '["9"]'}}, "Q"),
    "a verdict": (Q | {"solution": r"So \boxed{9}.", "correct": True}, "Q"),
    "a heading": (Q | {"solution": "Add.\n#### Answer: \\boxed{9}"}, "Q"),
    "a history": (Q | {"history": "A cough.", "answer": 9}, "Q"),
    "a claim": (Q | {"assertion": "Owls fly.", "answer": 9}, "Q"),
    "operands": (Q | {"a": 4, "b": 5, "answer": 9}, "Q"),
    "other options": (Q | {"options": {"precision": 2}, "answer": 9}, "Q"),
}  # fmt: skip


@pytest.mark.parametrize("name", OPEN)
def test_an_open_question_keeps_its_passages_and_gold(save, name):
    [read] = problems(save("a.jsonl", [OPEN[name][0]]))
    assert (read.question, read.answers) == (OPEN[name][1], ("9",))


# The files in `cases`: the preview, and then training or an environment's reader.

RAIN = 'assistant: rain({"city": "Oslo"})'
CHECKED = ["user: 6 times 7?", "context: 41", "user: Check again.", "assistant: 42"]
SEVENS = "assistant: <Six sevens make 42.> 42"
CHAT_CASES = {
    "kto-label.jsonl": [["assistant: It is 42."], ["context: No idea, go away."]],
    "turn-not-trained.jsonl": [CHECKED] * 3,
    "completion-after-history.jsonl": [CHECKED] * 2,
    "nan-input.json": [["user: Name a fruit.", "assistant: Apple"]],
    "hermes-call.jsonl": [[RAIN]],
    "call-parameters.jsonl": [[RAIN]] * 2,
    "think-unopened.jsonl": [[SEVENS]],
    "reasoning-column.jsonl": [[SEVENS]] * 2,
    "pandas-pairs.csv": [["assistant: Hello"]],
    "reply-is-json-silent.jsonl": [['assistant: {"name": "Bo", "role": "assistant"}']],
    "reply-is-json.jsonl": [['assistant: {"from": "Ada"}']],
    "date-argument.parquet": [['assistant: book({"day": "2024-05-03"})']],
    "hh-transcripts.jsonl": [["assistant: About seven minutes."]],
    "hermes-result.jsonl": [[RAIN, "tool: 4 mm", "assistant: Yes, 4 mm."]],
    "glaive-raw.jsonl": [
        ["system: You can call rain.", "user: Rain in Oslo?", RAIN, 'tool: {"mm": 4}',
         "assistant: Yes."]
    ],
    "parts-value.jsonl": [["user: Hi", "assistant: <Greet.> Hello"]],
    "effort-medium.jsonl": [["assistant: Hello"]],
}  # fmt: skip


@pytest.mark.parametrize("name", CHAT_CASES)
def test_a_reported_conversation_is_trained_on_as_its_preview_shows(shared, trained, name):
    path = str(shared / "cases" / name)
    for read, expected in zip(read_conversations(path), CHAT_CASES[name], strict=True):
        lines = outline(read.messages, read.untrained)
        assert lines[not expected[0].startswith(("user", "system")) :] == expected
        assert read.effort == ("high" if "effort" in name else None)
    shown = ["".join(p.data["trained"]) for p in previews(path, "chat", Reading())]
    assert sorted(trained(path)) == sorted(filter(None, shown))


@pytest.mark.parametrize(
    "name",
    ["openai-tool-calls.jsonl", "openai-function-call.jsonl", "sharegpt-tools.json",
     "alpaca.json", "alpaca-preferences.json"],
)  # fmt: skip
def test_public_conversations_are_trained_on_as_their_preview_shows(shared, trained, name):
    path = str(shared / "data" / name)
    shown = ["".join(p.data["trained"]) for p in previews(path, "chat", Reading())]
    assert sorted(trained(path)) == sorted(shown)


TIMES = [("What is 6 times 7?", "42")]
TASK_CASES = {
    "body-question.jsonl": [("Ada has 6 bags of 7 nuts.\n\nHow many nuts has she?", "42")],
    "gold-boxes.jsonl": [
        ("Find both roots of x^2+x-2.", "-2, 1"), ("What is 2+2?", "4"), ("What is 3+3?", "6")
    ],
    "choices-preview.jsonl": [
        ("Which is a fruit?\nA. Oak\nB. Iron\nC. Pear\nD. Salt\nAnswer with the letter.", "C")
    ],
    "answers.jsonl": [("Capital of Norway?", "Oslo")],
    "verl-row.jsonl": TIMES,
    "grpo-row.jsonl": TIMES,
    "answer-list.jsonl": TIMES,
}  # fmt: skip


@pytest.mark.parametrize("name", TASK_CASES)
def test_a_reported_problem_is_previewed_with_its_statement_and_gold(shared, name):
    shown = [p.document() for p in previews(str(shared / "cases" / name), "tasks", Reading())]
    assert [(problem["text"], problem["answer"]) for problem in shown] == TASK_CASES[name]


def test_the_other_reported_files(shared, caplog):
    [exercise] = problems(shared / "cases" / "mbpp-plus.jsonl")
    assert exercise.tests.strip() == "assert add(1, 2) == 3"
    problems(shared / "cases" / "decimal-comma.csv")
    assert "decimal-comma.csv:2: an answer is ambiguous" in caplog.text
    [page] = previews(str(shared / "cases" / "unclosed-divs.html.gz"), "text", Reading())
    assert "tags open at once" in page.reason
    assert len(read_prompts(shared / "data" / "ifeval.jsonl")) == 541
    assert len(read_prompts(shared / "data" / "bfcl" / "BFCL_v4_simple_python.json")) == 400
