"""What the tests of single operations cannot show of the Triton path."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.errors import UserError
from k3.kernels import dispatch
from k3.model import Quantization
from k3.optim import QuantileBalancer
from k3.records.batch import Example
from k3.train import Learner
from k3.train.next_token import NextToken

pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
"""The most that one block may have, by compute capability."""
GRID = (2**31 - 1, 65535, 65535)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_at_full_size_fits_the_gpu_and_indexes_in_64_bits(
    capability, checkout
):
    script = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), str(capability)]
    done = subprocess.run(
        script, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    naive, *kernels = json.loads(done.stdout)
    assert naive["narrow"]
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
        assert all(size <= most for size, most in zip(kernel["grid"], GRID, strict=False)), kernel
        assert not kernel["narrow"], kernel

    compiled = {tuple(kernel["name"].split(".")[2::2]) for kernel in kernels}
    launched = {
        (path.parent.name, name)
        for path in (checkout / "kernels").glob("*/gpu*.py")
        for name in re.findall(r"^ +(\w+)\[[^=\n]*\]\(", path.read_text(), re.MULTILINE)
    }
    assert compiled == launched


def test_a_whole_training_step_on_triton_equals_one_in_pytorch(tiny, monkeypatch):
    rng = np.random.default_rng(0)
    examples = [Example(rng.integers(0, 320, length)) for length in (20, 2, 7)]
    results = []
    for kernels in ("triton", "torch"):
        monkeypatch.setenv("K3_KERNELS", kernels)
        monkeypatch.setattr(dispatch, "_chosen", {})
        device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
        model = tiny().to(device)
        model.quantize(Quantization(weights=True))
        before = {name: value.clone() for name, value in model.state_dict().items()}
        config, compute = OptimizerConfig(lr=1e-2, warmup=0), Compute(device=device)
        learner = Learner(model, config, 10, compute, QuantileBalancer())
        metrics = learner.step(NextToken(0.3), examples)
        assert dispatch.describe(device) == kernels
        moved = [(value - before[name]).flatten() for name, value in model.state_dict().items()]
        results.append((metrics, torch.cat(moved).cpu()))
    (ours, step), (theirs, expected) = results
    for name in ("loss", "mtp_loss", "grad_norm", "largest_logit", "busiest_expert"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    assert (step - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="fla-core's kernels need a GPU")
def test_fla_agrees_with_our_kernel_in_bf16():
    from k3.kernels.kda import Gate, gpu, peer

    torch.manual_seed(0)
    q, k, v, z = torch.randn(4, 300, 4, 128, device="cuda").bfloat16()
    gate = Gate(torch.zeros(4, device="cuda"), torch.full((512,), -3.0, device="cuda"), -5.0)
    inputs = (q, k, v, z, torch.rand(300, 4, device="cuda"), gate, torch.tensor([0, 70, 300]), None)
    for ours, theirs in zip(gpu.kda_with_state(*inputs), peer.kda_with_state(*inputs), strict=True):
        assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm()


@pytest.mark.parametrize(
    ("kernels", "message"), [("triton", "TRITON_INTERPRET=1"), ("cuda", "auto, torch, triton, fla")]
)
def test_a_choice_of_kernels_that_cannot_run_is_explained(monkeypatch, kernels, message):
    monkeypatch.setenv("K3_KERNELS", kernels)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(dispatch, "_chosen", {})
    with pytest.raises(UserError, match=message):
        dispatch.describe("cpu")
