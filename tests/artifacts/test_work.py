import pytest

from k3.artifacts.volume import Volume
from k3.artifacts.work import Work


def test_a_retry_finds_the_last_whole_checkpoint_and_an_empty_output(url):
    def torn(folder):
        (folder / "state").write_text("thr")
        raise KeyboardInterrupt

    work = Work(Volume(url), "key")
    assert work.latest() is None
    work.save(lambda folder: (folder / "state").write_text("one"))
    work.save(lambda folder: (folder / "state").write_text("two"))
    (work.out / "half").touch()
    with pytest.raises(KeyboardInterrupt):
        work.save(torn)

    retry = Work(Volume(url), "key")
    assert (retry.latest() / "state").read_text() == "two"
    assert not any(retry.out.iterdir())
    assert sum(name.startswith("checkpoint") for name in Volume(url).names("work/key")) == 1
    retry.discard()
    assert Work(Volume(url), "key").latest() is None
