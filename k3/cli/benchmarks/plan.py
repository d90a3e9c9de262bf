"""`k3 plan`'s memory for a device, against the peak of a real run in a fresh process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from k3.cli.benchmarks.ratio import Ratio
from k3.config import load_recipe, load_site
from k3.config.compute import Compute
from k3.pipeline.models import find_run
from k3.pipeline.sizing.cost import gpus_here
from k3.pipeline.sizing.estimate import StageEstimate, Start, in_units
from k3.records.store import Store

STAGE = "pretrain-1"
TOLERANCE = 1.15
K3 = (sys.executable, "-c", "from k3.cli.main import main; main()")

# The optimiser's state exists from the second step on.
BRIEF = (
    "pretrain.phases.0={context: 128, steps: 2}",
    "pretrain.validation_tokens=128",
    "pretrain.optimizer.epsilon=1e-6",  # So that the meshes' weights can be compared.
    "data={max_bytes: 200000, drills: 4}",
)
MANY_WEIGHTS = (
    "model.width=256",
    "model.moe={experts: 256, hidden: 32, latent: 256}",
    "pretrain.batch_tokens=512",
)
MANY_TOKENS = ("model.width=128", "model.layers=8", "pretrain.batch_tokens=8192")


@dataclass(frozen=True)
class MemoryCase:
    sets: tuple[str, ...]
    parallel: Mapping[str, int] = field(default_factory=dict)


CASES = {
    "smoke": MemoryCase(()),
    "weights": MemoryCase(MANY_WEIGHTS),
    "weights, ZeRO-2": MemoryCase(MANY_WEIGHTS, {"data": 2, "zero": 2}),
    "weights, experts and pipeline": MemoryCase(MANY_WEIGHTS, {"expert": 2, "pipeline": 2}),
    "tokens": MemoryCase(MANY_TOKENS),
    "tokens, recomputed": MemoryCase(MANY_TOKENS, {"recompute": True}),
    "tokens, context": MemoryCase(MANY_TOKENS, {"context": 2}),
}


def measure(compute: Compute) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory(prefix="k3-plan-") as folder:
        prepare(Path(folder))
        for name, case in CASES.items():
            if compute.device == "cpu" or _site(case, compute)[1] <= gpus_here():
                yield compare(name, Path(folder), compute)


def prepare(home: Path) -> None:
    """Makes the tokens that all cases read."""
    run(home, BRIEF, "local", "pack")


def compare(name: str, home: Path, compute: Compute) -> Ratio:
    """The run's artifact stays until the next comparison."""
    sets, (site, _) = (*BRIEF, *CASES[name].sets), _site(CASES[name], compute)
    shutil.rmtree(home / "store" / STAGE, ignore_errors=True)
    run(home, sets, site, STAGE)
    measured = find_run(Store(str(home / "store"))).outcomes[STAGE].metrics["peak_memory"]
    recipe = load_recipe("smoke", sets)
    estimate = StageEstimate(recipe, Start(recipe.shape), load_site(site), [STAGE], None)
    return deviation(f"plan: memory, {name}", estimate.needs[STAGE].memory.total, measured)


def deviation(name: str, planned: float, measured: float) -> Ratio:
    """The larger figure over the smaller."""
    ratio = max(planned / measured, measured / planned)
    detail = f"planned {in_units(planned)}, measured {in_units(measured)}"
    return Ratio(name, ratio, TOLERANCE, detail, at_most=True)


def _site(case: MemoryCase, compute: Compute) -> tuple[str, int]:
    """With its number of ranks."""
    settings = {"device": compute.device, "parallel": case.parallel, "micro_batch_tokens": 16384}
    site = json.dumps({"compute": settings})
    return site, load_site(site).compute.parallel.ranks


def run(home: Path, sets: tuple[str, ...], site: str, until: str) -> None:
    """`smoke`, in a fresh process."""
    command = [*K3, "run", "smoke", "--site", site, "--until", until]
    command += [f"--set={line}" for line in sets]
    environment = os.environ | {"K3_HOME": str(home), "K3_SITE": "local"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"the run that was to be measured failed:\n{done.stderr}")
