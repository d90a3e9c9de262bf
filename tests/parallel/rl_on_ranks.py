"""Steps of RL whose examples lie on different ranks, or come from samplers."""

import pickle
from unittest import mock

from on_ranks import RL_OPTIMIZER, TIMINGS, Training, examples

from k3.chat import load_renderer
from k3.config.rl import PolicyConfig, RolloutsConfig
from k3.config.tasks import DomainConfig
from k3.envs import Env, Step, Task
from k3.records.batch import Batch
from k3.records.message import Message
from k3.rl.driver import OnPolicy
from k3.rl.groups import Rewards
from k3.rl.hosts import open_hosts
from k3.rl.loss import PolicyLoss
from k3.rl.samplers import SamplerSetup, open_samplers
from k3.train import Learner, batching, loading
from k3.train.batching import ExampleSummary, Scattered


def train(parent, site):
    """For each step: its metrics, and the lengths of the examples received and of those packed.

    The last of four ranks never has an example.
    """
    learner, steps = Training("rl").learner(parent, site), []
    world, exchange = learner.mesh.world, batching._all_to_all
    for index in range(3):
        scattered = Scattered.of(
            (
                ExampleSummary.of(example),
                example if place % min(3, world.size) == world.rank else None,
            )
            for place, example in enumerate(examples(index, replay=True))
        )
        parcels = []

        def receive(*arguments, parcels=parcels):
            parcels += exchange(*arguments)
            return parcels

        with (
            mock.patch.object(batching, "_all_to_all", receive),
            mock.patch.object(Batch, "pack", wraps=Batch.pack) as pack,
        ):
            loss = PolicyLoss.over(scattered, PolicyConfig(algorithm="grpo"), 64)
            metrics = learner.step(loss, scattered)
        received = {len(e.tokens) for parcel in parcels for e in pickle.loads(parcel).values()}
        packed = {len(e.tokens) for call in pack.call_args_list for e in call.args[0]}
        steps.append(({k: v for k, v in metrics.items() if k not in TIMINGS}, received, packed))
    return steps


class Babble(Env):
    """Even a model that has learnt nothing gets rewards that differ."""

    scores_malformed = True

    def generate(self, rng):
        return {"number": rng.getrandbits(32)}

    def prompt(self, problem):
        return [Message("user", str(problem["number"] % 10))]

    def step(self, reply):
        return Step(reward=len(reply.text + reply.thinking) % 3 / 2)


def play(folder, site):
    """Each step's metrics, and the numbers of the groups that this rank was sent."""
    model, chat = loading.stored(folder, site, 0), load_renderer(folder)
    task = Task("agent", DomainConfig(envs=[{"name": f"{__name__}:Babble"}], max_tokens=6))
    rewards = Rewards(task, "max", None, None, problems=3, samples=4, seed=0)
    setup, learner = (
        SamplerSetup.of(folder, model, chat, site, 1.0),
        Learner(model, RL_OPTIMIZER, 3, site),
    )
    with (
        open_samplers(setup, model.mesh.world) if site.ray.samplers else open_hosts(None) as players
    ):
        driver, curve, numbers = OnPolicy(learner, chat, players, rewards, RolloutsConfig()), [], []
        for index in range(3):
            curve.append({k: v for k, v in driver.step(index).items() if k not in TIMINGS})
            numbers += [group.number for group in driver.latest]
    return curve, numbers
