"""A step of RL whose examples lie on different ranks."""

import pickle
from unittest import mock

from on_ranks import TIMINGS, Training, examples

from k3.config.rl import PolicyConfig
from k3.records.batch import Batch
from k3.rl.loss import PolicyLoss
from k3.train import batching
from k3.train.batching import Outline, Scattered


def train(parent, site):
    """For each step: its metrics, and the lengths of the examples received and of those packed.

    The last of four ranks never has an example.
    """
    learner, steps = Training("rl").learner(parent, site), []
    world, exchange = learner.mesh.world, batching._all_to_all
    for index in range(3):
        scattered = Scattered.of(
            (Outline.of(example), example if place % min(3, world.size) == world.rank else None)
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
