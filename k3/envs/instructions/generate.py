"""Draws a request together with a reply that follows it, so that every request can be met."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

from k3.data.corpus import Split
from k3.envs.env import held_out
from k3.envs.instructions.rules import VERDICTS, count_words
from k3.envs.instructions.topics import TOPICS
from k3.envs.instructions.wording import (
    ASIDES,
    AUDIENCES,
    ENDINGS,
    FORMS,
    QUESTIONS,
    RULES,
    TASKS,
)
from k3.envs.text import content_words, listing, spelled

T = TypeVar("T")

_FILLERS = ("very", "important", "people", "great", "also", "world", "many", "good", "like", "can")
_CLOSERS = (
    "There is always more to learn.",
    "It is worth a closer look.",
    "Go and see for yourself.",
    "Few subjects are as rich.",
    "A good book can tell you the rest.",
    "The details may surprise you.",
)
_OPENERS = ("Indeed", "Also", "Besides", "Well", "Naturally", "Clearly", "Honestly", "Still")
_STRANGERS = """balance history courage future wonder energy comfort progress nature effort change
freedom memory science beauty safety tradition distance silence adventure health skill value
surprise harmony design patience community curiosity speed quality culture luck rhythm""".split()  # noqa: SIM905
_MENTIONS = ("It is a story of {}.", "That brings {} to mind.", "Think of {}.", "It takes {}.")
_BLANKS = {
    "Ask [{}]": ("name", "teacher", "expert", "guide"),
    "at [{}]": ("address", "place", "school", "phone number"),
    "on [{}]": ("date", "day", "weekday"),
    "about [{}]": ("topic", "question", "details"),
}


@dataclass
class Draft:
    """A reply in the making. Each rule shapes it, and takes its own numbers from it."""

    rng: Random
    split: Split
    topic: str
    sentences: list[str]
    join: Callable[[list[str]], str] = " ".join
    finishes: list[Callable[[str], str]] = field(default_factory=list)
    rules: list[dict[str, Any]] = field(default_factory=list)
    wordings: list[str] = field(default_factory=list)
    kind: str = ""
    """Of the rule that is being added."""

    @property
    def text(self) -> str:
        text = self.join(self.sentences)
        for finish in self.finishes:
            text = finish(text)
        return text

    def pick(self, wordings: Sequence[T]) -> T:
        return self.rng.choice(held_out(wordings, self.split))

    def keep(self, count: int) -> int:
        """Sets the number of sentences."""
        first, *others = TOPICS[self.topic]
        self.sentences = [first, *self.rng.sample(others, 2), *self.rng.sample(_CLOSERS, 2)][:count]
        return count

    def mark(self, count: int, change: Callable[[str], str]) -> None:
        """Changes so many of its longer words."""
        text = "\n".join(self.sentences)
        found = list(re.finditer(r"(?<![*\[\w])[A-Za-z]{4,}(?![*\]\w])", text))
        for word in sorted(
            self.rng.sample(found, min(count, len(found))), key=lambda m: -m.start()
        ):
            text = text[: word.start()] + change(word[0]) + text[word.end() :]
        self.sentences = text.split("\n")

    def ask(self, arguments: dict[str, Any] | None = None, n: int = 0, **shown: object) -> None:
        """Records the rule, with its wording, in which `n` may be spelled out."""
        arguments, name = arguments or {}, self.kind.partition(":")[2]
        relation = [value for key, value in arguments.items() if key.endswith("relation")]
        number = spelled(n) if self.rng.random() < 0.3 else n
        wording = self.pick(RULES[", ".join([name, *relation])])
        self.rules.append({"kind": self.kind, "arguments": arguments})
        self.wordings.append(wording.format(n=number, most=n - 1, **shown))

    def quoted(self, *words: str) -> str:
        mark = self.rng.choice(('"', '"', "'", ""))
        marked = [f"{mark}{word}{mark}" for word in words]
        return listing(marked) if self.rng.random() < 0.6 else ", ".join(marked)


def _bullets(draft: Draft) -> None:
    n = draft.keep(draft.rng.choice((2, 3, 3, 4, 5)))
    draft.join = lambda parts: "\n".join(f"* {part}" for part in parts)
    draft.ask({"num_bullets": n}, n)


def _paragraphs(draft: Draft) -> None:
    n = draft.keep(draft.rng.choice((2, 2, 3, 3, 4)))
    draft.join = "\n***\n".join
    draft.ask({"num_paragraphs": n}, n)


def _first_word(draft: Draft) -> None:
    n, word = draft.keep(draft.rng.choice((2, 3))), draft.rng.choice(_OPENERS)
    place = draft.rng.randint(1, n)
    sentence = draft.sentences[place - 1]
    is_name = sentence.split()[0] in draft.topic
    draft.sentences[place - 1] = (
        f"{word}, {sentence if is_name else sentence[0].lower() + sentence[1:]}"
    )
    draft.join = "\n\n".join
    arguments = {"num_paragraphs": n, "nth_paragraph": place, "first_word": word.lower()}
    nth = ("first", "second", "third")[place - 1]
    draft.ask(arguments, n, nth=nth, place=place, word=f'"{word.lower()}"')


def _sections(draft: Draft) -> None:
    n = draft.keep(draft.rng.choice((2, 2, 3, 4)))
    heading = draft.rng.choice(("Section", "SECTION", "Part", "PART", "Chapter", "Step", "Page"))
    draft.join = lambda parts: "\n\n".join(f"{heading} {i}\n{p}" for i, p in enumerate(parts, 1))
    draft.ask({"section_spliter": heading, "num_sections": n}, n, heading=heading)


def _two_responses(draft: Draft) -> None:
    draft.keep(2)
    draft.join = "\n******\n".join
    draft.ask()


def _json(draft: Draft) -> None:
    key = draft.rng.choice(("text", "answer", "summary"))
    draft.join = lambda parts: json.dumps({key: " ".join(parts)})
    draft.ask()


def _verdict(draft: Draft) -> None:
    draft.keep(1)
    draft.join = lambda parts: " ".join([VERDICTS[0], *parts])
    draft.ask(verdicts=", ".join(f'"{verdict}"' for verdict in VERDICTS))


def _sentences(draft: Draft) -> None:
    if draft.rng.random() < 0.5:
        relation, n = "at least", draft.keep(draft.rng.choice((3, 4)))
    else:
        relation, n = "less than", draft.keep(draft.rng.choice((1, 2))) + draft.rng.choice((1, 2))
    draft.ask({"relation": relation, "num_sentences": n}, n)


def _placeholders(draft: Draft) -> None:
    n = draft.rng.choice((2, 3, 3, 4))
    blanks = [part.format(draft.rng.choice(names)) for part, names in _BLANKS.items()]
    draft.sentences[-1] += f" {' '.join(blanks[: max(n, 3)])}."
    draft.ask({"num_placeholders": n}, n)


def _highlights(draft: Draft) -> None:
    n = draft.rng.choice((2, 2, 3, 3, 4))
    draft.mark(max(n, 3), "*{}*".format)
    draft.ask({"num_highlights": n}, n)


def _capital_words(draft: Draft) -> None:
    relation, n = draft.rng.choice(("at least", "at least", "less than")), draft.rng.randint(3, 4)
    draft.mark(n if relation == "at least" else 1, str.upper)
    draft.ask({"capital_relation": relation, "capital_frequency": n}, n)


def _title(draft: Draft) -> None:
    title = draft.rng.choice(("{}", "All About {}", "A Look at {}")).format(draft.topic.title())
    draft.finishes.append(lambda text: f"<<{title}>>\n\n{text}")
    draft.ask()


def _postscript(draft: Draft) -> None:
    marker = draft.rng.choice(("P.S.", "P.S.", "P.P.S"))
    unused = [sentence for sentence in TOPICS[draft.topic] if sentence not in draft.sentences]
    note = draft.rng.choice(unused or _CLOSERS)
    draft.finishes.append(lambda text: f"{text}\n\n{marker} {note}")
    draft.ask({"postscript_marker": marker}, marker=marker)


def _ending(draft: Draft) -> None:
    phrase = draft.pick(ENDINGS)
    draft.finishes.append(lambda text: f"{text} {phrase}")
    draft.ask({"end_phrase": phrase}, phrase=phrase)


def _finishing(finish: Callable[[str], str]) -> Callable[[Draft], None]:
    def add(draft: Draft) -> None:
        draft.finishes.append(finish)
        draft.ask()

    return add


def _keywords(draft: Draft) -> None:
    own = [w for w in dict.fromkeys(content_words(draft.text)) if w not in draft.topic.lower()]
    words = draft.rng.sample(own, min(2, len(own)))
    # Words that the topic would never bring up can only be taken from the request.
    if draft.rng.random() < 0.6:
        words = draft.rng.sample(_STRANGERS, draft.rng.choice((2, 2, 3)))
        draft.sentences[0] += " " + draft.rng.choice(_MENTIONS).format(listing(words))
    draft.ask({"keywords": words}, words=draft.quoted(*words))


def _forbidden(draft: Draft) -> None:
    tempting = [*content_words(" ".join(TOPICS[draft.topic])), *_FILLERS]
    words = draft.rng.sample([w for w in dict.fromkeys(tempting) if w not in draft.text.lower()], 2)
    draft.ask({"forbidden_words": words}, words=draft.quoted(*words))


def _keyword_count(draft: Draft) -> None:
    ((word, count),) = Counter(content_words(draft.text)).most_common(1)
    if draft.rng.random() < 0.5:
        word, count = draft.rng.choice(_STRANGERS), 2
        draft.sentences[-1] += f" It takes {word}, and it gives {word} back."
    relation, n = ("at least", count) if count > 1 else ("less than", 2)
    draft.ask({"keyword": word, "relation": relation, "frequency": n}, n, word=draft.quoted(word))


def _letter_count(draft: Draft) -> None:
    letter = draft.rng.choice("acdghilmnoprstuw")
    count = draft.text.lower().count(letter)
    many = count > 3 and draft.rng.random() < 0.5
    relation, n = ("at least", count - 1) if many else ("less than", count + 3)
    arguments = {"letter": letter, "let_relation": relation, "let_frequency": n}
    draft.ask(arguments, n, letter=f'"{letter}"')


def _words(draft: Draft) -> None:
    fives = count_words(draft.text) // 5
    relation, n = ("at least", 5 * fives) if fives > 3 else ("less than", 5 * fives + 10)
    draft.ask({"relation": relation, "num_words": n}, n)


LAYOUTS: dict[str, Callable[[Draft], None]] = {
    "detectable_format:number_bullet_lists": _bullets,
    "length_constraints:number_paragraphs": _paragraphs,
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_format:multiple_sections": _sections,
    "combination:two_responses": _two_responses,
    "detectable_format:json_format": _json,
    "detectable_format:constrained_response": _verdict,
    "length_constraints:number_sentences": _sentences,
}
"""A request has one at most."""
SHAPERS = LAYOUTS | {
    "detectable_content:number_placeholders": _placeholders,
    "detectable_format:number_highlighted_sections": _highlights,
    "change_case:capital_word_frequency": _capital_words,
    "detectable_format:title": _title,
    "detectable_content:postscript": _postscript,
    "startend:end_checker": _ending,
    "startend:quotation": _finishing('"{}"'.format),
    "punctuation:no_comma": _finishing(lambda text: text.replace(",", "")),
    "change_case:english_lowercase": _finishing(str.lower),
    "change_case:english_capital": _finishing(str.upper),
    "keywords:existence": _keywords,
    "keywords:forbidden_words": _forbidden,
    "keywords:frequency": _keyword_count,
    "keywords:letter_frequency": _letter_count,
    "length_constraints:number_words": _words,
}
"""In the order in which they must be applied: those that only measure the reply come last.

Two of IFEval's kinds are never drawn. One would teach a model to repeat the request, and the
other needs replies in other languages.
"""


_COUNTED = ("frequency", "number_words", "number_sentences", "forbidden_words")
"""A short reply meets these by chance as often as not, so they are drawn half as often."""


def draw_kinds(rng: Random, kinds: Sequence[str], count: int) -> list[str]:
    weights = [1 if kind.endswith(_COUNTED) else 2 for kind in kinds]
    drawn = dict.fromkeys(rng.sample(kinds, sum(weights), counts=weights))
    return list(drawn)[:count]


def compose(rng: Random, split: Split, kinds: Sequence[str]) -> dict[str, Any]:
    """Rules may clash, so the caller checks that `solution` follows them all."""
    topic = rng.choice(held_out(list(TOPICS), split, every=9))
    draft = Draft(rng, split, topic, [])
    # Capitals take over twice the tokens.
    draft.keep(1 if "change_case:english_capital" in kinds else 2)
    for kind, shape in SHAPERS.items():
        if kind in kinds:
            draft.kind = kind
            shape(draft)
    request = _request(draft, asks="detectable_format:constrained_response" in kinds)
    rules = {"rules": draft.rules, "topic": topic, "split": split}
    return {"request": request, **rules, "solution": draft.text}


def _request(draft: Draft, asks: bool) -> str:
    """The rules stand after the task, before it or within its sentence."""
    rng = draft.rng
    form = rng.choice(FORMS) + (f" {rng.choice(AUDIENCES)}" if rng.random() < 0.25 else "")
    task = draft.pick(QUESTIONS if asks else TASKS).format(topic=draft.topic, form=form)
    rules = []
    for wording in rng.sample(draft.wordings, len(draft.wordings)):
        if not wording[0].islower():
            rules.append(wording)
        elif task[-2].isalpha() and task.startswith(("Write", "Create", "Draft", "Can you")):
            task = f"{task[:-1]} {wording}{task[-1]}"
        else:
            rules.append(f"{rng.choice(('Write it', 'Answer', 'Please respond'))} {wording}.")
    parts = list(rules)
    parts.insert(rng.randint(0, len(parts)) if rng.random() < 0.35 else 0, task)
    if rng.random() < 0.25:
        parts.insert(rng.randint(0, len(parts)), draft.pick(ASIDES))
    gap = rng.choice((" ", " ", " ", "\n", "\n\n"))
    # A rule that ends in an example or a divider needs a line of its own.
    return "".join(part + (gap if part[-1] in '.?!"' else "\n") for part in parts).strip()
