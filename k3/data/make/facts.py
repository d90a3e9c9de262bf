"""Long-context tasks: facts scattered over real text, and a question that needs several of them."""

from dataclasses import dataclass
from itertools import pairwise
from random import Random

import numpy as np

from k3.chat import Tokenizer
from k3.config.supervised import FACT_CONTEXT
from k3.data.shards import Shard, Tokens

MOST = 16
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


@dataclass(frozen=True)
class Puzzle:
    needed: list[str]
    decoys: list[str]
    question: str
    answer: str


def puzzle(rng: Random, count: int) -> Puzzle:
    """The answer depends on each of `count` facts."""
    codes = rng.sample(range(len(_SYLLABLES) ** 3), 2 * count)
    base = len(_SYLLABLES)
    names = ["".join(_SYLLABLES[code // base**i % base] for i in range(3)) for code in codes]
    values = [rng.randrange(10, 100) for _ in names]
    facts = [f"{name} holds {value}." for name, value in zip(names, values, strict=True)]
    asked, own = ", ".join(names[:count]), values[:count]
    match rng.randrange(3):
        case 0:
            question, answer = f"What do {asked} hold?", ", ".join(map(str, own))
        case 1:
            question = f"What do {asked} hold together?"
            answer = f"{'+'.join(map(str, own))}={sum(own)}"
        case _:
            for index in range(2 * count):
                if index % count:
                    facts[index] = f"{names[index]} holds what {names[index - 1]} does."
            question = f"What does {names[count - 1]} hold?"
            answer = f"{' = '.join(names[count - 1 :: -1])} = {values[0]}"
    return Puzzle(facts[:count], facts[count:], question, answer)


def scattered_facts(text: Shard, tokenizer: Tokenizer, context: int, rng: Random) -> Tokens:
    """One document of exactly `context + 1` tokens. Each equal stretch holds one needed fact."""
    task = puzzle(rng, min(MOST, max(2, context // FACT_CONTEXT)))
    count = len(task.needed)
    facts = rng.sample(task.needed, count) + task.decoys
    places = [(i + rng.random()) / count for i in range(count)] + [
        rng.random() for _ in task.decoys
    ]
    notes = [tokenizer.encode(f"\n{fact}\n") for _, fact in sorted(zip(places, facts, strict=True))]
    ending = [*tokenizer.encode(f"\n{task.question}\n{task.answer}"), tokenizer.eos]
    room = context - sum(map(len, notes)) - len(ending)

    start = rng.randrange(max(1, len(text.tokens) - room))
    filler = np.array(text.tokens[start : start + room])
    filler[filler >= tokenizer.first_reserved] = tokenizer.encode("\n")[0]
    filler = np.resize(filler, room)
    cuts = pairwise([0, *(int(place * room) for place in sorted(places)), room])
    stretches = zip(cuts, [*notes, ending], strict=True)
    return np.concatenate(
        [[tokenizer.bos], *(part for (a, b), note in stretches for part in (filler[a:b], note))]
    )
