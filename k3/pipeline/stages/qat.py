"""`quantize` for a published model that had no QAT: GPTQ, and then QAT towards the unrounded model.

Both use only text that the model itself wrote, unless `replay.text` names some.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from random import Random

from k3.chat import Renderer
from k3.checkpoint import hub
from k3.config.recipe import QATConfig, QuantizeConfig
from k3.data.shards import shuffled
from k3.envs.task import tasks_of
from k3.errors import UserError
from k3.infer.engine import Engine, Request, Sampling
from k3.infer.site import open_engine
from k3.model import CausalLM, Quantization
from k3.model.parallel.mesh import RankGroup
from k3.pipeline.graph import QuantizeSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages import quantize
from k3.pipeline.stages.training import Training, Validation, fit, open_model, save_model
from k3.records.batch import Example, Segment
from k3.records.message import Message
from k3.rl.distillation import Replay, SoftTargets, Teacher, replay_passages
from k3.rl.rollout import Assignment, Player
from k3.seeds import derive
from k3.train import Learner
from k3.train.passes import run_passes

HELD_OUT_TOP_K = 1024
"""A reported KL tells so many of the teacher's likeliest tokens apart, and lumps the rest."""
EPISODES_A_PASSAGE = 4
"""Among those that are held out."""
PROMPT_TOKENS, REPLY_TOKENS = 24, 64
"""Of the conversations that stand in for episodes, in a recipe without tasks."""


@dataclass(frozen=True)
class Texts:
    episodes: Sequence[Example]
    passages: Sequence[Example]
    """Ordinary text."""


def run(job: Job, settings: QuantizeSettings) -> Metrics:
    if not _is_published_and_unrounded(job.parents["model"]):
        job.warn(
            "the base is a K3 or has had QAT, so it is packed as it is, and nothing is trained"
        )
        return quantize.run(job, settings)
    # Laid out for QAT from the start, since a sharded model cannot be fitted for it later.
    config, (model, chat) = settings.config, open_model(job, qat=QATConfig(activations=False))
    model.quantize(Quantization())
    # The teacher is this very model, so it says all that it will before it is rounded.
    teacher = Teacher(model, job.compute, model.mesh.world)
    texts, held_out = _write(job, settings, teacher, chat)
    # GPTQ takes the first texts, and leaves little to learn from them, so training takes the last.
    episodes = teacher.label(texts.episodes[::-1][: config.steps * config.batch_episodes])
    replay = None
    if config.replay:
        passages = teacher.label(texts.passages[::-1][: config.steps * config.replay.per_step])
        replay = Replay(passages, config.replay, job.seed)

    model.quantize(Quantization(weights=True))
    plain = start = _divergences(job, model, held_out)
    metrics = {f"plain_{name}": value for name, value in plain.items()}
    if config.calibration_tokens:
        _calibrate(model, texts, config.calibration_tokens)
        start = _divergences(job, model, held_out)
        metrics |= {f"calibrated_{name}": value for name, value in start.items()}

    def save(folder: Path) -> None:
        save_model(job, model, chat, folder, packed=True)
        metrics.update(quantize.prove_saved(job, folder, model, held_out.episodes[:2]))

    def step(index: int) -> Metrics:
        count = config.batch_episodes
        drawn = (episodes[i] for i in shuffled(len(episodes), index * count, count, job.seed))
        return learner.step(SoftTargets(), _sorted(*drawn), replay.term(index) if replay else None)

    def validate() -> Metrics:
        own = _divergences(job, model, held_out) if learner.done else start
        loss = own["kl"] + (config.replay.weight * own["text_kl"] if config.replay else 0)
        return {f"validation_{name}": value for name, value in (own | {"loss": loss}).items()}

    if config.steps:
        for table in (model.embed_tokens, model.lm_head):
            table.requires_grad_(False)
        learner = Learner(model, config.optimizer, config.steps, job.compute)
        trained = fit(
            job, learner, Training(config.steps, step, save, config, Validation(validate))
        )
        metrics |= trained
    else:
        save(job.out)
    for name, before in plain.items():
        metrics[name] = metrics.get(f"validation_{name}", start[name])
        # A model that lay on MXFP4's grid already has nothing to gain.
        metrics[f"{name}_ratio"] = metrics[name] / before if before > 0 else 1.0
    return metrics


def _is_published_and_unrounded(folder: Path) -> bool:
    if not hub.is_published(folder):
        return False
    from k3.checkpoint import published  # Late, since `transformers` takes seconds to import.

    return not published.read_precision(folder).weights


def _write(
    job: Job, settings: QuantizeSettings, teacher: Teacher, chat: Renderer
) -> tuple[Texts, Texts]:
    """What is calibrated and trained on, and what is held out, with the teacher's labels."""
    config, rng = settings.config, Random(job.seed)
    passages, spare = _passages(job, config, teacher, chat)
    engine = open_engine(teacher.model, job.compute)
    if tasks := tasks_of(settings.tasks, job.compute.sandbox):
        each, held = (-(-n // len(tasks)) for n in (config.episodes, config.validation_episodes))
        drawn = [(task, problem) for task in tasks for problem in task.sample(each, rng)]
        rng.shuffle(drawn)
        count = len(drawn)
        drawn += [(task, problem) for task in tasks for problem in task.distinct("dev", held)]
        assignments = [Assignment(*own, rng.choice(settings.efforts or (None,))) for own in drawn]
        player = Player(engine, chat, job.compute.sandbox, ranks=teacher.ranks)
        played = [trajectory.segments[0] for trajectory in player.play(assignments, job.seed)]
    else:
        count = config.episodes
        prompts = rng.choices(passages, k=count) + rng.choices(spare, k=config.validation_episodes)
        played = _replies(engine, chat, prompts, job.seed, teacher.ranks)
    engine.close()
    episodes = [Example(own.tokens, own.example().weights) for own in played]
    labelled = (teacher.label(_sorted(*own), HELD_OUT_TOP_K) for own in (episodes[count:], spare))
    return Texts(episodes[:count], passages), Texts(*labelled)


def _passages(
    job: Job, config: QuantizeConfig, teacher: Teacher, chat: Renderer
) -> tuple[list[Example], list[Example]]:
    """Those of `replay`, and some more to hold out."""
    if not config.replay:
        return [], []
    spare = -(-config.validation_episodes // EPISODES_A_PASSAGE)
    more = config.replay.model_copy(update={"passages": config.replay.passages + spare})
    passages = replay_passages(teacher, chat, more, job.seed)
    if len(passages) <= spare:
        raise UserError(
            f"quantize.replay.text makes {len(passages)} passages, and {spare} are held out; "
            "give more text"
        )
    return passages[spare:], passages[:spare]


def _replies(
    engine: Engine, chat: Renderer, passages: Sequence[Example], seed: int, ranks: RankGroup
) -> list[Segment]:
    """To each passage's first words, as a user's message."""
    segments = [Segment() for _ in passages]
    for segment, passage in zip(segments, passages, strict=True):
        words = [int(t) for t in passage.tokens[:PROMPT_TOKENS] if not chat.tokenizer.is_special(t)]
        segment.add_given(chat.render([Message("user", chat.decode(words))]).tokens)
    requests = [
        Request(tuple(segments[i].tokens), REPLY_TOKENS, seed=derive(derive(seed, "replies"), i))
        for i in ranks.share(len(segments))
    ]
    own = engine.generate(requests, Sampling(chat.stop_ids))
    replies = chain(*ranks.gather([(reply.tokens, reply.log_probs.tolist()) for reply in own]))
    for segment, reply in zip(segments, replies, strict=True):
        segment.add_sampled(*reply, 0)
    return segments


def _sorted(*examples: Example) -> list[Example]:
    """Neighbours compute once the start that they have in common."""
    return sorted(examples, key=lambda example: list(example.tokens))


def _calibrate(model: CausalLM, texts: Texts, tokens: int) -> None:
    """On about so many tokens of episodes and of passages: half of each, while both last."""
    from k3.model import gptq
    from k3.model.hf import TransformersLM

    assert isinstance(model, TransformersLM)
    ends = [
        (end, example.tokens)
        for own in (texts.episodes, texts.passages)
        for end, example in zip(accumulate(len(e.tokens) for e in own), own, strict=True)
    ]
    chosen: list[Sequence[int]] = []
    for _, sequence in sorted(ends, key=lambda pair: pair[0]):
        if tokens > 0:
            chosen.append([int(token) for token in sequence])
            tokens -= len(sequence)
    model.quantize(Quantization())
    gptq.calibrate(model, chosen)
    model.quantize(Quantization(weights=True))


def _divergences(job: Job, model: CausalLM, held_out: Texts) -> Metrics:
    """KL(unrounded ‖ model) a token: in replies, and in ordinary text."""
    found = {}
    with model.frozen():
        for name, examples in (("kl", held_out.episodes), ("text_kl", held_out.passages)):
            if examples:
                sums = run_passes(model, SoftTargets(), examples, job.compute).sums
                found[name] = float(sums["kl"] / sums["count"])
    return found
