"""Generated corpora in which it is known what ought to be removed."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

ORIGINALS, TWINS, COUSINS = "1-originals.jsonl", "2-twins.jsonl", "3-cousins.jsonl"
PLANTED_WORDS = 189
"""185 shingles, of which each changed word alters 5: three changes leave a Jaccard of 170/200."""

_COMMON = "the of and to that with have be was for this from which their"


class Prose:
    """Words of a made-up language, frequent by Zipf's law, in sentences and paragraphs."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        letters = np.array(list("etaoinshrdlucmfwypvbgk"))
        made = [
            "".join(row[:n])
            for row, n in zip(
                rng.choice(letters, (30_000, 9)).tolist(), rng.integers(3, 10, 30_000), strict=True
            )
        ]
        self._words = np.array([*_COMMON.split(), *made], object)
        weights = 1 / np.arange(3, len(self._words) + 3)
        self._draws = rng.choice(len(weights), 2**20, p=weights / weights.sum())

    def words(self, count: int) -> list[str]:
        return list(self._words[self._draws[self.rng.integers(len(self._draws), size=count)]])

    def page(self) -> str:
        words = self.words(int(min(5000, 60 + self.rng.lognormal(5.7, 0.8))))
        for at in range(17, len(words), 18):
            words[at] += ".\n" if at % 72 == 71 else "."
        return " ".join(words).replace("\n ", "\n\n")

    def changed(self, words: list[str], count: int) -> list[str]:
        """No two of the new words share a shingle, and none is at an edge."""
        result = list(words)
        for at in self.rng.choice(np.arange(4, len(words) - 4, 5), count, replace=False):
            result[at] = f"x{self.rng.integers(2**40):x}"
        return result


def web_pages(count: int, seed: int = 0) -> Iterator[str]:
    """A tenth are copies and a tenth junk. Some have numbers, curly quotes or an address."""
    prose, last = Prose(seed), ""
    for number in range(count):
        page = prose.page()
        match number % 20:
            case 1:
                page = last
            case 3:
                page = f"{last} {' '.join(prose.words(3))}"
            case 5:
                page = page[:120]
            case 7:
                page = "\n".join([page[:200]] * 12)
            case 9:
                page += f" Write to {prose.words(1)[0]}@mail.org."
            case 10 | 11 | 12 | 13 | 14:
                page = f"“{page}” — {1900 + number % 120}, p. {number % 300}"
            case 15 | 16 | 17 | 18:
                page += f" ({number % 28 + 1} May {1900 + number % 120})"
        yield (last := page)


def write_web(folder: Path, documents: int, files: int) -> int:
    """Returns the bytes written."""
    pages = web_pages(documents)
    for number in range(files):
        _write(folder / f"{number}.jsonl", (next(pages) for _ in range(documents // files)))
    return sum(file.stat().st_size for file in folder.iterdir())


def write_planted(folder: Path, twins: int, cousins: int) -> None:
    """Each twin is at a Jaccard of 0.85 from an original, and each cousin at 0.30 to 0.57."""
    prose = Prose(1)
    originals = [prose.words(PLANTED_WORDS) for _ in range(twins + cousins)]
    _write(folder / ORIGINALS, map(" ".join, originals))
    _write(folder / TWINS, (" ".join(prose.changed(words, 3)) for words in originals[:twins]))
    far = (prose.changed(words, 10 + n % 11) for n, words in enumerate(originals[twins:]))
    _write(folder / COUSINS, map(" ".join, far))


def _write(path: Path, texts: Iterable[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
