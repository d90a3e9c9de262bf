"""Stages as a run makes them, alike in one process and on ranks that each have their own folder."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest import mock

from on_ranks import TIMINGS
from torch import distributed

from k3.cli.benchmarks.rollouts import Quiz
from k3.envs import Step, Work
from k3.eval.evaluator import LoadedModel
from k3.eval.text import Readings
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model import Quantization
from k3.pipeline.job import Job, Stopped
from k3.pipeline.ranks import launched, run_on_ranks
from k3.records.storage import Storage
from k3.records.store import WorkFolder
from k3.rl.episode import Episode
from k3.train import loading


@dataclass
class Made:
    """What one rank saw of a stage."""

    out: Path
    curve: list = field(default_factory=list)
    """Of the first rank, with the final metrics last."""
    delivered: dict = field(default_factory=dict)
    replies: int = 0
    """Those that it sampled in episodes."""
    stopped: bool = False


def job_of(stage, parents, folder, site):
    work = WorkFolder(Storage(str(folder)), "key")
    return Job(stage.name, 0, parents, work.out, site, work, lambda *_: None)


def make(stage, parents, folder, site, stop_after=None):
    """With `stop_after`, the first rank is asked to stop once it has sampled so many replies."""
    attach, reply = partial(job_of, stage, parents, folder, site), Episode.reply
    made = Made(attach().out)

    def counted(*arguments):
        made.replies += 1
        return reply(*arguments)

    def note(metrics):
        made.curve.append({key: value for key, value in metrics.items() if key not in TIMINGS})

    def lead():
        job = replace(
            attach(),
            report=lambda done, total, metrics: note(metrics),
            delivered=made.delivered.update,
            stopping=lambda: stop_after is not None and made.replies >= stop_after,
        )
        job.checkpoints.begin()
        note(run_on_ranks(job, f"k3.pipeline.stages.{stage.module}", stage.settings, attach))

    torchrun = {}
    if site.parallel.ranks > 1:
        torchrun = {"RANK": str(distributed.get_rank()), "WORLD_SIZE": str(site.parallel.ranks)}
    with mock.patch.dict(os.environ, torchrun), mock.patch.object(Episode, "reply", counted):
        try:
            launched(site, lead)
        except Stopped:
            made.stopped = True
    return made


def greedy(folder, site, prompts):
    """Each rank continues its share of the prompts."""
    model = loading.frozen(folder, site)
    world = model.mesh.world
    requests = [Request(prompts[index], 4) for index in world.share(len(prompts))]
    replies = BuiltinEngine(model, site).generate(requests, Sampling((), temperature=0))
    return [tokens for share in world.gather([r.tokens for r in replies]) for tokens in share]


def read(folder, site, documents):
    readings = Readings.of(LoadedModel.load(folder, site), documents, 16)
    return readings.bits, readings.tokens, readings.loads


def calibrated(folder, site):
    from k3.model import gptq  # Late, since `transformers` takes seconds to import.

    model = loading.stored(folder, site, 0, qat=True)
    model.quantize(Quantization())
    gptq.calibrate(model, [[(7 * row + place**2) % 300 for place in range(30)] for row in range(8)])
    return dict(model.plain_weights())


class OneTurn(Quiz):
    """Each token is a pass of all ranks, so episodes are kept short."""

    def generate(self, rng):
        return {"digits": [rng.randrange(10)], "number": rng.getrandbits(32)}


class Judged(OneTurn):
    needs_judge = True

    def step(self, reply):
        return Step(judged=Work("Count on", reply.text))


def polite(completions, **_):
    return [sum(map(text.lower().count, "thank")) / max(len(text), 1) for text in completions]
