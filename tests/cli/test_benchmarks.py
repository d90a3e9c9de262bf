"""That the benchmark runs, and compares like with like. No test looks at a time."""

import json
import math
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from k3.cli import bench
from k3.cli.benchmarks import baselines, grpo, kernels
from k3.cli.benchmarks.kernels import peak_bytes
from k3.cli.benchmarks.ratio import Ratio
from k3.cli.main import main
from k3.config.compute import Compute
from k3.kernels.kda import kda_with_state
from k3.model.size import measure


@pytest.mark.parametrize("scale", baselines.scales(), ids=lambda scale: scale.name)
def test_the_baselines_have_our_parameters(scale):
    with torch.device("meta"):
        llama, kimi = baselines.llama(scale.shape), baselines.kimi_linear(scale.shape)
    size = measure(scale.shape)
    assert llama.num_parameters(exclude_embeddings=True) == pytest.approx(size.active, rel=0.03)
    assert kimi.num_parameters() == pytest.approx(size.total, rel=0.08)


def test_both_sides_of_the_kda_race_compute_the_same_gradients(tiny):
    def gradients(function):
        torch.manual_seed(0)
        return kernels.kda_pass(function, tiny().config.kda, [20, 20], Compute())()

    ours, theirs = gradients(kda_with_state), gradients(kernels._in_transformers)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_every_target_gets_a_figure(tiny, monkeypatch, capsys):
    mla = tiny().config.mla.model_dump() | {"value_dim": 8}
    scale = baselines.Scale("50M", tiny(mtp=False, mla=mla).config, 16, 2, 1, 1)
    monkeypatch.setattr(baselines, "scales", lambda: [scale])
    monkeypatch.setattr(kernels, "LONG_ELEMENTS", 2**17)
    main(["bench", "kernels", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert [row["target"] for row in rows] == [25, 11, 11, 8, 0.8, 0.85, 0.4, 10]
    assert all(0 < row["ratio"] < math.inf for row in rows)


def test_without_a_name_every_benchmark_runs_and_only_json_is_printed(monkeypatch, capsys):
    def measure(compute):
        print("progress")
        yield Ratio("floor", 2.0, 3.0)
        yield Ratio("ceiling", 2.0, 3.0, at_most=True)

    for name in bench.NAMES:
        monkeypatch.setitem(
            sys.modules, f"k3.cli.benchmarks.{name}", SimpleNamespace(measure=measure)
        )
    main(["bench", "--json"])
    rows = [
        (r["name"], r["ratio"], r["target"], r["met"]) for r in json.loads(capsys.readouterr().out)
    ]
    assert rows == [("floor", 2, 3, False), ("ceiling", 2, 3, True)] * len(bench.NAMES)


def test_peak_memory_counts_what_was_freed_again():
    assert peak_bytes(lambda: torch.ones(25_000_000).sum(), "cpu") == pytest.approx(1e8, rel=0.1)


def test_the_sampling_race_counts_the_tokens_of_both_sides(published, capsys):
    folder = published()
    capsys.readouterr()  # Saving a process's first model imports DeepSpeed, which prints.
    main(["bench", "sampling", str(folder), "--steps", "1", "--json"])
    wall, cpu = json.loads(capsys.readouterr().out)
    assert (wall["target"], cpu["name"]) == (2, "64 rollouts against generate, in CPU time")
    ours, theirs = map(int, re.findall(r"(\d+) tokens", wall["detail"]))
    assert theirs < 64 * grpo.MAX_TOKENS and ours == pytest.approx(theirs, rel=0.2)


def test_both_sides_of_the_rl_race_do_the_same_work(published, monkeypatch):
    monkeypatch.setattr(grpo, "MAX_TOKENS", 6)
    ours, theirs = (
        side(published(), Compute(), 1, grpo.checksum) for side in (grpo.k3_steps, grpo.trl_steps)
    )
    assert ours.reply_tokens == pytest.approx(theirs.reply_tokens, abs=0.5)
    assert ours.groups_without_signal == theirs.groups_without_signal == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["grpo", "--steps", "0"], "1 or more"), (["kernels", "release"], "takes no MODEL")],
)
def test_arguments_that_a_benchmark_cannot_use_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert cause in capsys.readouterr().err
