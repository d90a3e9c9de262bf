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


RL = {"loss": 9.0, "reward": 0.25, "length": 31.5, "entropy": 1.25, "kl_from_start": 0.02}


def test_a_log_ends_an_rl_stage_with_its_figures_and_a_harmless_sample(monkeypatch, capsys):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with progress.Progress("rl") as bar:
        bar.update(0, 2, {"validation_reward": 0.5})
        bar.show("Hi → [bold]one\n\x1b[2Jtwo")
        bar.update(2, 2, RL)
    figures, sample = (line.split(maxsplit=1)[1] for line in capsys.readouterr().err.splitlines())
    assert figures == "2/2  reward 0.25  length 31.5  entropy 1.25  KL 0.02  validation 0.5"
    assert sample == r"Hi → [bold]one \x1b[2Jtwo"


def test_a_terminal_shows_the_figures_and_the_sample_while_the_stage_runs(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.Progress("rl") as bar:
        bar.show("Hi → Hello")
        bar.update(1, 2, RL)
    shown = capsys.readouterr().err
    assert "reward 0.25  length 31.5  entropy 1.25  KL 0.02" in shown and "Hi → Hello" in shown
