"""Partial rollouts and separate samplers against the synchronous loop, on long tails.

All train the same model on as many tokens, in updates on about half of `PROBLEMS`. Partial rollouts
wait for half of the episodes, and the others share each step's groups between two updates.
"""

import copy
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray

from k3 import checkpoint
from k3.chat import ChatFormat, text_pieces, train_tokenizer
from k3.cli.benchmarks.ratio import Ratio
from k3.config.compute import Compute, RayConfig
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig, RolloutsConfig
from k3.config.tasks import DomainConfig, EnvConfig
from k3.envs import Content, Env, Step, Task
from k3.infer.builtin import BuiltinEngine
from k3.model import K3, CausalLM
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message
from k3.rl.budgets import Budgeted
from k3.rl.driver import OnPolicy
from k3.rl.groups import Rewards
from k3.rl.hosts import Hosts, open_hosts
from k3.rl.partial import Rollouts
from k3.rl.rollout import Assignment, Player
from k3.rl.samplers import Samplers, SamplerSetup, open_samplers
from k3.train import Learner
from k3.train.next_token import NextToken

# A long-tailed environment that a very small model can learn.

MEDIAN_TURNS, SPREAD, MOST_TURNS = 2.0, 1.2, 32

TASK = Task("agent", DomainConfig(envs=(EnvConfig(name=f"{__name__}:Quiz"),), max_tokens=1024))


class Quiz(Env):
    """Each turn shows a digit and wants the next one. The number of turns is log-normal."""

    def generate(self, rng: Random) -> Content:
        turns = min(MOST_TURNS, max(1, round(MEDIAN_TURNS * rng.lognormvariate(0, SPREAD))))
        # The number tells short quizzes apart, so that every split has the same lengths.
        return {"digits": rng.choices(range(10), k=turns), "number": rng.getrandbits(32)}

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", str(problem["digits"][0]))]

    def start(self, problem: Content) -> list[Message]:
        return super().start(problem | {"right": []})

    def step(self, reply: Message) -> Step:
        digits, right = self.state["digits"], self.state["right"]
        right.append(reply.text == answer(digits[len(right)]))
        if len(right) == len(digits):
            return Step(reward=sum(right) / len(right))
        return Step((Message("user", str(digits[len(right)])),))


class SlowQuiz(Quiz):
    """Each reply waits for a tool."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def step(self, reply: Message) -> Step:
        time.sleep(self.seconds)
        return super().step(reply)


def answer(digit: int) -> str:
    return str((digit + 1) % 10)


# A very small model that answers the quiz, mostly by guessing.

EXACT_STEPS = 0.6
"""The share of the steps in which the teacher is always right."""
KNOWN = 0.3
"""The share of its answers that the teacher does not guess afterwards."""

SHAPE = {
    "vocab_size": 576,
    "width": 64,
    "layers": 4,
    "block_size": 2,
    "dense_hidden": 128,
    "kda": {"heads": 2, "head_dim": 32},
    "mla": {
        **{"heads": 2, "q_rank": 32, "kv_rank": 32},
        **{"key_dim": 16, "shared_key_dim": 16, "value_dim": 32},
    },
    "moe": {"experts": 8, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32},
}


def baseline_model(compute: Compute, steps: int) -> tuple[K3, ChatFormat]:
    """It learns the rule, and then to guess in spite of it, which leaves RL much to draw out."""
    rng = Random(0)

    def lesson(known: float) -> list[Message]:
        messages = []
        for digit in Quiz().generate(rng)["digits"]:
            said = answer(digit if rng.random() < known else rng.randrange(10))
            messages += [Message("user", str(digit)), Message("assistant", said)]
        return messages

    config = ModelConfig.model_validate(SHAPE)
    pieces = text_pieces(lesson(1), bodies="short")
    chat = ChatFormat(train_tokenizer(pieces, config.vocab_size), "short")
    model = K3(config)
    initialize(model, 0)
    model.to(prepare(compute))
    learner = Learner(model, OptimizerConfig(lr=1e-2, weight_decay=0), steps, compute)
    for step in range(steps):
        known = 1 if step < EXACT_STEPS * steps else KNOWN
        rendered = (chat.render(lesson(known), prompt=False) for _ in range(8))
        examples = [Example(r.tokens, np.array(r.mask[1:], np.float32)) for r in rendered]
        learner.step(NextToken(), examples)
    return model, chat


SFT_STEPS, RL_STEPS, PROBLEMS, SAMPLES, POOL, HELD_OUT = 140, 8, 16, 4, 1024, 400
OPTIMIZER = OptimizerConfig(lr=5e-4, momentum=0.5, final_lr=1, weight_decay=0)
SAMPLER_STEPS, STALENESS = 40, 8
"""The synchronous steps that samplers are compared over, and their `max_staleness`."""
FIRST_WAIT = 0.05
ENV_THREADS = 2 * PROBLEMS * SAMPLES
"""No episode waits for another's tool."""


@dataclass
class _Loop:
    driver: OnPolicy
    pool: list[Budgeted]
    steps: int = 0
    seconds: float = 0.0
    tokens: float = 0.0

    def step(self) -> None:
        started = time.perf_counter()
        self.tokens += self.driver.step(self.steps)["trained_tokens"]
        self.seconds += time.perf_counter() - started
        self.steps += 1

    def slow_down(self, wait: float) -> None:
        """From now on a tool takes so many seconds."""
        slow = EnvConfig(name=f"{__name__}:SlowQuiz", options={"seconds": wait})
        self.pool[:] = [Budgeted(replace(own.problem, source=slow)) for own in self.pool]

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class _Race:
    start: K3
    chat: ChatFormat
    compute: Compute

    def partial_rollouts(self) -> Iterator[Ratio]:
        """The two loops take turns, each with its environments on an actor."""
        ray, sandbox = self.compute.ray, self.compute.sandbox
        ray = ray.model_copy(update={"rollout_workers": ray.rollout_workers or 1})
        with open_hosts(sandbox, ray) as first, open_hosts(sandbox, ray) as second:
            # These tools answer at once, and the synchronous loop should not wait for them.
            synchronous = self._loop(first, RolloutsConfig(tool_passes=0), RL_STEPS)
            partial = self._loop(second, RolloutsConfig(finish=0.5, tool_passes=0), RL_STEPS)
            for _ in range(RL_STEPS):
                synchronous.step()
                while partial.tokens < synchronous.tokens:
                    partial.step()
        yield from self._compare("partial rollouts", partial, synchronous, 1.5)

    def separate_samplers(self) -> Iterator[Ratio]:
        """One loop after the other, since a sampler would go on in the other's turn."""
        synchronous, wait, share = self._synchronous()
        separate = self._separate(wait, synchronous.tokens)
        waits = f"; tools of {1000 * wait:.0f} ms take {share:.0%} of the synchronous loop's time"
        yield from self._compare("separate samplers", separate, synchronous, 2, waits)

    def _synchronous(self) -> tuple[_Loop, float, float]:
        """Before each step the tools' wait is set so that the loop stays idle half of its time.

        Also returns their mean wait, and the share that it came to.
        """
        with open_hosts(self.compute.sandbox, threads=ENV_THREADS) as hosts:
            # With slow tools it is fastest to read each answer as it comes.
            loop = self._loop(hosts, RolloutsConfig(tool_passes=None), SAMPLER_STEPS)
            assert isinstance(loop.driver.rollouts, Rollouts)
            scheduler, wait, waits = loop.driver.rollouts.scheduler, FIRST_WAIT, 0.0
            for _ in range(SAMPLER_STEPS):
                loop.slow_down(wait)
                before = scheduler.idle_seconds
                loop.step()
                waits += (scheduler.idle_seconds - before) / wait
                wait = (loop.seconds - scheduler.idle_seconds) / waits
        return loop, scheduler.idle_seconds / waits, scheduler.idle_seconds / loop.seconds

    def _separate(self, wait: float, tokens: float) -> _Loop:
        count = self.compute.ray.samplers or 1
        ray = RayConfig(address=self.compute.ray.address, samplers=count)
        # The trainer and the samplers share the cores that the synchronous loop had to itself.
        cores = torch.get_num_threads()
        threads = max(1, cores // (1 + count))
        changes = {"ray": ray, "threads": threads, "env_threads": ENV_THREADS}
        site = self.compute.model_copy(update=changes)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.save(self.start, folder)
            setup = SamplerSetup.of(Path(folder), self.start, self.chat, site, temperature=1.0)
        with open_samplers(setup, self.start.mesh.world) as samplers:
            samplers.publish(self.start, 0)  # Their start is not timed, as no engine's is.
            rollouts = RolloutsConfig(max_staleness=STALENESS)
            loop = self._loop(samplers, rollouts, SAMPLER_STEPS)
            loop.slow_down(wait)
            torch.set_num_threads(threads)
            while loop.tokens < tokens:
                loop.step()
            torch.set_num_threads(cores)
        return loop

    def _loop(self, players: Hosts | Samplers, rollouts: RolloutsConfig, steps: int) -> _Loop:
        pool = [Budgeted(problem) for problem in TASK.distinct("train", POOL)]
        policy = PolicyConfig(updates=round(2 * rollouts.finish))
        sampler = Rewards(TASK, "max", pool, None, PROBLEMS, SAMPLES, seed=0, policy=policy)
        learner = Learner(copy.deepcopy(self.start), OPTIMIZER, 2 * steps, self.compute)
        return _Loop(OnPolicy(learner, self.chat, players, sampler, rollouts), pool)

    def _compare(
        self, name: str, loop: _Loop, synchronous: _Loop, target: float, remark: str = ""
    ) -> Iterator[Ratio]:
        speeds = f"{loop.speed:.0f} and {synchronous.speed:.0f} tokens a second{remark}"
        yield Ratio(f"{name}: trained tokens", loop.speed / synchronous.speed, target, speeds)
        learners = loop.driver.learner, synchronous.driver.learner
        before, ours, theirs = map(self._rewards, (self.start, *(own.model for own in learners)))
        error = (ours - theirs).std(ddof=1) / np.sqrt(HELD_OUT)
        detail = (
            f"from {before.mean():.3f} to {ours.mean():.3f} and {theirs.mean():.3f}, with a "
            f"standard error of {error:.3f} for their difference, after {loop.tokens:.0f} and "
            f"{synchronous.tokens:.0f} tokens in {learners[0].done} and {learners[1].done} updates"
        )
        yield Ratio(f"{name}: held-out reward", float(ours.mean() / theirs.mean()), 1, detail)

    def _rewards(self, model: CausalLM) -> NDArray[np.float64]:
        held_out = [Assignment(TASK, problem, "max") for problem in TASK.distinct("test", HELD_OUT)]
        played = Player(BuiltinEngine(model, self.compute), self.chat).play(held_out, 0)
        return np.array([trajectory.reward for trajectory in played])


def measure(compute: Compute) -> Iterator[Ratio]:
    compute = compute.alone
    race = _Race(*baseline_model(compute, SFT_STEPS), compute)
    yield from race.partial_rollouts()
    yield from race.separate_samplers()
