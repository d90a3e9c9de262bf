# ruff: noqa: E501
import json
import re

import pytest

from k3.config.tasks import EnvConfig
from k3.envs import say
from k3.envs.instructions.generate import SHAPERS
from k3.envs.instructions.rules import CHECKS, follows
from k3.envs.instructions.wording import RULES
from k3.envs.play import CutShort, play
from k3.envs.task import build, every_problem
from k3.envs.text import words
from k3.errors import UserError

ROW = {
    "key": 1,
    "prompt": "Describe a kettle without commas.",
    "instruction_id_list": ["punctuation:no_comma"],
    "kwargs": [{"num_words": None}],
}
AT_LEAST = {"relation": "at least"}
# The kind, its arguments, a reply that follows it, and one that does not.
CASES = [
    ("language:response_language", {"language": "de"}, "Der Hund schläft heute.", "The dog is asleep."),
    ("change_case:english_capital", {}, "THE WEATHER IS WHAT IT SHOULD BE", "THE WEATHER is"),
    ("change_case:english_lowercase", {}, "the weather is what it should be", "The weather"),
    ("change_case:capital_word_frequency", {"capital_relation": "at least", "capital_frequency": 2}, "SO very BIG", "WELL-MADE thing"),
    ("keywords:existence", {"keywords": ["cat", "Dog"]}, "cats and dogs", "cats"),
    ("keywords:frequency", {"keyword": "tea", "frequency": 2, **AT_LEAST}, "Tea, team", "tea"),
    ("keywords:forbidden_words", {"forbidden_words": ["cat"]}, "cats", "a Cat."),
    ("keywords:letter_frequency", {"letter": "a", "let_relation": "less than", "let_frequency": 2}, "cat", "A cat"),
    ("length_constraints:number_words", {"num_words": 3, **AT_LEAST}, "it's so", "it is"),
    ("length_constraints:number_sentences", {"num_sentences": 2, **AT_LEAST}, "Go. Now!", "Dr. No paid 3.5 pounds."),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb\n***", "a\n***\n***\nb"),
    ("length_constraints:nth_paragraph_first_word", {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"}, 'a\n\n"So, b', "a\n\nSoon b"),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[a b]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "a\np. s. b", "a\nPS b"),
    ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "* a\n - b\n**c**", "* a\n* b\n* c"),
    ("detectable_format:constrained_response", {}, "Well. My answer is no.", "my answer is no"),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "*a* **b**", "*a* * *"),
    ("detectable_format:multiple_sections", {"section_spliter": "Part", "num_sections": 2}, "Part 1 a Part 2 b", "Part 1 a PART 2 b"),
    ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', 'So: {"a": 1}'),
    ("detectable_format:title", {}, "<<A>> b", "<< >> b"),
    ("combination:two_responses", {}, "a\n******\nb", "a\n******\na"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say a."}, "say a. A", "A. Say a."),
    ("startend:end_checker", {"end_phrase": "Bye now."}, '"So. bye now."', "Bye now. So."),
    ("startend:quotation", {}, ' "a" ', '"a".'),
    ("punctuation:no_comma", {}, "a b", "a, b"),
]  # fmt: skip


def runs(texts):
    """Of nine words, without the three verdicts, which are one rule's very definition."""
    said = [words(part) for text in texts for part in re.split(r"My answer is \w+", text)]
    return {" ".join(part[i : i + 9]) for part in said for i in range(len(part) - 8)}


def test_each_of_ifevals_kinds_tells_a_reply_that_follows_it_from_one_that_does_not():
    assert {kind for kind, *_ in CASES} == CHECKS.keys()
    for kind, arguments, right, wrong in CASES:
        verdicts = [follows(reply, kind, arguments) for reply in (right, wrong, " ")]
        assert verdicts == [True, False, False], kind


def test_every_kind_is_drawn_and_no_reward_hack_scores(problems, outcome):
    drawn = problems("instructions", 300) + problems("instructions", 100, level=3)
    assert {rule["kind"] for one in drawn for rule in one.content["rules"]} == SHAPERS.keys()
    env = build(drawn[0].source)
    for problem in drawn:
        assert outcome(problem, env.solve(problem.content)).reward == 1
        for name, turns in {**env.reward_hacks(problem.content), "empty": []}.items():
            assert outcome(problem, turns).reward == 0, (name, problem.content)


def test_held_out_requests_have_new_topics_and_wording(problems):
    drawn = {
        split: [one.content for one in problems("instructions", 150, split, options={"kinds": ["punctuation:no_comma"]})]
        for split in ("train", "dev", "test")
    }  # fmt: skip
    topics = [{one["topic"] for one in own} for own in drawn.values()]
    wordings = [
        {wording for wording in RULES["no_comma"] for one in own if wording in one["request"]}
        for own in drawn.values()
    ]
    for material in (topics, wordings):
        assert all(material)
        assert sum(map(len, material)) == len(set().union(*material))


def test_nothing_that_is_trained_on_comes_from_ifeval(shared, problems):
    source = EnvConfig(name="instructions", file=str(shared / "data/ifeval.jsonl"))
    prompts = [problem.content["request"] for problem in every_problem(source)]
    assert len(prompts) == 541
    ours = [one.content for one in problems("instructions", 1500, level=2)]
    assert runs(f"{one['request']} {one['solution']}" for one in ours) & runs(prompts) == set()


def test_a_file_is_scored_by_its_rules_alone_and_never_trained_on(tmp_path, problems, outcome):
    (file := tmp_path / "rules.jsonl").write_text(json.dumps(ROW))
    (problem,) = problems("instructions", split="test", file=str(file))
    rewards = [outcome(problem, [say(text)]).reward for text in (ROW["prompt"], "a, b", "")]
    assert rewards == [1, 0, 0]

    def cut_short(history, tools):
        raise CutShort(say("A kettle is"))

    assert list(play(problem, cut_short))[-1].reward == 1
    with pytest.raises(UserError, match="IFEval's file, which is for measuring only"):
        problems("instructions", file=str(file))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instruction_id_list": ["rhyme"]}, "IFEval has no instruction 'rhyme'"),
        ({"kwargs": []}, "no prompt, with lists"),
        ({"kwargs": [{"size": 2}]}, "size of punctuation:no_comma"),
    ],
)
def test_a_broken_row_is_refused_with_its_line(tmp_path, change, message):
    (file := tmp_path / "rules.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | change)}")
    with pytest.raises(UserError, match=f"rules.jsonl:2: .*{message}"):
        build(EnvConfig(name="instructions", file=str(file)))
