import pytest

from k3.records.storage import Corrupt, Storage
from k3.records.store import WorkFolder


def save(work, name, **parts):
    files = {}
    for file, text in parts.items():
        files |= work.put(name, lambda folder, f=file, t=text: (folder / f).write_text(t))
    work.commit(name, files)


def test_a_retry_finds_the_last_two_whole_checkpoints_and_an_empty_output(url):
    work = WorkFolder(Storage(url), "key")
    work.begin()
    assert work.saved() == []
    for name in ("one", "two", "three"):
        save(work, name, state=name)
    (work.out / "half").touch()
    work.put("torn", lambda folder: (folder / "state").write_text("fo"))

    retry = WorkFolder(Storage(url), "key")
    retry.begin()
    assert [retry.fetch(saved, "state").read_text() for saved in retry.saved()] == ["three", "two"]
    assert not any(retry.out.iterdir())
    assert set(Storage(url).names("work/key")) - {"out"} == {"latest.json", "three", "two"}
    retry.discard()
    assert WorkFolder(Storage(url), "key").saved() == []


def test_machines_that_share_no_disk_write_one_checkpoint(url, tmp_path, monkeypatch):
    def machine(name):
        monkeypatch.setenv("K3_HOME", str(tmp_path / name))
        return WorkFolder(Storage(url), "key")

    first, second = machine("first"), machine("second")
    files = first.put("step", lambda folder: (folder / "rank-0").write_text("zero"))
    files |= second.put("step", lambda folder: (folder / "rank-1").write_text("one"))
    assert second.saved() == []
    first.commit("step", files)
    [saved] = second.saved()
    assert [machine("third").fetch(saved, file).read_text() for file in files] == ["zero", "one"]


def test_a_corrupt_checkpoint_is_named_and_does_not_push_out_the_good_one(
    url, tmp_path, monkeypatch
):
    work = WorkFolder(Storage(url), "key")
    save(work, "good", state="1")
    save(work, "bad", state="2", other="3")
    Storage(url).write("work/key/bad/state", "7")
    Storage(url).remove("work/key/bad/other")
    monkeypatch.setenv("K3_HOME", str(tmp_path / "another"))
    work = WorkFolder(Storage(url), "key")
    newest = work.saved()[0]
    for file in newest.files:
        with pytest.raises(Corrupt, match=f"bad/{file} is missing or has changed"):
            work.fetch(newest, file)
    work.drop(newest)
    save(work, "next", state="4")
    assert [saved.name for saved in work.saved()] == ["next", "good"]


def test_a_damaged_pointer_is_reported_and_the_stage_starts_again(url, caplog):
    Storage(url).write("work/key/latest.json", '{"checkpoints": [{"na')
    assert WorkFolder(Storage(url), "key").saved() == []
    assert "latest.json is damaged" in caplog.text


def test_results_outlive_an_attempt_and_a_damaged_one_is_left_out(url, caplog):
    work = WorkFolder(Storage(url), "key")
    work.append("one")
    (damaged,) = Storage(url).names("work/key/results")
    Storage(url).write(f"work/key/results/{damaged}", "on")
    work.append("two")

    retry = WorkFolder(Storage(url), "key")
    retry.begin()
    assert list(retry.appended()) == ["two"] and f"{damaged} is damaged" in caplog.text
    retry.drop_results()
    assert not retry.has_results()
