import json
import subprocess
import sys

import pytest
import torch

from k3.cli import gpu_check
from k3.cli.benchmarks import parity
from k3.kernels import dispatch

pytest.importorskip("triton")

BARE = """
import runpy, sys
from importlib.metadata import packages_distributions, requires
from packaging.requirements import Requirement

def closure(names):
    needs = (Requirement(line) for name in names for line in requires(name) or ())
    more = {r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})}
    return {n.lower().replace("_", "-") for n in (*names, *(closure(more) if more else ()))}

listed = "torch triton numpy pydantic pyyaml safetensors tokenizers pillow charset-normalizer"
have = closure(listed.split()) | {"k3"}
for module, homes in packages_distributions().items():
    if have.isdisjoint(home.lower().replace("_", "-") for home in homes):
        sys.modules.setdefault(module, None)
assert sys.modules["mlflow"] is None
runpy.run_module("k3.cli.gpu_check", run_name="__main__")
"""
"""Runs it as if nothing were installed but what docs/performance.md lists."""


def test_the_small_form_passes_with_few_packages_and_covers_every_kernel(
    tmp_path, checkout, monkeypatch
):
    monkeypatch.delenv("K3_KERNELS", raising=False)
    command = [sys.executable, "-c", BARE, "--small", "--out", tmp_path / "report.json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=checkout)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = {c["check"]: c for c in json.loads((tmp_path / "report.json").read_text())["checks"]}
    kernels = {f"parity: {path.parent.name}" for path in checkout.glob("kernels/*/gpu.py")}
    assert kernels < checks.keys()
    assert max(checks["parity: kda"]["errors"]) > 0
    assert checks["rl"]["rewards"][-1] > 0.9 and checks["training"]["last_loss"] < 1
    assert checks["speed: training step"]["mfu"] > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is not interpreted here")
def test_a_wrong_kernel_and_a_crash_fail_the_run_and_hide_no_other(tmp_path, monkeypatch):
    from k3.kernels.situ_glu import gpu

    def few(checks):
        every = parity.operations(checks.shape, checks.sizes.lengths, checks.compute)
        yield "crash", lambda: 1 / 0
        for name in ("situ_glu", "rms_norm"):
            yield name, lambda name=name: checks.compare(every[name], "triton")

    monkeypatch.delenv("K3_KERNELS", raising=False)
    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setattr(gpu_check.Checks, "__iter__", few)
    monkeypatch.setattr(gpu, "situ_glu", lambda gate, up, *_: gate * up * torch.nan)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["--small", "--out", str(tmp_path / "report.json")])
    crash, wrong, right = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert (crash["ok"], wrong["ok"], right["ok"]) == (False, False, True)
    assert "ZeroDivisionError" in crash["error"] and "NaN" in wrong["errors"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_full_form_says_so(capsys, monkeypatch):
    monkeypatch.delenv("K3_KERNELS", raising=False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "finds no CUDA device" in capsys.readouterr().err
