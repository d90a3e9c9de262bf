"""The peak memory of RL, MOPD, quantize and evaluate on four CPU ranks, against one process's.

Each is also held against `k3 plan`. The models have random weights, and learn from a random reward.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from k3 import checkpoint
from k3.chat import load_renderer
from k3.cli.benchmarks import plan
from k3.cli.benchmarks.ratio import Ratio
from k3.config import load_recipe, load_site
from k3.config.compute import Compute
from k3.errors import UserError
from k3.model import K3
from k3.model.initialize import initialize
from k3.pipeline.checks import starting_model
from k3.pipeline.models import find_run
from k3.pipeline.sizing.estimate import StageEstimate, in_units
from k3.records.store import Store

Architecture = Literal["K3", "Llama"]

SHARE = 0.4
STAGES = ("rl-first", "distill", "quantize", "evaluate")
BEFORE = {"rl-first": "base", "distill": "rl-second"}
"""Parents that are not measured."""
MESHES = {
    "K3": {"data": 2, "expert": 2, "zero": 3, "recompute": True},
    "Llama": {"data": 4, "zero": 3, "recompute": True},
}
LARGE, TINY = 1, 0

K3_SHAPES = (
    (),
    (
        "model={width: 512, layers: 36, block_size: 8, dense_hidden: 1024}",
        "model.kda={heads: 8, head_dim: 64}",
        "model.moe={experts: 32, hidden: 256, latent: 512, shared: 2}",
    ),
)
LLAMA_SHAPES = (
    {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 40},
)

# The peak is at AdamW's step. A schedule that decays leaves no checkpoint for a longer run.
RECIPE = """
base: ./model
tasks:
  first: &task {prompts: prompts.jsonl, rewards: ["chance:reward"], max_tokens: 1}
  second: *task
rl:
  steps: 1
  problems: 4
  samples: 2
  validation_problems: 0
  optimizer: &optimizer {lr: 1e-4, final_lr: 0.5}
distill: {steps: 1, problems: 2, validation_problems: 0, optimizer: *optimizer}
quantize: {calibration_tokens: 0, steps: 0}
evaluate: {problems: 4, text_tokens: 128}
release: null
"""
REWARD = """
from zlib import crc32

def reward(prompts, completions, **columns):
    return [crc32(str(completion).encode()) / 2**32 for completion in completions]
"""


@dataclass(frozen=True)
class Peak:
    """The fullest process's, in bytes."""

    measured: int
    planned: int


def measure(compute: Compute) -> Iterator[Ratio]:
    if compute.device != "cpu" or sys.platform != "linux":
        raise UserError("`k3 bench sharding` reads Linux's peak resident memory; use --site local")
    for architecture in ("K3", "Llama"):
        with tempfile.TemporaryDirectory(prefix="k3-sharding-") as folder:
            yield from compare(architecture, Path(folder))


def compare(architecture: Architecture, home: Path, size: int = LARGE) -> Iterator[Ratio]:
    """The runtime is what the first stage takes of a tiny model, on the same mesh."""
    plan.run(home, plan.BRIEF, "local", "tokenizer")
    tokenizer = Path(find_run(Store(str(home / "store"))).outcomes["tokenizer"].path)
    meshes = (dict[str, int](), MESHES[architecture])
    tiny = write_project(home / "tiny", architecture, TINY, tokenizer)
    runtimes = [peak(tiny, mesh, STAGES[0]).measured for mesh in meshes]
    project = write_project(home / "measured", architecture, size, tokenizer)
    for stage in STAGES:
        alone, sharded = (peak(project, mesh, stage) for mesh in meshes)
        one, rank = alone.measured - runtimes[0], sharded.measured - runtimes[1]
        less = " and ".join(map(in_units, reversed(runtimes)))
        detail = f"{in_units(rank)} against {in_units(one)}, less runtimes of {less}"
        name = f"sharding: {architecture}, {stage}"
        yield Ratio(f"{name}, a rank over one process", rank / one, SHARE, detail, at_most=True)
        for mesh, own in (("one process", alone), ("four ranks", sharded)):
            yield plan.deviation(f"{name}, the plan for {mesh}", own.planned, own.measured)


def write_project(folder: Path, architecture: Architecture, size: int, tokenizer: Path) -> Path:
    """The recipe's file, beside its model, prompts and reward."""
    chat = load_renderer(tokenizer)
    shape = load_recipe("smoke", K3_SHAPES[size]).shape
    if architecture == "K3":
        initialize(model := K3(shape.model_copy(update={"vision": None, "mtp": False})), seed=0)
        checkpoint.save(model, folder / "model")
    else:
        from transformers import LlamaConfig, LlamaForCausalLM

        heads = {"num_attention_heads": 16, "vocab_size": shape.vocab_size}
        config = LlamaConfig.from_dict(LLAMA_SHAPES[size] | heads)
        LlamaForCausalLM(config).save_pretrained(folder / "model")
    chat.save(folder / "model")
    prompts = (json.dumps({"prompt": f"Say {number}."}) + "\n" for number in range(200))
    (folder / "prompts.jsonl").write_text("".join(prompts))
    (folder / "chance.py").write_text(REWARD)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder / "recipe.yaml"


def peak(recipe: Path, mesh: dict[str, int], stage: str) -> Peak:
    """Of a fresh run, which finds the stage's parents in the store."""
    home, site = recipe.with_name("home"), json.dumps({"compute": {"threads": 1, "parallel": mesh}})
    if not mesh and stage in BEFORE:
        _peak_of_run(recipe, site, BEFORE[stage], home)
    shutil.rmtree(home / "store" / stage, ignore_errors=True)
    measured = _peak_of_run(recipe, site, stage, home)
    metrics = find_run(Store(str(home / "store"))).outcomes[stage].metrics
    if "steps" in metrics and not metrics.get("grad_norm"):
        raise RuntimeError(f"{stage} made no update, so it did not reach its peak")
    loaded = load_recipe(recipe)
    start = starting_model(loaded, recipe.with_name("model"))
    assert start
    planned = StageEstimate(loaded, start, load_site(site), [stage], None).needs[stage].memory
    return Peak(measured, planned.total)


def _peak_of_run(recipe: Path, site: str, until: str, home: Path) -> int:
    """Of the launcher or of any process under it."""
    command = [*plan.K3, "run", str(recipe), "--site", site, "--until", until]
    environment, peak = os.environ | {"K3_HOME": str(home), "K3_SITE": "local"}, 0
    with tempfile.TemporaryFile("w+") as log:
        with psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT) as run:
            while run.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, *map(_high_water, (run, *run.children(recursive=True))))
                time.sleep(0.5)
        if run.returncode:
            log.seek(0)
            raise ChildProcessError(f"the run that was to be measured failed:\n{log.read()}")
    return peak


def _high_water(process: psutil.Process) -> int:
    """0 for one that has just ended."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    return 0
