from types import SimpleNamespace

from k3.pipeline import progress


def test_a_log_gets_a_plain_line_now_and_then_with_the_rate_since_resuming(monkeypatch, capsys):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with progress.Progress("sft") as bar:
        for step in range(100, 141):
            bar.update(step, 330, {"loss": 0.5})
            now.seconds += 0.5
    [line] = capsys.readouterr().err.splitlines()
    assert line.split() == ["sft", "130/330", "2.00", "steps/s", "01:40", "left", "loss", "0.5"]
