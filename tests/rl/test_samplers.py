"""Samplers on Ray actors, and the schedule by which a rank hands them groups."""

import copy
import os
import signal
import threading
from concurrent.futures import Future
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from stage_bench import Bench, Killed
from toy_engine import tally

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import stream
from k3.config.compute import Compute, RayConfig
from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import DistillConfig, RolloutsConfig
from k3.config.tasks import DomainConfig
from k3.envs import InfrastructureError, Problem, Task
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.model.parallel.mesh import RankGroup
from k3.pipeline.graph import DistillSettings
from k3.pipeline.stages import distill
from k3.records.batch import Example
from k3.rl import samplers
from k3.rl.advantages import log_probs_under
from k3.rl.asynchronous import AsyncRollouts
from k3.rl.driver import OnPolicy
from k3.rl.episode import Assignment
from k3.rl.groups import Rewards
from k3.rl.hosts import open_hosts
from k3.rl.partial import PromptSource
from k3.rl.samplers import SamplerSetup, open_samplers
from k3.train import Learner, loading
from k3.workers import ray_session

OPTIMIZER = OptimizerConfig(lr=2e-3, momentum=0.5, final_lr=1, weight_decay=0, epsilon=1e-5)
ALONE = RankGroup()


class Timers:
    """Stands in for one sampler: a group takes a long-tailed time."""

    serving = (0,)

    def __init__(self):
        self.handed = []

    def publish(self, model, version):
        self.version = version

    def play(self, sampler, group):
        self.handed.append((group.number, self.version))
        played = [replace(episode, done=True) for episode in group.episodes]
        complete, seconds = Future(), Random(group.number).choice([1, 1, 1, 2, 3, 40]) / 1000
        threading.Timer(seconds, complete.set_result, [replace(group, episodes=played)]).start()
        return complete

    def answered(self, sampler, call):
        return True


@pytest.mark.parametrize(
    ("finish", "max_staleness", "oldest", "fewest"),
    [(1, None, 0, 8), (0.5, 0, 0, 8), (1, 1, 1, 8), (0.5, 3, 3, 4), (0.25, 1, 1, 2)],
)
def test_samplers_run_as_far_ahead_as_the_recipe_allows(finish, max_staleness, oldest, fewest):
    timers, model = Timers(), SimpleNamespace(mesh=SimpleNamespace(world=ALONE))
    config = RolloutsConfig(finish=finish, max_staleness=max_staleness)
    rollouts = AsyncRollouts(timers, model, PromptSource(lambda _: tally(), 8, 2, 0), config)
    trained_at = {}
    for index in range(12):
        groups = rollouts.collect(index)
        assert len(groups) >= fewest and not any(group.unfinished for group in groups)
        assert bool(rollouts.groups) == bool(oldest)
        trained_at |= {group.number: index for group in groups}
    numbers = [number for number, _ in timers.handed]
    assert sorted([*trained_at, *rollouts.groups]) == numbers == list(range(len(numbers)))
    assert max(trained_at[n] - version for n, version in timers.handed if n in trained_at) == oldest


@pytest.mark.parametrize(("kind", "qat"), [("k3", False), ("k3", True), ("llama", False)])
def test_a_sampler_needs_only_the_config_and_the_stream(sft, published, kind, qat):
    folder, compute = sft if kind == "k3" else published(), Compute()
    model = loading.stored(folder, compute, 0, qat=qat, lora=LoRAConfig(rank=2))
    generator = torch.Generator().manual_seed(0)
    for weight in model.changing_state().values():
        weight.detach().normal_(0, 0.05, generator=generator)
    setup = SamplerSetup.of(folder, model, load_renderer(folder), compute, 1.0)
    assert not any(name.endswith("safetensors") for name in setup.files)
    examples = [Example(range(10, 40))]
    with setup.open() as scheduler:
        bucket = samplers._Bucket.of(list(stream.tensors(model)), last=True)
        scheduler.engine.load_weights(bucket.tensors())
        (theirs,) = scheduler.engine.score(examples)
    (ours,) = BuiltinEngine(model, compute).score(examples)
    (stored,) = BuiltinEngine(checkpoint.load(folder), compute).score(examples)
    assert abs(theirs - ours).mean() < 1e-3 < 1e-2 < abs(stored - ours).mean()


def test_a_site_must_have_devices_for_its_samplers(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6,7")
    engine = {"name": "vllm", "vllm": {"tensor_parallel": 2}}
    site = {"device": "cuda", "parallel": {"data": 2}, "engine": engine}
    assert samplers._spare_gpus(Compute(**site, ray={"samplers": 2})) == ["4", "5", "6", "7"]
    with pytest.raises(UserError, match="need 6 GPUs beside the trainer's 2"):
        samplers._spare_gpus(Compute(**site, ray={"samplers": 3}))
    with pytest.raises(ValidationError, match=r"need a ray\.address"):
        Compute(parallel={"data": 2, "nodes": 2}, ray={"samplers": 1})


# With real actors.


@pytest.fixture(scope="module")
def ray():
    with ray_session():
        yield


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "mine"


@pytest.fixture
def task(mine):
    env = {"name": "toy_envs:Mined", "options": {"mine": str(mine)}}
    return Task("agent", DomainConfig(envs=[env], max_tokens=256))


def driver_of(sft, players, task, **rollouts):
    learner = Learner(loading.stored(sft, Compute(), 0), OPTIMIZER, 12, Compute())
    rewards = Rewards(task, "max", None, None, problems=6, samples=4, seed=0)
    return OnPolicy(learner, load_renderer(sft), players, rewards, RolloutsConfig(**rollouts))


def samplers_of(sft, count):
    compute, model = Compute(ray=RayConfig(samplers=count)), checkpoint.load(sft)
    return open_samplers(SamplerSetup.of(sft, model, load_renderer(sft), compute, 1.0), ALONE)


def collect(pool, model, task, mood):
    assignment = Assignment(task, Problem(task.sources[0], {"turns": 1, "mood": mood}), "max")
    prompts = PromptSource(lambda _: assignment, 1, 8, seed=1)
    return AsyncRollouts(pool, model, prompts, RolloutsConfig()).collect(99)


def test_on_policy_samplers_train_as_the_trainer_alone_though_one_is_killed(
    ray, sft, task, mine, caplog, monkeypatch
):
    def train(players, mined_at=None):
        driver, tokens = driver_of(sft, players, task), []
        for index in range(3):
            if index == mined_at:
                mine.touch()
            metrics = driver.step(index)
            assert metrics["staleness"] == metrics["paused"] == metrics["masked"] == 0
            assert metrics["log_prob_gap"] < 1e-3
            tokens += [e.trajectory.tokens for group in driver.latest for e in group.episodes]
        return tokens, driver.learner.model.state_dict()

    with open_hosts(None) as hosts:
        expected, weights = train(hosts)
    with samplers_of(sft, 2) as pool:
        actual, ours = train(pool, mined_at=1)
        assert not mine.exists() and caplog.text.count("a sampler is replaced") == 1
        monkeypatch.setattr(samplers, "DEATHS", 1)
        with pytest.raises(InfrastructureError, match="samplers failed 2 times in one step"):
            collect(pool, checkpoint.load(sft), task, mood="fatal")
    assert actual == expected
    torch.testing.assert_close(ours, weights, atol=1e-4, rtol=0)


def test_stale_tokens_keep_their_probabilities_across_a_checkpoint_and_a_death(
    ray, sft, task, tmp_path, monkeypatch
):
    monkeypatch.setattr(samplers, "BUCKET_BYTES", 2**17)
    engines, trained = [], []

    def step(driver):
        engines.append(BuiltinEngine(copy.deepcopy(driver.learner.model), Compute()))
        driver.step(index := len(engines) - 1)
        trained.extend((index, group) for group in driver.latest)

    with samplers_of(sft, 1) as pool:
        first = driver_of(sft, pool, task, finish=0.34, max_staleness=3)
        cut_short = []
        while not cut_short:
            step(first)
            first.save(tmp_path)
            saved = first.rollouts.groups.values()
            cut_short = [
                e for g in saved for e in g.episodes if e.under_way and e.trajectory.parsed
            ]
        process = pool._actors[0].__ray_call__.remote(lambda _: os.getpid()).future().result()
        os.kill(process, signal.SIGKILL)
        second = driver_of(sft, pool, task, finish=0.34, max_staleness=3)
        second.learner.model.load_state_dict(first.learner.model.state_dict())
        second.restore(tmp_path)
        for _ in range(4):
            step(second)
        with pytest.raises(UserError, match="a mistake of the user's"):
            collect(pool, second.learner.model, task, mood="wrong")

    numbers = sorted([group.number for _, group in trained] + list(second.rollouts.groups))
    assert numbers == list(range(len(numbers)))
    ended = {e.seed: e.trajectory for _, group in trained for e in group.episodes}
    for episode in cut_short:
        before, after = episode.trajectory.segments[0], ended[episode.seed].segments[0]
        assert after.versions[: len(before.versions)] == before.versions
        assert after.log_probs[: len(before.log_probs)] == before.log_probs

    spans = []
    for index, group in trained:
        for episode in group.episodes:
            assert not episode.trajectory.failure
            example = episode.trajectory.example()
            versions = np.array(episode.trajectory.segments[0].versions[1:])
            spans.append(set(versions[example.weights > 0]))
            assert index - 3 <= min(spans[-1]) <= max(spans[-1]) <= index
            for version in spans[-1]:
                own = (versions == version) & (example.weights > 0)
                (scores,) = log_probs_under(engines[version], [example], 1.0)
                assert scores[own] == pytest.approx(example.log_probs[own], abs=1e-3)
    assert max(map(len, spans)) > 1


def test_distillation_runs_ahead_and_resumes_on_a_site_without_samplers(ray, sft, task, tmp_path):
    bench = Bench(tmp_path, model=sft, teacher=sft)
    keys = {"validation_problems": 2, "rollouts": {"max_staleness": 1}, "optimizer": OPTIMIZER}
    teachers = [{"stage": "teacher", "domain": "agent", "effort": "max", "problems": 4}]
    config, tasks = DistillConfig(steps=5, problems=4, **keys), {"agent": task.config}
    settings = DistillSettings(config=config, teachers=teachers, tasks=tasks, qat={})
    job = bench.job(dies_at=4)
    site = job.compute.model_copy(update={"ray": RayConfig(samplers=1)})
    with pytest.raises(Killed):
        distill.run(replace(job, compute=site), settings)
    assert 0 < max(bench.curve[step]["staleness"] for step in (2, 3)) <= 1
    distill.run(bench.job(), settings)
    assert bench.curve[4]["staleness"] > 0 == bench.curve[5]["staleness"]
