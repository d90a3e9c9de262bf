"""A small model that knows a few conversations by heart, behind real servers on loopback."""

import asyncio
import socket
import threading
import time
import urllib.request
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from k3 import checkpoint
from k3.chat import ChatFormat, text_pieces, tools_from_openai, train_tokenizer
from k3.chat.images import patchify
from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.model import K3, Quantization
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Image, Message, ToolCall
from k3.serve.api import Access
from k3.serve.replica import ReplicaRouter
from k3.serve.server import serving
from k3.serve.worker import ThreadHost
from k3.train import Learner
from k3.train.next_token import NextToken

STEPS = 120
PATIENCE = 120
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {"a": {}}}}}
    for name in ("double", "negate")
]
SHAPE = {
    "vocab_size": 768,
    "width": 64,
    "layers": 2,
    "block_size": 2,
    "dense_hidden": 96,
    "kda": {"heads": 2, "head_dim": 16},
    "mla": dict(heads=2, q_rank=32, kv_rank=32, key_dim=16, shared_key_dim=8, value_dim=16),  # noqa: C408
    "moe": {"experts": 4, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32},
    "vision": dict(layers=1, width=16, heads=2, qkv_width=16, hidden=16, positions=(2, 2)),  # noqa: C408
}


def lessons():
    def turn(asked, said="", thought="", *calls):
        return [Message("user", asked), Message("assistant", said, thought, calls)]

    def shade(value):
        return (Image(np.full((1, 8, 8, 3), value, np.uint8)), "shade")

    greeting, tools = "Hello there, 世界! How are you?", tools_from_openai(TOOLS)
    double, negate = ToolCall("double", {"a": 21}), ToolCall("negate", {"a": 21})
    result = [Message("tool", "42"), Message("assistant", "It is 42.", "Done.")]
    yield turn("hi", greeting, "I should greet back.") + turn("bye", "Farewell.", "Leave."), {}
    yield turn("hi", greeting, "Greet."), {"effort": "low"}
    yield turn("hi", greeting), {"thinking": False}
    yield turn("html", "<img src=x onerror=alert(1)>", "<b>bold</b>"), {}
    yield turn(shade(0), "dark", "Look."), {}
    yield turn(shade(255), "light", "Look."), {}
    yield turn("twice 21", "", "Use a tool.", double) + result, {"tools": tools}
    yield turn("both", "", "Use a tool.", negate, double), {"tools": tools}
    # It disobeys, so that only the server can enforce a choice of tool.
    yield turn("twice 21", "No.", "Use a tool."), {"tools": tools, "tool_choice": "required"}
    yield turn("twice 21", "", "Use a tool.", double), {"tools": tools, "tool_choice": "none"}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Packed, with a draft. After the plain text ` la`, it never stops."""
    pieces = [p for said, how in lessons() for p in text_pieces(said, bodies="short", **how)]
    english = [piece for piece in pieces if piece.isascii()] + ["Hello there", " la"]
    chat = ChatFormat(train_tokenizer(english * 2, SHAPE["vocab_size"]), "short")
    examples = [Example(chat.tokenizer.encode(" la" * 40))]
    for messages, settings in lessons():
        text = chat.render(messages, prompt=False, **settings)
        images = [patchify(image) for image in text.images]
        examples.append(Example(text.tokens, np.array(text.mask[1:], np.float32), images))
    model = K3(ModelConfig(**SHAPE))
    initialize(model, 0)
    model.quantize(Quantization(True, True))
    learner = Learner(model, OptimizerConfig(lr=1e-2, weight_decay=0), STEPS, Compute())
    for _ in range(STEPS):
        learner.step(NextToken(mtp_weight=0.3), examples)
    model.mtp.add_fusion()
    checkpoint.save(model, path := tmp_path_factory.mktemp("parrot"), packed=True)
    chat.save(path)
    return path


@pytest.fixture
def tools():
    return TOOLS


@dataclass
class Server:
    url: str
    client: openai.OpenAI
    router: ReplicaRouter | None = None

    def ask(self, text, **options):
        """`text` may be the parts of a message, or whole messages."""
        whole = isinstance(text, list) and "role" in text[0]
        messages = text if whole else [{"role": "user", "content": text}]
        options = {"model": "parrot", "temperature": 0, "max_tokens": 100} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def complete(self, prompt, **options):
        options = {"model": "parrot", "temperature": 0} | options
        return self.client.completions.create(prompt=prompt, **options)

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def until(self, name, value, **labels):
        deadline = time.monotonic() + PATIENCE
        while (found := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {found}"
            time.sleep(0.02)


@pytest.fixture(scope="session")
def connect():
    def connection(url, key=None):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        return Server(url, client.with_options(timeout=PATIENCE))

    return connection


@pytest.fixture(scope="session")
def open_server(folder, connect):
    @contextmanager
    def running(engine=None, *, hosts=None, folder=folder, draft=True, max_sequences=16, **access):
        engine = {"serve": {"max_tokens": 100_000}} | (engine or {})
        compute, loop = (
            Compute(engine=engine, max_sequences=max_sequences),
            asyncio.new_event_loop(),
        )
        hosts = hosts or [ThreadHost(folder, compute, draft)]
        listener, stack = socket.create_server(("127.0.0.1", 0)), AsyncExitStack()
        server = connect(f"http://127.0.0.1:{listener.getsockname()[1]}", access.get("key"))
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        try:
            context = serving(hosts, folder, compute, Access("parrot", **access), listener)
            started = asyncio.run_coroutine_threadsafe(stack.enter_async_context(context), loop)
            server.router = started.result()
            yield server
        finally:
            server.client.close()
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    return running


@pytest.fixture(scope="module")
def server(open_server):
    with open_server() as running:
        yield running


@pytest.fixture
def start(open_server):
    """Starts a server of the test's own."""
    with ExitStack() as stack:
        yield lambda *engine, **options: stack.enter_context(open_server(*engine, **options))
