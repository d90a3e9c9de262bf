"""What the tests of single operations cannot show of the Triton path."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.errors import UserError
from k3.kernels import dispatch, kda
from k3.model import Quantization
from k3.model.balance import QuantileBalancer
from k3.model.device import prepare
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
    from k3.kernels.kda import DecayGate, gpu, peer

    torch.manual_seed(0)
    q, k, v, z = torch.randn(4, 300, 4, 128, device="cuda").bfloat16()
    gate = DecayGate(torch.zeros(4, device="cuda"), torch.full((512,), -3.0, device="cuda"), -5.0)
    inputs = (q, k, v, z, torch.rand(300, 4, device="cuda"), gate, torch.tensor([0, 70, 300]), None)
    for ours, theirs in zip(gpu.kda_with_state(*inputs), peer.kda_with_state(*inputs), strict=True):
        assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm()


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_a_gpu_site_hands_fla_the_arguments_that_it_expects(monkeypatch):
    """Behind fla-core's own checks, its reference stands in for its GPU kernel."""
    from fla.ops.kda import chunk
    from fla.ops.kda.gate import naive_kda_lowerbound_gate
    from fla.ops.kda.naive import naive_recurrent_kda

    def reference(*arguments):
        a = inspect.signature(chunk.ChunkKDAFunction.forward).bind(None, *arguments).arguments
        assert a["use_qk_l2norm_in_kernel"] and a["use_gate_in_kernel"]
        assert not a["use_beta_sigmoid_in_kernel"] and not a["state_v_first"]
        q, k = (F.normalize(a[name], dim=-1) for name in "qk")
        g = naive_kda_lowerbound_gate(a["g"], a["A_log"], a["dt_bias"], a["lower_bound"])
        rest = (a[name] for name in ("beta", "scale", "initial_state", "output_final_state"))
        calls.append(a["cu_seqlens"].tolist())
        return naive_recurrent_kda(q, k, a["v"], g, *rest)

    torch.manual_seed(0)
    gate, calls = kda.DecayGate(torch.randn(2), torch.randn(32), -5.0), []
    inputs = (*torch.randn(4, 9, 2, 16), torch.rand(9, 2), gate, torch.tensor([0, 9]))
    start = torch.randn(1, 2, 16, 16)
    expected = kda.kda_with_state(*inputs, start)

    monkeypatch.delenv("K3_KERNELS", raising=False)
    monkeypatch.setattr(dispatch, "_site", "auto")
    monkeypatch.setattr(dispatch, "_chosen", {})
    prepare(Compute())
    assert dispatch.describe("cuda") == "triton+fla"
    for choice in ("use_native", "use_fla"):
        on_gpu = getattr(dispatch, choice)(SimpleNamespace(is_cpu=False, is_cuda=True))
        monkeypatch.setattr(kda, choice, lambda _, answer=on_gpu: answer)
    monkeypatch.setattr(chunk.ChunkKDAFunction, "apply", reference)
    torch.testing.assert_close(kda.kda_with_state(*inputs, start), expected)
    assert calls == [[0, 9]]


@pytest.mark.parametrize(
    ("kernels", "installed", "chosen"),
    [("auto", True, "triton+fla"), ("auto", False, "triton"), ("triton", True, "triton")],
)
def test_a_gpu_takes_flas_kda_where_it_is_installed(monkeypatch, kernels, installed, chosen):
    monkeypatch.setenv("K3_KERNELS", kernels)
    monkeypatch.setattr(dispatch, "_chosen", {})
    if not installed:
        monkeypatch.setitem(sys.modules, "fla", None)
    assert dispatch.describe("cuda") == chosen


@pytest.mark.parametrize(
    ("kernels", "message"), [("triton", "TRITON_INTERPRET=1"), ("cuda", "auto, torch, triton, fla")]
)
def test_a_choice_of_kernels_that_cannot_run_is_explained(monkeypatch, kernels, message):
    monkeypatch.setenv("K3_KERNELS", kernels)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(dispatch, "_chosen", {})
    with pytest.raises(UserError, match=message):
        dispatch.describe("cpu")
