import json
import math
from datetime import UTC, datetime

import pytest
import torch

from k3.checkpoint import shards
from k3.errors import UserError
from k3.model.parallel.mesh import RankGroup
from k3.records.manifest import Identity, Manifest
from k3.records.storage import StoreFault
from k3.records.store import Store, WorkFolder, contents


def publish(store, stage, *parents, key="0", text="weights", metrics=None, delivered=None):
    folder = store.volume.scratch("work/out")
    (folder / "nested").mkdir()
    (folder / "nested" / "file").write_text(text)
    manifest = Manifest(
        stage=stage,
        key=key,
        identity=Identity(settings="", source=""),
        parents={str(role): parent.address for role, parent in enumerate(parents)},
        config={},
        seed=0,
        precision="fp32",
        kernels=None,
        metrics=metrics or {},
        seconds=1,
        created=datetime.now(UTC),
        files=contents(folder, delivered or {}),
    )
    store.publish(folder, manifest)
    return manifest


def test_another_machine_fetches_what_was_published(url, tmp_path, monkeypatch):
    manifest = publish(Store(url), "sft")
    monkeypatch.setenv("K3_HOME", str(tmp_path / "another"))
    store = Store(url)
    assert store.find("sft/0") == manifest
    assert (store.fetch(manifest) / "nested" / "file").read_text() == "weights"


def test_a_folder_without_a_manifest_is_unfinished_and_is_replaced(url):
    store = Store(url)
    store.volume.write("sft/0/half", "written")
    assert store.find("sft/0") is None
    publish(store, "sft")
    assert store.volume.names("sft/0") == ["manifest.json", "nested"]


def test_a_changed_file_is_named(url):
    store = Store(url)
    manifest = publish(store, "sft")
    store.volume.write("sft/0/nested/file", "weight5")
    store.volume.local("sft/0/nested/file").write_text("weight5")
    with pytest.raises(UserError, match="nested/file is missing or has changed"):
        store.fetch(manifest)


def test_an_artifact_that_lost_a_file_is_not_whole(url):
    store = Store(url)
    manifest = publish(store, "sft")
    assert store.find_whole("sft/0") == manifest
    store.volume.remove("sft/0/nested/file")
    assert (store.find_whole("sft/0"), store.missing(manifest)) == (None, ["nested/file"])


def test_a_mirror_follows_an_artifact_that_was_made_again(url, tmp_path, monkeypatch):
    here = Store(url)
    (here.fetch(publish(here, "sft")) / "stale").touch()
    monkeypatch.setenv("K3_HOME", str(tmp_path / "another"))
    folder = here.fetch(publish(Store(url), "sft", text="others"))
    assert (folder / "nested" / "file").read_text() == "others"
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "nested"]


def test_metrics_that_are_not_finite_survive_as_strict_json(url):
    store = Store(url)
    publish(store, "sft", metrics={"a": math.nan, "b": -math.inf})
    metrics = store.get("sft/0").metrics
    assert math.isnan(metrics["a"]) and metrics["b"] == -math.inf
    json.loads(store.volume.read("sft/0/manifest.json"), parse_constant=pytest.fail)


@pytest.mark.parametrize(("text", "cause"), [('{"version": 2}', "version"), ("{", "damaged")])
def test_a_manifest_that_cannot_be_read_is_explained(url, text, cause):
    store = Store(url)
    store.volume.write("sft/0/manifest.json", text)
    with pytest.raises(UserError, match=f"sft/0/manifest.json .*{cause}"):
        store.find("sft/0")


def test_ancestry_lists_each_ancestor_once_and_parents_first(url):
    store = Store(url)
    gone = publish(store, "gone")
    data, again = publish(store, "data", gone), publish(store, "data", key="1")
    left, right = publish(store, "left", data), publish(store, "right", data, again)
    store.volume.remove(gone.address)
    ancestry = store.ancestry([publish(store, "child", left, right)])
    assert [manifest.stage for manifest in ancestry] == ["data", "left", "right", "child"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A remote store, as a machine with a disk of its own sees it."""

    def store(name):
        monkeypatch.setenv("K3_HOME", str(tmp_path / name))
        return Store(f"memory://{tmp_path.name}")

    return store


def deliver(store, text):
    folder = store.volume.scratch("work/0/part")
    (folder / "shard").write_text(text)
    return WorkFolder(store.volume, "0").deliver(folder, "sft")


def test_a_rank_s_files_reach_a_remote_store_without_passing_the_first_machine(machine):
    files, first = deliver(machine("second"), "its own"), machine("first")
    assert first.find("sft/0") is None
    manifest = publish(first, "sft", delivered=files)
    assert not first.volume.local("sft/0/shard").exists()
    with pytest.raises(StoreFault, match="another run made"):
        deliver(machine("stalled"), "too late")
    folder = machine("third").fetch(manifest)
    assert [(folder / name).read_text() for name in manifest.files] == ["weights", "its own"]


def test_a_machine_downloads_only_the_weights_that_it_reads(machine, tmp_path):
    tensors = {name: torch.full((100,), float(place)) for place, name in enumerate("abc")}
    first = machine("first")
    shards.write(tensors.items(), part := first.volume.scratch("work/0/part"), 600, RankGroup())
    manifest = publish(first, "sft", delivered=WorkFolder(first.volume, "0").deliver(part, "sft"))

    folder = machine("second").fetch(manifest, lazily=True)
    stored = shards.scan(folder)
    assert stored.keys() == tensors.keys() and not list(folder.glob("*.safetensors"))
    assert torch.equal(stored["b"].read(), tensors["b"])
    assert list(folder.glob("*.safetensors")) == [stored["b"].path]
    first.volume.write(f"sft/0/{stored['c'].path.name}", "other")
    with pytest.raises(UserError, match=f"{stored['c'].path.name} is missing or has changed"):
        stored["c"].read()
