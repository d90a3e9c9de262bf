"""Runs real_vllm/cases.py in a process of its own, since vLLM on a CPU patches PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).with_name("real_vllm")


@pytest.mark.real
def test_the_adapter_works_with_vllm_itself(checkout):
    if not Path(os.environ.get("K3_VLLM_ON_CPU", checkout / ".venv/vllm")).is_dir():
        pytest.skip("vLLM is not unpacked; `make test-real` does that")
    command = [HERE / "run", sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "cases.py"]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
