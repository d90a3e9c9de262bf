"""IFEval's 25 kinds of instruction (Zhou et al., 2023), each checked strictly.

The names of the kinds and of their arguments are those of its file, `section_spliter` included.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

from pydantic import PositiveInt

from k3.config.section import needs_extra

Bound = Literal["less than", "at least"]
RuleCheck = TypeVar("RuleCheck", bound=Callable[..., bool])

CHECKS: dict[str, Callable[..., bool]] = {}
"""By kind. Each takes the reply, and the instruction's arguments by keyword."""
VERDICTS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")

_ABBREVIATION = re.compile(
    r"[a-z]|mrs?|ms|dr|prof|s[tr]|jr|vs|inc|ltd|co|corp|gen|sen|rep|col|ft|ave"
    r"|jan|feb|aug|sept?|oct|nov|dec|u\.[sk]|u\.s\.a|[ap]\.m|ph\.d|d\.c"
)
_SENTENCE_END = re.compile(r"""(\w(?:[\w.]{0,30}\w)?)?([.?!]+)(?=[)"'\]}*:;@(\[{]|\s+(\S))""")
_TOKEN_BREAK = re.compile(
    r"""[\s;@#$%&?!*()\[\]{}<>"“”‘’«»`]|[:,](?!\d)|--|\.\.+|(?=n't\b)|(?='(?:[smd]|ll|re|ve)\b)"""
    r"|(?<=\bcan)(?=not\b)",
    re.IGNORECASE,
)


def follows(reply: str, kind: str, arguments: dict[str, Any]) -> bool:
    return bool(reply.strip()) and CHECKS[kind](reply, **arguments)


def count_words(text: str) -> int:
    return len(re.findall(r"\w+", text))


def count_sentences(text: str) -> int:
    """By the rules of NLTK's Punkt, which IFEval uses, and a fixed list of abbreviations."""
    text = text.strip().rstrip("\"')]}")
    count = 1
    for word, marks, following in _SENTENCE_END.findall(text):
        abbreviated = marks == "." and _ABBREVIATION.fullmatch(word.lower())
        ordinal = marks == "." and word.isdecimal() and following.islower()
        count += not (abbreviated or ordinal or marks.endswith(".."))
    return count


def _kind(name: str) -> Callable[[RuleCheck], RuleCheck]:
    def register(check: RuleCheck) -> RuleCheck:
        CHECKS[name] = check
        return check

    return register


def _holds(count: int, relation: Bound, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _occurrences(word: str, text: str) -> int:
    """Inside other words too, as IFEval counts them."""
    return len(re.findall(re.escape(word.strip()), text, re.IGNORECASE))


def _pieces(text: str, divider: str) -> list[str] | None:
    """None if one between two dividers is blank. A divider at either end divides nothing."""
    pieces = [piece.strip() for piece in text.split(divider)]
    return list(filter(None, pieces)) if all(pieces[1:-1]) else None


@cache
def _detectors() -> Any:
    with needs_extra("eval", "telling the language of a reply"):
        import langdetect

    factory = langdetect.DetectorFactory()
    factory.load_profile(langdetect.detector_factory.PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory


@_kind("language:response_language")
def is_in_language(reply: str, language: str) -> bool:
    """A reply with nothing to tell its language by passes, as it does in IFEval."""
    detector = _detectors().create()
    from langdetect import LangDetectException

    detector.append(reply)
    try:
        return bool(detector.detect() == language)
    except LangDetectException:
        return True


@_kind("change_case:english_capital")
def _capitals(reply: str) -> bool:
    return reply.isupper() and is_in_language(reply, "en")


@_kind("change_case:english_lowercase")
def _lowercase(reply: str) -> bool:
    return reply.islower() and is_in_language(reply, "en")


@_kind("change_case:capital_word_frequency")
def _capital_words(reply: str, capital_relation: Bound, capital_frequency: int) -> bool:
    count = sum(token.isupper() for token in _TOKEN_BREAK.split(reply))
    return _holds(count, capital_relation, capital_frequency)


@_kind("keywords:existence")
def _keywords(reply: str, keywords: list[str]) -> bool:
    return all(_occurrences(word, reply) for word in keywords)


@_kind("keywords:frequency")
def _keyword_count(reply: str, keyword: str, relation: Bound, frequency: int) -> bool:
    return _holds(_occurrences(keyword, reply), relation, frequency)


@_kind("keywords:forbidden_words")
def _forbidden(reply: str, forbidden_words: list[str]) -> bool:
    return not any(re.search(rf"(?i)\b{re.escape(word)}\b", reply) for word in forbidden_words)


@_kind("keywords:letter_frequency")
def _letter_count(reply: str, letter: str, let_relation: Bound, let_frequency: int) -> bool:
    """Two of IFEval's prompts ask for `#` and `!`, where its own checker counts a random letter."""
    return _holds(reply.lower().count(letter.strip().lower()), let_relation, let_frequency)


@_kind("length_constraints:number_words")
def _words(reply: str, relation: Bound, num_words: int) -> bool:
    return _holds(count_words(reply), relation, num_words)


@_kind("length_constraints:number_sentences")
def _sentences(reply: str, relation: Bound, num_sentences: int) -> bool:
    return _holds(count_sentences(reply), relation, num_sentences)


@_kind("length_constraints:number_paragraphs")
def _paragraphs(reply: str, num_paragraphs: int) -> bool:
    pieces = _pieces(reply, "***")
    return pieces is not None and len(pieces) == num_paragraphs


@_kind("length_constraints:nth_paragraph_first_word")
def _opening(reply: str, num_paragraphs: int, nth_paragraph: PositiveInt, first_word: str) -> bool:
    paragraphs = [paragraph.split() for paragraph in reply.split("\n\n")]
    if not nth_paragraph <= sum(map(bool, paragraphs)) == num_paragraphs:
        return False
    own = paragraphs[nth_paragraph - 1]
    word = re.split(r"""[.,?!'"]""", own[0].lstrip("'").lstrip('"'))[0] if own else None
    return word is not None and word.lower() == first_word.lower()


@_kind("detectable_content:number_placeholders")
def _placeholders(reply: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[[^\]\n]*\]", reply)) >= num_placeholders


@_kind("detectable_content:postscript")
def _postscript(reply: str, postscript_marker: str) -> bool:
    spaced = re.sub(r"\\\.(?=.)", r"\\.\\s?", re.escape(postscript_marker.strip().lower()))
    return bool(re.search(spaced, reply.lower()))


@_kind("detectable_format:number_bullet_lists")
def _bullets(reply: str, num_bullets: int) -> bool:
    """A line that starts with two asterisks is bold text, and no bullet."""
    bullets = (re.findall(rf"(?m)^[^\S\n]*{mark}.*", reply) for mark in (r"\*[^*]", "-"))
    return sum(map(len, bullets)) == num_bullets


@_kind("detectable_format:constrained_response")
def _verdict(reply: str) -> bool:
    return any(verdict in reply for verdict in VERDICTS)


@_kind("detectable_format:number_highlighted_sections")
def _highlights(reply: str, num_highlights: int) -> bool:
    marked = (re.findall(rf"{mark}([^\n*]*){mark}", reply) for mark in (r"\*", r"\*\*"))
    return sum(bool(text.strip()) for texts in marked for text in texts) >= num_highlights


@_kind("detectable_format:multiple_sections")
def _sections(reply: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", reply)) >= num_sections


@_kind("detectable_format:json_format")
def _json(reply: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(json|Json|JSON)?|```\Z", "", reply.strip()).strip())
    except (ValueError, RecursionError):
        return False
    return True


@_kind("detectable_format:title")
def _title(reply: str) -> bool:
    return any(title.lstrip("<").rstrip(">").strip() for title in re.findall("<<.+>>", reply))


@_kind("combination:two_responses")
def _two_responses(reply: str) -> bool:
    pieces = _pieces(reply, "******")
    return pieces is not None and len(pieces) == len(set(pieces)) == 2


@_kind("combination:repeat_prompt")
def _repeats_first(reply: str, prompt_to_repeat: str) -> bool:
    return reply.strip().lower().startswith(prompt_to_repeat.strip().lower())


@_kind("startend:end_checker")
def _ending(reply: str, end_phrase: str) -> bool:
    return reply.strip().strip('"').lower().endswith(end_phrase.strip().lower())


@_kind("startend:quotation")
def _quoted(reply: str) -> bool:
    return bool(re.fullmatch(r'(?s)".*"', reply.strip()))


@_kind("punctuation:no_comma")
def _no_comma(reply: str) -> bool:
    return "," not in reply
