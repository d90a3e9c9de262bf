"""Trains the byte-level BPE on the corpus and on chats, so that markup is cheap too."""

from random import Random

from k3.chat import ChatFormat, text_pieces, train_tokenizer
from k3.config.recipe import ChatConfig
from k3.config.tasks import TasksConfig
from k3.data.corpus import read_split
from k3.envs.demonstrations import demonstrate
from k3.envs.task import tasks_of
from k3.stages.job import Job, Metrics

BYTES_PER_CHAT = 2000
"""The corpus's bytes for each demonstration of a domain, within the bounds below."""
CHATS = (200, 20_000)


def run(job: Job, vocab_size: int, chat: ChatConfig, tasks: TasksConfig) -> Metrics:
    texts, rng = read_split(job.parents["data"], "train"), Random(job.seed)
    count = min(max(CHATS[0], sum(map(len, texts)) // BYTES_PER_CHAT), CHATS[1])
    texts += read_split(job.parents["data"], "drills")
    for task in tasks_of(tasks):
        for problem in task.sample(count, rng):
            shown = demonstrate(problem, rng)
            texts += text_pieces(
                shown.messages, bodies=chat.bodies, tools=shown.tools, effort=shown.effort
            )
    tokenizer = train_tokenizer(texts, vocab_size)
    ChatFormat(tokenizer, chat.bodies).save(job.out)
    held_out = read_split(job.parents["data"], "dev")
    tokens = sum(map(len, tokenizer.encode_batch(held_out)))
    return {"bytes_per_token": sum(len(text.encode()) for text in held_out) / tokens}
