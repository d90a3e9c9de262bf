import io
import json
import signal
from collections import Counter
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from k3.chat.images import read_image
from k3.cli.benchmarks.data import web_pages
from k3.config.compute import Compute, RayConfig
from k3.config.data import CorpusConfig
from k3.data import text as text_module
from k3.data.clean.dedup import (
    SAME_IMAGE,
    EvaluationSets,
    clusters,
    perceptual_hash,
    similar_images,
)
from k3.data.corpus import SPLITS, read_split
from k3.data.flow import is_small, open_flow
from k3.data.images import clean_images
from k3.data.read.files import File
from k3.data.report import write_report
from k3.data.shards import TokenShard
from k3.data.text import TextPipeline
from k3.errors import UserError
from k3.pipeline.graph import PackSettings
from k3.pipeline.job import Job
from k3.pipeline.stages import data, pack
from k3.records.storage import file_digests, files_in
from k3.workers import ray_session


@pytest.fixture
def build(tmp_path_factory, flow):
    """Gives each split's texts, each source's tally, and the folder."""

    def run(workers=1, **settings):
        out, config = tmp_path_factory.mktemp("out"), CorpusConfig(**settings)
        pipeline = TextPipeline(config, EvaluationSets(config.evaluation_sets))
        tallies, _ = pipeline.run(flow(workers), out, 0, lambda *_: None)
        write_report(out, "report", tallies)
        return {split: read_split(out, split) for split in SPLITS}, tallies, out

    return run


def reasons(tally):
    return {reason: count for (_, reason), count in tally.dropped.items()}


def test_every_record_is_kept_or_dropped_for_a_reason_that_the_report_shows(save, build, prose):
    pages = [prose.page() for _ in range(30)]
    junk = [" ", {"id": 1}, "<script>alert(1)</script> jo@mail.org", pages[0], pages[1] + " more"]
    web = save("web.jsonl", [*pages, *junk])
    books = save("books.jsonl", [pages[2], "Write to jo@mail.org."])
    exam = save("exam.jsonl", [{"question": pages[3][:200]}])
    sources = [{"path": web, "domain": "web"}, {"path": books}]
    splits, tallies, out = build(
        sources=sources, evaluation_sets=[exam], max_broken=0.1, held_out=0.25
    )

    first, second = tallies.values()
    once = ["empty, or not text", "no text", "too short", "exact copy", "near copy", "overlap"]
    assert (first.records, first.kept, reasons(first)) == (35, 29, dict.fromkeys(once, 1))
    assert (second.records, second.kept, reasons(second)) == (2, 1, {"exact copy": 1})
    kept = "".join(text for split in splits.values() for text in split)
    assert Counter(kept) == Counter("".join(pages[:3] + pages[4:]) + "Write to <EMAIL>.")
    [broken] = map(json.loads, (out / "report-broken.jsonl").read_text().splitlines())
    assert (broken["file"], broken["line"], broken["reason"]) == ("web.jsonl", 32, "no text")
    page = (out / "report.html").read_text()
    assert "books.jsonl:1 of web.jsonl:3" in page and "&lt;script&gt;" in page
    assert "<script>" not in page and "jo@mail.org" not in page
    with pytest.raises(UserError, match=r"web\.jsonl:32: no text.*1 of 35 records are broken"):
        build(sources=sources)


def test_the_output_depends_on_neither_batches_nor_their_order(save, build, monkeypatch, tmp_path):
    pages = list(web_pages(200))
    for part in range(5):
        save(f"web/{part}.jsonl", pages[part::5])
    settings = {"sources": [{"path": str(tmp_path / "web"), "domain": "web"}], "max_bytes": 200_000}
    splits, _, one = build(**settings)
    monkeypatch.setattr(text_module, "BATCH_CHARACTERS", 9000)
    assert file_digests(files_in(one)) == file_digests(files_in(build(7, **settings)[2]))
    assert 190_000 < sum(len(t.encode()) for split in splits.values() for t in split) <= 200_000


@pytest.mark.parametrize(("changes", "threshold"), [(1, None), (3, 0.95)])
def test_related_documents_share_a_split(save, build, prose, changes, threshold):
    originals = [[f"family{n}", *prose.words(99)] for n in range(80)]
    pages = [" ".join(w) for words in originals for w in (words, prose.changed(words, changes))]
    splits, _, _ = build(text=save("a.jsonl", pages), near_duplicates=threshold, held_out=0.2)
    assert [len(splits[split]) for split in SPLITS] == [96, 32, 32]
    assert all(
        set(Counter(t.split()[0] for t in texts).values()) == {2} for texts in splits.values()
    )


def test_one_book_is_cut_so_that_some_can_be_held_out(save, build, prose):
    book = "".join(prose.page() for _ in range(20)) + "é" * 3001
    splits, tallies, _ = build(text=save("book.txt", book))
    assert all(splits.values()) and tallies["data.text"].kept == 1
    assert Counter("".join(t for split in splits.values() for t in split)) == Counter(book)


@pytest.mark.parametrize("domain", ["general", "web"])
def test_too_little_text_is_refused_with_what_became_of_it(save, build, domain):
    with pytest.raises(UserError, match=r"need one document each.*a\.txt has 1 records"):
        build(sources=[{"path": save("a.txt", "hello"), "domain": domain}])


def test_code_takes_the_licence_of_its_header_its_record_or_its_folder(save, build, tmp_path):
    save("code/gpl/COPYING", "GNU GENERAL PUBLIC LICENSE")
    save("code/gpl/deep/a.py", "dropped = by_its(folder)")
    save("code/gpl/b.py", "# SPDX-License-Identifier: MIT\nkept = 1")
    save("code/c.py", "kept = without(any_licence)")
    rows = [{"content": f"x = {name}(y)", "license": name} for name in ("mit", "gpl-3.0")]
    save("code/d.jsonl", rows)
    splits, tallies, _ = build(sources=[{"path": str(tmp_path / "code"), "domain": "code"}])
    assert reasons(tallies["data.sources.0"]) == {"not among the licences": 2}
    assert not any("dropped" in t or "gpl" in t for texts in splits.values() for t in texts)


@cache
def photographs():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photo(number, side=96):
    """One of 24 tiles of the two photographs that ship with scikit-learn."""
    left, top = number // 2 % 4 * 160, number // 8 * 133
    return photographs()[number % 2].crop((left, top, left + 160, top + 160)).resize((side, side))


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def film(path, codec):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=8, width=96, height=96, pix_fmt="yuv420p")
        for moment in range(16):
            container.mux(stream.encode(av.VideoFrame.from_image(photo(10 + moment // 4))))
        container.mux(stream.encode())


def test_pictures_and_videos_are_captioned_and_deduplicated_by_their_looks(save, flow, tmp_path):
    files = {
        "a.png": encoded(photo(0), "PNG"),
        "b.jpg": encoded(photo(0, 200), "JPEG"),
        "c.png": encoded(photo(1, 200), "PNG"),
        "d.png": b"no picture",
    }
    for name, content in files.items():
        save(f"media/{name}", content)
    film(tmp_path / "media" / "e.mp4", "mpeg4")
    film(tmp_path / "media" / "f.mkv", "ffv1")
    save("media/a.txt", "first\n")
    names = ["b.jpg", "c.png", "d.png", "e.mp4", "f.mkv", "../outside.png"]
    save("outside.png", files["c.png"])
    save("media/metadata.csv", "File Name;Caption\n" + "".join(f"{n};of {n}\n" for n in names))
    config = CorpusConfig(captioned=[str(tmp_path / "media")], picture_side=112, max_broken=0.5)

    tallies = {}
    kept = list(clean_images(flow(), config, EvaluationSets(()), tmp_path, tallies))
    assert [caption for _, caption in kept] == ["first", "of c.png", "of e.mp4"]
    assert reasons(tallies["data.captioned.0"]) == {
        "looks the same": 2,
        "not a readable image": 1,
        "no image or caption": 1,
    }
    still, large, clip = (read_image(file).frames for file, _ in kept)
    assert np.array_equal(still[0], photo(0)) and large.shape == (1, 112, 112, 3)
    scenes = np.stack([photo(10 + scene) for scene in range(4)])
    assert np.abs(clip.astype(int) - scenes).mean() < 12


def test_a_smaller_jpeg_looks_the_same_and_another_photograph_does_not():
    copies = [encoded(photo(n, 112), "JPEG", quality=70) for n in range(24)]
    files = [encoded(photo(n, 160), "PNG") for n in range(24)] + copies
    hashes = np.stack([perceptual_hash(read_image(file)) for file in files])
    first = clusters(48, similar_images(hashes, np.arange(48)), SAME_IMAGE)
    assert (first % 24 == np.arange(48) % 24).all() and (first[24:] < 24).sum() >= 22


def test_one_process_and_any_number_of_ray_workers_give_the_same_files(
    save, tmp_path, monkeypatch, endpoint, chat
):
    pages = list(web_pages(700))
    for part in range(3):
        save(f"web/{part}.jsonl", pages[part::3])
    save("media/a.png", encoded(photo(0), "PNG"))
    save("media/a.txt", "a picture")
    endpoint.answer = lambda request: (
        " ".join(reversed(request["messages"][-1]["content"].split())) + "."
    )
    config = CorpusConfig(
        sources=[{"path": str(tmp_path / "web"), "domain": "web"}],
        captioned=[str(tmp_path / "media")],
        drawings=2,
        rephrase={
            "model": {"url": endpoint.url, "model": "m", "concurrency": 2},
            "domains": ["web"],
            "styles": ["a mirror"],
            "documents": 5,
        },
    )
    chat.save(tmp_path / "tokenizer")

    def run(workers, config):
        folders = {name: tmp_path / f"out-{workers}" / name for name in ("data", "pack")}
        parents, metrics = folders | {"tokenizer": tmp_path / "tokenizer"}, {}
        compute = Compute(ray=RayConfig(data_workers=workers))
        for (name, out), stage, settings in zip(
            folders.items(), (data, pack), (config, PackSettings()), strict=True
        ):
            out.mkdir(parents=True, exist_ok=True)
            metrics |= stage.run(Job(name, 0, parents, out, compute, None, print), settings)
        return metrics, file_digests(files_in(tmp_path / f"out-{workers}"))

    handler = signal.getsignal(signal.SIGTERM)
    metrics, files = run(None, config)
    assert metrics["pictures"] == 3 and metrics["chunks_faithful"] >= 5
    corpus, shard = (
        tmp_path / "out-None" / "data",
        TokenShard(tmp_path / "out-None" / "pack", "train-web"),
    )
    assert [chat.tokenizer.decode(shard.document(n)) for n in range(len(shard))] == [
        f"[BOS]{text}[EOS]"
        for split in ("train", "rephrased")
        for text in read_split(corpus, split)
    ]
    asked = len(endpoint.requests)
    with ray_session(cpus=2):
        assert signal.getsignal(signal.SIGTERM) == handler
        assert run(1, config) == (metrics, files)
        monkeypatch.setattr(text_module, "TASK_BYTES", 1000)
        assert run(2, config) == (metrics, files)
        assert len(endpoint.requests) == asked
        with pytest.raises(UserError, match=r"^\S+a\.jsonl\.gz: damaged or cut short"):
            run(2, CorpusConfig(text=save("a.jsonl.gz", b"\x1f\x8b\x08")))


def test_only_small_work_on_a_site_without_workers_is_spared_ray(monkeypatch):
    monkeypatch.setattr("k3.data.flow.ray_session", lambda *_: nullcontext())
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 3})

    def workers(name, megabytes, **site):
        small = is_small([File(name, name, megabytes * 10**6)])
        with open_flow(RayConfig(**site), small=small) as flow:
            return flow.workers

    assert [workers("a.txt", 30), workers("a.txt", 40), workers("a.txt.gz", 10)] == [1, 3, 3]
    assert [workers("a.txt", 1, address="auto"), workers("a.txt", 1, data_workers=2)] == [3, 2]
