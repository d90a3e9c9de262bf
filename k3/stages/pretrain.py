"""One context phase of pretraining. All four share one cosine and one optimiser."""

from k3.chat import ChatFormat
from k3.chat.pictures import patchify
from k3.config.model import ModelConfig
from k3.config.recipe import PretrainConfig
from k3.data.captions import read_captioned
from k3.data.shards import Shard, shuffled
from k3.eval.text import read
from k3.model import K3
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.optim import QuantileBalancer
from k3.records.batch import Example
from k3.stages.job import Job, Metrics
from k3.stages.training import fit, open_model, save_model
from k3.train import Learner
from k3.train.next_token import NextToken


def run(job: Job, shape: ModelConfig, config: PretrainConfig, phase: int) -> Metrics:
    pack = job.parents["pack"]
    context, steps = config.phases[phase].context, config.phases[phase].steps
    if phase:
        model, chat = open_model(job)
    else:
        with prepare(job.compute):
            model, chat = K3(shape), ChatFormat.load(pack)
        initialize(model, job.seed)
    total = sum(p.steps for p in config.phases)
    balancer = QuantileBalancer(config.balance_smoothing)
    learner = Learner(model, config.optimizer, total, job.compute, balancer)
    if phase:
        learner.load_optimizer(job.parents["model"])

    windows = config.batch_tokens // context
    drills = round(config.phases[phase].drills * windows)
    mix = [
        (Shard(pack, name), n) for name, n in (("train", windows - drills), ("drills", drills)) if n
    ]
    pictures = read_captioned(pack) if config.batch_pictures else []
    captions = Shard(pack, "captions") if pictures else None
    dev = Shard(pack, "dev").windows(context, 0, max(1, config.validation_tokens // context), 0)

    def step(index: int) -> Metrics:
        examples = [
            Example(window)
            for shard, count in mix
            for window in shard.windows(context, index * count, count, job.seed)
        ]
        if captions:
            count = config.batch_pictures
            for i in shuffled(len(captions), index * count, count, job.seed):
                examples.append(Example(captions.document(i), pictures=[patchify(pictures[i][0])]))
        metrics = learner.step(NextToken(config.mtp_weight), examples)
        if (index + 1) % config.validate_every == 0 or index + 1 == steps:
            reading = read(model, [Example(w) for w in dev], job.compute)
            metrics["validation_loss"] = reading.nats / reading.tokens
        return metrics

    metrics = fit(job, learner, steps, step)
    save_model(job, model, chat)
    learner.save_optimizer(job.out)
    return metrics
