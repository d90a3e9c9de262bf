"""Steps of RL on a published model: k3's against those of TRL's `GRPOTrainer`.

Both make one pass over the same prompts, with the same reward, samples, limit of tokens, loss,
optimiser and micro-batch. Each has a fresh process, whose peak memory is its own.
"""

import importlib.util
import json
import multiprocessing
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.cli.benchmarks.ratio import Ratio
from k3.config.compute import Compute, ParallelConfig
from k3.errors import UserError
from k3.model.device import peak_memory
from k3.records.message import Message

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS, SAMPLES, MAX_TOKENS, LR = 8, 8, 40, 3e-5

TOPICS = ("rivers", "chess", "bread", "trains", "winter", "maps", "music", "cats", "bridges")
RULES = {
    "Use no commas.": r"[^,]+",
    "Write only in lowercase letters.": r"[^A-Z]+",
    "Write only in capital letters.": r"[^a-z]+",
    "Use the word 'really'.": r".*\breally\b.*",
    "End with a question mark.": r".*\?",
    "Use fewer than twenty words.": r"(\S+\s+){0,18}\S+",
    "Include a number.": r".*\d.*",
    "Start with the word 'Today'.": r"Today\b.*",
}

Completions = list[list[dict[str, str]]]


def follows_rule(completions: Completions, pattern: list[str], **_: object) -> list[float]:
    """As in real training, some groups all pass or all fail, and have nothing to teach."""
    replies = (completion[-1]["content"].strip() for completion in completions)
    pairs = zip(pattern, replies, strict=True)
    return [float(bool(re.fullmatch(rule, reply, re.DOTALL))) for rule, reply in pairs]


def checksum(completions: Completions, **_: object) -> list[float]:
    """Gives every group a signal, so that none can be skipped."""
    return [zlib.crc32(completion[-1]["content"].encode()) / 2**32 for completion in completions]


def requests(steps: int) -> list[dict[str, Any]]:
    """`PROBLEMS` for each step, all different."""
    asks = (f"Write {n} sentence{'s' * (n > 1)} about {t}." for n in count(1) for t in TOPICS)
    return [
        {"prompt": [{"role": "user", "content": f"{ask} {rule}"}], "pattern": pattern}
        for ask, (rule, pattern) in product([next(asks) for _ in range(steps)], RULES.items())
    ]


def prompt_ids(folder: Path, steps: int) -> list[list[int]]:
    chat = load_renderer(folder)
    texts = (row["prompt"][0]["content"] for row in requests(steps))
    return [list(chat.render([Message("user", text)]).tokens) for text in texts]


def published_folder(model: Path | None) -> Path:
    folder = model or hub.locate(MODEL)
    if not hub.is_published(folder):
        raise UserError(f"{folder} holds a K3; this benchmark takes a `transformers` model")
    return folder


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s ({self.cpu_seconds:.3g} CPU-s)"


@dataclass(frozen=True)
class StepCost:
    """Means over a side's steps, and its process's peak."""

    time: Timing
    reply_tokens: float
    groups_without_signal: float
    peak_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.time} a step, replies of {self.reply_tokens:.1f} tokens, "
            f"{self.groups_without_signal:.0%} of groups without signal"
        )


def measure(compute: Compute, model: Path | None = None, steps: int = 2) -> Iterator[Ratio]:
    if not importlib.util.find_spec("trl"):
        raise UserError("this benchmark needs TRL: pip install trl")
    folder = published_folder(model)
    # TRL's default micro-batch is eight sequences: here, one group.
    tokens = SAMPLES * (max(map(len, prompt_ids(folder, steps))) + MAX_TOKENS)
    compute = compute.model_copy(
        update={"parallel": ParallelConfig(), "micro_batch_tokens": tokens}
    )
    theirs = _apart(trl_steps, folder, compute, steps, follows_rule)
    peak = 0
    for name, reward in (("", follows_rule), (", if no group can be skipped", checksum)):
        ours = _apart(k3_steps, folder, compute, steps, reward)
        peak, detail = max(peak, ours.peak_bytes), f"k3: {ours}; TRL: {theirs}"
        yield from speed_ups(f"RL against TRL{name}", ours.time, theirs.time, 5, detail, compute)
    detail = f"{peak / 1e9:.2f} and {theirs.peak_bytes / 1e9:.2f} GB"
    yield Ratio("peak memory against TRL", peak / theirs.peak_bytes, 1, detail, at_most=True)


def _apart(side: Callable[..., StepCost], *arguments: object) -> StepCost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(side, *arguments).result()


def timed(work: Callable[[], object], compute: Compute, steps: int = 1) -> Timing:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    if compute.device != "cpu":
        torch.cuda.synchronize(compute.device)
    return Timing((time.perf_counter() - wall) / steps, (time.process_time() - cpu) / steps)


def speed_ups(
    name: str, ours: Timing, theirs: Timing, target: float, detail: str, compute: Compute
) -> Iterator[Ratio]:
    """By the clock, and on a CPU by its time too, which other programs disturb far less."""
    yield Ratio(name, theirs.seconds / ours.seconds, target, detail)
    if compute.device == "cpu":
        yield Ratio(f"{name}, in CPU time", theirs.cpu_seconds / ours.cpu_seconds, target, detail)


def k3_steps(folder: Path, compute: Compute, steps: int, reward: Callable[..., Any]) -> StepCost:
    # Each side imports only its own libraries, so that the other's do not count as its memory.
    from k3.config.optimizer import OptimizerConfig
    from k3.config.rl import PolicyConfig, RolloutsConfig
    from k3.config.tasks import DomainConfig
    from k3.envs.task import Task, build
    from k3.rl.budgets import Budgeted
    from k3.rl.driver import OnPolicy
    from k3.rl.groups import Rewards
    from k3.rl.hosts import open_hosts
    from k3.train import Learner, loading

    optimizer = OptimizerConfig(name="adamw", lr=LR, warmup=0, final_lr=1, weight_decay=0)
    learner = Learner(loading.stored(folder, compute, 0), optimizer, steps, compute)
    logged: list[dict[str, float]] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_hosts(compute.sandbox, compute.ray) as hosts,
    ):
        file = Path(scratch) / "prompts.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in requests(steps)))
        domain = {"prompts": str(file), "rewards": [f"{__name__}:{reward.__name__}"]}
        task = Task("rules", DomainConfig.model_validate(domain | {"max_tokens": MAX_TOKENS}))
        pool = [Budgeted(task.problem(0, own)) for own in build(task.sources[0]).listed()]
        policy = PolicyConfig(algorithm="dapo", ratio_high=1.2)
        sampler = Rewards(task, None, pool, None, PROBLEMS, SAMPLES, 0, policy=policy)
        driver = OnPolicy(learner, load_renderer(folder), hosts, sampler, RolloutsConfig())
        seconds = timed(lambda: logged.extend(map(driver.step, range(steps))), compute, steps)
    means = (fmean(step[name] for step in logged) for name in ("length", "groups_without_signal"))
    return StepCost(seconds, next(means), next(means), peak_memory(learner.model.device))


def trl_steps(folder: Path, compute: Compute, steps: int, reward: Callable[..., Any]) -> StepCost:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    if compute.threads:
        torch.set_num_threads(compute.threads)
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=steps,
            num_generations=SAMPLES,
            per_device_train_batch_size=SAMPLES,
            gradient_accumulation_steps=PROBLEMS,
            max_completion_length=MAX_TOKENS,
            learning_rate=LR,
            lr_scheduler_type="constant",
            use_cpu=compute.device == "cpu",
            # Left to their defaults, these two would slow it down.
            bf16=compute.precision == "bf16",
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
            reward,
            config,
            Dataset.from_list(requests(steps)),
            processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
        )
        trainer.remove_callback(PrinterCallback)
        seconds = timed(trainer.train, compute, steps)
    logged = trainer.state.log_history[:steps]
    names = ("completions/mean_length", "frac_reward_zero_std")
    means = (fmean(step[name] for step in logged) for name in names)
    return StepCost(seconds, next(means), next(means), peak_memory(torch.device(compute.device)))
