"""Takes the user's tokenizer, or trains a byte-level BPE on the corpus and on chats."""

import shutil
import tempfile
from math import ceil
from pathlib import Path
from random import Random

from k3.chat import ChatFormat, Tokenizer, text_pieces, train_tokenizer
from k3.chat.tokenizer import RANKS_FILE, TOKENIZER_FILE, TRANSFORMERS_FILE
from k3.chat.vocabulary import adopt_tokenizer
from k3.config.recipe import ChatConfig
from k3.data.corpus import read_split, split_entries, split_length
from k3.data.read.files import list_files
from k3.envs.play import demonstration
from k3.envs.task import tasks_of
from k3.pipeline.graph import TokenizerSettings
from k3.pipeline.job import Job, Metrics

CHARACTERS_AN_ID = 2048
"""What it is trained on. Splits are shuffled, so their start is a fair sample."""
MEASURED_ON = 2**22
BYTES_PER_CHAT = 2000
"""The corpus's bytes for each demonstration of a domain, within the bounds below."""
CHATS = (200, 20_000)


def run(job: Job, settings: TokenizerSettings) -> Metrics:
    size, chat = settings.vocab_size, settings.chat
    tokenizer = _own(settings.own, size) if settings.own else _train(job, size, chat)
    ChatFormat(tokenizer, chat.bodies).save(job.out)
    held_out = _sample(job.parents["data"], "dev", MEASURED_ON)
    tokens = sum(map(len, tokenizer.encode_batch(held_out)))
    return {"bytes_per_token": sum(len(text.encode()) for text in held_out) / tokens}


def _train(job: Job, vocab_size: int, chat: ChatConfig) -> Tokenizer:
    """Chats are among the texts, so that markup is cheap too."""
    data, rng = job.parents["data"], Random(job.seed)
    texts = _sample(data, "train", CHARACTERS_AN_ID * vocab_size)
    count = min(max(CHATS[0], sum(map(len, texts)) // BYTES_PER_CHAT), CHATS[1])
    sampled = len(texts) / split_length(data, "train")
    texts += read_split(data, "drills", ceil(sampled * split_length(data, "drills")))
    for task in tasks_of(chat.samples):
        for problem in task.sample(count, rng):
            if shown := demonstration(problem, rng, job.compute.sandbox):
                texts += text_pieces(
                    shown.messages, bodies=chat.bodies, tools=shown.tools, effort=shown.effort
                )
    return train_tokenizer(texts, vocab_size)


def _own(source: str, vocab_size: int) -> Tokenizer:
    files = list_files(source)
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            name = TOKENIZER_FILE if len(files) == 1 and file.suffix == ".json" else file.name
            if name in (TOKENIZER_FILE, TRANSFORMERS_FILE, RANKS_FILE):
                with file.open() as stream, Path(folder, name).open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
        return adopt_tokenizer(Path(folder), vocab_size, source)


def _sample(data: Path, split: str, characters: int) -> list[str]:
    texts = []
    for entry in split_entries(data, split):
        texts.append(entry.text)
        if (characters := characters - len(entry.text)) <= 0:
            break
    return texts
