"""Partial rollouts against the synchronous loop, each training the same model on long tails.

Both keep as many episodes in flight on Ray actors, and update on about half as many: the
synchronous loop shares each step's groups between two updates, and the partial one waits for half.
They take turns until each has trained on as many tokens.
"""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

from k3.chat import ChatFormat, text_pieces, train_tokenizer
from k3.cli.benchmarks.ratio import Ratio
from k3.config.compute import Compute, ParallelConfig
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig, RolloutsConfig
from k3.config.tasks import DomainConfig, EnvConfig
from k3.envs import Content, Env, Step, Task
from k3.infer.site import open_engine
from k3.model import K3, CausalLM
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message
from k3.rl.budgets import Budgeted
from k3.rl.driver import OnPolicy
from k3.rl.groups import Rewards
from k3.rl.hosts import Hosts, open_hosts
from k3.rl.rollout import Assignment, Player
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


@dataclass
class _Loop:
    driver: OnPolicy
    steps: int = 0
    seconds: float = 0.0
    tokens: float = 0.0

    def step(self) -> None:
        started = time.perf_counter()
        self.tokens += self.driver.step(self.steps)["trained_tokens"]
        self.seconds += time.perf_counter() - started
        self.steps += 1

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def measure(compute: Compute) -> Iterator[Ratio]:
    compute = compute.model_copy(update={"parallel": ParallelConfig()})
    ray = compute.ray.model_copy(update={"rollout_workers": compute.ray.rollout_workers or 1})
    start, chat = baseline_model(compute, SFT_STEPS)
    with open_hosts(compute.sandbox, ray) as first, open_hosts(compute.sandbox, ray) as second:
        synchronous = _loop(start, chat, compute, first, updates=2, finish=1.0)
        partial = _loop(start, chat, compute, second, updates=1, finish=0.5)
        for _ in range(RL_STEPS):
            synchronous.step()
            while partial.tokens < synchronous.tokens:
                partial.step()
    speeds = f"{partial.speed:.0f} and {synchronous.speed:.0f} tokens a second"
    yield Ratio("partial rollouts: trained tokens", partial.speed / synchronous.speed, 1.5, speeds)

    held_out = [Assignment(TASK, problem, "max") for problem in TASK.distinct("test", HELD_OUT)]

    def rewards(model: CausalLM) -> NDArray[np.float64]:
        return np.array(
            [t.reward for t in Player(open_engine(model, compute), chat).play(held_out, 0)]
        )

    learners = partial.driver.learner, synchronous.driver.learner
    before, ours, theirs = map(rewards, (start, *(learner.model for learner in learners)))
    error = (ours - theirs).std(ddof=1) / np.sqrt(HELD_OUT)
    detail = (
        f"from {before.mean():.3f} to {ours.mean():.3f} and {theirs.mean():.3f}, with a standard "
        f"error of {error:.3f} for their difference, after {partial.tokens:.0f} and "
        f"{synchronous.tokens:.0f} tokens in {learners[0].done} and {learners[1].done} updates"
    )
    yield Ratio("partial rollouts: held-out reward", float(ours.mean() / theirs.mean()), 1, detail)


def _loop(
    start: K3, chat: ChatFormat, compute: Compute, hosts: Hosts, updates: int, finish: float
) -> _Loop:
    pool = [Budgeted(problem) for problem in TASK.distinct("train", POOL)]
    policy = PolicyConfig(updates=updates)
    sampler = Rewards(TASK, "max", pool, None, PROBLEMS, SAMPLES, seed=0, policy=policy)
    learner = Learner(copy.deepcopy(start), OPTIMIZER, 2 * RL_STEPS, compute)
    # These tools answer at once, and the synchronous loop should not wait for them.
    rollouts = RolloutsConfig(finish=finish, tool_passes=0)
    return _Loop(OnPolicy(learner, chat, hosts, sampler, rollouts))
