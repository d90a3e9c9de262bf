"""The data pipeline against datatrove, on planted duplicates, and on ten times the corpus."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from k3.bench import data_corpus
from k3.bench.ratio import Ratio
from k3.config.compute import Compute
from k3.config.data import CorpusConfig, Source, TextDomain
from k3.config.extras import needs_extra
from k3.data.clean.overlap import EvaluationSets
from k3.data.corpus import split_entries
from k3.data.splits import SPLITS
from k3.workers import ray_session, usable_cores

DOCUMENTS = 10_000
"""In the large corpus, for each core: about 30 MB."""
TWINS, COUSINS = 1000, 5000


def measure(compute: Compute) -> Iterator[Ratio]:
    """Always on this machine, where datatrove runs too."""
    with needs_extra("dev", "k3 bench data"):
        from k3.bench.data_peer import run_datatrove

    cores = compute.ray.data_workers or usable_cores()
    with tempfile.TemporaryDirectory(prefix="k3-bench-") as name:
        folder = Path(name)
        small, large, planted = folder / "small", folder / "large", folder / "planted"
        data_corpus.write_web(small, DOCUMENTS * cores // 10, 4 * cores)
        megabytes = data_corpus.write_web(large, DOCUMENTS * cores, 4 * cores) / 1e6
        data_corpus.write_planted(planted, TWINS, COUSINS)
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
    missed = files.count(data_corpus.TWINS)
    distinct = TWINS + 2 * COUSINS
    lost = distinct - (len(files) - missed)
    found = f"{TWINS - missed:,} of {TWINS:,} copies removed"
    yield Ratio("data: near-duplicate recall at Jaccard 0.85", 1 - missed / TWINS, 0.95, found)
    wrong = f"{lost} of {COUSINS:,} pairs at Jaccard 0.30 to 0.57 lost a document"
    yield Ratio("data: false removals", lost / COUSINS, 0.001, wrong, at_most=True)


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
