"""The data pipeline against datatrove, on planted duplicates, and on ten times the corpus."""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from k3.cli.benchmarks.ratio import Ratio
from k3.config.compute import Compute
from k3.config.data import CorpusConfig, Source, TextDomain
from k3.config.section import needs_extra
from k3.data.clean.dedup import EvaluationSets
from k3.data.corpus import SPLITS, split_entries
from k3.workers import ray_session, usable_cores

# Generated corpora in which it is known what ought to be removed.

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


DOCUMENTS = 10_000
"""In the large corpus, for each core: about 30 MB."""
PLANTED_TWINS, PLANTED_COUSINS = 1000, 5000


def measure(compute: Compute) -> Iterator[Ratio]:
    """Always on this machine, where datatrove runs too."""
    with needs_extra("dev", "k3 bench data"):
        from k3.cli.benchmarks.datatrove import run_datatrove

    cores = compute.ray.data_workers or usable_cores()
    with tempfile.TemporaryDirectory(prefix="k3-bench-") as name:
        folder = Path(name)
        small, large, planted = folder / "small", folder / "large", folder / "planted"
        write_web(small, DOCUMENTS * cores // 10, 4 * cores)
        megabytes = write_web(large, DOCUMENTS * cores, 4 * cores) / 1e6
        write_planted(planted, PLANTED_TWINS, PLANTED_COUSINS)
        run = partial(_run, out=folder, cores=cores)

        started = time.perf_counter()
        with ray_session(cpus=cores):
            kept = run(large)
        ours = time.perf_counter() - started
        kept_by_them = run_datatrove(large, folder / "datatrove", cores)
        theirs = time.perf_counter() - started - ours
        yield Ratio(
            "data: throughput / datatrove's",
            theirs / ours,
            1.5,
            f"{megabytes:.0f} MB on {cores} cores, start-up included: {ours:.1f} s and {kept:,} "
            f"documents kept, against {theirs:.1f} s and {kept_by_them:,}",
        )

        # A fresh Ray, whose start the planted corpus pays for, so that it hides no growth.
        with ray_session(cpus=cores):
            run(planted, domain="general")
            yield from _accuracy(folder)
            (quick, light), (slow, heavy) = (_watched(partial(run, c)) for c in (small, large))
        times = f"{slow:.1f} s against {quick:.1f} s, in a running Ray"
        yield Ratio("data: time at 10 times the corpus", slow / quick, 11, times, at_most=True)
        sizes = f"{heavy / 1e6:.0f} MB against {light / 1e6:.0f} MB, in all processes"
        yield Ratio("data: memory at 10 times the corpus", heavy / light, 1.5, sizes, at_most=True)


def _run(corpus: Path, out: Path, cores: int, domain: TextDomain = "web") -> int:
    from k3.data.ray_flow import RayFlow
    from k3.data.text import TextPipeline

    config = CorpusConfig(sources=(Source(path=str(corpus), domain=domain),))
    tallies, _ = TextPipeline(config, EvaluationSets(())).run(
        RayFlow(cores), out, 0, lambda *_: None
    )
    return sum(tally.kept for tally in tallies.values())


def _accuracy(out: Path) -> Iterator[Ratio]:
    files = [entry.file for split in SPLITS for entry in split_entries(out, split)]
    missed = files.count(TWINS)
    distinct = PLANTED_TWINS + 2 * PLANTED_COUSINS
    lost = distinct - (len(files) - missed)
    found = f"{PLANTED_TWINS - missed:,} of {PLANTED_TWINS:,} copies removed"
    yield Ratio(
        "data: near-duplicate recall at Jaccard 0.85", 1 - missed / PLANTED_TWINS, 0.95, found
    )
    wrong = f"{lost} of {PLANTED_COUSINS:,} pairs at Jaccard 0.30 to 0.57 lost a document"
    yield Ratio("data: false removals", lost / PLANTED_COUSINS, 0.001, wrong, at_most=True)


def _watched(work: Callable[[], object]) -> tuple[float, int]:
    """Its seconds, and the peak memory of this process and all that it started."""
    done, samples = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.25):
            total, this = 0, psutil.Process()
            for process in (this, *this.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    memory = process.memory_full_info()
                    total += getattr(memory, "pss", memory.uss)  # Shared pages count once.
            samples.append(total)

    watcher, started = threading.Thread(target=watch, daemon=True), time.perf_counter()
    watcher.start()
    try:
        work()
    finally:
        seconds = time.perf_counter() - started
        done.set()
        watcher.join()
    return seconds, max(samples)
